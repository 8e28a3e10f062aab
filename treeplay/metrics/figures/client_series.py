"""The run over time, in a few hundred steps. Negative times are warm-up."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treeplay.metrics.table import FAILED, Floats, Mask, Table
from treeplay.store.record import NS_PER_MS, NS_PER_S
from treeplay.store.result import ClientSeries, Column
from treeplay.store.state import State

_MOST_STEPS = 600


class _TimeSteps:
    def __init__(self, table: Table) -> None:
        self._start_ns = table.start_ns
        self.step_s = max(math.ceil((table.seconds - table.output.first_second) / _MOST_STEPS), 1)
        self.first = math.floor(-table.start_ns / NS_PER_S / self.step_s + 0.5)
        # A last step that is mostly past the end would show a rate from next to nothing.
        self.count = max(math.floor(table.seconds / self.step_s + 0.01), 1) - self.first
        edges = np.arange(self.count + 1) + self.first
        self.edges_ns = table.start_ns + edges * self.step_s * NS_PER_S

    def total(self, at_ns: Floats, values: Floats | Mask) -> Floats:
        known = ~np.isnan(at_ns) & ~np.isnan(values)
        places = np.searchsorted(self.edges_ns, at_ns[known])
        return np.bincount(places, values[known], self.count + 2)[1:-1].astype(np.float64)

    def share(self, at_ns: Floats, part: Floats, whole: Floats) -> Floats:
        wholes = self.total(at_ns, np.where(np.isnan(part), np.nan, whole))
        return self.total(at_ns, part) / np.where(wholes > 0, wholes, np.nan)

    def percentile(self, at_ns: Floats, values: Floats, percent: int) -> Floats:
        known = ~np.isnan(at_ns) & ~np.isnan(values)
        order = np.argsort(at_ns[known])
        cuts = np.searchsorted(at_ns[known][order], self.edges_ns)
        groups = np.split(values[known][order], cuts)[1:-1]
        return np.array([np.percentile(each, percent) if len(each) else np.nan for each in groups])


def client_series(table: Table, state: State) -> ClientSeries:
    steps = _TimeSteps(table)
    sent_ns, ended_ns, is_failed = table["sent_ns"], table["ended_ns"], table["outcome"] == FAILED
    first_ns = np.where(is_failed, np.nan, table["first_token_ns"])
    seconds = np.arange(len(table.output.by_second)) + table.output.first_second + 0.5
    ttft_ms = (first_ns - sent_ns) / NS_PER_MS
    cached = table["cached_tokens"]
    cached = cached if np.isnan(cached).all() else np.nan_to_num(cached)
    middles_ns = steps.edges_ns[1:] - steps.step_s * NS_PER_S // 2
    trees = np.array(state.live_trees or [0], np.float64)
    output = steps.total(table.start_ns + seconds * NS_PER_S, table.output.by_second)
    sent, ended = (np.searchsorted(np.sort(at_ns), middles_ns) for at_ns in (sent_ns, ended_ns))
    return ClientSeries(
        step_s=steps.step_s,
        t_s=((steps.edges_ns[1:] - table.start_ns) / NS_PER_S).tolist(),
        output_tok_s=_listed(output / steps.step_s),
        input_tok_s=_listed(steps.total(first_ns, table["prompt_tokens"]) / steps.step_s),
        ttft_p50_ms=_listed(steps.percentile(first_ns, ttft_ms, 50)),
        ttft_p90_ms=_listed(steps.percentile(first_ns, ttft_ms, 90)),
        tpot_p50_ms=_listed(steps.percentile(ended_ns, table.tpot_ms(), 50)),
        prefix_hit=_listed(steps.share(first_ns, cached, table["prompt_tokens"])),
        ideal_hit=_listed(
            steps.share(first_ns, table["ideal_tokens"], table["asked_prompt_tokens"])
        ),
        in_flight=_listed(sent - ended),
        live_trees=_listed(trees[np.clip(middles_ns // NS_PER_S, 0, len(trees) - 1)]),
        failed=_listed(steps.total(ended_ns, is_failed)),
    )


def _listed(values: NDArray[Any]) -> Column:
    return [None if math.isnan(value) else round(value, 4) for value in values.tolist()]
