"""--search finds the highest concurrency that meets --slo, by halving the range on a log scale.

It assumes that more load never improves a latency. From 1 to 1024, it takes at most 9 runs. A run
that the server made invalid counts as a miss. An inconclusive run ends the search unfinished.
"""

import math
from typing import Self

from msgspec import Struct

from treeplay.errors import InputError
from treeplay.experiments.options import Load, Options
from treeplay.experiments.strategies.next_run import NextRun
from treeplay.experiments.strategies.timing import TimeBudget
from treeplay.metrics.run import Run
from treeplay.metrics.sweep import SearchAnswer, Sweep

_RESOLUTION = 1.05  # Between concurrencies closer than this ratio, noise would decide.
_PASSES_BEFORE_TRYING_TOP = 3


class Search(Struct, tag_field="kind", tag="search"):
    low: int
    high: int

    @classmethod
    def from_options(cls, options: Options) -> Self | None:
        if not options.controls.search:
            return None
        concs = [load.conc or 1 for load in options.loads]
        if len(set(concs)) > 2:
            raise InputError("--search takes --conc LOW,HIGH, or one upper bound")
        return cls(min(concs) if len(concs) > 1 else 1, max(concs))

    def next_run(self, options: Options, done: list[Run], budget: TimeBudget) -> NextRun | None:
        load = Load(next_conc(self.low, self.high, _slo_met_by_conc(done)))
        if not load.conc or any(map(_why_uninformative, done)):
            return None
        return NextRun(load.name, load)

    def conclude(self, sweep: Sweep) -> None:
        slo_met = _slo_met_by_conc(sweep.runs)
        good, bad = _bracket(slo_met)
        pending_conc = next_conc(self.low, self.high, slo_met)
        is_finished = pending_conc is None
        if not slo_met:
            text = "no concurrency has been judged"
        elif good is None:
            text = f"no concurrency tried meets the SLO, down to {bad}"
        elif bad is None:
            text = f"conc {good}, the highest {'tried' if is_finished else 'judged'}, meets the SLO"
        else:
            text = f"conc {good} meets the SLO, and {bad} does not"
        if not is_finished:
            text += "; the search is not finished"
        for run in sweep.runs:
            if run.result.settings.conc == pending_conc and (reason := _why_uninformative(run)):
                text += f": at conc {pending_conc}, {reason}; --resume runs that point again"
        sweep.finding = SearchAnswer(text, good, bad, is_finished)
        # A search overloads the server on purpose, so an invalid point does not invalidate it.
        has_wrong_output = any(run.has_wrong_output for run in sweep.runs)
        sweep.valid = is_finished and good is not None and not has_wrong_output


def next_conc(low: int, high: int, slo_met: dict[int, bool]) -> int | None:
    """Return the concurrency to try next, or None once the answer is known."""
    good, bad = _bracket(slo_met)
    if bad is None and good is not None and len(slo_met) >= _PASSES_BEFORE_TRYING_TOP:
        return high if good < high else None
    first = max(good + 1, low) if good else low
    last = min(bad - 1, high) if bad else high
    if first > last or (good and bad and bad <= good * _RESOLUTION):
        return None
    return round(math.sqrt(first * last))


def _slo_met_by_conc(runs: list[Run]) -> dict[int, bool]:
    slo_met = {}
    for run in runs:
        conc = run.result.settings.conc
        if conc and not _why_uninformative(run):
            slo_met[conc] = bool(run.valid and run.result.slo and run.result.slo.met)
    return slo_met


def _why_uninformative(run: Run) -> str | None:
    """Return why the run neither meets nor misses the SLO, or None if it does one of them."""
    return run.why_uninformative if run.reached_server else run.reason


def _bracket(slo_met: dict[int, bool]) -> tuple[int | None, int | None]:
    """Return the highest concurrency that passed below the lowest that missed, and that lowest."""
    bad = min((conc for conc, is_met in slo_met.items() if not is_met), default=None)
    below_bad = (conc for conc in slo_met if bad is None or conc < bad)
    return max(below_bad, default=None), bad
