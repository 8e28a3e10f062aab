"""The test of `ab`: start two sides in turn until a look at all their starts decides."""

from collections.abc import Sequence
from dataclasses import dataclass

from treeplay.experiments.strategies.starts import Arm
from treeplay.metrics.run import Run
from treeplay.reports.verdict import describe_point
from treeplay.reports.verdict.remarks import problem_text
from treeplay.store.comparison import ComparedPoint, Verdict
from treeplay.verdict.point import changes_between
from treeplay.verdict.sequential import InterimAnalysis, fails_more_often

USUAL_PAIRS, MOST_PAIRS = 3, 10


@dataclass
class PairedTest:
    base: Arm
    new: Arm
    purpose: str
    others: Sequence[Sequence[Run]] = ()  # groups of starts that also show how starts vary
    look: InterimAnalysis | None = None

    def play(self, most_pairs: int) -> None:
        """Start them in the order A B, B A, A B, so that a drift falls on both sides alike."""
        base, new = self.base, self.new
        for pairs in range(1, most_pairs + 1):
            for side in (base, new) if pairs % 2 else (new, base):
                side.reach(pairs, self.purpose)
            if new.is_broken and base.runs:  # it may be the machine that has broken
                base.start(self.purpose)
            if base.is_broken or new.is_broken:
                return
            sides = base.runs[:pairs], new.runs[:pairs]
            self.look = InterimAnalysis(base.dealer.launches, *sides, *self.others)
            if self.verdict != "too_noisy":
                return

    @property
    def has_new_failed(self) -> bool | None:
        """Return whether the new side fails where the other does not, or None if it is too soon."""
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
        if self.base.is_broken or not self.look:
            return None
        is_in_doubt = self.has_new_failed is None or self.new.is_broken
        return (
            "too_noisy" if is_in_doubt and self.look.verdict != "regressed" else self.look.verdict
        )

    @property
    def failures(self) -> list[str]:
        return [problem_text(side.failure) for side in (self.base, self.new) if side.failures]

    def as_point(self, with_cause: bool) -> ComparedPoint | None:
        base, new = self.base, self.new
        if self.has_new_failed:
            point = ComparedPoint(problem_remark=new.failure)
            point.changes = changes_between(base.runs, new.failures)
        elif self.look and self.verdict:
            point = self.look.as_point(with_cause)
            if self.verdict != self.look.verdict:
                point.problem_remark = new.failure
        else:
            return None
        point.name, point.verdict = f"{new.title} against {base.title}", self.verdict
        describe_point(point)
        return point
