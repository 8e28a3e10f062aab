"""The open loop: plays are due at times of their own, whatever the server does.

Each time follows from the one before and never from the clock, so lateness cannot thin the load.
An arrival is drawn only when it is taken, so a backlog costs no memory.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from treeplay.replay.schedule.clock import Timer, to_ns
from treeplay.replay.schedule.shapes.shape import Draw
from treeplay.settings import Settings
from treeplay.store.record import NS_PER_S

if TYPE_CHECKING:
    from treeplay.replay.schedule.scheduler import Scheduler

Gap = Callable[[Draw, Draw], float]  # seconds from the start of one play to that of the next

# Arrivals beyond these are reckoned from the rate: drawing millions would hold up the end of a run.
_MOST_COUNTED = 100_000


class OpenLoop:
    def __init__(
        self, gaps: Callable[[Settings], Gap], scheduler: "Scheduler", draws: Iterator[Draw]
    ) -> None:
        self._gap_s = gaps(scheduler.settings)
        self._scheduler = scheduler
        self._draws = draws
        self._next = next(draws, None)
        self._due_ns = 0  # of the next one
        self._alarm: Timer | None = None

    @property
    def has_more(self) -> bool:
        return self._next is not None

    def fill_lanes(self) -> None:
        """Lanes fill as plays arrive."""

    def note_stage_began(self, now_ns: int) -> None:
        self._due_ns = now_ns
        self._admit()

    def note_lane_freed(self, freed_ns: int) -> None:
        self._admit()

    def count_unstarted(self, end_ns: int) -> int:
        if not self._is_full() or self._scheduler.stage.requests_left == 0:
            return 0
        dropped, rate = 0, self._scheduler.settings.rate
        while self._next and self._due_ns < end_ns:
            if rate and dropped == _MOST_COUNTED:
                return dropped + round((end_ns - self._due_ns) / NS_PER_S * rate)
            dropped += 1
            if rate:  # times do not depend on the trees, so none is read
                self._due_ns += to_ns(self._gap_s(self._next, self._next))
            else:
                self._take(self._next)
        return dropped

    def _is_full(self) -> bool:
        return len(self._scheduler.plays) == self._scheduler.settings.conc

    def _admit(self) -> None:
        """One arrival a call, so that a rate beyond our power does not shut out all else."""
        scheduler = self._scheduler
        if self._alarm:
            self._alarm.cancel()
        if not self._next or not scheduler.is_sending or self._is_full():
            return
        if (due_ns := self._due_ns) <= scheduler.clock.now_ns():
            start_ns = max(scheduler.lane_free_ns, due_ns) if scheduler.settings.conc else due_ns
            scheduler.begin(self._take(self._next), start_ns, start_ns - due_ns)
        self._alarm = scheduler.clock.call_at(self._due_ns, self._admit)

    def _take(self, draw: Draw) -> Draw:
        self._next = next(self._draws, None)
        if self._next:
            self._due_ns += to_ns(self._gap_s(draw, self._next))
        return draw
