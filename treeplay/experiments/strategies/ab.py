"""`treeplay ab` tests whether the second of two values is worse than the first.

The two arms are launched in the order A B, B A, A B, so that a drift of the machine affects both
alike. Each launch is one sample. After each pair, an interim analysis of all launches so far
(verdict/sequential.py, which spends alpha) either reaches a verdict or asks for another pair.

A failed launch is repeated. The second arm has regressed if it never runs while the first still
does, or if significantly more of its launches fail. While that is unclear, the test can end only
with a regression. A test may end after two pairs, so it can miss an intermittent crash.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from msgspec import Struct

from treeplay.errors import InputError
from treeplay.experiments.options import Options
from treeplay.experiments.strategies import launches
from treeplay.experiments.strategies.launches import (
    Arm,
    LaunchHistory,
    LaunchNeeded,
    ProcedureStopped,
)
from treeplay.experiments.strategies.next_run import NextRun
from treeplay.experiments.strategies.timing import TimeBudget, wall_time_s
from treeplay.metrics.run import Run
from treeplay.reports.verdict import describe_point
from treeplay.reports.verdict.experiments import SIDES_LOOK_ALIKE, ab_lead
from treeplay.reports.verdict.remarks import problem_text
from treeplay.store.comparison import ComparedPoint, Thresholds, Verdict
from treeplay.store.experiment import AbTest
from treeplay.verdict.decide import thresholds_of
from treeplay.verdict.point import changes_between
from treeplay.verdict.sequential import InterimAnalysis, fails_more_often

MAX_PAIRS = 10
_TYPICAL_PAIRS = 3  # This only feeds the estimate of the time left.


@dataclass
class SequentialTest:
    """A sequential test launches two arms in pairs until an interim analysis gives a verdict."""

    base: Arm
    new: Arm
    purpose: str
    # These groups of launches only help to estimate the standard deviation between launches.
    other_groups: Sequence[Sequence[Run]] = ()
    analysis: InterimAnalysis | None = None  # the latest interim analysis

    def run(self, max_pairs: int) -> None:
        base, new = self.base, self.new
        for pairs in range(1, max_pairs + 1):
            order = (base, new) if pairs % 2 else (new, base)
            for arm in order:
                arm.launch_until(pairs, self.purpose)
            if new.is_broken and base.runs:
                base.launch(self.purpose)  # This shows whether the machine itself has broken.
            if base.is_broken or new.is_broken:
                return
            self.analysis = InterimAnalysis(
                base.history.used_launches, base.runs[:pairs], new.runs[:pairs], *self.other_groups
            )
            if self.verdict != "too_noisy":
                return

    @property
    def has_new_failed(self) -> bool | None:
        """Return whether the new arm fails where the base does not, or None if that is unclear."""
        base, new = self.base, self.new
        if new.is_broken and not new.runs:
            return not base.failures_in_a_row
        if base.failures_in_a_row:
            return False
        return fails_more_often(base.failed_and_launched, new.failed_and_launched)

    @property
    def verdict(self) -> Verdict | None:
        if self.has_new_failed:
            return "regressed"
        if self.base.is_broken or not self.analysis:
            return None
        may_fail_more = self.has_new_failed is None or self.new.is_broken
        if may_fail_more and self.analysis.verdict != "regressed":
            return "too_noisy"
        return self.analysis.verdict

    @property
    def failure_texts(self) -> list[str]:
        return [problem_text(arm.failure_remark) for arm in (self.base, self.new) if arm.failures]

    def as_point(self, with_cause: bool) -> ComparedPoint | None:
        """Return the outcome as a point of `compare`, or None if there is no verdict."""
        base, new = self.base, self.new
        if self.has_new_failed:
            point = ComparedPoint(problem_remark=new.failure_remark)
            point.changes = changes_between(base.runs, new.failures)
        elif self.analysis and self.verdict:
            point = self.analysis.as_point(with_cause)
            if self.verdict != self.analysis.verdict:
                point.problem_remark = new.failure_remark
        else:
            return None
        point.name = f"{new.title} against {base.title}"
        point.verdict = self.verdict
        describe_point(point)
        return point


def single_varied(options: Options, example: str) -> tuple[str, list[str]]:
    """Return the one name of --vary that has several values, and those values."""
    varied = [(name, values) for name, values in options.varied.items() if len(values) > 1]
    if len(varied) != 1:
        raise InputError(f"{options.experiment} needs one name to vary, as in --vary {example}")
    return varied[0]


def next_launch(
    options: Options, done: list[Run], name: str, value: str, later_runs_s: float, purpose: str = ""
) -> NextRun:
    """Return the run that launches one value of the varied name, at the experiment's only load."""
    combination, load = options.points[0]
    return NextRun(
        launches.next_folder_name(done, {name: value}),
        load,
        combination | {name: value},
        purpose=purpose,
        later_runs_s=later_runs_s,
    )


