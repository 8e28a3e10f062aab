"""Where the hits went: the ideal prefix hit less the real one, by cause."""

import math

import numpy as np

from treeplay.metrics.stats import ratio
from treeplay.metrics.table import ColumnName, Floats, Mask, Table
from treeplay.servers.dialects import dialect_of
from treeplay.store.codes import Code, Notice
from treeplay.store.manifest import ServerFacts
from treeplay.store.result import HitGap, ServerMetrics, ServerSeries

_LARGEST_GUESSED_PAGE = 256
_REAL_TEXT_ERROR = 0.05  # the lengths of its prefixes are estimates
_FEWEST_FITTED = 10


def unknown_gap(why: Notice) -> HitGap:
    return HitGap(
        None, None, None, None, None, None, None, None, None, reason_code=why.code, reason=why.text
    )


def hit_gap(table: Table, total: float, counters: ServerMetrics, server: ServerFacts) -> HitGap:
    rows = table.answered
    tokens = _tokens_by_cause(table, rows, server.page_size)
    prompt_tokens = float(table["prompt_tokens"][rows].sum())
    rounding, computing, lost, lost_own = (count / prompt_tokens for count in tokens)
    other = total - (rounding + computing + lost)
    gap = HitGap(total, rounding, computing, lost, other, lost_own, None, None, None)
    _split_lost(gap, counters, server)
    if per_token_s := _timed_prefill(counters.series):
        gap.prefill_s, gap.prefill_source = sum(tokens[:3]) * per_token_s, "counters"
    elif per_token_s := _fitted_prefill(table, rows):
        gap.prefill_s, gap.prefill_source = sum(tokens[:3]) * per_token_s, "fit"
    else:
        gap.reason_code, gap.reason = Code.NO_SAMPLES, "the speed of prefill is unknown"
    return gap


def _tokens_by_cause(table: Table, rows: Mask, page: int | None) -> list[float]:
    prompt, cached = table["prompt_tokens"][rows], np.nan_to_num(table["cached_tokens"][rows])
    page = page or int(np.gcd.reduce(cached.astype(np.int64), initial=_LARGEST_GUESSED_PAGE))
    # The server's count includes the chat template, whose share of a prefix is known only roughly.
    scale = prompt / np.maximum(table["asked_prompt_tokens"][rows], 1)
    least_scale = np.minimum(scale, 1) * (1 - _REAL_TEXT_ERROR * table["real_text"][rows])

    def hit_if_held(column: ColumnName) -> Floats:
        """Whole pages, short of the last token. A hit that may be the whole prefix is."""
        least, likely = (
            np.minimum(table[column][rows] * factor, prompt - 1) // page * page
            for factor in (least_scale, scale)
        )
        held: Floats = np.where(cached >= least, cached, likely)
        return held

    ideal, ready = hit_if_held("ideal_tokens"), hit_if_held("ready_tokens")
    rounding = np.clip(table["ideal_tokens"][rows] * scale - ideal, 0, page)
    lost_own = np.minimum(hit_if_held("own_tokens"), ready) - cached
    return [float(each.sum()) for each in (rounding, ideal - ready, ready - cached, lost_own)]


def _split_lost(gap: HitGap, counters: ServerMetrics, server: ServerFacts) -> None:
    """No reply names its rank, so a lost prefix is explained only when one cause is ruled out."""
    listed = [rank for rank in counters.series.ranks.values() if rank["role"] != "decode"]
    ranks = (server.prefill_ranks if server.is_split else server.ranks) or len(listed)
    if gap.lost and server.flags.get(dialect_of(server.kind).cache_off_flag):
        gap.lost_reason_code = Code.NOTHING_CACHED
        gap.lost_reason = "the server has its prefix cache turned off"
    elif not gap.lost or ranks == 1:
        gap.evicted, gap.routed_elsewhere = gap.lost, 0.0
    elif counters.is_hybrid:
        gap.lost_reason_code = Code.CAUSE_AMBIGUOUS
        gap.lost_reason = (
            "the server does not count evictions from its sliding-window or Mamba pool"
        )
    elif ranks and counters.counters.evicted_tokens == 0:
        gap.evicted, gap.routed_elsewhere = 0.0, gap.lost
    else:
        gap.lost_reason_code = Code.CAUSE_AMBIGUOUS
        gap.lost_reason = "the server may have both evicted prefixes and held them on other ranks"


def _timed_prefill(series: ServerSeries) -> float | None:
    """Seconds a token, by the server's own timing from the start of the window."""
    seconds, tokens = (
        sum(map(sum, series.known(name, 0, math.inf)))
        for name in ("timed_prefill_s", "timed_prefill_tokens")
    )
    return ratio(seconds, tokens)


def _fitted_prefill(table: Table, rows: Mask) -> float | None:
    """Seconds a token, from TTFT. A low quantile leaves out most of the waiting in queues."""
    rows = rows & (table["chunks"] > 0)
    if rows.sum() < _FEWEST_FITTED:
        return None
    uncached = table["prompt_tokens"][rows] - np.nan_to_num(table["cached_tokens"][rows])
    ttft_s = table.ttft_ms()[rows] / 1000
    short, long = uncached <= np.quantile(uncached, 0.25), uncached >= np.quantile(uncached, 0.9)
    more_s, more_tokens = (
        np.quantile(values[long], 0.25) - np.quantile(values[short], 0.25)
        for values in (ttft_s, uncached)
    )
    is_spread = more_tokens > np.median(uncached[short])
    return float(more_s / more_tokens) if is_spread and more_s > 0 else None
