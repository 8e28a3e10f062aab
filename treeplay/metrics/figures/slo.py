"""This module decides whether a run met `--slo`, and computes its goodput.

Every request that was in flight during the window is judged, whenever it was sent. A request misses
every limit if it failed, stalled, got no token or never started. In an open loop, latency counts
from when a request was due.
"""

import re

import numpy as np

from treeplay.metrics.figures.stalls import Stalls
from treeplay.metrics.stats import NO_SAMPLES, ratio, unknown
from treeplay.metrics.table import CANCELLED, FAILED, Floats, Mask, Table
from treeplay.replay.schedule.shapes import SHAPES
from treeplay.settings import Settings
from treeplay.store.codes import Code, Notice
from treeplay.store.record import NS_PER_MS
from treeplay.store.result import Goodput, Slo, SloLimit

_LIMIT = re.compile(r"(.+)_(mean|p[\d.]+)(?:_ms)?")
_FAILED = Notice(Code.REQUESTS_FAILED, "too many requests failed or were still waiting at the end")
_STALLED = Notice(Code.REQUESTS_STALLED, "too many requests stalled or failed")


def judge_slo(table: Table, settings: Settings, never_started: int, stalls: Stalls) -> Slo | None:
    if not settings.slo:
        return None
    never_started += stalls.unsent_requests
    outcome = table["outcome"]
    has_no_output = np.isnan(table["first_token_ns"]) & np.isnan(table["last_output_ns"])
    unserved = stalls.rows | (outcome == FAILED) | ((outcome == CANCELLED) & has_no_output)
    unserved &= table.in_window
    missed = unserved.copy()
    limits = {}
    for name, limit in settings.slo.items():
        metric, statistic = _LIMIT.findall(name)[0]
        is_speed = metric == "tok_s_user"
        limit_ms = 1000 / limit if is_speed else limit
        times_ms = _times_ms(table, metric, limit_ms, from_due=SHAPES[settings.arrival].is_open)
        times_ms[unserved] = np.inf
        missed |= times_ms > limit_ms
        times_ms = times_ms[~np.isnan(times_ms)]
        judged = len(times_ms) + never_started
        if not judged:
            limits[name] = unknown(SloLimit, NO_SAMPLES, limit=limit)
            continue
        value_ms = _statistic(times_ms, never_started, statistic)
        met = value_ms <= limit_ms
        share = ratio((times_ms <= limit_ms).sum(), judged)
        if value_ms == np.inf:
            reason = _STALLED if stalls.rows.any() else _FAILED
            limits[name] = unknown(SloLimit, reason, limit=limit, met=met, share=share)
        else:
            value = ratio(1000, value_ms) if is_speed else value_ms
            limits[name] = SloLimit(limit, value, met, share)

    verdicts = [judged_limit.met for judged_limit in limits.values()]
    if None in verdicts:
        return Slo(False if False in verdicts else None, limits, Goodput(None, None, None))
    return Slo(all(verdicts), limits, _goodput(table, table.in_window & ~missed, never_started))


def _times_ms(table: Table, metric: str, limit_ms: float, from_due: bool) -> Floats:
    """Return each request's time for this metric, or NaN if the request cannot be judged."""
    among = table.in_window
    is_cancelled = table["outcome"] == CANCELLED
    delay_ms = table.delay_ms(among) if from_due else 0.0
    if metric == "ttft":
        first_ms = (table["first_output_ns"] - table["sent_ns"]) / NS_PER_MS
        times_ms = np.where(table["chunks"] == 0, first_ms, table.ttft_ms(among)) + delay_ms
        waited_in_window = table.measured | (table["first_token_ns"] > table.start_ns)
        return np.where(waited_in_window, times_ms, np.nan)
    if metric == "e2e":
        so_far_ms = (table["ended_ns"] - table["sent_ns"]) / NS_PER_MS + delay_ms
        is_late = among & is_cancelled & (so_far_ms > limit_ms)
        return np.where(is_late, so_far_ms, table.e2e_ms(among) + delay_ms)
    times_ms = table.tpot_ms(among)
    # A request cancelled during a silence is at least as slow as if its next chunk had come then.
    tokens = table["output_tokens"] * (1 + 1 / np.maximum(table["chunks"], 1))
    so_far_ms = (table["ended_ns"] - table["first_token_ns"]) / NS_PER_MS / np.maximum(tokens, 1)
    is_late = among & is_cancelled & (so_far_ms > limit_ms)
    return np.where(is_late, np.fmax(so_far_ms, times_ms), times_ms)


def _statistic(times_ms: Floats, never_started: int, name: str) -> float:
    """Return the mean or a percentile, counting `never_started` more requests as infinitely slow.

    A percentile uses the nearest rank, so that p90 is met exactly when 90% of the requests meet it.
    """
    if name == "mean":
        return np.inf if never_started else float(times_ms.mean())
    percent = float(name.removeprefix("p"))
    position = round((len(times_ms) + never_started) * percent / 100, 6)
    rank = max(int(np.ceil(position)), 1)
    return float(np.sort(times_ms)[rank - 1]) if rank <= len(times_ms) else np.inf


def _goodput(table: Table, good: Mask, never_started: int) -> Goodput:
    """Return the goodput of the `good` requests.

    Their tokens are taken as a share of the window's output, because summing whole replies would
    include tokens that arrived outside the window.
    """
    tokens, chars = table["output_tokens"], table["text_chars"]
    known = table.measured_ok & ~np.isnan(tokens)
    tokens_per_char = ratio(tokens[known].sum(), chars[known].sum()) or 1
    tokens = np.where(np.isnan(tokens), chars * tokens_per_char, tokens)
    served = table.in_window & (table["outcome"] != FAILED)
    token_share = ratio(tokens[good].sum(), tokens[served].sum()) or 0
    return Goodput(
        requests_s=ratio((good & table.measured_ok).sum(), table.seconds),
        output_tok_s=ratio(token_share * table.output.tokens, table.seconds),
        share=ratio(good.sum(), table.in_window.sum() + never_started),
    )
