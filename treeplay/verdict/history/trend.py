"""This module follows one metric over the nights, and tests the changes between its levels.

The baseline is the first level since the accepted night, or a better level that lasted for two
nights. It never moves to a worse level by itself. It leaves out nights on which the main metric of
decode speed was worse, since a noisier metric may not tell those nights from the good ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from treeplay.store.comparison import Thresholds, Trend, Verdict
from treeplay.verdict.decide import MetricTest
from treeplay.verdict.history.changepoints import find_levels
from treeplay.verdict.measure.runs import ComparedRuns
from treeplay.verdict.metrics import TOKEN_TIME, Metric
from treeplay.verdict.model import Group, combined_error, contrast

Level = list[int]  # the indices of the nights on which a metric stayed the same


class LevelChange(NamedTuple):
    before: Level
    after: Level
    test: MetricTest


@dataclass
class Nights:
    """These are the usable runs of one point, night by night."""

    runs: ComparedRuns
    run_indices: list[range]  # for each night, the indices of its runs in `runs`
    accepted: int  # the index of the accepted night
    thresholds: Thresholds

    def group(self, nights: Sequence[int]) -> Group:
        """Return the indices of these nights' runs."""
        return [index for night in nights for index in self.run_indices[night]]

    @property
    def since_accepted(self) -> Group:
        return self.group(range(self.accepted, len(self.run_indices)))


class MetricTrend:
    """A trend holds the levels of one metric at one point, and the tests between them."""

    def __init__(self, metric: Metric, nights: Nights, slow_nights: Sequence[int] = ()) -> None:
        """`slow_nights` are the nights to leave out of the baseline."""
        self.metric = metric
        self.nights = nights
        self.series = metric.series(nights.runs, nights.since_accepted)
        self.values: dict[int, float] = {}  # by night, on the model's scale
        for night, indices in enumerate(nights.run_indices):
            if measurements := self.series.measured_in(indices).values():
                scaled = [self.series.scaled(measurement.value) for measurement in measurements]
                self.values[night] = float(np.mean(scaled))

        old_levels = self._find_levels([night for night in self.values if night < nights.accepted])
        levels = self._find_levels([night for night in self.values if night >= nights.accepted])
        self.levels = old_levels + levels
        self.level_changes: list[LevelChange] = []  # significant or not
        for before, after in pairwise(self.levels):
            if test := self._test(before, after):
                self.level_changes.append(LevelChange(before, after, test))

        last = len(nights.run_indices) - 1
        best = self._best_level([[night for night in level if night != last] for level in levels])
        self.baseline = [night for night in best if night not in slow_nights] or best
        self.last_night_test = self._test(self.baseline, [last])
        self.level_test = self._test_latest_level(levels)

    @property
    def current_test(self) -> MetricTest | None:
        """Return the test of the latest level, or of the last night if only that one regressed."""
        tests = [test for test in (self.level_test, self.last_night_test) if test]
        return min(tests, key=lambda test: test.verdict != "regressed", default=None)

    @property
    def changed_since(self) -> int:
        """Return the night since which the metric has stayed off its baseline, as it is now.

        If the metric is on its baseline, return a night after the last.
        """
        test = self.current_test
        if not test or test.verdict not in ("regressed", "improved"):
            return len(self.nights.run_indices)
        base = self.series.scaled(test.contrast.base)
        sign = np.sign(test.contrast.delta)
        since = max(self.values)
        for level in reversed(self.levels):
            if sign * (self._mean(level) - base) <= self.series.scaled_change(test.threshold):
                break
            since = level[0]
        return since

    @property
    def worse_nights(self) -> list[int]:
        """Return the nights of the levels that are worse than the baseline by the threshold."""
        if not self.last_night_test:
            return []
        base = self._mean(self.baseline)
        threshold = self.series.scaled_change(self.last_night_test.threshold)
        nights = []
        for level in self.levels:
            if self.metric.worse * (self._mean(level) - base) > threshold:
                nights += level
        return nights

    @property
    def priority(self) -> tuple[bool, bool]:
        """Return a sort key that puts decode time per token first, and primary metrics next."""
        return self.metric.name != TOKEN_TIME.name, not self.metric.is_primary

    @property
    def changes(self) -> list[LevelChange]:
        """Return the level changes that pass the decision rule, and any loss on the last night."""
        changes = [c for c in self.level_changes if c.test.verdict in ("regressed", "improved")]
        has_level_regressed = self.level_test and self.level_test.verdict == "regressed"
        test = self.last_night_test
        if test and test.verdict == "regressed" and not has_level_regressed:
            last = max(self.values)
            previous = max(night for night in self.values if night < last)
            if not any(change.after == [last] for change in changes):
                changes.append(LevelChange(sorted({*self.baseline, previous}), [last], test))
        return changes

    def as_row(self, verdict: Verdict | None) -> Trend:
        """Return the trend as a row of the report. A drift is drawn as a straight line."""
        metric, unscaled = self.metric, self.series.unscaled
        nights_on_levels = [night for level in self.levels for night in level]
        level_means = [self._mean(level) for level in self.levels for _ in level]
        values: list[float | None] = [None] * len(self.nights.run_indices)
        fitted = values.copy()
        for night, value in self.values.items():
            values[night] = unscaled(value)
            fitted[night] = unscaled(float(np.interp(night, nights_on_levels, level_means)))
        row = Trend(metric.name, metric.title, metric.unit, values, fitted, 0.0, verdict)
        row.is_primary = metric.is_primary
        if test := self.current_test:
            row.base = test.contrast.base
            row.new = test.contrast.new
            row.change = test.contrast.change
        else:
            row.new = values[max(self.values)]
        return row

    def _find_levels(self, nights: list[int]) -> list[Level]:
        if not nights:
            return []
        series = self.series
        group = self.nights.group(nights)
        prior_sd = combined_error(series.prior_launch_sd(group), series.within_run_error(group))
        values = np.array([self.values[night] for night in nights])
        threshold = self.metric.threshold(self.nights.thresholds, series.unscaled(values[0]))
        spans = find_levels(values, prior_sd, series.min_sd(group), series.scaled_change(threshold))
        return [nights[span.start : span.stop] for span in spans]

    def _mean(self, level: Level) -> float:
        return float(np.mean([self.values[night] for night in level]))

    def _best_level(self, levels: list[Level]) -> Level:
        """Return the best among the first level and the later ones that lasted for two nights."""
        candidates = [level for level in levels[:1] if level]
        candidates += [level for level in levels[1:] if len(level) >= 2]
        return min(candidates, key=lambda level: self.metric.worse * self._mean(level), default=[])

    def _test_latest_level(self, levels: list[Level]) -> MetricTest | None:
        """Test the latest level. A loss counts from the best level, and a gain from the first."""
        if len(levels) < 2:
            return None
        test = self._test(self._best_level(levels[:-1]), levels[-1])
        if test and test.is_past_threshold and test.contrast.harm > 0:
            return test
        return self._test(levels[0], levels[-1])

    def _test(self, base: Level, new: Level) -> MetricTest | None:
        """Test `new` against `base`. All other nights help to estimate the noise."""
        tested = {*base, *new}
        others = [[night for night in level if night not in tested] for level in self.levels]
        before, after, *other_groups = map(self.nights.group, (base, new, *others))
        difference = contrast(self.series, before, after, other_groups)
        if not difference:
            return None
        return MetricTest.of(self.metric, difference, self.nights.thresholds)
