"""The test of `ab` and `bisect`: the same contrast after each pair of launches, spending alpha."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from treeplay.metrics.run import Run
from treeplay.store.comparison import ComparedPoint, Thresholds
from treeplay.verdict.constants import ALPHA, FEWEST_PAIRS, PLANNED_PAIRS, STRAY_LAUNCH_FAILURES
from treeplay.verdict.decide import Test, correct, rows_of
from treeplay.verdict.distributions import binomial_p_value
from treeplay.verdict.match import check_alike
from treeplay.verdict.measure.runs import Runs
from treeplay.verdict.metrics import Metric
from treeplay.verdict.model import Group, contrast
from treeplay.verdict.point import conclude, tests_between


def alpha_at(pairs: int) -> float:
    """Return the alpha of one look. Half is kept for the planned look, and all looks share half."""
    if pairs < FEWEST_PAIRS:
        return 0.0
    return ALPHA / 2 * (1 / (pairs * (pairs - 1)) + (pairs == PLANNED_PAIRS))


def fails_more_often(base: tuple[int, int], new: tuple[int, int]) -> bool | None:
    """Apply the rule to failed launches. A side is its failures and its launches.

    Return None while the excess is past its threshold and not significant.
    """
    usual = base[0] / max(base[1], 1)
    if new[0] / max(new[1], 1) <= usual + STRAY_LAUNCH_FAILURES:
        return False
    p_value = binomial_p_value(*new, max(usual, STRAY_LAUNCH_FAILURES))
    return True if p_value < ALPHA / 2 else None


@lru_cache(maxsize=32)
def _measured(runs: tuple[Run, ...]) -> Runs:
    """An experiment replays all its looks before every launch, and each is measured once."""
    check_alike(runs)
    measured = Runs(runs)
    measured.check_requests()
    return measured


@dataclass
class Launches:
    """The valid runs of an experiment up to some moment, in the order in which they were made."""

    made: Sequence[Run]
    limits: Thresholds

    @property
    def runs(self) -> Runs:
        return _measured(tuple(self.made))

    def places(self, group: Sequence[Run]) -> Group:
        return [self.made.index(run) for run in group]

    def test(
        self, metric: Metric, base: Sequence[Run], new: Sequence[Run], *others: Sequence[Run]
    ) -> Test | None:
        """Test one metric by itself. `others` are further groups of runs, each of one level."""
        before, after, *rest = map(self.places, (base, new, *others))
        found = contrast(metric.series(self.runs, [*before, *after]), before, after, rest, True)
        test = Test.of(metric, found, self.limits) if found else None
        correct(filter(None, [test]))
        return test

    def changes(self, metric: Metric) -> dict[Run, float]:
        """Return each run's change from the first that has the metric."""
        series = metric.series(self.runs, every := range(len(self.made))) if self.made else None
        values = {self.made[at]: m.value for at, m in series.known(every).items()} if series else {}
        first = next(iter(values.values()), 0.0)
        return {
            r: v - first if metric.unit == "share" else v / first - 1 for r, v in values.items()
        }


class InterimAnalysis:
    """One interim analysis of two sides."""

    def __init__(
        self, launches: Launches, base: Sequence[Run], new: Sequence[Run], *others: Sequence[Run]
    ) -> None:
        before, after, *rest = map(launches.places, (base, new, *others))
        self._sides, self._limits = (launches.runs, before, after), launches.limits
        self.pairs = min(len(base), len(new))
        self.tests = tests_between(*self._sides, self._limits, rest, detrend=True)
        if alpha := alpha_at(self.pairs):
            correct(self.tests, alpha)
        for test in (each for each in self.tests if each.metric.is_main):
            test.bound_alpha = alpha or ALPHA  # a wrong "unchanged" would also end the test
        self.rows = rows_of(self.tests)
        self.verdict = self.as_point(with_cause=False).verdict if alpha else "too_noisy"

    @property
    def decisive(self) -> Metric | None:
        """Return the metric that most plainly has the verdict, or else the time of a token."""
        tested = [test for test in self.tests if not test.metric.explains_token_time]
        if self.verdict in ("regressed", "improved"):
            called = [test for test in tested if test.verdict == self.verdict]
            return min(called, key=_plainness).metric if called else None
        return min((test.metric for test in tested), key=lambda m: not m.is_main, default=None)

    def as_point(self, with_cause: bool) -> ComparedPoint:
        has_cause = with_cause and self.verdict in ("regressed", "improved")
        point = conclude(*self._sides, self.tests, self._limits, has_cause)
        for row in (*point.metrics, *point.cells):
            row.settle_s = None  # more launches settle it, and longer ones would not
        return point


def _plainness(test: Test) -> tuple[bool, bool, float]:
    return not test.metric.decides, not test.metric.is_main, test.contrast.p_value
