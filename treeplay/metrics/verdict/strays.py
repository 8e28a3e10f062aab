"""Which baselines do not show the level that NEW is held to."""

from collections.abc import Iterator

import numpy as np

from treeplay.metrics.catalogue import Measure, Metric
from treeplay.metrics.verdict.cells import cell_metrics
from treeplay.metrics.verdict.grid import START_FLOOR, PairGrid
from treeplay.store.comparison import Thresholds

_STRAY = {2: 8.0}  # deviations from the other baselines, by their number
_USUAL_STRAY = 5.0
_LEAST_STRAY = 1.5  # thresholds
_LEAST_OF_A_CELL = 0.06  # one cell may run in another of the GPU's gears, up to 4% off

Watched = dict[Metric, tuple[Measure, ...]]  # the means to each, the best first


def strays_in(grid: PairGrid, limits: Thresholds, primary: Watched) -> dict[int, Metric]:
    """By the baseline's place: the metric that sets it apart."""
    if len(grid.base) <= 2:
        return {}
    found = list(_levels_of(grid, limits, primary))
    for is_later_kept in (True, False):
        for levels in found:
            if worse := levels.on_the_worse_level(is_later_kept):
                return dict.fromkeys(worse, levels.metric)
    strays: dict[int, Metric] = {}
    for levels in found:
        if 2 * len((own := levels.far_from_most()) | strays.keys()) < len(grid.base):
            strays = dict.fromkeys(own, levels.metric) | strays
    return strays


class _Levels:
    """One metric of each baseline, against NEW."""

    def __init__(self, metric: Metric, grid: PairGrid, measure: Measure, least: float) -> None:
        rows = grid.rows(measure)
        self.metric, self._least = metric, least
        self._worse_by = {at: -metric.worse * (grid.against(at, measure) or 0.0) for at in rows}
        guesses = [max(row[0].wander.restarted, row[0].within / 2) for row in rows.values()]
        self._guess = max(float(np.median(guesses)), START_FLOOR)

    def far_from_most(self) -> set[int]:
        """Fewer than half."""
        levels = self._worse_by
        middle = float(np.median([*levels.values()]))
        order = sorted(levels, key=lambda place: abs(levels[place] - middle))
        for count in range(len(order) // 2 + 1, len(order)):
            rest = [levels[place] for place in order[:count]]
            limit = self._limit(float(np.std(rest, ddof=1)), count)
            if abs(levels[order[count]] - np.mean(rest)) > limit:
                return set(order[count:])
        return set()

    def on_the_worse_level(self, is_later_kept: bool) -> list[int]:
        """Of two levels in turn. A later one that is worse, and has the most runs, was accepted."""
        places, levels = list(self._worse_by), np.array([*self._worse_by.values()])
        for split in range(2, len(places) - 1):
            earlier, later = levels[:split], levels[split:]
            squares = earlier.var() * len(earlier) + later.var() * len(later)
            limit = self._limit(float(np.sqrt(squares / (len(places) - 2))), len(places) - 1)
            gain = earlier.mean() - later.mean()
            if is_later_kept and gain > limit:
                return places[:split]
            if not is_later_kept and -gain > limit and len(later) <= len(earlier):
                return places[split:]
        return []

    def _limit(self, deviation: float, count: int) -> float:
        return max(_STRAY.get(count, _USUAL_STRAY) * max(deviation, self._guess), self._least)


def _levels_of(grid: PairGrid, limits: Thresholds, primary: Watched) -> Iterator[_Levels]:
    watched = [(metric, own, 0.0) for metric, own in primary.items()]
    watched += [(cell, cell.instruments, _LEAST_OF_A_CELL) for cell in cell_metrics(grid.latest)]
    for metric, own, least in watched:
        for measure in own:
            if (estimate := grid.pooled(measure)) and metric.threshold:
                least = max(least, _LEAST_STRAY * metric.threshold(limits, estimate.base))
                yield _Levels(metric, grid, measure, least)
                break
