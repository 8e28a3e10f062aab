"""The server's parts, each measured so that a change in another does not show up in it.

A slower server runs larger batches, and a larger batch takes longer: so times are compared at
equal size. Each factor comes from the best source that both runs have.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treeplay.metrics.table import Floats, Table
from treeplay.metrics.verdict import paired
from treeplay.metrics.verdict.estimate import (
    Estimate,
    Figure,
    Groups,
    ratio_of,
    resample,
    spans,
)
from treeplay.metrics.verdict.pair import Pair
from treeplay.store.result import Result

Evidence = tuple[Estimate, str] | None  # with its source
# The sums of a least-squares fit of time t to work w and a second cost x: ww, wx, xx, wt, xt.
Fit = tuple[Sequence[Floats], Sequence[Groups]]

_BUSY_REQUESTS = 2
_LEAST_WAIT_MS = 1.0  # added to both runs, since a wait of nothing has no ratio


def step_ms(pair: Pair) -> Evidence:
    for fit, source in ((_timed_steps, "timed steps"), (_counted_steps, "counters")):
        base, new = map(fit, pair.results)
        if base and new and (estimate := _at_equal_size(base, new)):
            return estimate, source
    if not pair.count:
        return None
    accepted = np.array([[_accept_length(run)] for run in pair.results])
    tokens = pair["output_tokens"] - 1
    steps = np.where(pair["verify_steps"] > 0, pair["verify_steps"], tokens / accepted)
    took_ms = pair.values(Table.tpot_ms) * tokens
    (steps, load, took_ms), groupings = pair.select(steps, pair.values(_others_decoding), took_ms)
    fits = [(_sums(steps[i], steps[i] * load[i], took_ms[i], steps[i]), groupings) for i in (0, 1)]
    return found(_at_equal_size(*fits), "records")


def prefill_tok_s(pair: Pair) -> Evidence:
    base, new = map(_timed_prefills, pair.results)
    evidence = found(base and new and _at_equal_size(base, new), "timed prefills")
    if not evidence and pair.count:
        (tokens, ttft_ms), groupings = pair.select(uncached(pair), pair.values(Table.ttft_ms))
        fits = [(_unqueued(tokens[run], ttft_ms[run]), groupings) for run in (0, 1)]
        evidence = found(_at_equal_size(*fits), "records")
    return evidence and (evidence[0].per_second(), evidence[1])


def queue_ms(pair: Pair, prefill: Estimate | None) -> Evidence:
    # With split roles, a timed wait is of one side, and leaves out the wait for decode memory.
    is_split = any(run.server_metrics.prefill_sources for run in pair.results)
    if not is_split and (evidence := found(_from_series(pair, _timed_waits), "timed waits")):
        return evidence
    if evidence := found(_from_series(pair, _queue_lengths), "queue length"):
        return evidence
    if not pair.count or not prefill:
        return None
    prefill_ms = 1000 * uncached(pair) / np.array([[prefill.base], [prefill.new]])
    waits = np.maximum(pair.values(Table.ttft_ms) - prefill_ms, 0) + _LEAST_WAIT_MS
    return found(paired.change_of_ratio(pair, waits, np.ones_like(waits), False), "records")


def imbalance(pair: Pair) -> Evidence:
    return found(_from_series(pair, _crowding), "running requests")


def uncached(pair: Pair) -> Floats:
    """Where replies do not tell, the tokens that an unlimited cache would have missed."""
    tokens = pair["prompt_tokens"] - pair.values(paired.cached_tokens)
    if np.isnan(tokens).all(axis=1).any():
        return pair["asked_prompt_tokens"] - pair["ideal_tokens"]
    return tokens


def found(estimate: Estimate | None, source: str) -> Evidence:
    return (estimate, source) if estimate else None


def _at_equal_size(base: Fit, new: Fit) -> Estimate | None:
    """Time for a unit of work, off each run's own line, at a size between theirs."""
    if not all(sums[0].sum() > 0 for sums, _ in (base, new)):
        return None
    size = sum(sums[1].sum() / sums[0].sum() for sums, _ in (base, new)) / 2

    def time(sums: Floats) -> Floats:
        ww, wx, xx, wt, xt = sums
        # The small term makes the line flat where the size never varied.
        slope = (xt - wx * wt / ww) / (xx - wx * wx / ww + 1e-4 * xx + 1e-12)
        return np.asarray((wt + np.maximum(slope, 0) * (size * ww - wx)) / ww)

    return resample(Figure(base[0], time, base[1]), Figure(new[0], time, new[1]))


def _sums(w: Floats, x: Floats, t: Floats, variance: Floats | float = 1.0) -> list[Floats]:
    return [each / variance for each in (w * w, w * x, x * x, w * t, x * t)]


