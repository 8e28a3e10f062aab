"""This module computes the client's figures over time. Negative times are warm-up."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treeplay.metrics.table import FAILED, Floats, Mask, Table
from treeplay.store.record import NS_PER_MS, NS_PER_S
from treeplay.store.result import ClientSeries, Column
from treeplay.store.state import State

_MAX_INTERVALS = 600


class _Intervals:
    """This class divides the run into equal intervals, and aggregates values by interval."""

    def __init__(self, table: Table) -> None:
        run_s = table.seconds - table.output.first_second
        self.step_s = max(math.ceil(run_s / _MAX_INTERVALS), 1)
        self.first = math.floor(-table.start_ns / NS_PER_S / self.step_s + 0.5)
        # Drop a last interval that extends past the window, as its rate would be misleading.
        self.count = max(math.floor(table.seconds / self.step_s + 0.01), 1) - self.first
        edges = np.arange(self.count + 1) + self.first
        self.edges_ns = table.start_ns + edges * self.step_s * NS_PER_S

    def total(self, at_ns: Floats, values: Floats | Mask) -> Floats:
        known = ~np.isnan(at_ns) & ~np.isnan(values)
        indices = np.searchsorted(self.edges_ns, at_ns[known])
        return np.bincount(indices, values[known], self.count + 2)[1:-1].astype(np.float64)

    def share(self, at_ns: Floats, part: Floats, whole: Floats) -> Floats:
        wholes = self.total(at_ns, np.where(np.isnan(part), np.nan, whole))
        return self.total(at_ns, part) / np.where(wholes > 0, wholes, np.nan)

    def percentile(self, at_ns: Floats, values: Floats, percent: int) -> Floats:
        known = ~np.isnan(at_ns) & ~np.isnan(values)
        order = np.argsort(at_ns[known])
        cuts = np.searchsorted(at_ns[known][order], self.edges_ns)
        groups = np.split(values[known][order], cuts)[1:-1]
        return np.array(
            [np.percentile(group, percent) if len(group) else np.nan for group in groups]
        )


def client_series(table: Table, state: State) -> ClientSeries:
    intervals = _Intervals(table)
    sent_ns, ended_ns = table["sent_ns"], table["ended_ns"]
    is_failed = table["outcome"] == FAILED
    first_ns = np.where(is_failed, np.nan, table["first_token_ns"])
    seconds = np.arange(len(table.output.by_second)) + table.output.first_second + 0.5
    ttft_ms = (first_ns - sent_ns) / NS_PER_MS
    cached = table["cached_tokens"]
    if not np.isnan(cached).all():
        cached = np.nan_to_num(cached)  # A reply that reports no hit counts as a miss.
    middles_ns = intervals.edges_ns[1:] - intervals.step_s * NS_PER_S // 2
    trees = np.array(state.live_trees or [0], np.float64)
    output = intervals.total(table.start_ns + seconds * NS_PER_S, table.output.by_second)
    sent = np.searchsorted(np.sort(sent_ns), middles_ns)
    ended = np.searchsorted(np.sort(ended_ns), middles_ns)
    return ClientSeries(
        step_s=intervals.step_s,
        t_s=((intervals.edges_ns[1:] - table.start_ns) / NS_PER_S).tolist(),
        output_tok_s=_as_column(output / intervals.step_s),
        input_tok_s=_as_column(
            intervals.total(first_ns, table["prompt_tokens"]) / intervals.step_s
        ),
        ttft_p50_ms=_as_column(intervals.percentile(first_ns, ttft_ms, 50)),
        ttft_p90_ms=_as_column(intervals.percentile(first_ns, ttft_ms, 90)),
        tpot_p50_ms=_as_column(intervals.percentile(ended_ns, table.tpot_ms(), 50)),
        prefix_hit=_as_column(intervals.share(first_ns, cached, table["prompt_tokens"])),
        ideal_hit=_as_column(
            intervals.share(first_ns, table["ideal_tokens"], table["asked_prompt_tokens"])
        ),
        in_flight=_as_column(sent - ended),
        live_trees=_as_column(trees[np.clip(middles_ns // NS_PER_S, 0, len(trees) - 1)]),
        failed=_as_column(intervals.total(ended_ns, is_failed)),
    )


def _as_column(values: NDArray[Any]) -> Column:
    return [None if math.isnan(value) else round(value, 4) for value in values.tolist()]
