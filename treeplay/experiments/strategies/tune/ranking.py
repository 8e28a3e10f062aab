"""Successive halving: screen each combination on a short run, promote the best, confirm the winner.

Each choice is a function of the runs so far, so a resumed search goes on as it would have.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from treeplay.experiments.options import Load
from treeplay.experiments.pace import Pace, seconds_of
from treeplay.experiments.serving import Combination
from treeplay.metrics.run import Run

SCREEN, FULL, CONFIRM = "screening", "in full", "confirm"
TIE = 0.01  # outputs closer than this are told apart only by the noise between starts
_PROMOTED_SHARE, _FEWEST_PROMOTED = 0.25, 3  # of the screened, once one has met the SLO in full
_SCREENING_SHARE = 0.6  # of the budget, at most
_SLACK = 1.05  # on the time that a run is expected to take
_GOLDEN_RATIO = 0.618  # its multiples spread evenly over a grid of any size


class Choice(NamedTuple):
    combination: int
    load: int  # its place among the loads, from the lowest
    purpose: str


@dataclass(eq=False)
class Entry:
    """The runs of one combination at one load."""

    combination: int
    load: int
    per_gpu: bool
    screens: list[Run] = field(default_factory=list)
    fulls: list[Run] = field(default_factory=list)
    lost: list[Run] = field(default_factory=list)  # perhaps by chance, and so made again
    _has_just_lost: bool = False

    def add(self, run: Run, is_full: bool) -> None:
        """A crash, or a run that the client spoiled, counts as a miss only if it comes again."""
        has_crashed = run.status in ("failed", "aborted") and not _is_out_of_memory(run)
        self._has_just_lost = bool(run.inconclusive or has_crashed) and not self._has_just_lost
        (self.lost if self._has_just_lost else self.fulls if is_full else self.screens).append(run)

    @property
    def longest(self) -> list[Run]:
        return self.fulls or self.screens

    @property
    def output(self) -> float:
        return statistics.mean(map(self.output_in, self.longest))

    @property
    def screened_output(self) -> float | None:
        return self.output_in(self.screens[-1]) if self.screens else None

    @property
    def slo_ratio(self) -> float:
        return max(map(slo_ratio_of, self.longest))

    @property
    def meets_slo(self) -> bool:
        return self.slo_ratio <= 1

    @property
    def margin(self) -> float:
        """Return how far a figure may be off by chance, as a screening run has few requests."""
        return 2 / math.sqrt(max(self.longest[-1].result.requests.total, 1))

    @property
    def is_near_miss(self) -> bool:
        return not self.fulls and 1 < self.slo_ratio <= 1 + self.margin

    @property
    def gpus(self) -> int:
        return (self.longest[0].result.per_gpu.gpus or 1) if self.per_gpu else 1

    def output_in(self, run: Run) -> float:
        """Return the run's output tok/s, for each GPU where the GPUs of all runs are known."""
        result = run.result
        if not run.valid or run.inconclusive:
            return 0.0
        return (result.per_gpu.output_tok_s if self.per_gpu else result.output_tok_s) or 0.0