def _series(run: Result, *names: str, without: str | None = None) -> tuple[Any, Groups]:
    """`[column, rank, interval]` inside the window, and the span of each rank's intervals."""
    t_s = np.array(run.server_metrics.series.t_s)
    inside = (t_s > 0) & (t_s <= run.window.seconds)
    lists = run.server_metrics.series.columns(*names, without_role=without)
    columns = np.array(lists, np.float64).reshape(len(names), len(lists[0]), len(t_s))[:, :, inside]
    return columns, np.tile(spans(t_s[inside]), (len(lists[0]), 1))


def _known(run: Result, *names: str, without: str | None = None) -> tuple[Floats, list[Groups]]:
    """`[column, row]`, for each rank and interval in which the first column is above zero."""
    columns, groups = _series(run, *names, without=without)
    rows = ~np.isnan(columns).any(axis=0) & (columns[0] > 0)
    return columns[:, rows], [groups[rows]]


def _timed_steps(run: Result) -> Fit:
    names = ("steps", "batch", "batch_squared", "decode_s", "batch_by_s")
    sums, groupings = _known(run, *(f"timed_{name}" for name in names), without="prefill")
    return [*sums[:3], *sums[3:] * 1000], groupings


def _counted_steps(run: Result) -> Fit | None:
    """Seconds over steps, where a rank was never idle. None unless that was most of the time."""
    names = ("decode_steps", "decode_tokens", "seconds", "running")
    columns, groups = _series(run, *names, without="prefill")
    steps, tokens, seconds, running = np.nan_to_num(columns)
    batch = tokens / _accept_length(run)
    is_busy = np.minimum(running, np.roll(running, 1, axis=1)) >= _BUSY_REQUESTS
    rows = is_busy & (steps > 0) & (batch >= 2 * _BUSY_REQUESTS * steps)
    if steps[rows].sum() <= steps.sum() / 2:
        return None
    return _sums(steps[rows], batch[rows], 1000 * seconds[rows], steps[rows]), [groups[rows]]


def _accept_length(run: Result) -> float:
    return run.accept_length.mean or 1.0


def _others_decoding(table: Table) -> Floats:
    """For each request, the mean number of others that decoded while it did."""
    first = np.fmin(table["first_output_ns"], table["first_token_ns"])
    last = np.fmax(table["last_output_ns"], table["last_token_ns"])
    rows = last > first
    edges = np.concatenate([first[rows], last[rows], [0]])
    order = np.argsort(edges)
    decoding = np.cumsum(np.repeat([1, -1, 0], [rows.sum(), rows.sum(), 1])[order])
    area = np.append(0, np.cumsum(decoding[:-1] * np.diff(edges[order])))
    shared = np.interp(last, edges[order], area) - np.interp(first, edges[order], area)
    return np.asarray(shared / np.where(rows, last - first, np.nan) - 1)


def _timed_prefills(run: Result) -> Fit:
    names = ("timed_prefill_tokens", "prefill_passes", "timed_prefill_s")
    (tokens, passes, seconds), groupings = _known(run, *names, without="decode")
    return _sums(tokens, passes, 1000 * seconds), groupings


def _unqueued(tokens: Floats, ttft_ms: Floats) -> list[Floats]:
    """A wait only adds to TTFT, so among prompts of like size the quickest show the prefill."""
    is_quick = np.zeros(len(tokens), np.bool_)
    sizes = np.log2(np.maximum(tokens, 1)).astype(np.int64)
    for size in np.unique(sizes):
        rows = sizes == size
        each_ms = ttft_ms[rows] / np.maximum(tokens[rows], 1)
        is_quick[rows] = each_ms <= np.quantile(each_ms, 0.25)
    tokens = np.maximum(tokens, 1)
    return [each * is_quick for each in _sums(tokens, np.ones(len(tokens)), ttft_ms, tokens)]


def _from_series(pair: Pair, figure: Callable[[Result], Figure]) -> Estimate | None:
    return resample(figure(pair.results[0]), figure(pair.results[1]))


def _timed_waits(run: Result) -> Figure:
    (requests, seconds), groupings = _known(run, "dequeued", "queue_s")
    return ratio_of(1000 * seconds + _LEAST_WAIT_MS * requests, requests, groupings)


def _queue_lengths(run: Result) -> Figure:
    """By Little's law, from the mean length of the queue."""
    (seconds, queued), groupings = _known(run, "seconds", "queued")
    requests = seconds / (seconds.sum() or 1) * run.requests.total
    return ratio_of(1000 * queued * seconds + _LEAST_WAIT_MS * requests, requests, groupings)


def _crowding(run: Result) -> Figure:
    """The load on a request's own rank, over the load if all ranks had the same."""
    columns, groups = _series(run, "running", "queued", without="prefill")
    load = np.nan_to_num(columns).sum(axis=0)
    if len(load) < 2:
        return ratio_of(np.zeros(0), np.zeros(0), [])
    return ratio_of((load**2).mean(axis=0), load.mean(axis=0) ** 2, [groups[0]])
