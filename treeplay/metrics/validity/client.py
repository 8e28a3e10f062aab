"""Was it the server that was measured, or the client?"""

import numpy as np

from treeplay.metrics.stats import describe, ratio
from treeplay.metrics.table import Table
from treeplay.store.codes import Code, Notice
from treeplay.store.histogram import Histogram
from treeplay.store.record import NS_PER_MS
from treeplay.store.result import ClientFigures, ProcessFigures, Result
from treeplay.store.state import ProcessHealth, State

# A client is the limit when its delay is large both in itself and against what it measures.
_DELAY_FLOOR_MS = 10.0
_DELAY_SHARE = 0.05
_SATURATED_CPU = 0.95
_BUSY_CPU = 0.8
_SHORTEST_JUDGED_S = 2.0
_SHORTEST_STALL_S = 0.7
_FEWEST_JUDGED_REQUESTS = 20
_WARNED_LAG_MS = 50.0
_WARNED_LATE_MS = 250.0
_REMEDY = "add --workers, give treeplay more or quieter cores, or spread it with --ray"


def client_figures(table: Table, state: State) -> ClientFigures:
    workers = [process for process in state.processes if process.name != "coordinator"]
    processes = [_describe(process) for process in state.processes]
    late_ms = np.maximum(table.delay_ms() - table["lane_wait_ns"] / NS_PER_MS, 0)
    # All lanes are due at the window's first instant, and they start one by one on purpose.
    opening_ns = np.min(table["due_ns"][table.measured], initial=np.inf)
    late_ms[table["due_ns"] == opening_ns] = np.nan
    stall_area_s2, seconds = sum(w.stall_area_s2 for w in workers), sum(w.seconds for w in workers)
    return ClientFigures(
        workers=len(workers),
        cpu=max((process.cpu or 0.0 for process in processes), default=None),
        loop_lag_ms=Histogram(worker.loop_lag_us for worker in workers).in_ms(),
        added_delay_ms=ratio(1000 * stall_area_s2, seconds),
        send_lag_ms=describe(
            late_ms, Notice(Code.NO_SAMPLES, "no request was due after the first instant")
        ),
        processes=processes,
    )


def _describe(process: ProcessHealth) -> ProcessFigures:
    return ProcessFigures(
        name=process.name,
        cpu=ratio(process.cpu_s, process.seconds),
        added_delay_ms=ratio(1000 * process.stall_area_s2, process.seconds),
        peak_rss_mb=process.peak_rss_mb,
        host=process.host,
        clock_offset_ms=process.clock_offset_ms,
        clock_error_ms=process.clock_error_ms,
    )


def judge_client(result: Result) -> tuple[list[Notice], list[Notice]]:
    """Reasons to call the run invalid, and warnings."""
    client, processes = result.client, result.client.processes
    ttft_ms, e2e_ms = result.ttft_ms.p50, result.e2e_ms.mean
    if ttft_ms is None or not processes:
        return [], []
    limits = []
    # One hiccup must not decide a run of a second or of a few requests.
    seconds, lag = result.window.seconds, client.send_lag_ms
    added_ms = max(process.added_delay_ms or 0 for process in processes[:-1])
    late_ms = lag.mean or 0
    most_added_ms = max(_DELAY_FLOOR_MS, _DELAY_SHARE * ttft_ms)
    if added_ms * min(seconds / _SHORTEST_JUDGED_S, 1) > most_added_ms:
        limits.append(f"a worker noticed chunks {added_ms:.0f} ms late on average")
    most_late_ms = 2 * max(_DELAY_FLOOR_MS, _DELAY_SHARE * (e2e_ms or ttft_ms))
    if late_ms * min(lag.count / _FEWEST_JUDGED_REQUESTS, 1) > most_late_ms:
        limits.append(f"requests left {late_ms:.0f} ms late on average")
    # Requests that a stalled coordinator never sent are in no figure of lateness.
    held_ms = processes[-1].added_delay_ms or 0
    if held_ms > most_late_ms and held_ms / 1000 * seconds > _SHORTEST_STALL_S**2 / 2:
        limits.append(f"its coordinator stalled, and held requests {held_ms:.0f} ms on average")
    busiest = max(processes, key=lambda process: process.cpu or 0)
    cpu = (client.cpu or 0) if seconds >= _SHORTEST_JUDGED_S else 0
    load = f"its {busiest.name} used {cpu:.0%} of a core"
    if cpu >= _SATURATED_CPU:
        limits.append(load)
    if limits:
        return [
            Notice(
                Code.CLIENT_LIMITED, f"the client limited the run: {'; '.join(limits)}; {_REMEDY}"
            )
        ], []
    if (lag.p99 or 0) > max(_WARNED_LATE_MS, most_late_ms):
        return [], [
            Notice(
                Code.CLIENT_BUSY, f"some requests left late ({lag.p99:.0f} ms at p99); {_REMEDY}"
            )
        ]
    lag_ms = client.loop_lag_ms.p99 or 0
    if lag_ms > _WARNED_LAG_MS:
        return [], [
            Notice(
                Code.CLIENT_BUSY,
                f"the client's event loop lagged ({lag_ms:.0f} ms at p99); {_REMEDY}",
            )
        ]
    if (longest_ms := client.loop_lag_ms.max or 0) > 1000 * _SHORTEST_STALL_S:
        return [], [
            Notice(
                Code.CLIENT_BUSY,
                f"a worker of the client stalled for {longest_ms / 1000:.1f} s; {_REMEDY}",
            )
        ]
    return [], [
        Notice(Code.CLIENT_BUSY, f"the client is near its limit: {load}; {_REMEDY}")
    ] if cpu >= _BUSY_CPU else []
