"""This module writes and reads the run folder. Every report can be rebuilt from it with no server.

A run never overwrites another. Records and samples are appended, so only a file's last line can be
incomplete. All other files are replaced atomically. `state.json` says how many lines the run wrote,
and a folder with fewer lines, or with more records, is refused. Files are not synced to disk.
"""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, TypeVar, get_args

import msgspec
import orjson
from msgspec.structs import replace

from treeplay.errors import ClientError, InputError
from treeplay.store.answers import ANSWERS
from treeplay.store.diagnostics import AFTER, AFTER_LOG, GPUS, LAUNCH, SERVER_LOG
from treeplay.store.encoding import to_json
from treeplay.store.kernels import KERNELS, PROFILES
from treeplay.store.manifest import SCHEMA_VERSION, Manifest
from treeplay.store.pages import PAGES
from treeplay.store.record import Outcome, Record
from treeplay.store.sample import Sample
from treeplay.store.state import State
from treeplay.store.upgrade import upgraded
from treeplay.values import count_of

MANIFEST = "run.json"
STATE = "state.json"
REQUESTS = "requests.jsonl"
SAMPLES = "server.jsonl"
RESULT = "result.json"
REPORT = "report.html"
CALIBRATION = "calibration.json"
_OPTIONAL_FILES = (
    *(PAGES, CALIBRATION, GPUS, SERVER_LOG, LAUNCH),
    *(KERNELS, ANSWERS, AFTER, AFTER_LOG),
    # The user may keep profiles of their own in a folder of this name.
    *(f"{PROFILES}/{phase}" for phase in ("decode", "prefill")),
)
RUN_FILES = (MANIFEST, STATE, REQUESTS, SAMPLES, RESULT, REPORT, *_OPTIONAL_FILES)
# These files are in a folder of runs, beside the sweep's own report.
SWEEP = "sweep.json"
SWEEP_CSV = "sweep.csv"
SWEEP_MARKDOWN = "sweep.md"
SWEEP_FILES = (SWEEP, SWEEP_CSV, SWEEP_MARKDOWN, "sweep.png", "sweep-total.png")
# A grid with two sides has these too.
COMPARISON_FILES = tuple(
    f"comparison{ending}" for ending in (".json", ".md", ".xml", ".html", ".png", "-total.png")
)

# This file reserves space until the run ends, so that a full disk still has room for the result.
_RESERVE = ".reserve"
_RESERVE_BYTES = 1 << 19
_BATCH_BYTES = 1 << 21
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

Stored = TypeVar("Stored")


