"""This module computes the prefix hit rate, and explains its gap to the ideal hit rate.

The rate is cached tokens divided by prompt tokens, each summed over the run. It comes from the
replies' usage, or else from the server's counters. The ideal is what an unlimited cache would give
the requests that were really sent, priming requests included.

The gap needs each reply's cached tokens, and has four parts:

- `page_rounding`: a hit is whole pages, and never includes the prompt's last token. An unknown page
  size is taken as the largest power of two, up to 256, that divides every hit.
- `still_computing`: the prefix had been sent, but no request with it had its first token yet.
- `lost`: the prefix had been computed, but was not found.
- `other`: chat template tokens, and hits above the ideal. This is often slightly below 0.
"""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from treeplay.metrics.server.counters import MISSED_REQUESTS, missed_many_requests, why_unusable
from treeplay.metrics.stats import NONE_FINISHED, ratio, unknown
from treeplay.metrics.table import ColumnName, Floats, Mask, Table
from treeplay.servers.dialects import dialect_of
from treeplay.store.codes import Code, Notice
from treeplay.store.manifest import ServerFacts
from treeplay.store.result import HitGap, PrefixHit, ServerMetrics, ServerSeries

_NEARLY_ALL = 0.99
_MAX_GUESSED_PAGE_TOKENS = 256
_REAL_TEXT_TOLERANCE = 0.05  # The prefix lengths of recorded text are only estimates.
_MIN_REQUESTS_TO_FIT = 10
_TRANSFERS_COUNTED = Notice(
    Code.TRANSFERS_COUNTED,
    "the server counts new prompts as cached, as a decode worker does with the tokens that it "
    "receives from prefill; name the prefill workers, as in --metrics-url 'HOST:PORT#prefill'",
)
_NO_HITS_BY_REQUEST = Notice(
    Code.NOT_REPORTED,
    "no reply gave its cached tokens, and counters do not say which requests missed",
)


class _MissedTokens(NamedTuple):
    page_rounding: float
    still_computing: float
    lost: float
    lost_own: float  # the part of `lost` that the same agent had sent before


def hit_rate(table: Table, rows: Mask) -> float | None:
    """Return the hit rate of these rows from their usage, or None if no reply reports hits."""
    cached = table["cached_tokens"]
    if np.isnan(cached[table.counts_toward_hit_rate]).all():
        return None
    rows = rows & table.counts_toward_hit_rate
    return ratio(np.nansum(cached[rows]), table["prompt_tokens"][rows].sum())


def prefix_hit(table: Table, metrics: ServerMetrics, server: ServerFacts) -> PrefixHit:
    source: Literal["usage", "counters"] = "usage"
    rate = hit_rate(table, table.measured)
    rows = table.counts_toward_hit_rate
    if rate is None:
        source = "counters"
        rate = metrics.hit_rate
        rows = table.measured_ok | table.measured_cancelled
    ideal = _ratio_of_sums(table, "ideal_tokens", "asked_prompt_tokens", rows)
    recorded = _ratio_of_sums(table, "recorded_hit_blocks", "recorded_blocks", table.measured_ok)

    objection = _why_counters_mislead(table, metrics, ideal) if source == "counters" else None
    if rate is None or objection:
        reason = _why_unknown(table, metrics, server, objection)
        return unknown(
            PrefixHit, reason, ideal=ideal, recorded=recorded, gap=unknown(HitGap, reason)
        )

    if source == "usage" and ideal is not None:
        gap = _hit_gap(table, ideal - rate, metrics, server)
    else:
        gap = unknown(HitGap, _NO_HITS_BY_REQUEST)
    tiers: Mapping[str, float | None] = metrics.hit_by_tier or {}
    cached_tokens = np.nansum(table["cached_tokens"][table.measured_ok])
    if source == "usage" and table.cached_by_tier.total() >= max(cached_tokens, 1):
        tiers = table.cached_by_tier
    hit = PrefixHit(rate, ideal, recorded, source, _split_by_tier(rate, tiers), gap)
    if hit.by_tier is None:
        hit.by_tier_reason_code, hit.by_tier_reason = _why_no_tiers(rate, server)
    return hit


