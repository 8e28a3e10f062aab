"""The run folder, which is the truth: every summary can be rebuilt from it, with no server."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeVar, get_args

import msgspec
import orjson
from msgspec.structs import replace

from treeplay.errors import ClientError, InputError
from treeplay.store.evidence import GPUS, LAUNCH, SERVER_LOG
from treeplay.store.manifest import SCHEMA_VERSION, Manifest
from treeplay.store.pages import PAGES
from treeplay.store.record import Outcome, Record
from treeplay.store.sample import Sample
from treeplay.store.state import State
from treeplay.store.upgrade import upgraded
from treeplay.values import well_formed

MANIFEST = "run.json"
STATE = "state.json"
REQUESTS = "requests.jsonl"
SAMPLES = "server.jsonl"
RESULT = "result.json"
REPORT = "report.html"
CALIBRATION = "calibration.json"
_OF_SOME_RUNS = (PAGES, CALIBRATION, GPUS, SERVER_LOG, LAUNCH)
RUN_FILES = (MANIFEST, STATE, REQUESTS, SAMPLES, RESULT, REPORT, *_OF_SOME_RUNS)
SWEEP, SWEEP_CSV = "sweep.json", "sweep.csv"  # in a folder of runs, beside its own report

# Held from the start and given up at the end, so that a full disk still has room for the result.
_RESERVE = ".reserve"
_RESERVE_BYTES = 1 << 19
_BATCH_BYTES = 1 << 21
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

Stored = TypeVar("Stored")


def replace_file(path: Path, content: bytes | Iterable[bytes]) -> None:
    """A reader sees the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def to_json(value: object) -> bytes:
    """Strict JSON: NaN and infinity are written as null."""
    try:
        compact = msgspec.json.encode(value, enc_hook=_plain_number)
    except UnicodeEncodeError:  # a path that is not UTF-8
        compact = msgspec.json.encode(_spelled(msgspec.to_builtins(value, enc_hook=_plain_number)))
    return msgspec.json.format(compact) + b"\n"


def _plain_number(of_numpy: Any) -> object:
    return of_numpy.item()


def _spelled(value: object) -> object:
    if isinstance(value, dict):
        return {_spelled(key): _spelled(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_spelled, value))
    return well_formed(value) if isinstance(value, str) else value


