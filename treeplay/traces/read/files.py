"""A source (file, folder, pipe or Hugging Face dataset) to streams of UTF-8 bytes."""

import codecs
import json
import os
import re
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from treeplay.errors import InputError
from treeplay.traces import limits

CHUNK_BYTES = 2**18
HUB_TIMEOUT_S = 5
_DATA_FILE = re.compile(r"\.(json|jsonl|ndjson)(\.(gz|zst|zstd))?$", re.IGNORECASE)
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.[a-z]{1,7}$", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class File:
    name: str
    stored: Callable[[], Iterator[bytes]]  # from the start, at every call

    def chunks(self) -> Iterator[bytes]:
        size = 0
        try:
            for chunk in _as_utf8(_decompressed(self.stored())):
                size += len(chunk)
                if size > limits.FILE_BYTES:
                    what = f"holds over {limits.FILE_BYTES >> 30} GiB"
                    raise limits.exceeded(self.name, what, "split it into a folder of files")
                yield chunk
        except (EOFError, UnicodeError) as error:
            raise InputError(
                f"{self.name}: cut off or damaged ({error}); copy or download it again"
            ) from error
        except OSError as error:
            raise _unreadable(self.name, error) from error


def find_files(source: str) -> list[File]:
    if source.startswith("hf:"):
        return _hub_files(source.removeprefix("hf:"), source)
    if source == "-":
        # Not sys.stdin, whose lock a waiting loader thread would hold at exit.
        return [File("stdin", _Spool(os.fdopen(0, "rb", closefd=False)).chunks)]
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's fails on an unknown user)
    try:
        if source and path.is_dir():
            names = _data_files(path)
            if not names:
                raise InputError(f"{source}: holds no .json or .jsonl file; name a trace file")
            return [File(str(path / name), partial(_read, path / name)) for name in names]
        if path.is_file():
            return [File(source, partial(_read, path))]
        if source and path.exists():
            return [File(source, _Spool(path.open("rb")).chunks)]
        named = _HUB_NAME.fullmatch(source)
        if named and not (named[2] or _FILE_SUFFIX.search(source) or path.parent.exists()):
            return _hub_files(source, f"{source}: no such file or folder, and as a dataset")
    except OSError as error:
        raise _unreadable(source, error) from error
    raise InputError(
        f"{source}: no such file or folder; check the path, or write hf:ORG/NAME for a dataset"
    )


def _unreadable(name: str, error: OSError) -> InputError:
    return InputError(f"{name}: cannot be read ({error.strerror}); check its path and permissions")


def _is_data(name: str) -> bool:
    return bool(_DATA_FILE.search(name)) and "/." not in f"/{name}"


def _data_files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(filter(_is_data, (path.relative_to(folder).as_posix() for path in paths)))


def _read(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, CHUNK_BYTES), b"")


class _Spool:
    """A pipe that can be read again: what has come so far waits in a temporary file."""

    def __init__(self, pipe: BinaryIO) -> None:
        self._pipe = pipe
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()

    def chunks(self) -> Iterator[bytes]:
        offset = 0
        while True:
            with self._lock:
                self._copy.seek(offset)
                if not (chunk := self._copy.read(CHUNK_BYTES)):
                    self._copy.write(chunk := self._pipe.read(CHUNK_BYTES))
            if not chunk:
                return
            offset += len(chunk)
            yield chunk


def _hub_files(name: str, label: str) -> list[File]:
    named = _HUB_NAME.fullmatch(name)
    if not named:
        raise InputError(f"{label}: not a dataset name; write hf:ORG/NAME or hf:ORG/NAME/FILE")
    dataset = named[1]
    import huggingface_hub as hub  # slow to import

    def download(file: str) -> Iterator[bytes]:
        try:
            path = hub.hf_hub_download(dataset, file, repo_type="dataset")
        except Exception as error:
            raise _hub_error(label, error) from error
        return _read(Path(path))

    if named[2]:
        return [File(name, partial(download, named[2]))]
    try:
        listing = hub.dataset_info(dataset, timeout=HUB_TIMEOUT_S).siblings or []
    except Exception as error:  # the library passes on those of its HTTP client
        try:
            cached = Path(
                hub.snapshot_download(dataset, repo_type="dataset", local_files_only=True)
            )
        except Exception:
            raise _hub_error(label, error) from error
        listing = [hub.hf_api.RepoSibling(file) for file in _data_files(cached)]
        hub_is_up = False
    else:
        hub_is_up = True
    names = sorted(filter(_is_data, (file.rfilename for file in listing)))
    # Beside JSON Lines, a dataset's .json files describe it.
    names = [file for file in names if ".jsonl" in file] or names
    if not names:
        raise InputError(f"{label}: holds no .json or .jsonl file; export it as JSON Lines")
    return [
        File(
            f"{dataset}/{file}",
            partial(download, file) if hub_is_up else partial(_read, cached / file),
        )
        for file in names
    ]


def _hub_error(label: str, error: Exception) -> InputError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    cause = f"HTTP {status}" if status else type(error).__name__
    return InputError(
        f"{label}: Hugging Face did not serve it ({cause}); check the name and the network, "
        "and set HF_TOKEN if it is private"
    )


def _decompressed(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    chunks = chain([first], chunks)
    if first.startswith(b"\x1f\x8b"):
        return _inflate(chunks, partial(zlib.decompressobj, wbits=31), zlib.error, 2**13)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", first):
        from treeplay.traces.read.compression import zstd

        long_windows: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
        new_frame = partial(zstd.ZstdDecompressor, options=long_windows)
        return _inflate(chunks, new_frame, zstd.ZstdError, 2**9)
    return chunks


def _inflate(
    chunks: Iterator[bytes], new_frame: Callable[[], Any], failure: type[Exception], step: int
) -> Iterator[bytes]:
    """Small steps bound the output of each."""
    frame = new_frame()
    for chunk in chunks:
        for start in range(0, len(chunk), step):
            data = chunk[start : start + step]
            while data:
                if frame.eof:
                    frame = new_frame()
                try:
                    if output := frame.decompress(data):
                        yield output
                except failure as error:
                    raise EOFError(error) from error
                data = frame.unused_data if frame.eof else b""
    if not frame.eof:
        raise EOFError("the compressed data ends early")


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    chunks = chain([first], chunks)
    encoding = json.detect_encoding(first)
    if encoding.startswith("utf-8"):
        return chunks
    return (text.encode() for text in codecs.iterdecode(chunks, encoding))
