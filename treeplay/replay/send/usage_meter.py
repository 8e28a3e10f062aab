"""A process watches its own event loop and CPU, so that a slow client cannot pass for a server."""

import asyncio
import resource
import time
from pathlib import Path

from treeplay.replay.send.messages import ProcessUsage
from treeplay.store.record import NS_PER_S

_TICK_S = 0.025


class UsageMeter:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lags_ns: list[int] = []
        self._since = time.monotonic(), time.process_time()
        self._expect_tick()

    def take(self) -> ProcessUsage:
        (wall_s, cpu_s), self._since = self._since, (time.monotonic(), time.process_time())
        lags_ns, self._lags_ns = self._lags_ns, []
        return ProcessUsage(
            self._since[0] - wall_s, self._since[1] - cpu_s, lags_ns, _peak_rss_mb()
        )

    def stop(self) -> None:
        self._alarm.cancel()

    def _expect_tick(self) -> None:
        self._due_ns = time.monotonic_ns() + round(_TICK_S * NS_PER_S)
        self._alarm = self._loop.call_later(_TICK_S, self._tick)

    def _tick(self) -> None:
        self._lags_ns.append(max(time.monotonic_ns() - self._due_ns, 0))
        self._expect_tick()


def _peak_rss_mb() -> float:
    try:  # on Linux, getrusage would give the parent's peak if that was higher
        status = Path("/proc/self/status").read_bytes()
        return int(status.partition(b"VmHWM:")[2].split()[0]) / 2**10
    except (OSError, IndexError):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # macOS counts bytes
