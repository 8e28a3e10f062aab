"""One metric over the nights: its levels, its baseline, and the tests between them.

The baseline is the first level since the accepted night, or a better one that held for two nights.
It never moves to a worse level by itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from treeplay.store.comparison import Thresholds, Trend, Verdict
from treeplay.verdict.changepoints import levels_of
from treeplay.verdict.decide import Test
from treeplay.verdict.measure.runs import Runs
from treeplay.verdict.metrics import TOKEN, Metric
from treeplay.verdict.model import Group, combined, contrast

Level = list[int]  # nights


@dataclass
class Nights:
    """One point's usable runs, night by night."""

    runs: Runs
    places: list[range]  # of each night's runs among them
    first: int  # the accepted night
    limits: Thresholds

    def group(self, nights: Sequence[int]) -> Group:
        return [at for night in nights for at in self.places[night]]

    @property
    def since_accepted(self) -> Group:
        return self.group(range(self.first, len(self.places)))


@dataclass(eq=False)
class MetricTrend:
    """One metric of one point: its levels, and the tests between them."""

    metric: Metric
    nights: Nights
    slow_nights: Sequence[int] = ()  # by the main metric; a noisier one may not tell them apart

    def __post_init__(self) -> None:
        nights, self.series = (
            self.nights,
            self.metric.series(self.nights.runs, self.nights.since_accepted),
        )
        by_night = {at: self.series.known(places) for at, places in enumerate(nights.places)}
        self.values = {
            at: float(np.mean([self.series.scaled(each.value) for each in known.values()]))
            for at, known in by_night.items()
            if known
        }
        since = self._levels([night for night in self.values if night >= nights.first])
        self.levels = self._levels([night for night in self.values if night < nights.first]) + since
        pairs = ((a, b, self._test(a, b)) for a, b in pairwise(self.levels))
        self.shifts = [(before, after, test) for before, after, test in pairs if test]

        last = len(nights.places) - 1
        best = self._best([[night for night in level if night != last] for level in since])
        self.baseline = [night for night in best if night not in self.slow_nights] or best
        self.tonight = self._test(self.baseline, [last])
        self.level = None
        if since[1:]:
            # A loss counts from the best level that held, and a gain from the first.
            self.level = self._test(self._best(since[:-1]), since[-1])
            if not (self.level and self.level.is_past_threshold and self.level.contrast.harm > 0):
                self.level = self._test(since[0], since[-1])

    @property
    def standing(self) -> Test | None:
        """Return the test of the latest level, unless the last night alone says more."""
        tests = list(filter(None, [self.level, self.tonight]))
        return min(tests, key=lambda test: test.verdict != "regressed", default=None)

    @property
    def standing_since(self) -> int:
        """Return the night since which every level has been off the baseline as the latest is."""
        since = len(self.nights.places)
        if (test := self.standing) and test.verdict in ("regressed", "improved"):
            base, way = self.series.scaled(test.contrast.base), np.sign(test.contrast.delta)
            since = max(self.values)
            for level in reversed(self.levels):
                if way * (self._mean(level) - base) <= self.series.distance(test.threshold):
                    break
                since = level[0]
        return since

    @property
    def worse_nights(self) -> list[int]:
        """Return the nights of the levels that are worse than the baseline by the threshold."""
        if not self.tonight:
            return []
        base, least = self._mean(self.baseline), self.series.distance(self.tonight.threshold)
        worse = (e for e in self.levels if self.metric.worse * (self._mean(e) - base) > least)
        return [night for level in worse for night in level]

    @property
    def rank(self) -> tuple[bool, bool]:
        """Put the time of a token first, and then the other metrics that decide."""
        return self.metric.name != TOKEN.name, not self.metric.decides

    @property
    def changes(self) -> list[tuple[Level, Level, Test]]:
        """Return the shifts and drifts that pass the rule, and a loss of the last night alone."""
        found = [each for each in self.shifts if each[2].verdict in ("regressed", "improved")]
        is_new = not (self.level and self.level.verdict == "regressed")
        if is_new and self.tonight and self.tonight.verdict == "regressed":
            last = max(self.values)
            before = [*self.baseline, max(night for night in self.values if night < last)]
            if not any(after == [last] for _, after, _ in found):
                found.append((sorted(set(before)), [last], self.tonight))
        return found

    def as_row(self, verdict: Verdict | None) -> Trend:
        metric, unscaled = self.metric, self.series.unscaled
        on_levels = [night for level in self.levels for night in level]
        means = [self._mean(level) for level in self.levels for _ in level]
        values: list[float | None] = [None] * len(self.nights.places)
        levels = values.copy()
        for night, value in self.values.items():
            values[night] = unscaled(value)
            levels[night] = unscaled(float(np.interp(night, on_levels, means)))
        row = Trend(metric.name, metric.title, metric.unit, values, levels, 0.0, verdict)
        row.is_primary, row.new = metric.decides, values[max(self.values)]
        if found := self.standing and self.standing.contrast:
            row.base, row.new, row.change = found.base, found.new, found.change
        return row

    def _levels(self, nights: Level) -> list[Level]:
        if not nights:
            return []
        group, series = self.nights.group(nights), self.series
        expected = combined(series.launch_error(group), series.within_error(group))
        values = np.array([self.values[night] for night in nights])
        threshold = self.metric.threshold(self.nights.limits, series.unscaled(values[0]))
        levels = levels_of(values, expected, series.least_sd(group), series.distance(threshold))
        return [nights[each.start : each.stop] for each in levels]

    def _mean(self, level: Level) -> float:
        return float(np.mean([self.values[night] for night in level]))

    def _best(self, levels: list[Level]) -> Level:
        held = [level for at, level in enumerate(levels) if level and (not at or level[1:])]
        return min(held, key=lambda level: self.metric.worse * self._mean(level), default=[])

    def _test(self, base: Level, new: Level) -> Test | None:
        others = [[n for n in level if n not in base and n not in new] for level in self.levels]
        before, after, *rest = map(self.nights.group, (base, new, *others))
        found = contrast(self.series, before, after, rest)
        return Test.of(self.metric, found, self.nights.limits) if found else None
