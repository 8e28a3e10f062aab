"""A virtual clock jumps from timer to timer, so an hour costs only the CPU time of its events."""

import contextlib
import heapq
import itertools
from collections.abc import Callable, Coroutine


class _VirtualTimer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback: Callable[[], None] | None = callback

    def cancel(self) -> None:
        self.callback = None


class VirtualClock:
    def __init__(self) -> None:
        self._now_ns = 0
        self._timers: list[tuple[int, int, _VirtualTimer]] = []
        self._order = itertools.count()

    def now_ns(self) -> int:
        return self._now_ns

    def call_at(self, when_ns: int, callback: Callable[[], None]) -> _VirtualTimer:
        timer = _VirtualTimer(callback)
        heapq.heappush(self._timers, (max(when_ns, self._now_ns), next(self._order), timer))
        return timer

    def run(self, work: Coroutine[None, None, None]) -> None:
        """Run a coroutine that waits only on this clock. It never suspends, so it needs no loop."""
        with contextlib.suppress(StopIteration):
            work.send(None)
            raise RuntimeError("the coroutine awaited something other than the virtual clock")

    def wake(self) -> None:
        """Do nothing, because `wait_until` checks its condition after every timer."""

    async def wait_until(self, is_done: Callable[[], bool], deadline_ns: int | None) -> None:
        while not is_done():
            if deadline_ns is not None and (not self._timers or self._timers[0][0] > deadline_ns):
                self._now_ns = max(self._now_ns, deadline_ns)
                return
            if not self._timers:
                raise RuntimeError("deadlock: the condition is not met, and no timer is left")
            when_ns, _, timer = heapq.heappop(self._timers)
            if timer.callback:
                self._now_ns = when_ns
                timer.callback()