class Ranking:
    def __init__(
        self,
        combinations: Sequence[Combination],
        loads: Sequence[Load],
        duration: float | None,
        done: Sequence[Run],
    ) -> None:
        self.combinations, self.loads = combinations, loads
        self.per_gpu = all(run.result.per_gpu.gpus for run in done if run.has_begun)
        found: dict[tuple[int, int], Entry] = {}
        for run in done:
            settings = run.result.settings
            load = Load(settings.conc, settings.rate)
            if settings.vary in combinations and load in loads:
                key = combinations.index(settings.vary), loads.index(load)
                entry = found.setdefault(key, Entry(*key, self.per_gpu))
                entry.add(run, is_full=settings.duration == duration)
        self.only_lost = {key[0]: each.lost[-1] for key, each in found.items() if not each.longest}
        self.entries = [entry for entry in found.values() if entry.longest]
        still_in = (entry for entry in self.entries if not self.is_ruled_out(entry))
        self._ranked = sorted(still_in, key=lambda entry: -entry.output)
        self._meeting = [entry for entry in self._ranked if entry.meets_slo]
        passed = [entry for entry in self._meeting if entry.fulls]
        self.confirmed = next((entry for entry in passed if entry.fulls[1:]), None)
        self.leader = next(iter(passed), None)
        if (
            self.leader
            and self.confirmed
            and self.leader.output <= self.confirmed.output * (1 + TIE)
        ):
            self.leader = self.confirmed

    def of(self, combination: int) -> dict[int, Entry]:
        own = (entry for entry in self.entries if entry.combination == combination)
        return {entry.load: entry for entry in sorted(own, key=lambda entry: entry.load)}

    def is_ruled_out(self, entry: Entry) -> bool:
        """More load never helps a latency, so a miss in full also rules out the loads above it."""
        lower = (each for each in self.of(entry.combination).values() if each.load < entry.load)
        return not entry.fulls and any(each.fulls and not each.meets_slo for each in lower)

    def expected_output(self, entry: Entry) -> float:
        """Return a screened entry's output, raised by as much as the leader's rose in full."""
        leader = self.leader
        gain = leader.output / leader.screened_output if leader and leader.screened_output else 1
        return entry.output * max(gain, 1)

    @property
    def to_promote(self) -> list[Entry]:
        """Return the screened entries that may yet beat the leader: the best, then near misses."""
        most = max(_PROMOTED_SHARE * len(self.entries), _FEWEST_PROMOTED)
        if self.leader and sum(bool(entry.fulls) for entry in self.entries) >= most:
            return []
        least = self.leader.output if self.leader else 0
        near = [entry for entry in self._ranked if entry.is_near_miss]
        screened = (entry for entry in (*self._meeting, *near) if not entry.fulls)
        return [
            entry for entry in screened if self.expected_output(entry) * (1 + entry.margin) > least
        ]

    @property
    def to_screen(self) -> list[Choice]:
        """Return each combination's next load, those most like the best so far first.

        The budget may not reach them all. Those that are equally alike are spread over the grid.
        """
        count = len(self.combinations)
        order = sorted(range(count), key=lambda at: (at - count // 2) * _GOLDEN_RATIO % 1)
        nearest_slo = min(self.entries, key=lambda entry: entry.slo_ratio, default=None)
        if (best := next(iter(self._meeting), nearest_slo)) and best.output:
            like = self.combinations[best.combination].items()
            order.sort(key=lambda at: len(like - self.combinations[at].items()))
        order.sort(key=lambda at: not self.of(at))  # one that has begun is finished first
        loads = ((at, self._next_load(self.of(at))) for at in order)
        return [Choice(at, load, SCREEN) for at, load in loads if load is not None]

    def choose(self, pace: Pace, screening_s: float | None) -> Choice | None:
        """`screening_s` is the length of a screening run, or None if every run is in full."""
        screen_s, full_s = _SLACK * pace.run_s(screening_s), _SLACK * pace.run_s()
        screen, best = next(iter(self.to_screen), None), next(iter(self.to_promote), None)
        screened_s = sum(seconds_of(run) for entry in self.entries for run in entry.screens)
        spent_s = screened_s + sum(seconds_of(run) for e in self.entries for run in e.fulls)
        has_share = screened_s < _SCREENING_SHARE * (spent_s + pace.left_s)
        # There must be time for the winner's run in full, and for its confirmation.
        kept_s = full_s * (2 if screening_s and self._meeting else 1)
        has_prospect = best and best.meets_slo
        if screen and (has_share or not has_prospect) and pace.fits(screen_s + kept_s):
            return screen
        is_last_chance = not self.leader and not pace.fits(2 * full_s)
        if best and is_last_chance:
            best = min(self.to_promote, key=lambda entry: entry.slo_ratio)
        if best and pace.fits((2 * full_s) if self.leader else pace.run_s()):
            return Choice(best.combination, best.load, FULL)
        if self.leader and self.leader is not self.confirmed:
            return Choice(self.leader.combination, self.leader.load, CONFIRM)
        return screen if screen and not self.entries else None

    def _next_load(self, own: dict[int, Entry]) -> int | None:
        """Begin at the best load so far, and climb to this combination's own best."""
        front = next(iter(self._meeting), None)
        if not own:
            tried = [entry.load for entry in self.entries if entry.longest[0].has_begun]
            return front.load if front else min(tried, default=len(self.loads) // 2)
        lowest = own[min(own)]
        if not any(run.has_begun for entry in own.values() for run in entry.longest):
            # A recipe may size its CUDA graphs by the load, so it gets one try at a lower one.
            may_fit = len(own) == 1 and lowest.load and _is_out_of_memory(lowest.longest[0])
            return lowest.load - 1 if may_fit else None
        best = next(
            (each for each in self._meeting if each.combination == lowest.combination), None
        )
        if best and best.load + 1 < len(self.loads) and best.load + 1 not in own:
            return best.load + 1
        # Less load gives less output, unless there are fewer GPUs or the server was past its knee.
        below = lowest.load - 1
        may_win = not front or front is best or below >= front.load or lowest.gpus < front.gpus
        return below if below >= 0 and may_win and best in (None, lowest) else None


def slo_ratio_of(run: Run) -> float:
    """Return the run's worst figure over its limit. The SLO is met up to 1."""
    if not run.valid or run.inconclusive:
        return math.inf
    ratios = [0.0]
    for name, each in run.result.slo.limits.items() if run.result.slo else ():
        if not each.value or each.met is None:
            return math.inf
        over = each.value / each.limit if name.endswith("_ms") else each.limit / each.value
        ratios.append(min(over, 1) if each.met else max(over, math.nextafter(1, 2)))
    return max(ratios)


def _is_out_of_memory(run: Run) -> bool:
    return bool(run.result.launch and run.result.launch.out_of_memory)
