"""`treeplay bisect`: which of these ordered values is the first bad one?"""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Self, cast

from msgspec import Struct

from treeplay.errors import InputError
from treeplay.experiments.options import Options
from treeplay.experiments.pace import Pace
from treeplay.experiments.strategies import starts
from treeplay.experiments.strategies.ab import the_varied
from treeplay.experiments.strategies.bisection import BinarySearch
from treeplay.experiments.strategies.next_run import NextRun
from treeplay.experiments.strategies.starts import Dealer, Halt, StartWanted
from treeplay.metrics.run import Run
from treeplay.reports.verdict import experiments as sentences
from treeplay.store.comparison import Thresholds
from treeplay.store.experiment import Bisection, Build, Hunt, ServerStart, Standing
from treeplay.verdict.decide import thresholds_of
from treeplay.verdict.metrics import TOKEN


class Bisect(Struct, tag_field="kind", tag="bisect"):
    name: str
    values: list[str]
    thresholds: Thresholds
    hunt: Hunt | None

    @classmethod
    def wanted_by(cls, options: Options) -> Self:
        name, values = the_varied(options, "build=oldest,...,newest")
        if twice := [value for at, value in enumerate(values) if value in values[:at]]:
            raise InputError(f"--vary {name} lists {twice[0]!r} twice; list each build once")
        hunt = cast(Hunt | None, options.bounds.hunt)
        return cls(name, values, thresholds_of(options.verdict), hunt)

    def next_run(self, options: Options, done: list[Run], pace: Pace) -> NextRun | None:
        bisection, _, wanted = self._search(done)
        if not isinstance(wanted, StartWanted):
            return None
        value, after_s = {self.name: wanted.value}, (bisection.starts_left - 1) * pace.run_s()
        name, values = starts.numbered(done, value), options.points[0][0] | value
        return NextRun(name, options.loads[0], values, why=wanted.purpose, after_s=after_s)

    def may_resume(self, earlier: object) -> bool:
        """With other builds, a last pair could be judged on starts that did not take turns."""
        return isinstance(earlier, Bisect) and earlier.values == self.values

    def answer(self, top: Path, done: list[Run], is_final: bool = True) -> Bisection:
        bisection, dealer, halt = self._search(done)
        searches = [bisection]
        while bisection.earlier and bisection.earlier.is_confirmed:
            searches.append(bisection := bisection.earlier)
        paired = bisection.last_pair if bisection.is_confirmed else bisection.ends
        point = paired.as_point(with_cause=is_final) if paired else None
        places = _suspects(bisection, halt)
        suspects = [self.values[at] for at in places]
        metric = bisection.metric or (TOKEN if bisection.hunt != "failure" else None)
        rows = dealer.rows(top, metric)
        builds = self._builds(searches, rows)
        found = Bisection(
            **starts.envelope(top, done, self),
            finished=halt is None,
            starts=rows,
            notes=list(self._notes(searches)),
            first_bad=suspects[0] if bisection.is_confirmed and len(suspects) == 1 else None,
            last_good=self.values[places[0] - 1] if places else None,
            range=suspects,
            name=self.name,
            hunt=bisection.hunt,
            metric=metric.name if metric else None,
            builds=builds,
            thresholds=self.thresholds,
            comparison=point,
        )
        is_broken = paired and (paired.base.is_broken or paired.new.is_broken)
        failures, cost = paired.failures if paired and is_broken else [], starts.cost_text(done)
        lead = sentences.bisect_lead(found, bisection.is_confirmed, cost, failures)
        starts.set_lead(found, lead, halt)
        return found

    def _builds(self, searches: list[BinarySearch], rows: list[ServerStart]) -> list[Build]:
        standings, builds = dict[int, Standing](), []
        for search in searches:
            bad = search.bounds[1] if search.bounds else len(self.values)
            standings = {
                at: "bad" if at > bad and each == "good" else each for at, each in standings.items()
            }
            standings |= search.standings
        for at, value in enumerate(self.values):
            own = [row for row in rows if row.labels.get(self.name) == value]
            levels = [row.change for row in own if row.change is not None]
            reasons = [(row.reason, row.reason_code) for row in own if row.reason]
            reason, code = reasons[-1] if reasons else (None, None)
            standing = standings.get(at, "undecided" if own else "untested")
            change = statistics.mean(levels) if levels else None
            builds.append(Build(value, standing, len(own), change, reason, code))
        return builds

    def _notes(self, searches: list[BinarySearch]) -> Iterator[str]:
        *later, last = searches
        for search in later:
            if point := search.last_pair and search.last_pair.as_point(with_cause=False):
                yield sentences.later_build_note(point)
        ends = last.earlier.ends if last.earlier else None
        if ends and ends.verdict != "unchanged" and ends.verdict != "improved":
            is_sure = ends.verdict == "regressed"
            yield sentences.earlier_build_note(ends.base.title, ends.new.title, is_sure)
        if last.hunt == "failure" and (worse := last.worse_before()):
            yield sentences.slower_while_running_note(worse[0])
        yield from _unexplained(last)

    def _search(self, done: list[Run]) -> tuple[BinarySearch, Dealer, Halt | None]:
        dealer = Dealer(self.name, done, self.thresholds)
        bisection = BinarySearch(self.values, dealer, self.hunt)
        return bisection, dealer, starts.halt_of(bisection.run)


def _suspects(bisection: BinarySearch, halt: Halt | None) -> range:
    """A last pair that does not differ casts doubt on every step that led to it."""
    if not bisection.bounds:
        return range(0)
    good, bad = bisection.bounds
    if not (bisection.is_confirmed or halt):
        judged = [at for at, each in bisection.standings.items() if each in ("good", "bad")]
        good, bad = min(judged), max(judged)
    return range(good + 1, bad + 1)


def _unexplained(bisection: BinarySearch) -> Iterator[str]:
    """Yield a note on what is worse at the last build than the pair accounts for."""
    ends, pair = (each and each.look for each in (bisection.ends, bisection.last_pair))
    if not (bisection.is_confirmed and ends and pair):
        return
    parts = {row.name: row for row in pair.rows}
    for whole in ends.rows:
        part = parts.get(whole.name)
        if whole.verdict == "regressed" and whole.is_primary and whole.interval and part:
            least = min(whole.worse * end for end in whole.interval)
            if least > (part.ruled_out or 0) + (whole.threshold or 0):
                yield sentences.unexplained_note(whole, part)
                return