class Ab(Struct, tag_field="kind", tag="ab"):
    name: str
    values: list[str]
    thresholds: Thresholds
    most_pairs: int | None  # Null means that the test may go on until the budget ends.
    strict: bool

    @classmethod
    def from_options(cls, options: Options) -> Self:
        name, values = single_varied(options, "image=old,new")
        if len(values) != 2:
            raise InputError(f"--vary {name} has {len(values)} values; give ab two, or use bisect")
        max_pairs = None if options.experiment_options.budget else MAX_PAIRS
        return cls(name, values, thresholds_of(options.verdict), max_pairs, options.verdict.strict)

    def next_run(self, options: Options, done: list[Run], budget: TimeBudget) -> NextRun | None:
        test, stop = self._test(done)
        if not isinstance(stop, LaunchNeeded):
            return None
        base, new = test.base, test.new
        is_new_pair = len(base.runs) == len(new.runs)
        last_pair_s = sum(wall_time_s(arm.runs[-1]) for arm in (base, new) if arm.runs)
        if is_new_pair and not budget.fits(min(last_pair_s, 2 * budget.run_s())):
            return None  # Half a pair would add nothing to the test.
        left_in_pair = 2 if is_new_pair else 1
        launches_left = max(2 * _TYPICAL_PAIRS - len(base.runs) - len(new.runs), left_in_pair)
        later_runs_s = (launches_left - 1) * budget.run_s()
        return next_launch(options, done, self.name, stop.value, later_runs_s)

    def may_resume(self, earlier: object) -> bool:
        # With other values, the old launches of one arm did not alternate with the other's.
        return isinstance(earlier, Ab) and earlier.values == self.values

    def answer(self, top: Path, done: list[Run], is_final: bool = True) -> AbTest:
        test, stop = self._test(done)
        point = test.as_point(with_cause=is_final)
        metric = test.analysis.decisive if test.analysis else None
        # If only the labels differ, the command may have ignored the varied value.
        has_same_config = (
            point and point.metrics and all(change.kind == "label" for change in point.changes)
        )
        after_error = has_same_config and test.verdict == "unchanged" and len(set(self.values)) > 1
        answer = AbTest(
            **launches.common_fields(top, done, self),
            finished=stop is None,
            starts=test.base.history.rows(top, metric),
            notes=[SIDES_LOOK_ALIKE] if after_error else [],
            verdict=test.verdict,
            name=self.name,
            base=self.values[0],
            new=self.values[1],
            metric=metric.name if metric else None,
            thresholds=self.thresholds,
            comparison=point,
        )
        lead = ab_lead(point, launches.cost_text(done), test.failure_texts)
        launches.set_lead(answer, lead, stop)
        return answer

    def _test(self, done: list[Run]) -> tuple[SequentialTest, ProcedureStopped | None]:
        """Run the test as far as the finished runs allow."""
        history = LaunchHistory(self.name, done, self.thresholds)
        base, new = (Arm(value, history) for value in self.values)
        test = SequentialTest(base, new, "sample")
        return test, launches.run_until_stopped(lambda: test.run(self.most_pairs or sys.maxsize))