def read_json(path: Path, kind: type[Stored], remedy: str = "give the folder of a run") -> Stored:
    try:
        value = orjson.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; {remedy}") from None
    except orjson.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: {error.msg}; the file is damaged") from None
    version = value.get("schema_version") if isinstance(value, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by treeplay; {remedy}")
    if version > SCHEMA_VERSION:
        raise InputError(f"{path} has format version {version}; upgrade treeplay to read it")
    try:
        return upgraded(msgspec.convert(value, kind))
    except msgspec.ValidationError as error:
        remedy = "give the folder of a run, or rebuild it with treeplay report"
        name = kind.__name__.lower()
        raise InputError(f"{path} is not the {name} of a run ({error}); {remedy}") from None


def check_unused(path: Path) -> None:
    if any((path / name).exists() for name in RUN_FILES):
        raise InputError(f"{path} already holds a run; choose another --out")


def is_stillborn(path: Path) -> bool:
    """A kill or a full disk came while the folder was being made, so nothing was sent."""
    try:
        names = {file.name for file in path.iterdir() if file.is_file() and file.stat().st_size}
    except OSError:
        return False
    return (path / MANIFEST).exists() and names.isdisjoint((STATE, REQUESTS, RESULT))


def is_being_written(path: Path, name: str = REQUESTS) -> bool:
    try:
        with (path / name).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class FolderWriter:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self._encode = msgspec.json.Encoder().encode
        self._lines = {REQUESTS: 0, SAMPLES: 0}
        try:
            path.mkdir(parents=True, exist_ok=True)
            check_unused(path)
            self._create_files(manifest)
        except OSError as error:
            remedy = "make room and add --resume, or " if error.errno in _NO_ROOM else ""
            problem = f"cannot write to {path}: {error.strerror}; {remedy}change --out"
            raise ClientError(problem) from None
        self.error: OSError | None = None

    def add_record(self, record: Record) -> None:
        self._lines[REQUESTS] += self._append(self._requests, record)

    def add_sample(self, sample: Sample) -> None:
        self._lines[SAMPLES] += self._append(self._samples, sample)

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
        """All of them, or none."""
        with contextlib.ExitStack() as undo:

            def create(name: str, mode: str = "xb", buffering: int = -1) -> IO[bytes]:
                file = (self.path / name).open(mode, buffering)
                undo.callback((self.path / name).unlink)
                return undo.enter_context(file)

            with create(MANIFEST) as file:
                file.write(to_json(manifest))
            with create(_RESERVE, "wb") as file:  # a killed attempt has left its own
                file.write(os.urandom(_RESERVE_BYTES))
            self._requests = create(REQUESTS, buffering=0)
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(self._requests, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._samples = create(SAMPLES, buffering=0)
            replace_file(self.path / STATE, self._encode(State()))
            undo.pop_all()

    def _append(self, file: IO[bytes], value: msgspec.Struct) -> bool:
        """Whether the line was written whole."""
        if self.error:
            return False  # only the last line of a file may be torn
        line = self._encode(value) + b"\n"
        try:
            while line:
                line = line[file.write(line) :]
        except OSError as error:
            self.error = error
        return not line


class CutShort(InputError):
    """A file of a run lacks lines that the run wrote."""


class RunFolder:
    def __init__(self, path: Path, state: State | None = None) -> None:
        """`state` is given by the run that has just written the folder."""
        self.path = path
        self.manifest = read_json(path / MANIFEST, Manifest)
        self.state = state or self._read(STATE, State)
        self.manifest.workload.traces = self.state.traces or self.manifest.workload.traces
        if state is None:
            written = self.state.lines or self._lines_by_result()
            for name in (REQUESTS, SAMPLES):
                self._check_whole(name, written.get(name))

    def records(self) -> Iterator[list[Record]]:
        """In batches. A killed run's requests in flight come last, as cancelled."""
        in_flight = {(r.play, r.request, r.phase): r for r in self.state.in_flight}
        found = 0
        for batch in self.lines(REQUESTS, Record):
            found += len(batch)
            for record in batch if in_flight else ():
                in_flight.pop((record.play, record.request, record.phase), None)
            yield batch
        written = (self.state.lines or {}).get(REQUESTS, found)
        if found > written and self.state.status != "running":
            raise InputError(
                f"{self.path / REQUESTS} has {found:,} lines, and the run wrote {written:,}; "
                "copy the run folder again"
            )
        yield list(in_flight.values())

    def samples(self) -> Iterator[Sample]:
        return chain.from_iterable(self.lines(SAMPLES, Sample))

    def optional(self, name: str, kind: type[Stored]) -> Stored | None:
        """A file that only some runs have."""
        return self._read(name, kind) if (self.path / name).exists() else None

    def lines(self, name: str, kind: type[Stored]) -> Iterator[list[Stored]]:
        """In batches, without a last line that was torn."""
        path, decoder, line_number = self.path / name, msgspec.json.Decoder(kind), 0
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

    def _lines_by_result(self) -> dict[str, int]:
        """For a folder of the first release, whose state has no counts."""
        try:
            result = read_json(self.path / RESULT, dict)
            measured = sum(result["requests"][outcome] for outcome in get_args(Outcome))
            records = measured + result["warmup"]["primers"] + result["warmup"]["requests"]
            scrapes = int(result["server_metrics"]["scrapes"])
            return {REQUESTS: records - len(self.state.in_flight), SAMPLES: scrapes}
        except (InputError, LookupError, TypeError, ValueError):  # a damaged one is rebuilt
            return {}

    def _check_whole(self, name: str, written: int | None) -> None:
        try:
            found, is_torn = _count_lines(self.path / name)
        except OSError:
            return  # it is named if it is needed
        if written is not None and found < written:
            lack = f"it has {found:,} of the {written:,} lines that the run wrote"
        elif written is None and is_torn and self.state.status == "complete":
            lack = "it ends in the middle of a line"
        else:
            return
        raise CutShort(f"{self.path / name} is cut short: {lack}; copy the run folder again")

    def _read(self, name: str, kind: type[Stored]) -> Stored:
        path = self.path / name
        try:
            return upgraded(msgspec.json.decode(path.read_bytes(), type=kind))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}; copy the whole run folder") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{path}: {error}; the file is damaged") from None


def _count_lines(path: Path) -> tuple[int, bool]:
    """The whole ones, and whether a torn one follows."""
    count, last = 0, b"{}"
    with path.open("rb", _BATCH_BYTES) as file:
        for line in file:
            if not line.isspace():
                count, last = count + 1, line
    try:
        orjson.loads(last)
    except orjson.JSONDecodeError:
        return count - 1, True
    return count, False
