"""This module measures runs by the server's own timings, which SGLang and vLLM publish as counters.

The timings are taken under the replay's load, which depends on the server's speed. They are
therefore less direct than those of a calibration.
"""

import math
from typing import NamedTuple

import numpy as np

from treeplay.metrics.server.series import rank_columns, rank_columns_in_window
from treeplay.metrics.table import Floats
from treeplay.store.comparison import Source
from treeplay.store.result import Result
from treeplay.verdict import bootstrap
from treeplay.verdict.bootstrap import Clusters, StandardError, Statistic
from treeplay.verdict.constants import MIN_SAMPLES, SCHEDULER_SHARE, TIME_SPANS
from treeplay.verdict.measure.runs import (
    ComparedRuns,
    Measurements,
    has_lockstep_ranks,
    host_ms,
    host_share_of_step,
)
from treeplay.verdict.model import Measurement

_PREFILL_LOAD = 1  # the index of the prefill tokens per step in `_DecodeSteps.loads`


class _DecodeSteps(NamedTuple):
    """These are a run's decode steps, with a row for each rank and each scrape interval."""

    counts: Floats
    mean_ms: Floats
    # This array is indexed [load variable, row]. The variables are the batch size, the prefill
    # tokens per step, and the context tokens of the whole batch.
    loads: Floats
    spans: Clusters


def step_ms(runs: ComparedRuns) -> Measurements:
    """Return the mean decode step time at the runs' mean batch size and context, without prefill.

    A slower server runs larger batches, and those take longer. So each run's step times are
    regressed on its load, and all the fits are evaluated at the same load.
    """
    measurements: Measurements = [None] * len(runs.results)
    by_index = {i: steps for i, r in enumerate(runs.results) if (steps := _decode_steps(r))}
    if not by_index:
        return measurements
    all_steps = list(by_index.values())
    mean_loads = [np.average(steps.loads, axis=1, weights=steps.counts) for steps in all_steps]
    common_load = np.mean(mean_loads, axis=0)
    common_load[_PREFILL_LOAD] = 0
    load_sd = np.concatenate([steps.loads for steps in all_steps], axis=1).std(axis=1)

    # A short run has few rows, so only the first load variables get a slope: one per three rows.
    max_slopes = min(len(steps.counts) for steps in all_steps) // 3
    variables = np.flatnonzero(load_sd > 0)[:max_slopes]
    fits = []
    for steps in all_steps:
        centred_loads = steps.loads - common_load[:, None]
        fits.append(_intercept(steps, centred_loads[variables] / load_sd[variables, None]))

    # The workload's bursts come at about the same times in every run, so pairing removes them. But
    # pairing would spread one run's fault over the others, so the unpaired error is a cap.
    paired_errors = bootstrap.paired_errors(fits, [[steps.spans for steps in all_steps]])
    for index, fit, paired_error in zip(by_index, fits, paired_errors, strict=True):
        value = fit.value()
        error = bootstrap.unpaired_error(fit, by_index[index].spans)
        if not (error and value > 0):
            continue
        if paired_error and len(fits) > 1:
            error = min(error, paired_error)
        host_share = host_share_of_step(value)
        measurements[index] = Measurement(value, error, Source.TIMED_STEPS, host_share)
    return measurements


def priming_prefill_tok_s(runs: ComparedRuns) -> Measurements:
    """Return the prefill speed of the priming requests, which are the same in all runs."""
    return [_prefill_tok_s(result, is_priming=True) for result in runs.results]


def window_prefill_tok_s(runs: ComparedRuns) -> Measurements:
    """Return the prefill speed from the start of the measurement window on."""
    return [_prefill_tok_s(result, is_priming=False) for result in runs.results]


