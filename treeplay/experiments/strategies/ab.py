"""`treeplay ab`: is the second of two values worse?"""

import math
import sys
from pathlib import Path
from typing import Self

from msgspec import Struct

from treeplay.errors import InputError
from treeplay.experiments.options import Options
from treeplay.experiments.pace import Pace, seconds_of
from treeplay.experiments.strategies import starts
from treeplay.experiments.strategies.duel import MOST_PAIRS, USUAL_PAIRS, Duel, why_and_what
from treeplay.experiments.strategies.next_run import NextRun
from treeplay.experiments.strategies.starts import Contestant, Dealer, Halt, StartWanted
from treeplay.metrics.run import Run
from treeplay.metrics.verdict.judge import thresholds_of, worse_by
from treeplay.metrics.verdict.lead import findings, ruled_out
from treeplay.metrics.verdict.words import change_text, listed, lower
from treeplay.store.comparison import ComparedPoint, Thresholds
from treeplay.store.experiment import AbTest

_ALIKE = (
    "The servers of the two sides report the same version and flags. If that is a surprise, check "
    "that the command uses the value."
)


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
        duel, wanted = self._play(done)
        if not isinstance(wanted, StartWanted):
            return None
        counts = len(duel.base.runs), len(duel.new.runs)
        of_this_pair = 1 + (counts[0] == counts[1])
        pair_s = sum(seconds_of(side.runs[-1]) for side in (duel.base, duel.new) if side.runs)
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
        duel, halt = self._play(done)
        point = duel.as_point(with_cause=is_final)
        metric = duel.look.decisive if duel.look else None
        is_alike = point and point.metrics and all(c.kind == "label" for c in point.changes)
        is_surprise = is_alike and duel.verdict == "unchanged" and len(set(self.values)) > 1
        return AbTest(
            **starts.envelope(top, done, self, _lead(duel, point, halt, done)),
            finished=halt is None,
            starts=duel.base.dealer.rows(top, metric),
            notes=[_ALIKE] if is_surprise else [],
            verdict=duel.verdict,
            name=self.name,
            base=self.values[0],
            new=self.values[1],
            metric=metric.name if metric else None,
            thresholds=self.thresholds,
            comparison=point,
        )

    def _play(self, done: list[Run]) -> tuple[Duel, Halt | None]:
        dealer = Dealer(self.name, done)
        base, new = (Contestant(value, dealer) for value in self.values)
        duel = Duel(base, new, self.thresholds, "sample")
        return duel, starts.halt_of(lambda: duel.play(self.most_pairs or sys.maxsize))


def _lead(duel: Duel, point: ComparedPoint | None, halt: Halt | None, done: list[Run]) -> list[str]:
    noise = (
        f"; steps vary by {point.noise.deviation:.2%} between them" if point and point.noise else ""
    )
    cost = f"Compared: {duel.new.title} against {duel.base.title}, {starts.cost_text(done)}{noise}."
    rest = [starts.unfinished_text(halt)] if halt else []
    if not point:
        why = "; ".join(duel.failures) or "each side needs a whole run"
        return [f"Not compared: {why}", *rest]
    failed = [f"Failed: {each}." for each in duel.failures if not point.problem]
    if point.verdict == "unchanged":
        first = [f"Unchanged: {ruled_out([point])}"]
    elif point.verdict == "too_noisy":
        first = _undecided(point)
        rest = rest or ["Unfinished: with --resume and a --budget, it takes more starts."]
    else:
        first = [f"{str(point.verdict).capitalize()}: {findings(point)}"]
    return [*first, cost, *failed, *why_and_what(point), *rest]


def _undecided(point: ComparedPoint) -> list[str]:
    if not any(row.interval for row in point.metrics):
        why = "one start of each side cannot tell a change from the variation between starts"
        worse = [row for row in point.metrics if worse_by(row) > (row.threshold or math.inf)]
        worse.sort(key=lambda row: -worse_by(row))
        seen = listed([f"{lower(m.title)} {change_text(m.change, m.unit)}" for m in worse[:3]])
        lines = [f"Too noisy to tell: {why}", "Ruled out: nothing yet."]
        return [*lines, f"Seen so far: {seen}."] if seen else lines
    return [
        f"Too noisy to tell: {findings(point, with_remedy=False)}",
        f"Ruled out: {ruled_out([point]).replace('nothing', 'anything', 1)}.",
    ]
