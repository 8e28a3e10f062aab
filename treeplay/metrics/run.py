"""This module loads runs: a single run, a sweep, or any tree of run folders."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treeplay.errors import InputError
from treeplay.metrics.naming import configurations
from treeplay.metrics.summary import summarize
from treeplay.metrics.table import Table
from treeplay.replay.provenance import redact_stored_result
from treeplay.store.codes import CLIENT_FAULT_CODES, Code, Notice
from treeplay.store.folder import MANIFEST, RESULT, STATE, RunFolder, is_half_created, read_json
from treeplay.store.record import Record
from treeplay.store.result import Result
from treeplay.wire.reply import CLIENT_ERROR, WORKER_DIED

# A number that may be unknown is a float, so that it can be NaN.
_COLUMN_TYPES: dict[object, type] = {int: np.int64, bool: np.bool_, int | None: np.float64}
_CLIENT_FAILURES = (CLIENT_ERROR, WORKER_DIED)
_NEGLIGIBLE_FAILURE_SHARE = 0.01


@dataclass(repr=False, eq=False)
class Run:
    """A run is a result together with the folder that it came from."""

    path: Path  # the run folder, or a result file with a custom name
    result: Result
    config: str = ""  # what distinguishes it from the runs loaded with it, as "k=v, k=v"
    # A comparison sets this on a newer run if another run `has_only_text_times`.
    was_switched_to_text_times: bool = False

    def __post_init__(self) -> None:
        self._absolute = self.path.absolute()  # A notebook may change its working directory.

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.result.status}, {'valid' if self.valid else 'invalid'}>"

    def __fspath__(self) -> str:
        return str(self._absolute)

    @property
    def reached_server(self) -> bool:
        """Return whether the server came up, so that the run could begin."""
        return self.result.workload.fingerprint is not None

    @property
    def valid(self) -> bool:
        return self.result.valid

    @property
    def status(self) -> str:
        return self.result.status if self.reached_server else "failed"

    @property
    def reason(self) -> str | None:
        """Return why the run is invalid, or None if it is valid."""
        reasons = self.result.invalid_reasons
        if not self.reached_server:
            reasons = reasons[:1]  # The others only follow from the first.
        return "; ".join(reasons) or None

    @property
    def has_missed(self) -> bool:
        """Return whether the run is invalid or missed its SLO."""
        return not self.valid or bool(self.result.slo and self.result.slo.met is False)

    @property
    def has_wrong_output(self) -> bool:
        """Return whether --check-answers or --after found a fault, which no overload excuses."""
        return bool({Code.WRONG_ANSWERS, Code.AFTER_FAILED} & {*self.result.invalid_reason_codes})

    @property
    def has_only_text_times(self) -> bool:
        """Return whether the run timed only chunks of text, as the first release did."""
        return self.result.by_text is None and bool(self.result.e2e_ms.count)

    @property
    def stopped_by(self) -> str | None:
        """Return "interrupted" or "killed" if the run was stopped from outside.

        Its figures may still be valid, but they cover only part of the window.
        """
        result = self.result
        if result.status == "interrupted":
            return "interrupted"
        return "killed" if Code.KILLED in result.warning_codes else None

    @property
    def why_uninformative(self) -> str | None:
        """Return why the run does not show whether the server can take its load, if so."""
        return self._uninformative_notice.text if self._uninformative_notice else None

    @property
    def reason_code(self) -> Code | None:
        """Return the code of `why_uninformative`, or else that of the first invalid reason."""
        first = self._uninformative_notice or next(iter(self.result.problems), None)
        return first.code if first else None

    @property
    def _uninformative_notice(self) -> Notice | None:
        result = self.result
        if self.stopped_by:
            code = Code.INTERRUPTED if result.status == "interrupted" else Code.KILLED
            return Notice(code, f"the run was {self.stopped_by}")
        for problem in result.problems:
            if problem.code in CLIENT_FAULT_CODES:
                return problem
        for group in result.failures:
            is_many = group.count > _NEGLIGIBLE_FAILURE_SHARE * result.requests.total
            if group.cause in _CLIENT_FAILURES and (self.has_missed or is_many):
                return Notice(
                    Code.CLIENT_FAILED,
                    f"{group.count} of the requests failed in the client: {group.message}",
                )
        return None

    def requests(self) -> dict[str, NDArray[Any]]:
        """Return columns for `pandas.DataFrame`, with a row for each request of any phase.

        The columns are the keys of requests.jsonl, plus `ttft_ms`, `tpot_ms` and `e2e_ms`. Those
        three are NaN for a request that the result's figure leaves out.
        """
        folder = RunFolder(self._absolute)
        records = list(chain.from_iterable(folder.records()))
        table = Table(folder)
        columns: dict[str, NDArray[Any]] = {
            name: np.fromiter(map(attrgetter(name), records), _COLUMN_TYPES.get(kind, object))
            for name, kind in Record.__annotations__.items()
        }
        latencies = {"ttft_ms": table.ttft_ms, "tpot_ms": table.tpot_ms, "e2e_ms": table.e2e_ms}
        return columns | {name: column() for name, column in latencies.items()}


def load_run(path: Path) -> Run:
    """Load a run. If it has no result, as after a kill, summarize what it had saved."""
    file = path if path.is_file() else path / RESULT
    if file.exists():
        result = read_json(file, Result)
        redact_stored_result(result)
        return Run(path, result)
    folder = RunFolder(path)
    return Run(path, summarize(folder, Table(folder)))


def load_runs(path: Path) -> list[Run]:
    """Load all runs under a path, sorted by configuration and then load. Repeats stay separate."""
    if path.is_file():
        runs = [load_run(path.parent if path.name in (RESULT, MANIFEST) else path)]
    else:
        runs = [load_run(folder) for folder in run_folders(path)]
    if not runs and (folder := next(never_started_folders(path), None)):
        raise InputError(
            f"{folder} has no {STATE} and no records; copy the whole run folder, "
            "or if the run never began, give its command again with --resume"
        )
    if not runs:
        problem = "holds no run" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}; give the folder of a run, or a folder of runs")
    for run, config in zip(runs, configurations([run.result for run in runs]), strict=True):
        run.config = config

    def sort_key(run: Run) -> tuple[str, float, int, Path]:
        return run.config, run.result.settings.rate or 0, run.result.settings.conc or 0, run.path

    return sorted(runs, key=sort_key)


def run_folders(top: Path) -> Iterator[Path]:
    return (folder for folder in _all_run_folders(top) if not is_half_created(folder))


def never_started_folders(top: Path) -> Iterator[Path]:
    return filter(is_half_created, _all_run_folders(top))


def _all_run_folders(top: Path) -> Iterator[Path]:
    """Yield each run folder once. Skip hidden folders, where `--resume` keeps old attempts."""
    seen = set()
    for folder, subfolders, files in os.walk(top, followlinks=True):
        real_path = os.path.realpath(folder)
        is_new = real_path not in seen
        seen.add(real_path)
        is_run = RESULT in files or MANIFEST in files
        if is_run and is_new:
            yield Path(folder)
        if is_new and not is_run:
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        else:
            subfolders.clear()