def _ratio_of_sums(table: Table, part: ColumnName, whole: ColumnName, rows: Mask) -> float | None:
    return ratio(table[part][rows].sum(), table[whole][rows].sum())


def _why_counters_mislead(
    table: Table, metrics: ServerMetrics, ideal: float | None
) -> Notice | None:
    if _may_count_transfers(table, metrics, ideal):
        return _TRANSFERS_COUNTED
    if missed_many_requests(metrics, table.measured_ok.sum()):
        return MISSED_REQUESTS
    return None


def _may_count_transfers(table: Table, metrics: ServerMetrics, ideal: float | None) -> bool:
    """Return whether the counters may be a decode worker's, which count KV transfers as hits."""
    if metrics.prefill_sources:
        return False
    if table.replies_count_transfers:
        return True
    tiers = metrics.hit_by_tier or {}
    has_remote_hits = bool(tiers.get("external") or tiers.get("p2p"))
    return has_remote_hits and (ideal or 0) < _NEARLY_ALL < (metrics.hit_rate or 0)


def _why_unknown(
    table: Table, metrics: ServerMetrics, server: ServerFacts, objection: Notice | None
) -> Notice:
    if not table.measured_ok.any():
        return NONE_FINISHED
    hint = dialect_of(server.kind).hit_hint
    not_reported = Notice(
        Code.NOT_REPORTED, f"neither replies nor counters give cached tokens; {hint}"
    )
    return why_unusable(metrics) or objection or not_reported


def _split_by_tier(
    rate: float, tiers: Mapping[str, float | None]
) -> dict[str, float | None] | None:
    """Divide the rate in the tiers' proportions.

    Only the proportions are used, because the counters also include cancelled requests.
    """
    total = sum(part or 0 for part in tiers.values())
    if not tiers or (rate and not total):
        return None
    scale = rate / total if total else 0.0
    return {tier: None if part is None else part * scale for tier, part in tiers.items()}


def _why_no_tiers(rate: float, server: ServerFacts) -> Notice:
    if not rate:
        return Notice(Code.NOTHING_CACHED, "nothing was cached")
    hint = dialect_of(server.kind).tier_hint
    remedy = f"; {hint}" if hint else ""
    return Notice(Code.NOT_REPORTED, f"neither replies nor counters split hits by tier{remedy}")


def _hit_gap(table: Table, total: float, metrics: ServerMetrics, server: ServerFacts) -> HitGap:
    rows = table.counts_toward_hit_rate
    missed = _missed_tokens(table, rows, server.page_size)
    prompt_tokens = float(table["prompt_tokens"][rows].sum())
    rounding, computing, lost, lost_own = (tokens / prompt_tokens for tokens in missed)
    other = total - (rounding + computing + lost)
    gap = HitGap(
        total,
        rounding,
        computing,
        lost,
        other,
        lost_own,
        evicted=None,
        routed_elsewhere=None,
        prefill_s=None,
    )
    _split_lost(gap, metrics, server)
    recomputed_tokens = sum((missed.page_rounding, missed.still_computing, missed.lost))
    if per_token_s := _timed_prefill_s_per_token(metrics.series):
        gap.prefill_s = recomputed_tokens * per_token_s
        gap.prefill_source = "counters"
    elif per_token_s := _fitted_prefill_s_per_token(table, rows):
        gap.prefill_s = recomputed_tokens * per_token_s
        gap.prefill_source = "fit"
    else:
        gap.reason_code = Code.NO_SAMPLES
        gap.reason = "the speed of prefill is unknown"
    return gap