def replace_file(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Replace a file atomically, so that a reader never sees it partly written."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with temporary.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        temporary.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def read_json(path: Path, kind: type[Stored], remedy: str | None = None) -> Stored:
    """Read a versioned JSON file as `kind`, and bring it up to date.

    `remedy` ends the error message for a missing or unsuitable file. The default suits the files
    of a run.
    """
    advice = remedy or "give the folder of a run"
    try:
        value = orjson.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; {advice}") from None
    except orjson.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: {error.msg}; the file is damaged") from None
    version = value.get("schema_version") if isinstance(value, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by treeplay; {advice}")
    if version > SCHEMA_VERSION:
        raise InputError(f"{path} has format version {version}; upgrade treeplay to read it")
    try:
        return upgraded(msgspec.convert(value, kind))
    except msgspec.ValidationError as error:
        if remedy:
            raise InputError(f"{path} has a wrong or missing field ({error}); {remedy}") from None
        raise InputError(
            f"{path} is not the {kind.__name__.lower()} of a run ({error}); "
            f"{advice}, or rebuild it with treeplay report"
        ) from None


def check_unused(path: Path) -> None:
    if any((path / name).exists() for name in RUN_FILES):
        raise InputError(f"{path} already holds a run; choose another --out")


def is_half_created(path: Path) -> bool:
    """Return whether a kill or a full disk stopped the run while its folder was being created."""
    try:
        names = {file.name for file in path.iterdir() if file.is_file() and file.stat().st_size}
    except OSError:
        return False
    return (path / MANIFEST).exists() and names.isdisjoint((STATE, REQUESTS, RESULT))


def is_being_written(path: Path, name: str = REQUESTS) -> bool:
    """Return whether a running process holds the lock on this file of the folder."""
    try:
        with (path / name).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class FolderWriter:
    """This class writes a run folder. A write error is kept in `error` instead of being raised."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self._encode = msgspec.json.Encoder().encode
        self._lines = {REQUESTS: 0, SAMPLES: 0}
        try:
            path.mkdir(parents=True, exist_ok=True)
            check_unused(path)
            self._create_files(manifest)
        except OSError as error:
            remedy = "make room and add --resume, or " if error.errno in _DISK_FULL else ""
            problem = f"cannot write to {path}: {error.strerror}; {remedy}change --out"
            raise ClientError(problem) from None
        self.error: OSError | None = None

    def add_record(self, record: Record) -> None:
        if self._append(self._requests, record):
            self._lines[REQUESTS] += 1

    def add_sample(self, sample: Sample) -> None:
        if self._append(self._samples, sample):
            self._lines[SAMPLES] += 1

    def add_file(self, name: str, value: msgspec.Struct) -> None:
        self._replace(name, to_json(value))

    def save_state(self, state: State) -> None:
        self._replace(STATE, self._encode(replace(state, lines=self._lines)))

    def close(self, state: State) -> None:
        with contextlib.suppress(OSError):
            (self.path / _RESERVE).unlink()
        self.save_state(state)
        self._requests.close()
        self._samples.close()

    def _replace(self, name: str, content: bytes) -> None:
        try:
            replace_file(self.path / name, content)
        except OSError as error:
            self.error = self.error or error

    def _create_files(self, manifest: Manifest) -> None:
        """Create the run's files. If any cannot be created, remove the others."""
        with contextlib.ExitStack() as undo:

            def create(name: str, mode: str = "xb", buffering: int = -1) -> IO[bytes]:
                file = (self.path / name).open(mode, buffering)
                undo.callback((self.path / name).unlink)
                return undo.enter_context(file)

            with create(MANIFEST) as file:
                file.write(to_json(manifest))
            with create(_RESERVE, "wb") as file:  # A killed attempt may have left one behind.
                file.write(os.urandom(_RESERVE_BYTES))
            self._requests = create(REQUESTS, buffering=0)
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(self._requests, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._samples = create(SAMPLES, buffering=0)
            replace_file(self.path / STATE, self._encode(State()))
            undo.pop_all()

    def _append(self, file: IO[bytes], value: msgspec.Struct) -> bool:
        """Append one line, and return whether all of it was written."""
        if self.error:
            return False  # Only a file's last line may be incomplete, so write no more.
        line = self._encode(value) + b"\n"
        try:
            while line:
                line = line[file.write(line) :]
        except OSError as error:
            self.error = error
        return not line


class TruncatedFileError(InputError):
    """A file of a run lacks lines that the run wrote."""


class RunFolder:
    def __init__(self, path: Path, state: State | None = None) -> None:
        """Open a run folder. The run that has just written it passes its own `state`."""
        self.path = path
        self.manifest = read_json(path / MANIFEST, Manifest)
        self.state = state or self._read(STATE, State)
        self.manifest.workload.traces = self.state.traces or self.manifest.workload.traces
        if state is None:
            written = self.state.lines or self._line_counts_from_result()
            for name in (REQUESTS, SAMPLES):
                self._check_complete(name, written.get(name))

    def records(self) -> Iterator[list[Record]]:
        """Yield the records in batches. A killed run's unfinished requests come last, cancelled."""
        in_flight = {(r.play, r.request, r.phase): r for r in self.state.in_flight}
        found = 0
        for batch in self.lines(REQUESTS, Record):
            found += len(batch)
            if in_flight:
                for record in batch:
                    in_flight.pop((record.play, record.request, record.phase), None)
            yield batch
        written = (self.state.lines or {}).get(REQUESTS, found)
        if found > written and self.state.status != "running":
            raise InputError(
                f"{self.path / REQUESTS} has {count_of(found, 'line')}, "
                f"but the run wrote {written:,}; "
                "copy the run folder again"
            )
        yield list(in_flight.values())

    def samples(self) -> Iterator[Sample]:
        return chain.from_iterable(self.lines(SAMPLES, Sample))

    def optional(self, name: str, kind: type[Stored]) -> Stored | None:
        """Read a file that only some runs have, or return None if it is absent."""
        return self._read(name, kind) if (self.path / name).exists() else None

    def lines(self, name: str, kind: type[Stored]) -> Iterator[list[Stored]]:
        """Yield a file's decoded lines in batches, skipping an incomplete last line."""
        path = self.path / name
        decoder = msgspec.json.Decoder(kind)
        line_number = 0
        try:
            with path.open("rb") as file:
                while lines := file.readlines(_BATCH_BYTES):
                    batch = []
                    for line in lines:
                        line_number += 1
                        try:
                            batch.append(decoder.decode(line))
                        except (msgspec.DecodeError, UnicodeDecodeError) as error:
                            if line.strip() and line.endswith(b"\n"):
                                problem = f"{error}; repair the line, or copy the file again"
                                raise InputError(f"{path}:{line_number}: {problem}") from None
                    yield batch
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}; copy the whole run folder") from None

    def _line_counts_from_result(self) -> dict[str, int]:
        """Infer the line counts for a folder of the first release, whose state has none."""
        try:
            result = read_json(self.path / RESULT, dict)
            measured = sum(result["requests"][outcome] for outcome in get_args(Outcome))
            records = measured + result["warmup"]["primers"] + result["warmup"]["requests"]
            scrapes = int(result["server_metrics"]["scrapes"])
            return {REQUESTS: records - len(self.state.in_flight), SAMPLES: scrapes}
        except (InputError, LookupError, TypeError, ValueError):  # A damaged result is rebuilt.
            return {}

    def _check_complete(self, name: str, written: int | None) -> None:
        try:
            found, ends_mid_line = _count_lines(self.path / name)
        except OSError:
            return  # The error is reported later, if the file is needed.
        if written is not None and found < written:
            problem = f"it has {found:,} of the {written:,} lines that the run wrote"
        elif written is None and ends_mid_line and self.state.status == "complete":
            problem = "it ends in the middle of a line"
        else:
            return
        raise TruncatedFileError(
            f"{self.path / name} is cut short: {problem}; copy the run folder again"
        )

    def _read(self, name: str, kind: type[Stored]) -> Stored:
        path = self.path / name
        try:
            return upgraded(msgspec.json.decode(path.read_bytes(), type=kind))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}; copy the whole run folder") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{path}: {error}; the file is damaged") from None


def _count_lines(path: Path) -> tuple[int, bool]:
    """Return the number of complete lines, and whether an incomplete one follows them."""
    count = 0
    last = b"{}"
    with path.open("rb", _BATCH_BYTES) as file:
        for line in file:
            if not line.isspace():
                count += 1
                last = line
    try:
        orjson.loads(last)
    except orjson.JSONDecodeError:
        return count - 1, True
    return count, False
