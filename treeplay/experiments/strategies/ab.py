"""`treeplay ab`: is the second of two values worse?"""

import sys
from pathlib import Path
from typing import Self

from msgspec import Struct

from treeplay.errors import InputError
from treeplay.experiments.options import Options
from treeplay.experiments.pace import Pace, seconds_of
from treeplay.experiments.strategies import starts
from treeplay.experiments.strategies.next_run import NextRun
from treeplay.experiments.strategies.paired_test import MOST_PAIRS, USUAL_PAIRS, PairedTest
from treeplay.experiments.strategies.starts import Arm, Dealer, Halt, StartWanted
from treeplay.metrics.run import Run
from treeplay.reports.verdict.experiments import SIDES_LOOK_ALIKE, ab_lead
from treeplay.store.comparison import Thresholds
from treeplay.store.experiment import AbTest
from treeplay.verdict.decide import thresholds_of


def the_varied(options: Options, example: str) -> tuple[str, list[str]]:
    """The one name that has several values."""
    several = [(name, values) for name, values in options.varied.items() if values[1:]]
    if len(several) != 1:
        raise InputError(f"{options.experiment} needs one name to vary, as in --vary {example}")
    return several[0]


class Ab(Struct, tag_field="kind", tag="ab"):
    name: str
    values: list[str]
    thresholds: Thresholds
    most_pairs: int | None  # null: until the budget ends
    strict: bool

    @classmethod
    def wanted_by(cls, options: Options) -> Self:
        name, values = the_varied(options, "image=old,new")
        if len(values) != 2:
            raise InputError(f"--vary {name} has {len(values)} values; give ab two, or use bisect")
        most = None if options.bounds.budget else MOST_PAIRS
        return cls(name, values, thresholds_of(options.verdict), most, options.verdict.strict)

    def next_run(self, options: Options, done: list[Run], pace: Pace) -> NextRun | None:
        paired, wanted = self._play(done)
        if not isinstance(wanted, StartWanted):
            return None
        counts = len(paired.base.runs), len(paired.new.runs)
        of_this_pair = 1 + (counts[0] == counts[1])
        pair_s = sum(seconds_of(side.runs[-1]) for side in (paired.base, paired.new) if side.runs)
        if of_this_pair == 2 and not pace.fits(min(pair_s, 2 * pace.run_s())):
            return None  # half a pair would tell nothing
        later = max(2 * USUAL_PAIRS - sum(counts), of_this_pair) - 1
        value = {self.name: wanted.value}
        name, values = starts.numbered(done, value), options.points[0][0] | value
        return NextRun(name, options.loads[0], values, after_s=later * pace.run_s())

    def may_resume(self, earlier: object) -> bool:
        """Old starts of one side against new ones of another would not have taken turns."""
        return isinstance(earlier, Ab) and earlier.values == self.values

    def answer(self, top: Path, done: list[Run], is_final: bool = True) -> AbTest:
        paired, halt = self._play(done)
        point = paired.as_point(with_cause=is_final)
        metric = paired.look.decisive if paired.look else None
        is_alike = point and point.metrics and all(c.kind == "label" for c in point.changes)
        is_surprise = is_alike and paired.verdict == "unchanged" and len(set(self.values)) > 1
        found = AbTest(
            **starts.envelope(top, done, self),
            finished=halt is None,
            starts=paired.base.dealer.rows(top, metric),
            notes=[SIDES_LOOK_ALIKE] if is_surprise else [],
            verdict=paired.verdict,
            name=self.name,
            base=self.values[0],
            new=self.values[1],
            metric=metric.name if metric else None,
            thresholds=self.thresholds,
            comparison=point,
        )
        starts.set_lead(found, ab_lead(point, starts.cost_text(done), paired.failures), halt)
        return found

    def _play(self, done: list[Run]) -> tuple[PairedTest, Halt | None]:
        dealer = Dealer(self.name, done, self.thresholds)
        base, new = (Arm(value, dealer) for value in self.values)
        paired = PairedTest(base, new, "sample")
        return paired, starts.halt_of(lambda: paired.play(self.most_pairs or sys.maxsize))