def _missed_tokens(table: Table, rows: Mask, page_size: int | None) -> _MissedTokens:
    prompt = table["prompt_tokens"][rows]
    cached = np.nan_to_num(table["cached_tokens"][rows])
    page = page_size or int(
        np.gcd.reduce(cached.astype(np.int64), initial=_MAX_GUESSED_PAGE_TOKENS)
    )
    # The server's count includes the chat template, whose share of a prefix is known only roughly.
    scale = prompt / np.maximum(table["asked_prompt_tokens"][rows], 1)
    min_scale = np.minimum(scale, 1) * (1 - _REAL_TEXT_TOLERANCE * table["real_text"][rows])

    def whole_pages(tokens: Floats) -> Floats:
        rounded: Floats = np.minimum(tokens, prompt - 1) // page * page
        return rounded

    def hit_if_cached(prefix: ColumnName) -> Floats:
        """Return the hit that this prefix would give. A real hit that may cover it is trusted."""
        tokens = table[prefix][rows]
        may_cover_prefix = cached >= whole_pages(tokens * min_scale)
        return np.where(may_cover_prefix, cached, whole_pages(tokens * scale))

    ideal = hit_if_cached("ideal_tokens")
    ready = hit_if_cached("ready_tokens")
    return _MissedTokens(
        page_rounding=float(np.clip(table["ideal_tokens"][rows] * scale - ideal, 0, page).sum()),
        still_computing=float((ideal - ready).sum()),
        lost=float((ready - cached).sum()),
        lost_own=float((np.minimum(hit_if_cached("own_tokens"), ready) - cached).sum()),
    )


def _split_lost(gap: HitGap, metrics: ServerMetrics, server: ServerFacts) -> None:
    """Attribute the lost tokens to eviction or to routing, if the other cause is ruled out.

    No reply names its DP rank. So a loss is an eviction only on a single rank, and is due to
    routing only if nothing was evicted.
    """
    ranks = server.prefill_ranks if server.is_split else server.ranks
    if not ranks:
        ranks = len([rank for rank in metrics.series.ranks.values() if rank["role"] != "decode"])
    if gap.lost and server.flags.get(dialect_of(server.kind).cache_off_flag):
        gap.lost_reason_code = Code.NOTHING_CACHED
        gap.lost_reason = "the server has its prefix cache turned off"
    elif not gap.lost or ranks == 1:
        gap.evicted, gap.routed_elsewhere = gap.lost, 0.0
    elif metrics.is_hybrid:
        gap.lost_reason_code = Code.CAUSE_AMBIGUOUS
        gap.lost_reason = (
            "the server does not count evictions from its sliding-window or Mamba pool"
        )
    elif ranks and metrics.counters.evicted_tokens == 0:
        gap.evicted, gap.routed_elsewhere = 0.0, gap.lost
    else:
        gap.lost_reason_code = Code.CAUSE_AMBIGUOUS
        gap.lost_reason = "the lost prefixes may have been either evicted or cached on other ranks"


def _timed_prefill_s_per_token(series: ServerSeries) -> float | None:
    """Return the server's own timing of prefill since the window began."""
    seconds = sum(map(sum, series.known("timed_prefill_s", 0, math.inf)))
    tokens = sum(map(sum, series.known("timed_prefill_tokens", 0, math.inf)))
    return ratio(seconds, tokens)


def _fitted_prefill_s_per_token(table: Table, rows: Mask) -> float | None:
    """Estimate prefill time from how TTFT rises with uncached tokens.

    Comparing low quantiles leaves out most of the queueing, though it can still inflate the result.
    """
    rows = rows & (table["chunks"] > 0)
    if rows.sum() < _MIN_REQUESTS_TO_FIT:
        return None
    uncached = table["prompt_tokens"][rows] - np.nan_to_num(table["cached_tokens"][rows])
    ttft_s = table.ttft_ms()[rows] / 1000
    is_short = uncached <= np.quantile(uncached, 0.25)
    is_long = uncached >= np.quantile(uncached, 0.9)
    extra_s = np.quantile(ttft_s[is_long], 0.25) - np.quantile(ttft_s[is_short], 0.25)
    extra_tokens = np.quantile(uncached[is_long], 0.25) - np.quantile(uncached[is_short], 0.25)
    lengths_vary = extra_tokens > np.median(uncached[is_short])
    return float(extra_s / extra_tokens) if lengths_vary and extra_s > 0 else None
