"""The highest concurrency that meets `--slo`, by halving the range on a log scale."""

import math
from typing import Self

from msgspec import Struct

from treeplay.errors import InputError
from treeplay.experiments.options import Load, Options
from treeplay.experiments.pace import Pace
from treeplay.experiments.strategies.next_run import NextRun
from treeplay.metrics.run import Run
from treeplay.metrics.sweep import SearchAnswer, Sweep

_CLOSE_ENOUGH = 1.05  # finer than this, the noise between runs decides
_MET_BEFORE_TRYING_TOP = 3


class Search(Struct, tag_field="kind", tag="search"):
    low: int
    high: int

    @classmethod
    def wanted_by(cls, options: Options) -> Self | None:
        if not options.controls.search:
            return None
        concs = [load.conc or 1 for load in options.loads]
        if len(set(concs)) > 2:
            raise InputError("--search takes --conc LOW,HIGH, or one upper bound")
        return cls(min(concs) if concs[1:] else 1, max(concs))

    def next_run(self, options: Options, done: list[Run], pace: Pace) -> NextRun | None:
        load = Load(next_conc(self.low, self.high, _verdicts(done)))
        return NextRun(load.name, load) if load.conc and not any(map(_why_silent, done)) else None

    def conclude(self, sweep: Sweep) -> None:
        met = _verdicts(sweep.runs)
        good, bad = _bracket(met)
        left = next_conc(self.low, self.high, met)
        is_finished = left is None
        if not met:
            text = "no concurrency has been judged"
        elif good is None:
            text = f"no concurrency tried meets the SLO{f', down to {bad}' if bad else ''}"
        elif bad is None:
            text = f"conc {good}, the highest {'tried' if is_finished else 'judged'}, meets the SLO"
        else:
            text = f"conc {good} meets the SLO, and {bad} does not"
        text += "" if is_finished else "; the search is not finished"
        for run in sweep.runs:
            if run.result.settings.conc == left and (why := _why_silent(run)):
                text += f": at conc {left}, {why}; --resume runs that point again"
        sweep.finding = SearchAnswer(text, good, bad, is_finished)
        sweep.valid = is_finished and good is not None  # it goes past the limit on purpose


def next_conc(low: int, high: int, met: dict[int, bool]) -> int | None:
    """None once the answer is known."""
    good, bad = _bracket(met)
    if bad is None and good is not None and len(met) >= _MET_BEFORE_TRYING_TOP:
        return high if good < high else None
    first, last = max((good or 0) + 1, low), min((bad or high + 1) - 1, high)
    if first > last or (good and bad and bad <= good * _CLOSE_ENOUGH):
        return None
    return round(math.sqrt(first * last))


def _verdicts(runs: list[Run]) -> dict[int, bool]:
    """A run that the server made invalid misses."""
    return {
        conc: bool(run.valid and run.result.slo and run.result.slo.met)
        for run in runs
        if (conc := run.result.settings.conc) and not _why_silent(run)
    }


def _why_silent(run: Run) -> str | None:
    """Why it neither meets the SLO nor misses it."""
    return run.inconclusive if run.has_begun else run.reason


def _bracket(met: dict[int, bool]) -> tuple[int | None, int | None]:
    bad = min((conc for conc in met if not met[conc]), default=None)
    return max((conc for conc in met if met[conc] and conc < (bad or math.inf)), default=None), bad
