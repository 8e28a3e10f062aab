"""The procedure of `bisect`: confirm both ends, halve the builds between, and retest the last pair.

A build is set against all the starts of the good builds and of the bad ones, so one start of its
own is mostly enough. That takes a larger risk than `ab` does, and the retest makes up for it.
"""

import math
from typing import Literal

from treeplay.experiments.strategies.paired_test import MOST_PAIRS, PairedTest
from treeplay.experiments.strategies.starts import Arm, Dealer
from treeplay.metrics.run import Run
from treeplay.store.comparison import JudgedMetric
from treeplay.store.experiment import Hunt, Standing
from treeplay.verdict.constants import FEWEST_PAIRS
from treeplay.verdict.metrics import Metric
from treeplay.verdict.sequential import InterimAnalysis

_MOST_STARTS = 4  # of a build, unless the ends took more
_MOST_ROUNDS = 2
_MOST_SECOND_CHANCES = 3
_MOST_BROKEN_AT_FIRST = 2  # with the last as well; after that it is likelier the command


class BinarySearch:
    def __init__(
        self, values: list[str], dealer: Dealer, hunt: Hunt | None, first: int = 0
    ) -> None:
        self.builds = [Arm(value, dealer) for value in values]
        self.standings: dict[int, Standing] = {}
        self.hunt, self._is_any_failure_bad = hunt, hunt == "failure"
        self.ends: PairedTest | None = None
        self.last_pair: PairedTest | None = None
        self.is_confirmed = False
        self.metric: Metric | None = None
        self._dealer = dealer
        self._first, self._last = first, len(values) - 1
        self.earlier: BinarySearch | None = None  # among the builds that were good in this metric

    @property
    def bounds(self) -> tuple[int, int] | None:
        """The first bad build so far, and before it the last good one."""
        bad = min(self._with("bad"), default=None)
        good = max((at for at in self._with("good") if at < (bad or 0)), default=None)
        return None if good is None or bad is None else (good, bad)

    @property
    def starts_left(self) -> int:
        """Return about how many starts the search still needs."""
        if self.earlier:
            return self.earlier.starts_left
        if not self.bounds:
            made = sum(len(self.builds[at].runs) for at in (self._first, self._last))
            return max(2 * FEWEST_PAIRS - made, 1) + _halvings(len(self.builds) - 2) + 4
        pair = self.last_pair
        made = len(pair.base.runs) + len(pair.new.runs) if pair and not self._open() else 0
        return _halvings(len(self._open())) + max(2 * FEWEST_PAIRS - made, 1)

    def run(self) -> None:
        self._confirm_ends()
        for rounds in range(1, _MOST_ROUNDS + 1):
            if not self.bounds:
                return
            self._halve()
            self._retest()
            if self.is_confirmed or rounds == _MOST_ROUNDS:
                break
            self._begin_again()
        # One metric was followed, and an earlier build may have harmed another.
        if self.hunt == "slowdown" and self.bounds and self.worse_before():
            values = [build.value for build in self.builds[: self.bounds[0] + 1]]
            self.earlier = BinarySearch(values, self._dealer, "slowdown", self._first)
            self.earlier.run()

    def worse_before(self) -> list[JudgedMetric]:
        """What seems worse in the last good build than in the first, by the starts so far."""
        if not (self.is_confirmed and self.bounds) or self.bounds[0] == self._first:
            return []
        sides = self.builds[self._first].runs, self.builds[self.bounds[0]].runs
        rows = InterimAnalysis(self._dealer.launches, *sides).rows
        return [r for r in rows if r.is_primary and r.is_loss and math.prod(r.interval or [0]) > 0]

    def _with(self, standing: Standing) -> list[int]:
        return sorted(at for at, each in self.standings.items() if each == standing)

    def _between(self) -> range:
        return range(self.bounds[0] + 1, self.bounds[1]) if self.bounds else range(0)

    def _open(self) -> list[int]:
        return [at for at in self._between() if at not in self.standings]

    def _confirm_ends(self) -> None:
        """An end that does not run gives way to its neighbour, unless that is the fault."""
        while self._first < self._last:
            first, last = self.builds[self._first], self.builds[self._last]
            self.ends = ends = PairedTest(first, last, "confirm the ends")
            ends.play(FEWEST_PAIRS if self.hunt == "failure" else MOST_PAIRS)
            may_be_sound = not last.is_broken or self._first < _MOST_BROKEN_AT_FIRST
            if first.is_broken and may_be_sound:
                self.standings[self._first], self._first = "skipped", self._first + 1
            elif ends.has_new_failed and self.hunt == "slowdown":
                self.standings[self._last], self._last = "skipped", self._last - 1
            else:
                break
        else:
            return
        if ends.has_new_failed:
            self.hunt = "failure"
        elif ends.verdict == "regressed" and ends.look and self.hunt != "failure":
            self.hunt, self.metric = "slowdown", ends.look.decisive
        else:
            return
        self.standings |= {self._first: "good", self._last: "bad"}

    def _halve(self) -> None:
        while True:
            skipped = [at for at in self._between() if self.standings.get(at) == "skipped"]
            again = [at for at in skipped if len(self.builds[at].failures) == 1]
            left = self._open() or (again if len(skipped) <= _MOST_SECOND_CHANCES else [])
            if not left:
                return
            self.last_pair, middle = None, left[len(left) // 2]
            self.standings[middle] = self._judge(self.builds[middle])

    def _judge(self, build: Arm) -> Standing:
        assert self.ends and self.bounds
        most = max(_MOST_STARTS, len(self.ends.new.runs))
        while not build.is_broken and build.start("halve"):
            if self.hunt == "failure":  # a fault may come and go, and one failure be chance
                return "bad" if build.failures[1:] and self._has_the_fault(build) else "good"
            if standing := self._side_of(build, must_say=len(build.runs) >= most):
                return standing
            if len(build.runs) % 2 == 0:  # the machine may have drifted since the others ran
                self.builds[self.bounds[0]].start("halve")
        return "bad" if self._has_the_fault(build) else "skipped"

    def _has_the_fault(self, build: Arm) -> bool:
        if self.hunt != "failure":
            return False
        hunted = self.builds[self._last].failures[-1]
        return self._is_any_failure_bad or _fail_alike(build.failures[-1], hunted)

    def _side_of(self, build: Arm, must_say: bool) -> Standing | None:
        if not (metric := self.metric):  # the calibration's requests fail
            calibration = build.runs[-1].result.calibration
            return "bad" if calibration and calibration.failed else "good"
        (*early, goods), (*late, bads) = self._pools("good"), self._pools("bad")
        test, others = self._dealer.launches.test, [*early, *late]
        up = test(metric, goods, build.runs, bads, *others)
        down = test(metric, bads, build.runs, goods, *others)
        if not (up and down):
            return "undecided" if must_say else None
        if up.verdict == "regressed":
            return "bad"
        if down.verdict == "improved" and not (up.is_past_threshold and up.contrast.harm > 0):
            return "good"
        is_nearer_bad = up.contrast.harm > -down.contrast.harm
        return ("bad" if is_nearer_bad else "good") if must_say else None

    def _pools(self, side: Literal["good", "bad"]) -> list[list[Run]]:
        """The starts of that side by their level, from its end inwards."""
        metric, pools = self.metric, list[list[Run]]()
        for at in self._with(side)[:: 1 if side == "good" else -1]:
            runs = self.builds[at].runs
            if not metric:
                continue
            apart = self._dealer.launches.test(metric, pools[-1], runs) if pools else None
            if apart and not apart.is_past_threshold:
                pools[-1] += runs
            else:
                pools.append(list(runs))
        return pools

    def _retest(self) -> None:
        assert self.bounds
        if (bounds := self.bounds) == (self._first, self._last):
            self.last_pair, self.is_confirmed = self.ends, True
            return
        base, new = (Arm(self.builds[at].value, self._dealer) for at in bounds)
        # Builds that are alike in the followed metric may differ in another, so none are pooled.
        lent = [list(build.runs) for build in self.builds if build.runs]
        self.last_pair = pair = PairedTest(base, new, "retest", lent)
        try:
            pair.play(FEWEST_PAIRS if self.hunt == "failure" else MOST_PAIRS)
        finally:
            for at, fresh in zip(bounds, (base, new), strict=True):
                self.builds[at].runs += fresh.runs
                self.builds[at].failures += fresh.failures
        is_of_its_kind = bool(pair.has_new_failed) == (self.hunt == "failure")
        self.is_confirmed = pair.verdict == "regressed" and is_of_its_kind

    def _begin_again(self) -> None:
        """One wrong step misleads all that follow it, so none stands. Their starts still count."""
        ends = self._first, self._last
        for at in (*self._with("good"), *self._with("bad"), *self._with("undecided")):
            if at not in ends:
                del self.standings[at]
        self.last_pair = None
        for at in ends if self.hunt == "slowdown" else ():
            self.builds[at].start("confirm the ends")


def _fail_alike(*runs: Run) -> bool:
    """As far as both say. The exit code after a crash under load is a matter of luck."""
    features = []
    for run in runs:
        launch = run.result.launch
        ending = launch.ending if launch and not run.has_begun else None
        features.append(
            (run.has_begun, launch and launch.out_of_memory, ending, launch and launch.error_class)
        )
    return all(None in pair or pair[0] == pair[1] for pair in zip(*features, strict=True))


def _halvings(builds: int) -> int:
    return math.ceil(math.log2(builds + 1))
