"""Requests that froze. They end late or never, so no count of endings shows what they cost."""

from dataclasses import dataclass

import numpy as np

from treeplay.metrics.table import CANCELLED, OK, Floats, Mask, Table
from treeplay.replay.schedule.shapes import SHAPES
from treeplay.settings import Settings
from treeplay.store.histogram import Histogram
from treeplay.store.record import NS_PER_MS, NS_PER_S
from treeplay.store.state import State

_SHORTEST_S, _ALWAYS_LONG_S = 1.5, 5.0
_TIMES_THE_LONGEST, _SURELY_LONGER = 2, 1.25
_CRAWL, _CRAWL_NS = 10, NS_PER_S / 4  # from one chunk to the next
_MOST_LANES = 0.999


@dataclass(frozen=True)
class Stalls:
    rows: Mask
    lane_share: float  # of the lanes' time in the window, which they held in silence
    kept_back: int  # requests that those lanes would have sent meanwhile


def find_stalls(table: Table, state: State, settings: Settings) -> Stalls:
    heard_ns = np.fmax(table["last_output_ns"], table["last_token_ns"])
    silent_from_ns = np.fmax(heard_ns, table["sent_ns"])
    silent_ns = table["ended_ns"] - silent_from_ns
    is_left = table.in_window & (table["outcome"] == CANCELLED)
    rows = table.in_window & table["timed_out"] & (silent_ns > _half_window_ns(table))
    if is_left.any():
        wait_ns = _too_long_ns(table, _longest_wait_ns(table))
        is_forgotten = (silent_ns > wait_ns) & ~_is_queued(table, heard_ns, wait_ns)
        is_frozen = silent_ns > _too_long_ns(table, _longest_pause_ns(table, state))
        crawls = is_left & _crawls(table)
        rows |= crawls | (is_left & np.where(np.isnan(heard_ns), is_forgotten, is_frozen))
        silent_from_ns = np.where(crawls, table["first_token_ns"], silent_from_ns)
    if not (rows.any() and settings.conc and table.seconds) or SHAPES[settings.arrival].is_open:
        return Stalls(rows, 0.0, 0)
    held_ns = np.zeros(table["lane"].max() + 1)
    edges_ns = np.clip(
        [silent_from_ns[rows], table["ended_ns"][rows]], table.start_ns, table.end_ns
    )
    np.maximum.at(held_ns, table["lane"][rows], edges_ns[1] - edges_ns[0])
    share = min(float(held_ns.sum()) / NS_PER_S / table.seconds / settings.conc, _MOST_LANES)
    ended = int((table.in_window & (table["outcome"] != CANCELLED) & ~rows).sum())
    return Stalls(rows, share, max(round(ended * share / (1 - share) - rows.sum()), 0))


def _too_long_ns(table: Table, longest_ns: Floats | float) -> Floats:
    """A silence far longer than the longest that a request came through."""
    least_ns = np.clip(table.seconds / 3, _SHORTEST_S, _ALWAYS_LONG_S) * NS_PER_S
    # One hiccup must not excuse a silence that fills most of the window.
    far_ns = np.minimum(_TIMES_THE_LONGEST * longest_ns, _half_window_ns(table))
    too_long_ns: Floats = np.maximum(np.maximum(far_ns, _SURELY_LONGER * longest_ns), least_ns)
    return too_long_ns


def _half_window_ns(table: Table) -> float:
    return max(table.seconds / 2, _SHORTEST_S) * NS_PER_S


def _longest_wait_ns(table: Table) -> Floats:
    """For the first token. It is scaled up for a prompt with more to compute than any answered."""
    waits_ns = np.fmin(table["first_output_ns"], table["first_token_ns"]) - table["sent_ns"]
    answered = table.in_window & ~np.isnan(waits_ns)
    new_tokens = np.maximum(table["asked_prompt_tokens"] - table["ideal_tokens"], 1.0)
    scale: Floats = np.maximum(new_tokens / max(_longest(new_tokens[answered]), 1), 1)
    return _longest(waits_ns[answered]) * scale


def _crawls(table: Table) -> Mask:
    """Its chunks came, but for half of the window at a small part of the usual pace."""
    span_ns = table["last_token_ns"] - table["first_token_ns"]
    pace_ns = span_ns / np.maximum(table["chunks"] - 1, 1)
    usual_ns = pace_ns[table.in_window & (table["outcome"] == OK) & (span_ns > 0)]
    slow_ns = max(_CRAWL * np.median(usual_ns), _CRAWL_NS) if len(usual_ns) else np.inf
    rows: Mask = (span_ns > _half_window_ns(table)) & (pace_ns > slow_ns)
    return rows


def _longest_pause_ns(table: Table, state: State) -> float:
    """Between two chunks, or while tokens had no text."""
    first_ns, last_ns = table["first_output_ns"], table["last_output_ns"]
    before_text_ns = np.fmin(table["first_token_ns"], last_ns) - first_ns
    textless_ns = np.fmax(before_text_ns, last_ns - table["last_token_ns"])
    gap_ms = Histogram([state.chunk_gap_us]).in_ms().max or 0
    return max(gap_ms * NS_PER_MS, _longest(textless_ns[table["outcome"] == OK]))


def _is_queued(table: Table, heard_ns: Floats, wait_ns: Floats) -> Mask:
    """Its server is still at work, and has answered nothing that was sent much later."""
    queued = np.zeros(len(heard_ns), np.bool_)
    for url in np.unique(table["url"]):
        own = table["url"] == url
        is_working = table["ended_ns"] - _longest(heard_ns[own]) < wait_ns
        newest_ns = _longest(table["sent_ns"][own & ~np.isnan(heard_ns)])
        queued |= own & is_working & (newest_ns < table["sent_ns"] + wait_ns / 2)
    return queued


def _longest(values: Floats) -> float:
    return float(np.nan_to_num(values).max(initial=0))
