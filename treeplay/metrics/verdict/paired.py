"""A metric's change, from the requests that both runs measured."""

from collections.abc import Callable

import numpy as np

from treeplay.metrics import cache
from treeplay.metrics.table import Floats, Table
from treeplay.metrics.verdict.estimate import Estimate, quantile_of, ratio_of, resample, spans
from treeplay.metrics.verdict.pair import Pair


def change_of_ratio(pair: Pair, part: Floats, whole: Floats, is_share: bool) -> Estimate | None:
    (part, whole), groupings = pair.select(part, whole)
    base, new = (ratio_of(part[run], whole[run], groupings) for run in (0, 1))
    return resample(base, new, is_share)


def mean(column: Callable[[Table], Floats], pair: Pair) -> Estimate | None:
    values = pair.values(column)
    return change_of_ratio(pair, values, np.ones_like(values), False)


def quantile(column: Callable[[Table], Floats], share: float, pair: Pair) -> Estimate | None:
    (values,), groupings = pair.select(pair.values(column))
    if not values.size:
        return None
    base, new = (quantile_of(side, share, groupings) for side in values)
    return resample(base, new)


def median_user_tok_s(pair: Pair) -> Estimate | None:
    """It shows a slower step most sharply. Think time does not dilute it, as it does the output."""
    tpot_ms = quantile(Table.tpot_ms, 0.5, pair)
    return tpot_ms and tpot_ms.per_second()


def mean_user_tok_s(pair: Pair) -> Estimate | None:
    """Over tokens, so that it also shows stalls."""
    tokens = np.tile(pair["output_tokens"].min(axis=0) - 1, (2, 1))
    tpot_ms = change_of_ratio(pair, pair.values(Table.tpot_ms) * tokens, tokens, False)
    return tpot_ms and tpot_ms.per_second()


def failure_rate(pair: Pair) -> Estimate | None:
    """Of all requests, since a failure may keep its successors from being sent."""
    figures = []
    for table in pair.tables:
        rows = table.ok | table.failed
        groupings = [spans(table["sent_ns"][rows])]
        figures.append(ratio_of(table.failed[rows].astype(float), np.ones(rows.sum()), groupings))
    return resample(figures[0], figures[1], is_share=True)


def cached_tokens(table: Table) -> Floats:
    """NaN throughout if the server's replies do not tell."""
    known = table.answered & (cache.hit_rate(table, table.measured) is not None)
    return np.where(known, np.nan_to_num(table["cached_tokens"]), np.nan)


def prefix_hit(pair: Pair) -> Estimate | None:
    return change_of_ratio(pair, pair.values(cached_tokens), pair["prompt_tokens"], True)


def accept_length(pair: Pair) -> Estimate | None:
    steps = pair["verify_steps"]
    return change_of_ratio(
        pair, pair["output_tokens"] - 1, np.where(steps > 0, steps, np.nan), False
    )
