"""Given the runs so far, the next one. To add a strategy, write a file and list it here."""

import functools
import operator
from pathlib import Path
from typing import Any, Protocol, Self

import msgspec

from treeplay.experiments.options import Load, Options
from treeplay.experiments.strategies.listed import Listed
from treeplay.experiments.strategies.ramp import Ramp
from treeplay.experiments.strategies.search import Search
from treeplay.metrics.run import Run, stillborn_folders
from treeplay.metrics.sweep import Sweep
from treeplay.store.folder import SWEEP, read_json


class Strategy(Protocol):
    """A struct, tagged by `kind`, which is saved as the `plan` of sweep.json."""

    @classmethod
    def wanted_by(cls, options: Options) -> Self | None:
        """Raises InputError if it is wanted with options that do not suit it."""

    def next_point(self, loads: list[Load], done: list[Run]) -> tuple[str, Load] | None:
        """The name of its folder, and its load."""

    def conclude(self, sweep: Sweep) -> None:
        """Add the finding, and say whether the sweep is valid."""


# The first that is wanted is used.
STRATEGIES: list[type[Strategy]] = [Search, Ramp, Listed]


def choose(options: Options) -> Strategy:
    return next(filter(None, (kind.wanted_by(options) for kind in STRATEGIES)))


def saved_in(top: Path) -> Strategy | None:
    plan = functools.reduce(operator.or_, STRATEGIES, type(None))
    file: Any = msgspec.defstruct("Sweep", [("plan", plan, None)])
    return read_json(top / SWEEP, file).plan if (top / SWEEP).exists() else None


def assemble(top: Path, runs: list[Run], strategy: Strategy | None) -> Sweep:
    sweep = Sweep(top, runs, strategy)
    if strategy:
        strategy.conclude(sweep)
    elif names := [str(folder.relative_to(top)) for folder in stillborn_folders(top)]:
        sweep.warnings.append(f"never began: {', '.join(names)}; --resume runs them")
        sweep.valid = False
    return sweep
