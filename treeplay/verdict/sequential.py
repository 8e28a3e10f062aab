"""This module holds the sequential test of `ab` and `bisect`.

After each pair of launches from the second on, an interim analysis applies the model and the
decision rule of `compare` to all launches so far. Each launch is one sample, and from six launches
on a linear drift is fitted and removed. All the analyses together spend no more than alpha.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from treeplay.metrics.run import Run
from treeplay.store.comparison import ComparedPoint, Thresholds
from treeplay.verdict.constants import (
    ALPHA,
    MIN_PAIRS,
    PLANNED_PAIRS,
    TOLERATED_LAUNCH_FAILURE_RATE,
)
from treeplay.verdict.decide import MetricTest, apply_holm_correction, metric_rows
from treeplay.verdict.distributions import binomial_p_value
from treeplay.verdict.match import check_comparable
from treeplay.verdict.measure.runs import ComparedRuns
from treeplay.verdict.metrics import Metric
from treeplay.verdict.model import Group, contrast
from treeplay.verdict.point import judge_point, tests_between


def alpha_at(pairs: int) -> float:
    """Return the alpha that the interim analysis after this many pairs of launches may spend.

    Half of alpha is kept for the analysis at `PLANNED_PAIRS`. All analyses share the other half,
    with weights of 1 / (k (k - 1)) at k pairs, which add up to one.
    """
    if pairs < MIN_PAIRS:
        return 0.0
    weight = 1 / (pairs * (pairs - 1))
    if pairs == PLANNED_PAIRS:
        weight += 1
    return ALPHA / 2 * weight


def fails_more_often(base: tuple[int, int], new: tuple[int, int]) -> bool | None:
    """Return whether the new side's launches fail more often than the base side's.

    Each side is given as its number of failures and its number of launches. Return None while the
    difference is past its threshold but not significant.
    """
    base_failures, base_launches = base
    new_failures, new_launches = new
    base_rate = base_failures / max(base_launches, 1)
    new_rate = new_failures / max(new_launches, 1)
    if new_rate <= base_rate + TOLERATED_LAUNCH_FAILURE_RATE:
        return False
    null_rate = max(base_rate, TOLERATED_LAUNCH_FAILURE_RATE)
    p_value = binomial_p_value(new_failures, new_launches, null_rate)
    return True if p_value < ALPHA / 2 else None


@lru_cache(maxsize=32)
def _checked_runs(runs: tuple[Run, ...]) -> ComparedRuns:
    """Check that the runs are comparable, and return them ready to be measured.

    The result is cached, because an experiment repeats all its analyses before every launch.
    """
    check_comparable(runs)
    checked = ComparedRuns(runs)
    checked.check_same_requests()
    return checked


@dataclass
class Launches:
    """These are the valid runs of an experiment so far, in the order in which they were made."""

    valid_runs: Sequence[Run]
    thresholds: Thresholds

    @property
    def runs(self) -> ComparedRuns:
        return _checked_runs(tuple(self.valid_runs))

    def indices_of(self, runs: Sequence[Run]) -> Group:
        return [self.valid_runs.index(run) for run in runs]

    def test(
        self, metric: Metric, base: Sequence[Run], new: Sequence[Run], *others: Sequence[Run]
    ) -> MetricTest | None:
        """Test one metric by itself. `others` are further groups of runs that show the noise."""
        before, after, *other_groups = map(self.indices_of, (base, new, *others))
        series = metric.series(self.runs, [*before, *after])
        difference = contrast(series, before, after, other_groups, detrend=True)
        if not difference:
            return None
        test = MetricTest.of(metric, difference, self.thresholds)
        apply_holm_correction([test])
        return test

    def changes(self, metric: Metric) -> dict[Run, float]:
        """Return each run's change in the metric, relative to the first run that has the metric."""
        if not self.valid_runs:
            return {}
        indices = range(len(self.valid_runs))
        measurements = metric.series(self.runs, indices).measured_in(indices)
        values = {self.valid_runs[index]: found.value for index, found in measurements.items()}
        first = next(iter(values.values()), 0.0)
        if metric.unit == "share":
            return {run: value - first for run, value in values.items()}
        return {run: value / first - 1 for run, value in values.items()}


class InterimAnalysis:
    """An interim analysis judges two sides on the launches that have been made so far."""

    def __init__(
        self, launches: Launches, base: Sequence[Run], new: Sequence[Run], *others: Sequence[Run]
    ) -> None:
        before, after, *other_groups = map(launches.indices_of, (base, new, *others))
        self._sides = launches.runs, before, after
        self._thresholds = launches.thresholds
        self.pairs = min(len(base), len(new))
        self.tests = tests_between(*self._sides, self._thresholds, other_groups, detrend=True)
        alpha = alpha_at(self.pairs)
        if alpha:
            apply_holm_correction(self.tests, alpha)
        for test in self.tests:
            if test.metric.is_main_decode_metric:
                # A false "unchanged" would also end the experiment, so it must meet the same alpha.
                test.bound_alpha = alpha or ALPHA
        self.rows = metric_rows(self.tests)
        self.verdict = self.as_point(with_cause=False).verdict if alpha else "too_noisy"

    @property
    def decisive(self) -> Metric | None:
        """Return the metric that shows the change most clearly, or else the main metric."""
        tests = [test for test in self.tests if not test.metric.explains_token_time]
        if self.verdict in ("regressed", "improved"):
            agreeing = [test for test in tests if test.verdict == self.verdict]
            return min(agreeing, key=_clearest_first).metric if agreeing else None
        metrics = (test.metric for test in tests)
        return min(metrics, key=lambda metric: not metric.is_main_decode_metric, default=None)

    def as_point(self, with_cause: bool) -> ComparedPoint:
        has_cause = with_cause and self.verdict in ("regressed", "improved")
        point = judge_point(*self._sides, self.tests, self._thresholds, has_cause)
        for row in (*point.metrics, *point.cells):
            row.settle_s = None  # An experiment needs more launches, not longer runs.
        return point


def _clearest_first(test: MetricTest) -> tuple[bool, bool, float]:
    return not test.metric.is_primary, not test.metric.is_main_decode_metric, test.contrast.p_value
