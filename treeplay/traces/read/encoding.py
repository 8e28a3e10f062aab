"""This module detects the encoding of a text file and decodes it into lines.

JSON does not pass through here, because its standard determines the encoding. Detection
may take one accented letter for another, and UTF-16 and UTF-32 need a byte-order mark.
"""

import codecs
import io
import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

from treeplay.traces import limits

# charset-normalizer knows about a hundred encodings, and on a short sample it mistakes a common one
# for a rare one. It is therefore limited to these.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "cp1251", "cp932", "gb18030", "cp949", "cp950"]
_MAX_CHAOS = 0.2  # This is the library's default threshold for what counts as text.

REPLACEMENT_CHARACTER = "\ufffd"  # stands for bytes that are invalid in the file's encoding
_SAMPLE_BYTES = 2**16


def encoding_of(sample: bytes) -> str | None:
    """Return the encoding of a sample of whole characters, or None if it is damaged or binary."""
    from charset_normalizer import from_bytes  # The library is slow to import.

    # Without a threshold, valid UTF-8 matches however odd it looks, as text with many emoji does.
    matches = from_bytes(
        sample, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if any("utf_8" in match.could_be_from_charset for match in matches):
        return "utf_8"
    return next((match.encoding for match in matches if match.chaos < _MAX_CHAOS), None)


def lines_of(chunks: Iterator[bytes], name: str) -> Iterator[str]:
    """Yield the decoded lines, with every kind of line ending turned into a line feed."""
    lines = _undecoded_lines(chunks, name)
    # ASCII does not reveal the encoding, so the sample begins at the first non-ASCII line.
    for line in lines:
        if not line.isascii():
            break
        yield line.decode()
    else:
        return
    sample, size = [line], len(line)
    while size < _SAMPLE_BYTES and (line := next(lines, b"")):
        sample.append(line)
        size += len(line)
    # A damaged file is still read, so that each bad row can be reported with its line number.
    encoding = encoding_of(b"".join(line for line in sample if not line.isascii())) or "utf_8"
    for line in chain(sample, lines):
        yield line.decode(encoding, "replace")


def _undecoded_lines(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    # Only a text stream knows all three line endings, and Latin-1 leaves every byte as it is.
    text = io.TextIOWrapper(io.BufferedReader(_ChunkStream(chunks)), "latin-1")
    for number, line in enumerate(iter(lambda: text.readline(limits.ROW_BYTES), ""), start=1):
        if len(line) == limits.ROW_BYTES:
            what = f"a line of {limits.ROW_BYTES >> 20} MiB"
            raise limits.exceeded(f"{name}:{number}", what, "split it")
        yield line.encode("latin-1").removeprefix(codecs.BOM_UTF8)


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._unread))
        buffer[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        return size