def _prefill_tok_s(result: Result, is_priming: bool) -> Measurement | None:
    """Return the prefilled tokens divided by the time that the server says they took."""
    names = "timed_prefill_s", "timed_prefill_tokens", "dequeued"
    columns = np.nan_to_num(rank_columns(result, *names, without="decode"))
    is_before_window = np.array(result.server_metrics.series.t_s) <= 0
    is_wanted = is_before_window if is_priming else ~is_before_window
    all_seconds, all_tokens, requests = columns[:, :, is_wanted]
    has_prefill = (all_seconds > 0) & (all_tokens > 0)
    seconds, tokens = all_seconds[has_prefill], all_tokens[has_prefill]
    if len(seconds) < MIN_SAMPLES or (is_priming and not result.warmup.primers):
        return None
    speed = bootstrap.ratio(tokens, seconds)
    error = bootstrap.unpaired_error(speed, np.arange(len(seconds)))
    if not error:
        return None
    host_s = requests.sum() * SCHEDULER_SHARE * host_ms(result, 0) / 1000
    source = Source.TIMED_PRIMING if is_priming else Source.TIMED_PREFILLS
    return Measurement(speed.value(), error, source, min(host_s / seconds.sum(), 1))


def is_disaggregated(result: Result) -> bool:
    """Return whether the server uses prefill/decode (PD) disaggregation."""
    return bool(result.server_metrics.prefill_sources or result.server.is_split)


def queue_ms(result: Result) -> Measurement | None:
    """Return a request's mean time in the queue, as the server timed it or else by Little's law.

    With PD disaggregation, the server's timing omits the wait for decode memory, so it is not used.
    """
    (waits_s, requests), t_s = _sum_over_ranks(result, "queue_s", "dequeued")
    source = Source.TIMED_WAITS
    if is_disaggregated(result) or not requests.any():
        if not (result.server_metrics.series.columns("queued")[0] and len(t_s)):
            return None
        # SGLang's decode side also counts the requests that wait on the prefill side, so the two
        # queues must not be added.
        (decode_queue,), _ = _sum_over_ranks(result, "queued", without="prefill")
        (prefill_queue,), _ = _sum_over_ranks(result, "queued", without="decode")
        intervals_s = np.diff(t_s, prepend=0)
        waits_s = np.maximum(decode_queue, prefill_queue) * intervals_s
        requests = intervals_s / intervals_s.sum() * result.requests.total
        source = Source.QUEUE_LENGTH
    if not requests.any():
        return None
    # Each request gets one more millisecond, because a wait of zero has no logarithm.
    wait_ms = bootstrap.ratio(1000 * waits_s + requests, requests)
    error = bootstrap.unpaired_error(wait_ms, bootstrap.time_spans(t_s))
    if not error:
        return None
    # Any request may have to wait while the scheduler does its host work on another.
    scheduler_ms = SCHEDULER_SHARE * host_ms(result, 0)
    return Measurement(wait_ms.value(), error, source, min(scheduler_ms / wait_ms.value(), 1))


def request_prefill_ms(result: Result) -> float | None:
    """Return a request's mean time in prefill, if the server times that for each request."""
    (seconds, requests), _ = _sum_over_ranks(result, "timed_prefill_s", "prefills_timed")
    return float(1000 * seconds.sum() / requests.sum()) if requests.any() else None


def imbalance(result: Result) -> Measurement | None:
    """Return the load on the DP rank of a random request, divided by the mean load of all ranks.

    A rank's load is the number of requests that it was sent, priming included. The number that it
    holds would not do, because any slowdown piles requests up on the fullest rank.
    """
    (requests,) = np.nan_to_num(rank_columns(result, "dequeued", without="prefill"))
    if len(requests) < 2 or not requests.any():
        return None
    by_rank = requests.sum(axis=1)
    # A router places whole agents, so the error is that of placing this many agents at random.
    agents = max(result.warmup.primers, result.settings.conc or 1)
    error = StandardError(math.sqrt(2 * (len(by_rank) - 1)) / agents)
    return Measurement(float((by_rank**2).mean() / by_rank.mean() ** 2), error, Source.COUNTERS)


