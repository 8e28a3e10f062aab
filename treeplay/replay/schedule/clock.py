"""A clock gives the scheduler its time, real or virtual, in nanoseconds since the run began."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from treeplay.store.record import NS_PER_S

_POLL_INTERVAL_NS = NS_PER_S // 2


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    def now_ns(self) -> int: ...

    def call_at(self, when_ns: int, callback: Callable[[], None]) -> Timer:
        """Schedule a callback. It may run slightly early, so it must check the time itself."""

    async def wait_until(self, is_done: Callable[[], bool], deadline_ns: int | None) -> None:
        """Wait until `is_done` returns True, or until the deadline if there is one."""

    def wake(self) -> None:
        """Make `wait_until` check its condition again."""


class LoopClock:
    """This clock runs in real time, on the event loop."""

    def __init__(self) -> None:
        self.origin_ns = time.monotonic_ns()
        self.origin_unix = time.time()
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()

    def now_ns(self) -> int:
        return time.monotonic_ns() - self.origin_ns

    def call_at(self, when_ns: int, callback: Callable[[], None]) -> Timer:
        wait_s = (when_ns - self.now_ns()) / NS_PER_S
        if wait_s <= 0:
            return self._loop.call_soon(callback)
        # uvloop's timers count whole milliseconds; a shorter wait would spin.
        return self._loop.call_later(max(wait_s, 0.001), callback)

    async def wait_until(self, is_done: Callable[[], bool], deadline_ns: int | None) -> None:
        while not is_done() and (deadline_ns is None or self.now_ns() < deadline_ns):
            next_poll_ns = self.now_ns() + _POLL_INTERVAL_NS
            alarm = self.call_at(min(next_poll_ns, deadline_ns or next_poll_ns), self.wake)
            self._woken.clear()
            await self._woken.wait()
            alarm.cancel()

    def wake(self) -> None:
        self._woken.set()


def to_ns(seconds: float) -> int:
    return round(seconds * NS_PER_S)
