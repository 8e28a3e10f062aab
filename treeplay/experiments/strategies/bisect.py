"""`treeplay bisect` finds the first bad build among ordered values.

1. The two ends get the sequential test of `ab`. Unless the last is worse, no build is bad. The
   fault is then either a failure, or a slowdown in the metric that is most clearly worse.
2. The builds between them are halved. Each is tested against all launches of the good builds and
   of the bad ones, so one launch of its own is usually enough. A build that fails is skipped,
   unless it fails in the same way as the last build.
3. Halving accepts a larger alpha than `ab` does, so the last good and the first bad build are
   tested again on fresh launches. If they do not differ, the halving is repeated once.
4. Only one metric was followed. If the last good build seems worse than the first in another
   metric, the builds up to it are searched too.

An intermittent fault can mislead the search.
"""

import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self, cast

from msgspec import Struct

from treeplay.errors import InputError
from treeplay.experiments.options import Options
from treeplay.experiments.strategies import launches
from treeplay.experiments.strategies.ab import MAX_PAIRS, SequentialTest, next_launch, single_varied
from treeplay.experiments.strategies.launches import (
    Arm,
    LaunchHistory,
    LaunchNeeded,
    ProcedureStopped,
)
from treeplay.experiments.strategies.next_run import NextRun
from treeplay.experiments.strategies.timing import TimeBudget
from treeplay.metrics.run import Run
from treeplay.reports.verdict import experiments as sentences
from treeplay.store.comparison import JudgedMetric, Thresholds
from treeplay.store.experiment import Bisection, BisectTarget, Build, BuildStatus, LaunchSummary
from treeplay.verdict.constants import MIN_PAIRS
from treeplay.verdict.decide import thresholds_of
from treeplay.verdict.metrics import TOKEN_TIME, Metric
from treeplay.verdict.sequential import InterimAnalysis

_MAX_LAUNCHES_PER_BUILD = 4  # If the ends needed more, a build may have as many as they had.
_MAX_ROUNDS = 2
# Builds that failed once are retried if at most this many skipped builds are left in the range.
_MAX_RETRIED_BUILDS = 3
# If the last build is broken too, only this many leading builds are skipped. After that, the
# command itself is probably at fault.
_MAX_BROKEN_LEADING_BUILDS = 2


