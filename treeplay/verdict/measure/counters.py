"""Measures from the server's own timings of the replay, which SGLang and vLLM publish."""

import math
from typing import NamedTuple

import numpy as np

from treeplay.metrics import rank_series
from treeplay.metrics.table import Floats
from treeplay.store.comparison import Source
from treeplay.store.result import Result
from treeplay.verdict import bootstrap
from treeplay.verdict.bootstrap import Clusters, Error, Statistic
from treeplay.verdict.constants import FEWEST_CLUSTERS, SCHEDULER_SHARE, TIME_SPANS
from treeplay.verdict.measure.runs import (
    Measurements,
    Runs,
    host_ms,
    host_share_of_step,
    steps_together,
)
from treeplay.verdict.model import Measurement


class _Steps(NamedTuple):
    """A row for each rank and interval in which it decoded."""

    counts: Floats
    mean_ms: Floats
    loads: Floats  # [batch size, prefill tokens for a step, the batch's context], by row
    spans: Clusters


def step_ms(runs: Runs) -> Measurements:
    """Return the mean decode step at the runs' mean batch and context, with no prefill in it.

    A slower server runs larger batches, and those take longer. So each run's steps are fitted to
    its load, and read off at one load for all runs.
    """
    each_run = list(map(_steps, runs.results))
    if not (known := list(filter(None, each_run))):
        return [None] * len(each_run)
    wanted = np.mean([np.average(run.loads, axis=1, weights=run.counts) for run in known], axis=0)
    wanted[1] = 0
    scale = np.concatenate([run.loads for run in known], axis=1).std(axis=1)

    # A short run has rows for few loads, so the foremost get a slope: one for every three rows.
    used = np.flatnonzero(scale > 0)[: min(len(run.counts) for run in known) // 3]
    fits = [
        _intercept(run, (run.loads - wanted[:, None])[used] / scale[used, None]) for run in known
    ]
    # The workload's bursts come at about the same times in every run, so pairing takes them out.
    # But it would charge one run's fault to the others, so a run's own error is the limit.
    paired = bootstrap.paired_errors(fits, [[run.spans for run in known]])

    def of_run(steps: _Steps, fit: Statistic, paired_error: Error | None) -> Measurement | None:
        value, error = fit.value(), bootstrap.own_error(fit, steps.spans)
        if not (error and value > 0):
            return None
        error = min(error, paired_error) if paired_error and known[1:] else error
        return Measurement(value, error, Source.TIMED_STEPS, host_share_of_step(value))

    found = map(of_run, known, fits, paired)
    return [next(found) if steps else None for steps in each_run]


def priming_tok_s(runs: Runs) -> Measurements:
    """Return the prefill speed before the window, where all runs compute the same prompts."""
    return [_prefill_tok_s(result, is_priming=True) for result in runs.results]


def window_tok_s(runs: Runs) -> Measurements:
    return [_prefill_tok_s(result, is_priming=False) for result in runs.results]


def _prefill_tok_s(result: Result, is_priming: bool) -> Measurement | None:
    """Return the computed prompt tokens over the server's own time for them."""
    names = "timed_prefill_s", "timed_prefill_tokens", "dequeued"
    columns = np.nan_to_num(rank_series.of_ranks(result, *names, without="decode"))
    columns = columns[:, :, (np.array(result.server_metrics.series.t_s) <= 0) == is_priming]
    seconds, tokens, _ = columns[:, (columns[0] > 0) & (columns[1] > 0)]
    if len(seconds) < FEWEST_CLUSTERS or (is_priming and not result.warmup.primers):
        return None
    speed = bootstrap.ratio(tokens, seconds)
    error = bootstrap.own_error(speed, np.arange(len(seconds)))
    host_s = columns[2].sum() * SCHEDULER_SHARE * host_ms(result, 0) / 1000
    source = Source.TIMED_PRIMING if is_priming else Source.TIMED_PREFILLS
    return error and Measurement(speed.value(), error, source, min(host_s / seconds.sum(), 1))


def is_split(result: Result) -> bool:
    return bool(result.server_metrics.prefill_sources or result.server.is_split)


def queue_ms(result: Result) -> Measurement | None:
    """Return a request's mean wait, as the server timed it or else by Little's law.

    With prefill/decode disaggregation, a timed wait leaves out the wait for decode memory.
    """
    (waits_s, requests), t_s = _summed(result, "queue_s", "dequeued")
    source = Source.TIMED_WAITS
    if is_split(result) or not requests.any():
        # SGLang's decode side also counts the requests that wait on the prefill side.
        sides = [_summed(result, "queued", without=role) for role in ("prefill", "decode")]
        queued, t_s = np.maximum(sides[0][0][0], sides[1][0][0]), sides[0][1]
        if not (result.server_metrics.series.columns("queued")[0] and len(t_s)):
            return None
        seconds, source = np.diff(t_s, prepend=0), Source.QUEUE_LENGTH
        waits_s, requests = queued * seconds, seconds / seconds.sum() * result.requests.total
    if not requests.any():
        return None
    # A millisecond is added, since a wait of nothing has no logarithm.
    wait = bootstrap.ratio(1000 * waits_s + requests, requests)
    pass_ms = SCHEDULER_SHARE * host_ms(result, 0)  # any request may wait for one
    error = bootstrap.own_error(wait, bootstrap.time_spans(t_s))
    return error and Measurement(wait.value(), error, source, min(pass_ms / wait.value(), 1))


def own_prefill_ms(result: Result) -> float | None:
    """Return a request's mean time in prefill, on a server that times it for each request."""
    (seconds, requests), _ = _summed(result, "timed_prefill_s", "prefills_timed")
    return float(1000 * seconds.sum() / requests.sum()) if requests.any() else None


def imbalance(result: Result) -> Measurement | None:
    """Return the requests sent to a request's own rank, over the mean of all ranks.

    It counts what the ranks were sent, priming included. How many they hold would not do, since
    any slowdown piles requests up on the fullest.
    """
    (requests,) = np.nan_to_num(rank_series.of_ranks(result, "dequeued", without="prefill"))
    if len(requests) < 2 or not requests.any():
        return None
    by_rank = requests.sum(axis=1)
    # A router places agents, not requests, and by chance they fall as unevenly as this.
    agents = max(result.warmup.primers, result.settings.conc or 1)
    error = Error(math.sqrt(2 * (len(by_rank) - 1)) / agents)
    return Measurement(float((by_rank**2).mean() / by_rank.mean() ** 2), error, Source.COUNTERS)


def _summed(result: Result, *names: str, without: str | None = None) -> tuple[Floats, Floats]:
    """Return `[column, interval]`, summed over the ranks, and the intervals' ends.

    The grace after the window is included, as its requests are served then.
    """
    t_s = np.array(result.server_metrics.series.t_s)
    columns = np.nan_to_num(rank_series.of_ranks(result, *names, without=without))
    return columns.sum(axis=1)[:, t_s > 0], t_s[t_s > 0]


def _steps(result: Result) -> _Steps | None:
    def columns(*names: str) -> Floats:
        return np.nan_to_num(rank_series.in_window(result, *names, without="prefill")[0])

    gauges = "prefill_tokens", "sequence_tokens", "running"
    if is_apart := bool(result.server_metrics.series.columns("timed_steps")[0]):
        count, batches, seconds, *rest = columns(
            "timed_steps", "timed_batch", "timed_decode_s", *gauges
        )
        mean_ms = 1000 * seconds / np.maximum(count, 1)
    else:
        batches, count, seconds, *rest = columns(
            "request_steps_timed", "decode_steps", "request_steps_s", *gauges
        )
        mean_ms = 1000 * seconds / np.maximum(batches, 1)
    prefill_tokens, contexts, running = rest
    batch = batches / np.maximum(count, 1)
    # The gauges are of single moments, so they only say how long a request's context was.
    usual = contexts[running > 0].sum() / max(running.sum(), 1)
    context = np.where(running > 0, contexts / np.maximum(running, 1e-9), usual)
    loads = np.array([batch, prefill_tokens / np.maximum(count, 1), batch * context])
    rows = (count > 0) & (mean_ms > 0)
    if steps_together(result) and rows.any():
        # A step waits for the fullest rank, and for any rank's prefill, which no fit takes out.
        loads = np.broadcast_to(loads.max(axis=1, keepdims=True), loads.shape)
        rows &= loads[1] == 0
    elif is_apart:  # SGLang prefills in passes of their own, where vLLM prefills within its steps
        loads[1] = 0
    t_s = np.broadcast_to(rank_series.in_window(result, "running")[1], rows.shape)[rows]
    spans = np.ceil(t_s / result.window.seconds * TIME_SPANS).astype(np.int64)
    if len(np.unique(spans)) < FEWEST_CLUSTERS:
        if steps_together(result) or not len(spans):
            return None
        spans = np.arange(len(spans))  # a run of a few seconds has only its ranks to resample
    return _Steps(count[rows], mean_ms[rows], loads[:, rows], spans)


def _intercept(steps: _Steps, loads: Floats) -> Statistic:
    """Return weighted least squares as a statistic of sums. `loads` are zero at the wanted load."""
    design = np.vstack([np.ones(len(steps.counts)), loads])
    size = len(design)
    products = (design[:, None] * design).reshape(size * size, -1)

    def of_sums(sums: Floats) -> Floats:
        squares = sums[: size * size].T.reshape(-1, size, size)
        # A load that did not vary within this run gets no slope.
        squares = squares + 1e-3 * squares[:, :1, :1] * np.diag(np.arange(size) > 0)
        return np.asarray(np.linalg.solve(squares, sums[size * size :].T[:, :, None])[:, 0, 0])

    return Statistic(list(np.vstack([products, design * steps.mean_ms]) * steps.counts), of_sums)
