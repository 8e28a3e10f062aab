"""The starts of an experiment, dealt out to a procedure that is written as if it made them.

The procedure is run from its top whenever the next run is to be chosen. It is dealt the runs that
are there, and stops at the first that is not. So a resumed experiment and a rebuilt report take the
same path as the first time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treeplay.experiments.options import Load
from treeplay.experiments.pace import seconds_of, time_text
from treeplay.experiments.serving import Combination
from treeplay.experiments.strategies.next_run import name_of
from treeplay.metrics.run import Run
from treeplay.reports.experiment import framed_lead
from treeplay.store.comparison import Remark, Thresholds, Topic
from treeplay.store.experiment import Experiment, ServerStart
from treeplay.store.manifest import SCHEMA_VERSION
from treeplay.verdict.metrics import Metric
from treeplay.verdict.sequential import Launches
from treeplay.verdict.usable import usable

_MOST_SPOILT = 3
_BROKEN_AFTER = 3  # failures in a row; fewer would often be chance


class Halt(Exception):
    """The procedure can go no further with the runs that there are."""


@dataclass
class StartWanted(Halt):
    value: str
    purpose: str


class Dealer:
    def __init__(self, name: str, done: Sequence[Run], limits: Thresholds) -> None:
        self.name, self.limits = name, limits
        self.purposes: dict[Run, str] = {}
        self._done = done

    @property
    def launches(self) -> Launches:
        """Return those dealt so far, so that a later run never changes an earlier decision."""
        return Launches(usable([run for run in self._done if run in self.purposes]), self.limits)

    def take(self, value: str, purpose: str) -> Run:
        """A run that the client spoilt says nothing of the server, and is made again."""
        spoilt = 0
        for run in self._done:
            if run not in self.purposes and run.result.settings.vary.get(self.name) == value:
                self.purposes[run] = purpose
                if not run.inconclusive:
                    return run
                if (spoilt := spoilt + 1) == _MOST_SPOILT:
                    raise Halt(f"{spoilt} runs in a row were spoilt: {run.inconclusive}")
        raise StartWanted(value, purpose)

    def rows(self, top: Path, metric: Metric | None) -> list[ServerStart]:
        rows = [row_of(top, run, self.purposes.get(run, "not used")) for run in self._done]
        changes = Launches(usable(self._done), self.limits).changes(metric) if metric else {}
        for row, run in zip(rows, self._done, strict=True):
            row.change = changes.get(run)
        return rows


@dataclass
class Arm:
    """One value, and what became of its starts."""

    value: str
    dealer: Dealer
    runs: list[Run] = field(default_factory=list)
    failures: list[Run] = field(default_factory=list)
    failures_in_a_row: int = 0

    @property
    def title(self) -> str:
        return f"{self.dealer.name}={self.value or 'none'}"

    @property
    def is_broken(self) -> bool:
        return self.failures_in_a_row >= _BROKEN_AFTER

    @property
    def failed_and_launched(self) -> tuple[int, int]:
        return len(self.failures), len(self.failures) + len(self.runs)

    @property
    def failure(self) -> Remark:
        last, (failures, launches) = self.failures[-1], self.failed_and_launched
        facts = {"name": self.title, "failures": failures, "launches": launches}
        facts["reason"] = last.result.invalid_reasons[0]
        return Remark(Topic.LAUNCHES_FAILED, facts, last.reason_code)

    def start(self, purpose: str) -> bool:
        run = self.dealer.take(self.value, purpose)
        (self.runs if run.valid else self.failures).append(run)
        self.failures_in_a_row = 0 if run.valid else self.failures_in_a_row + 1
        return run.valid

    def reach(self, runs: int, purpose: str) -> None:
        while len(self.runs) < runs and not self.is_broken:
            self.start(purpose)


def halt_of(procedure: Callable[[], None]) -> Halt | None:
    """None if it came to its end."""
    try:
        procedure()
    except Halt as halt:
        return halt
    return None


def numbered(done: Sequence[Run], values: Combination, load: Load | None = None) -> str:
    number = max(map(number_of, (run.path for run in done)), default=0) + 1
    return f"{number:03}_{name_of(values, load.name if load else '')}"


def number_of(folder: Path) -> int:
    digits = folder.name.partition("_")[0]
    return int(digits) if digits.isascii() and digits.isdigit() else 0


def row_of(top: Path, run: Run, purpose: str) -> ServerStart:
    settings = run.result.settings
    return ServerStart(
        path=str(run.path.relative_to(top)),
        labels=settings.vary,
        conc=settings.conc,
        rate=settings.rate,
        purpose=purpose,
        status=run.status,
        valid=run.valid and not run.inconclusive,
        reason_code=run.reason_code,
        reason=run.inconclusive or run.reason,
        seconds=seconds_of(run),
    )


def envelope(top: Path, done: Sequence[Run], plan: object) -> dict[str, Any]:
    """Return what every experiment's answer has."""
    return {
        "schema_version": SCHEMA_VERSION,
        "lead": [],
        "simulated": any(run.result.simulated for run in done),
        "folder": str(top),
        "seconds": sum(map(seconds_of, done)),
        "plan": plan,
    }


def cost_text(done: Sequence[Run]) -> str:
    return f"{len(done)} start{'s' * (len(done) != 1)} in {time_text(sum(map(seconds_of, done)))}"


def set_lead(found: Experiment, lines: list[str], halt: Halt | None = None) -> None:
    found.lead = framed_lead(
        found, lines, None if isinstance(halt, StartWanted | None) else str(halt)
    )
