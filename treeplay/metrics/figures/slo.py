"""Whether a run met `--slo`, and its goodput."""

import re

import numpy as np

from treeplay.metrics.stalls import Stalls
from treeplay.metrics.stats import NO_SAMPLES, ratio
from treeplay.metrics.table import CANCELLED, FAILED, Floats, Mask, Table
from treeplay.replay.schedule.shapes import SHAPES
from treeplay.settings import Settings
from treeplay.store.codes import Code, Notice
from treeplay.store.record import NS_PER_MS
from treeplay.store.result import Goodput, Slo, SloLimit

_LIMIT = re.compile(r"(.+)_(mean|p[\d.]+)(?:_ms)?")
_FAILED = Notice(Code.REQUESTS_FAILED, "too many requests failed or still waited")
_STALLED = Notice(Code.REQUESTS_STALLED, "too many requests stalled or failed")


def judge_slo(table: Table, settings: Settings, never_started: int, stalls: Stalls) -> Slo | None:
    """Of every request that was in flight during the window, whenever it was sent."""
    if not settings.slo:
        return None
    outcome, never_started = table["outcome"], never_started + stalls.kept_back
    has_nothing = np.isnan(table["first_token_ns"]) & np.isnan(table["last_output_ns"])
    unserved = stalls.rows | (outcome == FAILED) | ((outcome == CANCELLED) & has_nothing)
    unserved &= table.in_window
    limits, missed = {}, unserved.copy()
    for name, limit in settings.slo.items():
        metric, statistic = _LIMIT.findall(name)[0]
        is_speed = metric == "tok_s_user"
        limit_ms = 1000 / limit if is_speed else limit
        times_ms = _times_ms(table, metric, limit_ms, from_due=SHAPES[settings.arrival].is_open)
        times_ms[unserved] = np.inf
        missed |= times_ms > limit_ms
        times_ms = times_ms[~np.isnan(times_ms)]
        judged = len(times_ms) + never_started
        value_ms = _statistic(times_ms, never_started, statistic) if judged else None
        value = None if value_ms is None or value_ms == np.inf else value_ms
        limits[name] = SloLimit(
            limit=limit,
            value=ratio(1000, value) if is_speed else value,
            met=None if value_ms is None else value_ms <= limit_ms,
            share=ratio((times_ms <= limit_ms).sum(), judged),
        )
        if value is None:
            why = _STALLED if stalls.rows.any() else _FAILED
            limits[name].reason_code, limits[name].reason = why if value_ms else NO_SAMPLES
    verdicts = [each.met for each in limits.values()]
    goodput = _goodput(table, table.in_window & ~missed, never_started)
    met = False if False in verdicts else None if None in verdicts else True
    return Slo(met, limits, Goodput(None, None, None) if None in verdicts else goodput)


def _times_ms(table: Table, metric: str, limit_ms: float, from_due: bool) -> Floats:
    """NaN for a request that cannot be judged."""
    among, is_cancelled = table.in_window, table["outcome"] == CANCELLED
    delay_ms = table.delay_ms(among) if from_due else 0.0
    if metric == "ttft":
        first_ms = (table["first_output_ns"] - table["sent_ns"]) / NS_PER_MS
        times_ms = np.where(table["chunks"] == 0, first_ms, table.ttft_ms(among)) + delay_ms
        has_waited = table.measured | (table["first_token_ns"] > table.start_ns)
        return np.where(has_waited, times_ms, np.nan)
    if metric == "e2e":
        so_far_ms = (table["ended_ns"] - table["sent_ns"]) / NS_PER_MS + delay_ms
        is_late = among & is_cancelled & (so_far_ms > limit_ms)
        return np.where(is_late, so_far_ms, table.e2e_ms(among) + delay_ms)
    times_ms = table.tpot_ms(among)
    # One that was cut off in a silence is at least as slow as if its next chunk had come then.
    tokens = table["output_tokens"] * (1 + 1 / np.maximum(table["chunks"], 1))
    so_far_ms = (table["ended_ns"] - table["first_token_ns"]) / NS_PER_MS / np.maximum(tokens, 1)
    return np.where(
        among & is_cancelled & (so_far_ms > limit_ms), np.fmax(so_far_ms, times_ms), times_ms
    )


def _statistic(times_ms: Floats, unserved: int, name: str) -> float:
    """By nearest rank, so that p90 is met just when 90% of the requests meet the limit."""
    if name == "mean":
        return np.inf if unserved else float(times_ms.mean())
    rank = max(int(np.ceil(round((len(times_ms) + unserved) * float(name[1:]) / 100, 6))), 1)
    return float(np.sort(times_ms)[rank - 1]) if rank <= len(times_ms) else np.inf


def _goodput(table: Table, good: Mask, never_started: int) -> Goodput:
    """Tokens are a share of the window's, as replies that outlast it would count too many."""
    tokens, chars = table["output_tokens"], table["text_chars"]
    known = table.ok & ~np.isnan(tokens)
    tokens_per_char = ratio(tokens[known].sum(), chars[known].sum()) or 1
    tokens = np.where(np.isnan(tokens), chars * tokens_per_char, tokens)
    served = table.in_window & (table["outcome"] != FAILED)
    token_share = ratio(tokens[good].sum(), tokens[served].sum()) or 0
    return Goodput(
        requests_s=ratio((good & table.ok).sum(), table.seconds),
        output_tok_s=ratio(token_share * table.output.tokens, table.seconds),
        share=ratio(good.sum(), table.in_window.sum() + never_started),
    )
