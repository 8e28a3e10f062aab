"""Time as the scheduler sees it: nanoseconds from the start of the run, real or virtual."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from treeplay.store.record import NS_PER_S


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    def now_ns(self) -> int: ...

    def call_at(self, when_ns: int, callback: Callable[[], None]) -> Timer:
        """The callback may come a little early, so it must look at the time itself."""


class LoopClock:
    def __init__(self) -> None:
        self.origin_ns = time.monotonic_ns()
        self.origin_unix = time.time()
        self._loop = asyncio.get_running_loop()

    def now_ns(self) -> int:
        return time.monotonic_ns() - self.origin_ns

    def call_at(self, when_ns: int, callback: Callable[[], None]) -> Timer:
        wait_s = (when_ns - self.now_ns()) / NS_PER_S
        if wait_s <= 0:
            return self._loop.call_soon(callback)
        # uvloop's timers count whole milliseconds; a shorter wait would spin.
        return self._loop.call_later(max(wait_s, 0.001), callback)


def to_ns(seconds: float) -> int:
    return round(seconds * NS_PER_S)
