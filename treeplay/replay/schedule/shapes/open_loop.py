"""In an open loop, plays arrive on their own schedule, whatever the server does.

Each arrival time follows from the previous one and never from the clock, so a late client cannot
lower the load. The next arrival is drawn only when the previous one starts, so a backlog costs no
memory.
"""

from collections.abc import Callable, Iterator

from treeplay.replay.schedule.clock import Timer, to_ns
from treeplay.replay.schedule.shapes.shape import Lanes, SampledTree
from treeplay.settings import Settings
from treeplay.store.record import NS_PER_S

# This returns the seconds between the arrivals of two consecutive plays.
GapFunction = Callable[[SampledTree, SampledTree], float]

# A larger backlog is estimated from the rate, as drawing millions would delay the end of the run.
_MAX_COUNTED_ARRIVALS = 100_000


class OpenLoop:
    def __init__(
        self,
        make_gap_function: Callable[[Settings], GapFunction],
        lanes: Lanes,
        trees: Iterator[SampledTree],
    ) -> None:
        self._gap_s = make_gap_function(lanes.settings)
        self._lanes = lanes
        self._trees = trees
        self._next = next(trees, None)
        self._next_due_ns = 0
        self._alarm: Timer | None = None

    @property
    def has_more(self) -> bool:
        return self._next is not None

    def fill_lanes(self) -> None:
        """Do nothing, because an open loop starts empty."""

    def on_stage_began(self, now_ns: int) -> None:
        self._next_due_ns = now_ns
        self._start_next_if_due()

    def on_lane_freed(self, freed_ns: int) -> None:
        self._start_next_if_due()

    def count_never_started(self, end_ns: int) -> int:
        if not self._is_full() or self._lanes.stage.requests_left == 0:
            return 0
        rate = self._lanes.settings.rate
        count = 0
        while self._next and self._next_due_ns < end_ns:
            if rate and count == _MAX_COUNTED_ARRIVALS:
                return count + round((end_ns - self._next_due_ns) / NS_PER_S * rate)
            count += 1
            if rate:  # The gaps do not depend on the trees, so no tree needs to be read.
                self._next_due_ns += to_ns(self._gap_s(self._next, self._next))
            else:
                self._draw_after(self._next)
        return count

    def _is_full(self) -> bool:
        return len(self._lanes.plays) == self._lanes.settings.conc

    def _start_next_if_due(self) -> None:
        """Start at most one play, so that a rate too high to send cannot starve the event loop."""
        lanes, sampled, due_ns = self._lanes, self._next, self._next_due_ns
        if self._alarm:
            self._alarm.cancel()
        if not sampled or not lanes.is_sending or self._is_full():
            return
        if due_ns <= lanes.clock.now_ns():
            start_ns = max(lanes.lane_free_since_ns, due_ns) if lanes.settings.conc else due_ns
            self._draw_after(sampled)
            lanes.start_play(sampled, start_ns, lane_wait_ns=start_ns - due_ns)
        self._alarm = lanes.clock.call_at(self._next_due_ns, self._start_next_if_due)

    def _draw_after(self, previous: SampledTree) -> None:
        """Take the next tree from the sampler, and set the time at which it is due."""
        self._next = next(self._trees, None)
        if self._next:
            self._next_due_ns += to_ns(self._gap_s(previous, self._next))
