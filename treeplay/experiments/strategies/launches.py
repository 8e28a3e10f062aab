"""Keep track of the server launches of an experiment, and build the shared parts of its answer.

The procedures of `ab` and `bisect` are written as if they launched servers themselves. In fact a
procedure is run from its beginning whenever the next run must be chosen. A `LaunchHistory` hands it
the finished runs in order, and raises `LaunchNeeded` at the first one that does not exist yet. A
resumed experiment and a rebuilt report therefore take the same path as the original did.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treeplay.experiments.options import Combination, Load
from treeplay.experiments.strategies.next_run import folder_name, launch_number
from treeplay.experiments.strategies.timing import time_text, wall_time_s
from treeplay.metrics.run import Run
from treeplay.reports.experiment_tables import finish_lead
from treeplay.store.comparison import Remark, Thresholds, Topic
from treeplay.store.experiment import Experiment, LaunchSummary
from treeplay.store.manifest import SCHEMA_VERSION
from treeplay.values import count_of
from treeplay.verdict.metrics import Metric
from treeplay.verdict.sequential import Launches
from treeplay.verdict.usable import usable_runs

_MAX_INCONCLUSIVE_IN_A_ROW = 3
# A build counts as broken after this many failures in a row. Fewer would often be chance.
_FAILURES_UNTIL_BROKEN = 3


class ProcedureStopped(Exception):
    """The procedure cannot go on with the runs that exist."""


@dataclass
class LaunchNeeded(ProcedureStopped):
    """The procedure needs one more launch of this value."""

    value: str
    purpose: str


class LaunchHistory:
    """A launch history hands each finished run to the procedure once."""

    def __init__(self, varied_name: str, done: Sequence[Run], thresholds: Thresholds) -> None:
        self.varied_name = varied_name
        self._done = done
        self._thresholds = thresholds
        self._purposes: dict[Run, str] = {}  # the runs handed out so far, and what each was for

    @property
    def used_launches(self) -> Launches:
        """Return only the runs handed out so far, so a later run never changes a past decision."""
        used = [run for run in self._done if run in self._purposes]
        return Launches(usable_runs(used), self._thresholds)

    def take(self, value: str, purpose: str) -> Run:
        """Return the next unused run of this value, or raise LaunchNeeded if there is none.

        An inconclusive run, such as a client-limited one, is skipped and so is made again.
        """
        inconclusive = 0
        for run in self._done:
            if run in self._purposes or run.result.settings.vary.get(self.varied_name) != value:
                continue
            self._purposes[run] = purpose
            if not run.why_uninformative:
                return run
            inconclusive += 1
            if inconclusive == _MAX_INCONCLUSIVE_IN_A_ROW:
                raise ProcedureStopped(
                    f"{inconclusive} runs in a row were inconclusive: {run.why_uninformative}"
                )
        raise LaunchNeeded(value, purpose)

    def rows(self, top: Path, metric: Metric | None) -> list[LaunchSummary]:
        """Return a row for each launch, with its change in the metric from the first launch."""
        changes = (
            Launches(usable_runs(self._done), self._thresholds).changes(metric) if metric else {}
        )
        rows = []
        for run in self._done:
            row = launch_row(top, run, self._purposes.get(run, "not used"))
            row.change = changes.get(run)
            rows.append(row)
        return rows


@dataclass
class Arm:
    """An arm is one value of --vary, with the valid and the failed runs of its launches."""

    value: str
    history: LaunchHistory
    runs: list[Run] = field(default_factory=list)
    failures: list[Run] = field(default_factory=list)
    failures_in_a_row: int = 0

    @property
    def title(self) -> str:
        return f"{self.history.varied_name}={self.value or 'none'}"

    @property
    def is_broken(self) -> bool:
        return self.failures_in_a_row >= _FAILURES_UNTIL_BROKEN

    @property
    def failed_and_launched(self) -> tuple[int, int]:
        return len(self.failures), len(self.failures) + len(self.runs)

    @property
    def failure_remark(self) -> Remark:
        last = self.failures[-1]
        failures, launches = self.failed_and_launched
        facts = {"name": self.title, "failures": failures, "launches": launches}
        facts["reason"] = last.result.invalid_reasons[0]
        return Remark(Topic.LAUNCHES_FAILED, facts, last.reason_code)

    def launch(self, purpose: str) -> bool:
        """Launch this value once more, and return whether its run was valid."""
        run = self.history.take(self.value, purpose)
        if run.valid:
            self.runs.append(run)
            self.failures_in_a_row = 0
        else:
            self.failures.append(run)
            self.failures_in_a_row += 1
        return run.valid

    def launch_until(self, valid_runs: int, purpose: str) -> None:
        """Launch until the arm has this many valid runs, or is broken."""
        while len(self.runs) < valid_runs and not self.is_broken:
            self.launch(purpose)


def run_until_stopped(procedure: Callable[[], None]) -> ProcedureStopped | None:
    """Run the procedure, and return what stopped it, or None if it finished."""
    try:
        procedure()
    except ProcedureStopped as stop:
        return stop
    return None


def next_folder_name(
    done: Sequence[Run], combination: Combination, load: Load | None = None
) -> str:
    number = max((launch_number(run.path) for run in done), default=0) + 1
    return f"{number:03}_{folder_name(combination, load.name if load else '')}"


def launch_row(top: Path, run: Run, purpose: str) -> LaunchSummary:
    settings = run.result.settings
    return LaunchSummary(
        path=str(run.path.relative_to(top)),
        labels=settings.vary,
        conc=settings.conc,
        rate=settings.rate,
        purpose=purpose,
        status=run.status,
        valid=run.valid and not run.why_uninformative,
        reason_code=run.reason_code,
        reason=run.why_uninformative or run.reason,
        seconds=wall_time_s(run),
    )


def common_fields(top: Path, done: Sequence[Run], plan: object) -> dict[str, Any]:
    """Return the fields that the answer of every experiment has."""
    return {
        "schema_version": SCHEMA_VERSION,
        "lead": [],
        "simulated": any(run.result.simulated for run in done),
        "folder": str(top),
        "seconds": sum(map(wall_time_s, done)),
        "plan": plan,
    }


def cost_text(done: Sequence[Run]) -> str:
    return f"{count_of(len(done), 'launch')} in {time_text(sum(map(wall_time_s, done)))}"


def set_lead(answer: Experiment, lines: list[str], stop: ProcedureStopped | None = None) -> None:
    """Set the answer's opening lines, and name any obstacle that more launches would not remove."""
    obstacle = None if stop is None or isinstance(stop, LaunchNeeded) else str(stop)
    answer.lead = finish_lead(answer, lines, obstacle)
