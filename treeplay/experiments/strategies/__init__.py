"""A strategy chooses the next run from the runs so far. To add one, list its class here."""

import functools
import operator
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol, Self

import msgspec

from treeplay.experiments.options import Options
from treeplay.experiments.strategies.listed import Listed
from treeplay.experiments.strategies.next_run import NextRun
from treeplay.experiments.strategies.ramp import Ramp
from treeplay.experiments.strategies.rows import Rows
from treeplay.experiments.strategies.search import Search
from treeplay.experiments.strategies.timing import TimeBudget
from treeplay.metrics.run import Run, never_started_folders
from treeplay.metrics.sweep import Sweep
from treeplay.store.codes import Code, Notice
from treeplay.store.experiment import Experiment, experiment_file
from treeplay.store.folder import SWEEP, read_json


class Strategy(Protocol):
    """A strategy is a struct tagged by `kind`. It is saved as `plan` in its folder's JSON."""

    @classmethod
    def from_options(cls, options: Options) -> Self | None:
        """Return the strategy if the options select it, or else None.

        Raise InputError if they select it but do not suit it.
        """

    def next_run(self, options: Options, done: list[Run], budget: TimeBudget) -> NextRun | None:
        """Return the run to make next, or None if there is none."""


class SweepStrategy(Strategy, Protocol):
    def conclude(self, sweep: Sweep) -> None:
        """Set the sweep's finding, and whether it is valid."""


class ExperimentStrategy(Strategy, Protocol):
    def may_resume(self, earlier: object) -> bool:
        """Return whether this experiment can use the launches of an earlier, saved one."""

    def answer(self, top: Path, done: list[Run], is_final: bool = True) -> Experiment:
        """Return the answer so far. Attribution is slow, so only the final answer has it."""


# The first strategy that the options select is used. `Listed` accepts any options.
STRATEGIES: list[type[SweepStrategy]] = [Search, Ramp, Rows, Listed]


def _experiments() -> dict[str, type[ExperimentStrategy]]:
    # These load the verdict package, which a plain run does not need.
    from treeplay.experiments.strategies.ab import Ab
    from treeplay.experiments.strategies.bisect import Bisect
    from treeplay.experiments.strategies.tune import Tune

    return {"ab": Ab, "bisect": Bisect, "tune": Tune}


def choose(options: Options) -> SweepStrategy:
    return next(filter(None, (kind.from_options(options) for kind in STRATEGIES)))


def choose_experiment(options: Options) -> ExperimentStrategy:
    strategy = _experiments()[options.experiment].from_options(options)
    assert strategy
    return strategy


def saved_sweep(top: Path) -> SweepStrategy | None:
    return _read_plan(top / SWEEP, STRATEGIES) if (top / SWEEP).exists() else None


def saved_experiment(top: Path) -> ExperimentStrategy | None:
    file = experiment_file(top)
    return _read_plan(file, _experiments().values()) if file else None


def _read_plan(file: Path, kinds: Iterable[type]) -> Any:
    """Read only the `plan` key of the file, as whichever strategy its tag names."""
    plan_type = functools.reduce(operator.or_, kinds, type(None))
    holder: Any = msgspec.defstruct(file.stem.title(), [("plan", plan_type, None)])
    return read_json(file, holder).plan


def assemble(top: Path, runs: list[Run], strategy: SweepStrategy | None) -> Sweep:
    """Combine the runs into a sweep. The strategy is None for runs that were made separately."""
    sweep = Sweep(top, runs, strategy)
    if strategy:
        strategy.conclude(sweep)
    elif names := [str(folder.relative_to(top)) for folder in never_started_folders(top)]:
        sweep.warn(
            Notice(Code.POINTS_NOT_RUN, f"never started: {', '.join(names)}; --resume runs them")
        )
        sweep.valid = False
    return sweep