class BinarySearch:
    """A binary search labels builds good or bad. It refers to a build by its index."""

    def __init__(
        self, values: list[str], history: LaunchHistory, fault: BisectTarget | None, first: int = 0
    ) -> None:
        """`fault` is the value of --hunt. With None, the test of the two ends decides it."""
        self.builds = [Arm(value, history) for value in values]
        self.statuses: dict[int, BuildStatus] = {}
        self.fault = fault
        self.metric: Metric | None = None  # the metric that is followed, for a slowdown
        self.ends_test: SequentialTest | None = None
        self.boundary_test: SequentialTest | None = None  # the last good against the first bad
        self.is_confirmed = False
        self.earlier_search: BinarySearch | None = None  # the search of step 4
        self._is_any_failure_bad = fault == "failure"
        self._history = history
        self._first = first
        self._last = len(values) - 1

    @property
    def bounds(self) -> tuple[int, int] | None:
        """Return the last good build before the first known bad one, and that bad one."""
        bad = min(self._indexes_of("bad"), default=None)
        if bad is None:
            return None
        good = max((index for index in self._indexes_of("good") if index < bad), default=None)
        return None if good is None else (good, bad)

    @property
    def launches_left(self) -> int:
        """Estimate how many server launches the search still needs."""
        if self.earlier_search:
            return self.earlier_search.launches_left
        per_test = 2 * MIN_PAIRS
        if not self.bounds:
            made = len(self.builds[self._first].runs) + len(self.builds[self._last].runs)
            return max(per_test - made, 1) + _halvings(len(self.builds) - 2) + per_test
        test = self.boundary_test
        untested = self._untested()
        made = len(test.base.runs) + len(test.new.runs) if test and not untested else 0
        return _halvings(len(untested)) + max(per_test - made, 1)

    def run(self) -> None:
        self._confirm_ends()
        for round_number in range(1, _MAX_ROUNDS + 1):
            if not self.bounds:
                return
            self._halve()
            self._retest()
            if self.is_confirmed or round_number == _MAX_ROUNDS:
                break
            self._restart()
        if self.fault == "slowdown" and self.bounds and self.metrics_worse_in_last_good():
            values = [build.value for build in self.builds[: self.bounds[0] + 1]]
            self.earlier_search = BinarySearch(values, self._history, "slowdown", self._first)
            self.earlier_search.run()

    def metrics_worse_in_last_good(self) -> list[JudgedMetric]:
        """Return the metrics that seem worse in the last good build than in the first build."""
        if not (self.is_confirmed and self.bounds) or self.bounds[0] == self._first:
            return []
        first, last_good = self.builds[self._first], self.builds[self.bounds[0]]
        rows = InterimAnalysis(self._history.used_launches, first.runs, last_good.runs).rows
        return [row for row in rows if row.is_primary and row.is_loss and _excludes_zero(row)]

    @property
    def _max_pairs(self) -> int:
        return MIN_PAIRS if self.fault == "failure" else MAX_PAIRS

    def _indexes_of(self, status: BuildStatus) -> list[int]:
        return sorted(index for index in self.statuses if self.statuses[index] == status)

    def _between_bounds(self) -> range:
        return range(self.bounds[0] + 1, self.bounds[1]) if self.bounds else range(0)

    def _untested(self) -> list[int]:
        return [index for index in self._between_bounds() if index not in self.statuses]

    def _confirm_ends(self) -> None:
        """Test the two ends, and if the last is worse, label them and name the fault."""
        test = self._test_ends()
        if test is None:
            return
        if test.has_new_failed:
            self.fault = "failure"
        elif test.verdict == "regressed" and test.analysis and self.fault != "failure":
            self.fault = "slowdown"
            self.metric = test.analysis.decisive
        else:
            return
        self.statuses |= {self._first: "good", self._last: "bad"}

    def _test_ends(self) -> SequentialTest | None:
        """Test the outermost usable builds, or return None if fewer than two are left.

        An end that does not run is replaced by its neighbour, unless that failure is the fault.
        """
        while self._first < self._last:
            first, last = self.builds[self._first], self.builds[self._last]
            self.ends_test = test = SequentialTest(first, last, "confirm the ends")
            test.run(self._max_pairs)
            may_skip_first = not last.is_broken or self._first < _MAX_BROKEN_LEADING_BUILDS
            if first.is_broken and may_skip_first:
                self.statuses[self._first] = "skipped"
                self._first += 1
            elif test.has_new_failed and self.fault == "slowdown":
                self.statuses[self._last] = "skipped"
                self._last -= 1
            else:
                return test
        return None

    def _halve(self) -> None:
        while candidates := self._untested() or self._to_retry():
            self.boundary_test = None
            middle = candidates[len(candidates) // 2]
            self.statuses[middle] = self._judge(self.builds[middle])

    def _to_retry(self) -> list[int]:
        between = self._between_bounds()
        skipped = [index for index in self._indexes_of("skipped") if index in between]
        if len(skipped) > _MAX_RETRIED_BUILDS:
            return []
        return [index for index in skipped if len(self.builds[index].failures) == 1]

    def _judge(self, build: Arm) -> BuildStatus:
        """Launch the build until its status is known."""
        assert self.ends_test and self.bounds
        max_launches = max(_MAX_LAUNCHES_PER_BUILD, len(self.ends_test.new.runs))
        while not build.is_broken and build.launch("halve"):
            if self.fault == "failure":
                # The build ran this time. The fault may be intermittent, but one earlier failure
                # may be chance.
                return "bad" if len(build.failures) > 1 and self._has_the_fault(build) else "good"
            if status := self._classify(build, must_decide=len(build.runs) >= max_launches):
                return status
            if len(build.runs) % 2 == 0:
                # The machine may have drifted since the good builds ran.
                self.builds[self.bounds[0]].launch("halve")
        return "bad" if self._has_the_fault(build) else "skipped"

    def _has_the_fault(self, build: Arm) -> bool:
        """Return whether the build's last failure is the kind that the search is looking for."""
        if self.fault != "failure":
            return False
        reference = self.builds[self._last].failures[-1]
        return self._is_any_failure_bad or _is_same_failure(build.failures[-1], reference)

    def _classify(self, build: Arm, must_decide: bool) -> BuildStatus | None:
        """Return the status of a build in a search for a slowdown, or None if it needs more runs.

        A build is bad if it has regressed against the good launches. It is good if it has improved
        on the bad launches and is within the threshold of the good ones.
        """
        metric = self.metric
        if not metric:  # No metric decided the ends' test; the calibration's requests failed.
            calibration = build.runs[-1].result.calibration
            return "bad" if calibration and calibration.failed else "good"
        *outer_good, good_runs = self._pooled_runs("good", metric)
        *outer_bad, bad_runs = self._pooled_runs("bad", metric)
        test = self._history.used_launches.test
        against_good = test(metric, good_runs, build.runs, bad_runs, *outer_good, *outer_bad)
        against_bad = test(metric, bad_runs, build.runs, good_runs, *outer_good, *outer_bad)
        if not (against_good and against_bad):
            return "undecided" if must_decide else None
        if against_good.verdict == "regressed":
            return "bad"
        seems_worse = against_good.is_past_threshold and against_good.contrast.harm > 0
        if against_bad.verdict == "improved" and not seems_worse:
            return "good"
        if not must_decide:
            return None
        is_nearer_bad = against_good.contrast.harm > -against_bad.contrast.harm
        return "bad" if is_nearer_bad else "good"

    def _pooled_runs(self, status: Literal["good", "bad"], metric: Metric) -> list[list[Run]]:
        """Return the runs of the good or bad builds in pools, from that end of the list inwards.

        Neighbouring builds share a pool if they differ by less than the threshold.
        """
        indexes = self._indexes_of(status)
        if status == "bad":
            indexes.reverse()
        pools: list[list[Run]] = []
        for index in indexes:
            runs = self.builds[index].runs
            test = self._history.used_launches.test(metric, pools[-1], runs) if pools else None
            if test and not test.is_past_threshold:
                pools[-1] += runs
            else:
                pools.append(list(runs))
        return pools

    def _retest(self) -> None:
        """Test the last good build against the first bad one, on fresh launches."""
        bounds = self.bounds
        assert bounds
        if bounds == (self._first, self._last):
            self.boundary_test = self.ends_test
            self.is_confirmed = True
            return
        base, new = (Arm(self.builds[index].value, self._history) for index in bounds)
        # Builds that are equal in the followed metric may differ in another, so none are pooled.
        earlier_groups = [list(build.runs) for build in self.builds if build.runs]
        self.boundary_test = test = SequentialTest(base, new, "retest", earlier_groups)
        try:
            test.run(self._max_pairs)
        finally:
            for index, fresh in zip(bounds, (base, new), strict=True):
                self.builds[index].runs += fresh.runs
                self.builds[index].failures += fresh.failures
        is_same_fault = bool(test.has_new_failed) == (self.fault == "failure")
        self.is_confirmed = test.verdict == "regressed" and is_same_fault

    def _restart(self) -> None:
        """Forget the verdicts between the ends, since one wrong step misleads all later steps.

        The launches themselves still count.
        """
        ends = self._first, self._last
        self.statuses = {
            index: status
            for index, status in self.statuses.items()
            if index in ends or status == "skipped"
        }
        self.boundary_test = None
        if self.fault == "slowdown":
            for index in ends:
                self.builds[index].launch("confirm the ends")


def _excludes_zero(row: JudgedMetric) -> bool:
    """Return whether both ends of the row's interval have the same sign."""
    return math.prod(row.interval) > 0 if row.interval else False


def _is_same_failure(first: Run, second: Run) -> bool:
    """Return whether two failures agree in every detail that is known for both."""
    pairs = zip(_failure_details(first), _failure_details(second), strict=True)
    return all(one is None or other is None or one == other for one, other in pairs)


def _failure_details(run: Run) -> tuple[object, ...]:
    launch = run.result.launch
    if not launch:
        return run.reached_server, None, None, None
    # After a crash under load, the exit code depends on which process died first.
    ending = None if run.reached_server else launch.ending
    return run.reached_server, launch.out_of_memory, ending, launch.error_class


def _halvings(builds: int) -> int:
    return math.ceil(math.log2(builds + 1))


class Bisect(Struct, tag_field="kind", tag="bisect"):
    name: str
    values: list[str]
    thresholds: Thresholds
    hunt: BisectTarget | None  # the value of --hunt

    @classmethod
    def from_options(cls, options: Options) -> Self:
        name, values = single_varied(options, "build=oldest,...,newest")
        for index, value in enumerate(values):
            if value in values[:index]:
                raise InputError(f"--vary {name} lists {value!r} twice; list each build once")
        fault = cast(BisectTarget | None, options.experiment_options.hunt)
        return cls(name, values, thresholds_of(options.verdict), fault)

    def next_run(self, options: Options, done: list[Run], budget: TimeBudget) -> NextRun | None:
        search, _, stop = self._search(done)
        if not isinstance(stop, LaunchNeeded):
            return None
        later_runs_s = (search.launches_left - 1) * budget.run_s()
        return next_launch(options, done, self.name, stop.value, later_runs_s, stop.purpose)

    def may_resume(self, earlier: object) -> bool:
        # With other builds, a pair could be judged on launches that did not alternate.
        return isinstance(earlier, Bisect) and earlier.values == self.values

    def answer(self, top: Path, done: list[Run], is_final: bool = True) -> Bisection:
        search, history, stop = self._search(done)
        # Each confirmed search among earlier builds overrides the one that led to it.
        searches = [search]
        while search.earlier_search and search.earlier_search.is_confirmed:
            search = search.earlier_search
            searches.append(search)
        test = search.boundary_test if search.is_confirmed else search.ends_test
        point = test.as_point(with_cause=is_final) if test else None
        indexes = _suspect_range(search, stop)
        suspects = [self.values[index] for index in indexes]
        metric = search.metric or (TOKEN_TIME if search.fault != "failure" else None)
        rows = history.rows(top, metric)
        answer = Bisection(
            **launches.common_fields(top, done, self),
            finished=stop is None,
            starts=rows,
            notes=list(_notes(searches)),
            first_bad=suspects[0] if search.is_confirmed and len(suspects) == 1 else None,
            last_good=self.values[indexes[0] - 1] if indexes else None,
            range=suspects,
            name=self.name,
            hunt=search.fault,
            metric=metric.name if metric else None,
            builds=self._builds(searches, rows),
            thresholds=self.thresholds,
            comparison=point,
        )
        failures = []
        if test and (test.base.is_broken or test.new.is_broken):
            failures = test.failure_texts
        cost = launches.cost_text(done)
        lead = sentences.bisect_lead(answer, search.is_confirmed, cost, failures)
        launches.set_lead(answer, lead, stop)
        return answer

    def _builds(self, searches: list[BinarySearch], rows: list[LaunchSummary]) -> list[Build]:
        statuses: dict[int, BuildStatus] = {}
        for search in searches:
            # A build that was good in one metric is bad if it comes after this search's first bad.
            first_bad = search.bounds[1] if search.bounds else len(self.values)
            for index, status in statuses.items():
                if index > first_bad and status == "good":
                    statuses[index] = "bad"
            statuses |= search.statuses
        builds = []
        for index, value in enumerate(self.values):
            build_rows = [row for row in rows if row.labels.get(self.name) == value]
            changes = [row.change for row in build_rows if row.change is not None]
            change = statistics.mean(changes) if changes else None
            reasons = [(row.reason, row.reason_code) for row in build_rows if row.reason]
            reason, code = reasons[-1] if reasons else (None, None)
            status = statuses.get(index, "undecided" if build_rows else "untested")
            builds.append(Build(value, status, len(build_rows), change, reason, code))
        return builds

    def _search(
        self, done: list[Run]
    ) -> tuple[BinarySearch, LaunchHistory, ProcedureStopped | None]:
        """Run the search as far as the finished runs allow."""
        history = LaunchHistory(self.name, done, self.thresholds)
        search = BinarySearch(self.values, history, self.hunt)
        return search, history, launches.run_until_stopped(search.run)


def _suspect_range(search: BinarySearch, stop: ProcedureStopped | None) -> range:
    """Return the indexes of the builds among which the first bad one is."""
    if not search.bounds:
        return range(0)
    good, bad = search.bounds
    if not (search.is_confirmed or stop):
        # The retest found no difference, which puts every halving step in doubt.
        judged = [index for index, status in search.statuses.items() if status in ("good", "bad")]
        good, bad = min(judged), max(judged)
    return range(good + 1, bad + 1)


def _notes(searches: list[BinarySearch]) -> Iterator[str]:
    """Yield notes on regressions other than the one that the answer names."""
    *overridden, final = searches
    for search in overridden:
        if search.boundary_test and (point := search.boundary_test.as_point(with_cause=False)):
            yield sentences.later_build_note(point)
    ends = final.earlier_search.ends_test if final.earlier_search else None
    if ends and ends.verdict not in ("unchanged", "improved"):
        is_significant = ends.verdict == "regressed"
        yield sentences.earlier_build_note(ends.base.title, ends.new.title, is_significant)
    if final.fault == "failure" and (worse := final.metrics_worse_in_last_good()):
        yield sentences.slower_while_running_note(worse[0])
    if note := _unexplained_note(final):
        yield note


def _unexplained_note(search: BinarySearch) -> str | None:
    """Return a note if the two ends differ by more than the first bad build accounts for."""
    ends = search.ends_test.analysis if search.ends_test else None
    boundary = search.boundary_test.analysis if search.boundary_test else None
    if not (search.is_confirmed and ends and boundary):
        return None
    boundary_rows = {row.name: row for row in boundary.rows}
    for total in ends.rows:
        part = boundary_rows.get(total.name)
        if total.verdict == "regressed" and total.is_primary and total.interval and part:
            min_total_loss = min(total.worse * end for end in total.interval)
            if min_total_loss > (part.ruled_out or 0) + (total.threshold or 0):
                return sentences.unexplained_note(total, part)
    return None
