"""This module handles gzip and zstd, detected by content for reading and by suffix for writing.

xopen is not used because it misses zstd that begins with a skippable frame, and because it writes
different gzip bytes.
"""

import gzip
import re
import sys
import zlib
from contextlib import AbstractContextManager, nullcontext
from io import BufferedIOBase, BufferedReader, BufferedWriter

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

DECOMPRESSION_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError)
_ZSTD_OR_SKIPPABLE_FRAME = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")


def decompressed(file: BufferedReader) -> BufferedIOBase:
    if file.peek().startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if _ZSTD_OR_SKIPPABLE_FRAME.match(file.peek()):
        return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})
    return file


def compressed(file: BufferedWriter, suffix: str) -> AbstractContextManager[BufferedIOBase]:
    if suffix == ".gz":
        return gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0)
    return zstd.ZstdFile(file, "wb") if suffix in (".zst", ".zstd") else nullcontext(file)
