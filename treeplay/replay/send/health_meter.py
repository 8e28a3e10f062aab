"""This module measures a process's own CPU time and event loop lag.

Without these, a slow client could be mistaken for a slow server.
"""

import asyncio
import resource
import time
from pathlib import Path

from treeplay.replay.send.messages import HealthReport
from treeplay.store.record import NS_PER_S

_TICK_S = 0.025


class HealthMeter:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lags_ns: list[int] = []
        self._wall_s = time.monotonic()
        self._cpu_s = time.process_time()
        self._schedule_tick()

    def take(self) -> HealthReport:
        """Return the usage since the last call, and start counting again."""
        wall_s = time.monotonic()
        cpu_s = time.process_time()
        usage = HealthReport(
            wall_s - self._wall_s, cpu_s - self._cpu_s, self._lags_ns, _peak_rss_mb()
        )
        self._wall_s = wall_s
        self._cpu_s = cpu_s
        self._lags_ns = []
        return usage

    def stop(self) -> None:
        self._alarm.cancel()

    def _schedule_tick(self) -> None:
        self._due_ns = time.monotonic_ns() + round(_TICK_S * NS_PER_S)
        self._alarm = self._loop.call_later(_TICK_S, self._tick)

    def _tick(self) -> None:
        self._lags_ns.append(max(time.monotonic_ns() - self._due_ns, 0))
        self._schedule_tick()


def _peak_rss_mb() -> float:
    try:  # On Linux, getrusage would give the parent's peak if that was higher.
        status = Path("/proc/self/status").read_bytes()
        return int(status.partition(b"VmHWM:")[2].split()[0]) / 2**10
    except (OSError, IndexError):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # macOS counts bytes.
