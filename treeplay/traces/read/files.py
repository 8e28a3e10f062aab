"""This module turns a file, folder, pipe or Hugging Face dataset into streams of UTF-8 bytes."""

import codecs
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from io import BufferedReader
from itertools import chain
from pathlib import Path
from urllib.parse import unquote

from msgspec import Struct

from treeplay.errors import InputError
from treeplay.traces import limits
from treeplay.traces.read.compression import DECOMPRESSION_ERRORS, decompressed
from treeplay.traces.read.pipes import rereadable
from treeplay.values import escape_surrogates

CHUNK_BYTES = 2**18
# Only the first of these kinds of file that a folder holds is read. A rotated log has a number or a
# date after its suffix.
_DATA_FILES = [
    re.compile(rf"(.*\.(?:{suffixes}))(?:[._-](\d[\dT_-]*))?(?:\.(?:gz|zst|zstd))?", re.I | re.S)
    for suffixes in ("json|jsonl|ndjson", "traj", "parquet", "csv|tsv", "log")
]
_NO_DATA_FILE = "holds no .json or .jsonl file, and no .csv, .parquet, .traj or .log"
_HUB_NAME = re.compile(
    r"(?P<dataset>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>(?:refs/(?:pr|convert)/)?\w[\w.%+-]*))?(?:/(?P<file>.+))?",
    re.ASCII,
)
_FILE_SUFFIX = re.compile(r"\.[a-z]{1,7}$", re.IGNORECASE)


class File(Struct):
    name: str  # the name in messages, some of which are saved
    open: Callable[[], BufferedReader]  # Each call opens the file from its start.

    def __post_init__(self) -> None:
        self.name = escape_surrogates(self.name)

    def chunks(self) -> Iterator[bytes]:
        """Yield the decompressed content, with UTF-16 and UTF-32 converted to UTF-8."""
        size = 0
        try:
            with self.open() as raw, decompressed(raw) as stream:
                # `read` would lose the data just before the end of a truncated file, and `read1`
                # does not.
                for chunk in _as_utf8(iter(partial(stream.read1, CHUNK_BYTES), b"")):
                    size += len(chunk)
                    if size > limits.FILE_BYTES:
                        what = f"holds over {limits.FILE_BYTES >> 30} GiB"
                        raise limits.exceeded(self.name, what, "split it into a folder of files")
                    yield chunk
        except (*DECOMPRESSION_ERRORS, UnicodeError) as error:
            raise InputError(
                f"{self.name}: cut off or damaged ({error}); copy or download it again"
            ) from error
        except OSError as error:
            raise _unreadable(self.name, error) from error


def find_files(source: str) -> list[File]:
    """Return the files of a source, in the order in which they are read.

    A bare ORG/NAME is a Hugging Face dataset, unless it has a file suffix or ORG is a local folder.
    """
    if source.startswith("hf:"):
        return _hub_files(source.removeprefix("hf:"), source)
    if source == "-":
        # sys.stdin is avoided, because a waiting loader thread would hold its lock at exit.
        return [File("stdin", rereadable(os.fdopen(0, "rb", closefd=False)))]
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's fails on an unknown user)
    try:
        if source and path.is_dir():
            return _folder_files(path, source)
        if path.is_file():
            return [File(source, partial(_open, path))]
        if source and path.exists():
            return [File(source, rereadable(path.open("rb")))]
        hub_name = _HUB_NAME.fullmatch(source)
        if hub_name and not (
            hub_name["file"] or _FILE_SUFFIX.search(source) or path.parent.exists()
        ):
            return _hub_files(source, f"{source}: no such file or folder, and as a dataset")
    except OSError as error:
        raise _unreadable(source, error) from error
    raise InputError(
        f"{source}: no such file or folder; check the path, or write hf:ORG/NAME for a dataset"
    )


def _folder_files(folder: Path, source: str) -> list[File]:
    # This works on strings, because Path objects cost seconds on a large folder.
    top = os.path.join(folder, "")  # noqa: PTH118
    relative_paths: list[str] = []
    for parent, _, file_names in os.walk(top):
        relative_parent = f"{parent}/"[len(top) :].lstrip("/")
        relative_paths += (relative_parent + name for name in file_names)
    names = _data_files(relative_paths)
    if not names:
        raise InputError(f"{source}: {_NO_DATA_FILE}; name a trace file")
    return [File(top.removeprefix("./") + name, partial(_open, top + name)) for name in names]


def _unreadable(name: str, error: OSError) -> InputError:
    return InputError(f"{name}: cannot be read ({error.strerror}); check its path and permissions")


def _data_files(names: Iterable[str]) -> list[str]:
    visible = sorted(name for name in names if "/." not in f"/{name}")
    for kind in _DATA_FILES:
        if matches := [match for match in map(kind.fullmatch, visible) if match]:
            return [match[0] for match in sorted(matches, key=_oldest_first)]
    return []


def _oldest_first(name: re.Match[str]) -> tuple[str, bool, int]:
    """Return a sort key that puts rotated logs oldest first, as in r.jsonl.2, r.jsonl.1, r.jsonl.

    Names with a date already sort correctly.
    """
    log, rotation = name[1], name[2] or ""
    is_count = rotation.isdecimal() and len(rotation) < len("yyyymm")
    return log, not rotation, -int(rotation) if is_count else 0


def _open(path: Path | str) -> BufferedReader:
    return open(path, "rb")  # noqa: PTH123


def _hub_files(name: str, label: str) -> list[File]:
    from treeplay.traces.read import hub  # The hub library is slow to import.

    hub_name = _HUB_NAME.fullmatch(name)
    if not hub_name:
        raise InputError(f"{label}: not a dataset name; write hf:ORG/NAME[@REVISION][/FILE]")
    dataset, file_name = hub_name["dataset"], hub_name["file"]
    revision = hub_name["revision"] and unquote(hub_name["revision"])

    def download_error(error: Exception) -> InputError:
        status = hub.status_of(error)
        cause = f"HTTP {status}" if status else type(error).__name__
        return InputError(
            f"{label}: Hugging Face did not serve it ({cause}); check the name, any revision and "
            "the network, and set HF_TOKEN if it is private. HF_HUB_OFFLINE=1 reads a whole copy "
            "from the cache instead"
        )

    def opened(get: Callable[[], Path]) -> BufferedReader:
        try:
            return _open(get())
        except Exception as error:
            raise download_error(error) from error

    if file_name:
        fetch = partial(hub.download, dataset, file_name, "dataset", revision)
        return [File(name, partial(opened, fetch))]
    try:
        files = hub.dataset_files(dataset, revision)
    except Exception as error:
        raise download_error(error) from error
    names = _data_files(files)
    # If a dataset has JSON Lines files, its .json files are only metadata.
    names = [file for file in names if ".jsonl" in file] or names
    if not names:
        raise InputError(f"{label}: {_NO_DATA_FILE}; export it as JSON Lines")
    return [File(f"{name}/{file}", partial(opened, files[file])) for file in names]


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Turn UTF-16 and UTF-32, which JSON allows, into UTF-8. Other bytes pass as they are."""
    first = next(chunks, b"")
    chunks = chain([first], chunks)
    encoding = json.detect_encoding(first)
    if encoding.startswith("utf-8"):
        return chunks
    return (text.encode() for text in codecs.iterdecode(chunks, encoding))
