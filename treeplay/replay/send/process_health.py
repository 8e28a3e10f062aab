"""This module sums each client process's CPU time and event loop lag, from the window's start."""

from treeplay.replay.send.messages import HealthReport
from treeplay.replay.send.workers import WorkerHandle
from treeplay.store.histogram import Histogram
from treeplay.store.record import NS_PER_MS, NS_PER_S
from treeplay.store.state import ProcessHealth


class ClientHealth:
    def __init__(self, workers: list[WorkerHandle]) -> None:
        self.is_counting = False  # True during the measurement window
        self._has_counted = False
        self._workers = workers
        names = [f"worker {worker.number}" for worker in workers]
        self._processes = [ProcessHealth(name) for name in [*names, "coordinator"]]
        self._lags = [Histogram() for _ in self._processes]

    def add(self, usage: HealthReport, worker: WorkerHandle | None = None) -> None:
        """Add a worker's report, or the coordinator's own if `worker` is None."""
        index = worker.number if worker else -1
        process = self._processes[index]
        process.peak_rss_mb = usage.peak_rss_mb
        if self.is_counting:
            process.seconds += usage.seconds
            process.cpu_s += usage.cpu_s
            self._has_counted = True
        if self._has_counted:  # Loop lag in the grace period delays measured requests too.
            process.stall_area_s2 += sum((lag / NS_PER_S) ** 2 for lag in usage.lags_ns) / 2
            self._lags[index].add(usage.lags_ns)

    def processes(self) -> list[ProcessHealth]:
        for process, lags in zip(self._processes, self._lags, strict=True):
            process.loop_lag_us = lags.encode()
        for process, worker in zip(self._processes, self._workers, strict=False):
            if worker.link.host is not None:
                process.host = worker.link.host
                process.clock_offset_ms = worker.clock_offset_ns / NS_PER_MS
                process.clock_error_ms = worker.clock_error_ns / NS_PER_MS
        return self._processes
