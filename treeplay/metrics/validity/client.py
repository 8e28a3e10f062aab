"""This module checks that a run measured the server, and not the client.

Each client process measures its own CPU use and its event loop's lag. A delay makes the run invalid
only if it is large both in itself and relative to the latency that is being measured:

- a worker noticed chunks late by over 10 ms on average, and by over 5% of the median TTFT;
- requests were sent late, or the coordinator's lag delayed them, by over 20 ms on average and by
  over 10% of their mean latency; or
- a process used 95% of a core.

Otherwise there is a warning for a p99 send lag of 250 ms, a p99 loop lag of 50 ms, one lag of
0.7 s, or 80% of a core. A window under 2 s or 20 requests is judged more leniently, so that one
hiccup does not decide it.
"""

from collections.abc import Iterator

import numpy as np

from treeplay.metrics.stats import describe, ratio
from treeplay.metrics.table import Table
from treeplay.store.codes import Code, Notice
from treeplay.store.histogram import Histogram
from treeplay.store.record import NS_PER_MS
from treeplay.store.result import ClientFigures, ProcessFigures, Result
from treeplay.store.state import ProcessHealth, State

_DELAY_FLOOR_MS = 10.0
_DELAY_SHARE = 0.05
_SATURATED_CPU = 0.95
_BUSY_CPU = 0.8
_SHORT_WINDOW_S = 2.0
_FEW_REQUESTS = 20
_LONG_LAG_S = 0.7
_WARN_LOOP_LAG_MS = 50.0
_WARN_SEND_LAG_MS = 250.0
_REMEDY = "add --workers, give treeplay more cores or less busy ones, or spread it with --ray"


def client_figures(table: Table, state: State) -> ClientFigures:
    workers = [process for process in state.processes if process.name != "coordinator"]
    processes = [_process_figures(process) for process in state.processes]
    send_lag_ms = np.maximum(table.delay_ms() - table["lane_wait_ns"] / NS_PER_MS, 0)
    # Several lanes may be due at the window's first instant. They start one at a time on purpose,
    # so that none counts another's set-up as TTFT, and that wait is not lag.
    first_due_ns = np.min(table["due_ns"][table.measured], initial=np.inf)
    send_lag_ms[table["due_ns"] == first_due_ns] = np.nan
    lag_area_s2 = sum(worker.stall_area_s2 for worker in workers)
    seconds = sum(worker.seconds for worker in workers)
    return ClientFigures(
        workers=len(workers),
        cpu=max((process.cpu or 0.0 for process in processes), default=None),
        loop_lag_ms=Histogram(worker.loop_lag_us for worker in workers).in_ms(),
        added_delay_ms=ratio(1000 * lag_area_s2, seconds),
        send_lag_ms=describe(
            send_lag_ms, Notice(Code.NO_SAMPLES, "no request was due after the first instant")
        ),
        processes=processes,
    )


def _process_figures(process: ProcessHealth) -> ProcessFigures:
    return ProcessFigures(
        name=process.name,
        cpu=ratio(process.cpu_s, process.seconds),
        added_delay_ms=ratio(1000 * process.stall_area_s2, process.seconds),
        peak_rss_mb=process.peak_rss_mb,
        host=process.host,
        clock_offset_ms=process.clock_offset_ms,
        clock_error_ms=process.clock_error_ms,
    )


def client_problems(result: Result) -> Iterator[Notice]:
    """Yield one problem, with all its symptoms, if the client limited the run."""
    if _can_judge(result) and (symptoms := _symptoms_of_limit(result)):
        yield Notice(
            Code.CLIENT_LIMITED, f"the client limited the run: {'; '.join(symptoms)}; {_REMEDY}"
        )


def client_warnings(result: Result) -> Iterator[Notice]:
    """Yield at most one warning, if the client was busy but did not limit the run."""
    if not _can_judge(result) or _symptoms_of_limit(result):
        return
    client = result.client
    send_lag_ms = client.send_lag_ms.p99 or 0
    loop_lag_ms = client.loop_lag_ms.p99 or 0
    longest_lag_ms = client.loop_lag_ms.max or 0
    if send_lag_ms > max(_WARN_SEND_LAG_MS, _max_send_lag_ms(result)):
        symptom = f"some requests were sent late ({send_lag_ms:.0f} ms at p99)"
    elif loop_lag_ms > _WARN_LOOP_LAG_MS:
        symptom = f"the client's event loop lagged ({loop_lag_ms:.0f} ms at p99)"
    elif longest_lag_ms > 1000 * _LONG_LAG_S:
        symptom = f"a worker of the client lagged for {longest_lag_ms / 1000:.1f} s"
    elif _judged_cpu(result) >= _BUSY_CPU:
        symptom = f"the client is near its limit: {_cpu_text(result)}"
    else:
        return
    yield Notice(Code.CLIENT_BUSY, f"{symptom}; {_REMEDY}")


def _can_judge(result: Result) -> bool:
    return result.ttft_ms.p50 is not None and bool(result.client.processes)


def _symptoms_of_limit(result: Result) -> list[str]:
    *workers, coordinator = result.client.processes
    seconds = result.window.seconds
    symptoms = []

    chunk_delay_ms = max(worker.added_delay_ms or 0 for worker in workers)
    max_chunk_delay_ms = max(_DELAY_FLOOR_MS, _DELAY_SHARE * (result.ttft_ms.p50 or 0))
    if chunk_delay_ms * min(seconds / _SHORT_WINDOW_S, 1) > max_chunk_delay_ms:
        symptoms.append(f"a worker noticed chunks {chunk_delay_ms:.0f} ms late on average")

    send_lag = result.client.send_lag_ms
    mean_lag_ms = send_lag.mean or 0
    if mean_lag_ms * min(send_lag.count / _FEW_REQUESTS, 1) > _max_send_lag_ms(result):
        symptoms.append(f"requests were sent {mean_lag_ms:.0f} ms late on average")

    # The send lag misses requests that a lagging coordinator never sent, so check its loop lag too.
    delay_ms = coordinator.added_delay_ms or 0
    lag_area_s2 = delay_ms / 1000 * seconds
    if delay_ms > _max_send_lag_ms(result) and lag_area_s2 > _LONG_LAG_S**2 / 2:
        symptoms.append(
            f"its coordinator lagged, which delayed requests by {delay_ms:.0f} ms on average"
        )

    if _judged_cpu(result) >= _SATURATED_CPU:
        symptoms.append(_cpu_text(result))
    return symptoms


def _max_send_lag_ms(result: Result) -> float:
    latency_ms = result.e2e_ms.mean or result.ttft_ms.p50 or 0
    return 2 * max(_DELAY_FLOOR_MS, _DELAY_SHARE * latency_ms)


def _judged_cpu(result: Result) -> float:
    """Return the busiest process's CPU use, or 0 if the window is too short to judge it."""
    if result.window.seconds < _SHORT_WINDOW_S:
        return 0
    return result.client.cpu or 0


def _cpu_text(result: Result) -> str:
    busiest = max(result.client.processes, key=lambda process: process.cpu or 0)
    return f"its {busiest.name} used {result.client.cpu:.0%} of a core"