def _sum_over_ranks(
    result: Result, *names: str, without: str | None = None
) -> tuple[Floats, Floats]:
    """Return the named counters, indexed [counter, interval], and the end of each interval.

    The grace period is included, because the window's last requests are served in it.
    """
    t_s = np.array(result.server_metrics.series.t_s)
    columns = np.nan_to_num(rank_columns(result, *names, without=without))
    return columns.sum(axis=1)[:, t_s > 0], t_s[t_s > 0]


def _decode_steps(result: Result) -> _DecodeSteps | None:
    """Return the decode steps of the measurement window, or None if there are too few."""

    def columns(*names: str) -> Floats:
        return np.nan_to_num(rank_columns_in_window(result, *names, without="prefill")[0])

    # SGLang times each decode step. vLLM times the steps of each request.
    times_each_step = bool(result.server_metrics.series.columns("timed_steps")[0])
    # All columns are read in one call, so that they cover the same ranks.
    gauge_names = "prefill_tokens", "sequence_tokens", "running"
    if times_each_step:
        counts, request_steps, seconds, *gauges = columns(
            "timed_steps", "timed_batch", "timed_decode_s", *gauge_names
        )
        mean_ms = 1000 * seconds / np.maximum(counts, 1)
    else:
        request_steps, counts, seconds, *gauges = columns(
            "request_steps_timed", "decode_steps", "request_steps_s", *gauge_names
        )
        mean_ms = 1000 * seconds / np.maximum(request_steps, 1)
    prefill_tokens, sequence_tokens, running = gauges
    batch = request_steps / np.maximum(counts, 1)
    # The gauges show single moments, so they are used only for the context length of a request.
    mean_context = sequence_tokens[running > 0].sum() / max(running.sum(), 1)
    context = np.where(running > 0, sequence_tokens / np.maximum(running, 1e-9), mean_context)
    loads = np.array([batch, prefill_tokens / np.maximum(counts, 1), batch * context])

    rows = (counts > 0) & (mean_ms > 0)
    if has_lockstep_ranks(result) and rows.any():
        # A step waits for the fullest rank. It also waits for any rank's prefill, which no fit can
        # remove, so intervals with a prefill are dropped.
        loads = np.broadcast_to(loads.max(axis=1, keepdims=True), loads.shape)
        rows &= loads[_PREFILL_LOAD] == 0
    elif times_each_step:
        # SGLang prefills in separate passes, whereas vLLM prefills within its decode steps.
        loads[_PREFILL_LOAD] = 0
    t_s = np.broadcast_to(rank_columns_in_window(result, "running")[1], rows.shape)[rows]
    spans = np.ceil(t_s / result.window.seconds * TIME_SPANS).astype(np.int64)
    if len(np.unique(spans)) < MIN_SAMPLES:
        if has_lockstep_ranks(result) or not len(spans):
            return None
        spans = np.arange(len(spans))  # A run of a few seconds has only its ranks to resample.
    return _DecodeSteps(counts[rows], mean_ms[rows], loads[:, rows], spans)


def _intercept(steps: _DecodeSteps, loads: Floats) -> Statistic:
    """Return the step time where `loads` are zero, by weighted least squares, as a statistic."""
    design = np.vstack([np.ones(len(steps.counts)), loads])
    size = len(design)
    # The statistic's columns are the entries of the normal equations: first X'X, and then X'y.
    products = (design[:, None] * design).reshape(size * size, -1)
    columns = np.vstack([products, design * steps.mean_ms]) * steps.counts

    def from_sums(sums: Floats) -> Floats:
        matrices = sums[: size * size].T.reshape(-1, size, size)
        targets = sums[size * size :].T[:, :, None]
        # A small ridge penalty gives a slope of zero to a load that did not vary within this run.
        ridge = 1e-3 * matrices[:, :1, :1] * np.diag(np.arange(size) > 0)
        return np.asarray(np.linalg.solve(matrices + ridge, targets)[:, 0, 0])

    return Statistic(list(columns), from_sums)
