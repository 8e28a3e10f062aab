"""This module finds stalled requests. They end late or never, so failure counts miss them.

A request that was cancelled at the end has stalled if it was silent for twice the longest silence
that any request recovered from. Once its silence passes half the window, 1.25 times is enough. A
silence under 5 s never counts; in a short window that floor is a third of it, but at least 1.5 s.

- A request that never got a token is only queued if its server is still working and has answered
  nothing that was sent much later. If its prompt has more new tokens than any that was answered, it
  may wait proportionally longer.
- A request that crawled has stalled too: for half the window, its chunks came over 0.25 s apart and
  over ten times as far apart as usual.
- So has a request that hit `--request-timeout` after a silence of half the window.

In a closed loop, the requests that a stalled lane would have sent count against the run's validity
and its SLO, though not in `Result.stalled`. Otherwise a few fast lanes would hide the others.
"""

from dataclasses import dataclass

import numpy as np

from treeplay.metrics.table import CANCELLED, OK, Floats, Mask, Table
from treeplay.replay.schedule.shapes import SHAPES
from treeplay.settings import Settings
from treeplay.store.histogram import Histogram
from treeplay.store.record import NS_PER_MS, NS_PER_S
from treeplay.store.state import State

_MIN_SILENCE_S = 1.5
_MIN_SILENCE_IN_LONG_WINDOW_S = 5.0
_SILENCE_FACTOR = 2
_LONG_SILENCE_FACTOR = 1.25
_CRAWL_FACTOR = 10
_MIN_CRAWL_GAP_NS = NS_PER_S / 4
_MAX_LANE_SHARE = 0.999  # This keeps the estimate of unsent requests finite.


@dataclass(frozen=True)
class Stalls:
    rows: Mask
    lane_share: float  # the fraction of all lanes' time in the window that was spent stalled
    unsent_requests: int  # the requests that the stalled lanes would have sent meanwhile


def find_stalls(table: Table, state: State, settings: Settings) -> Stalls:
    last_output_ns = np.fmax(table["last_output_ns"], table["last_token_ns"])
    stalled_from_ns = np.fmax(last_output_ns, table["sent_ns"])
    silent_ns = table["ended_ns"] - stalled_from_ns
    stalled = table.in_window & table["timed_out"] & (silent_ns > _half_window_ns(table))
    cancelled = table.in_window & (table["outcome"] == CANCELLED)
    if cancelled.any():
        max_wait_ns = _stall_threshold_ns(table, _longest_first_token_wait_ns(table))
        is_ignored = (silent_ns > max_wait_ns) & ~_is_queued(table, last_output_ns, max_wait_ns)
        has_stopped = silent_ns > _stall_threshold_ns(table, _longest_pause_ns(table, state))
        is_silent = np.where(np.isnan(last_output_ns), is_ignored, has_stopped)
        crawled = cancelled & _is_crawling(table)
        stalled |= crawled | (cancelled & is_silent)
        stalled_from_ns = np.where(crawled, table["first_token_ns"], stalled_from_ns)
    if not (stalled.any() and settings.conc and table.seconds) or SHAPES[settings.arrival].is_open:
        return Stalls(stalled, 0.0, 0)

    from_ns = np.clip(stalled_from_ns[stalled], table.start_ns, table.end_ns)
    to_ns = np.clip(table["ended_ns"][stalled], table.start_ns, table.end_ns)
    stalled_ns_by_lane = np.zeros(table["lane"].max() + 1)
    np.maximum.at(stalled_ns_by_lane, table["lane"][stalled], to_ns - from_ns)
    stalled_s = float(stalled_ns_by_lane.sum()) / NS_PER_S
    lane_share = min(stalled_s / table.seconds / settings.conc, _MAX_LANE_SHARE)
    ended = int((table.in_window & (table["outcome"] != CANCELLED) & ~stalled).sum())
    unsent = round(ended * lane_share / (1 - lane_share) - stalled.sum())
    return Stalls(stalled, lane_share, max(unsent, 0))


def _stall_threshold_ns(table: Table, longest_ns: Floats | float) -> Floats:
    """Return how long a silence must be to stall, given the longest that a request survived."""
    floor_ns = np.clip(table.seconds / 3, _MIN_SILENCE_S, _MIN_SILENCE_IN_LONG_WINDOW_S) * NS_PER_S
    # One hiccup must not excuse a silence that fills most of the window.
    relative_ns = np.minimum(_SILENCE_FACTOR * longest_ns, _half_window_ns(table))
    relative_ns = np.maximum(relative_ns, _LONG_SILENCE_FACTOR * longest_ns)
    threshold_ns: Floats = np.maximum(relative_ns, floor_ns)
    return threshold_ns


def _half_window_ns(table: Table) -> float:
    return max(table.seconds / 2, _MIN_SILENCE_S) * NS_PER_S


def _longest_first_token_wait_ns(table: Table) -> Floats:
    """Return the longest answered wait for each row, scaled up if it has more to prefill."""
    waits_ns = np.fmin(table["first_output_ns"], table["first_token_ns"]) - table["sent_ns"]
    answered = table.in_window & ~np.isnan(waits_ns)
    new_tokens = np.maximum(table["asked_prompt_tokens"] - table["ideal_tokens"], 1.0)
    scale: Floats = np.maximum(new_tokens / max(_max_or_zero(new_tokens[answered]), 1), 1)
    return _max_or_zero(waits_ns[answered]) * scale


def _is_crawling(table: Table) -> Mask:
    """Return the requests whose chunks came far more slowly than usual for half the window."""
    span_ns = table["last_token_ns"] - table["first_token_ns"]
    gap_ns = span_ns / np.maximum(table["chunks"] - 1, 1)
    usual_gaps_ns = gap_ns[table.in_window & (table["outcome"] == OK) & (span_ns > 0)]
    max_gap_ns = np.inf
    if len(usual_gaps_ns):
        max_gap_ns = max(_CRAWL_FACTOR * np.median(usual_gaps_ns), _MIN_CRAWL_GAP_NS)
    rows: Mask = (span_ns > _half_window_ns(table)) & (gap_ns > max_gap_ns)
    return rows


def _longest_pause_ns(table: Table, state: State) -> float:
    """Return the longest gap between two chunks, or the longest stretch of tokens without text."""
    first_ns, last_ns = table["first_output_ns"], table["last_output_ns"]
    before_text_ns = np.fmin(table["first_token_ns"], last_ns) - first_ns
    textless_ns = np.fmax(before_text_ns, last_ns - table["last_token_ns"])
    gap_ms = Histogram([state.chunk_gap_us]).in_ms().max or 0
    return max(gap_ms * NS_PER_MS, _max_or_zero(textless_ns[table["outcome"] == OK]))


def _is_queued(table: Table, last_output_ns: Floats, max_wait_ns: Floats) -> Mask:
    """Return the requests whose server still works, and answered nothing sent much later."""
    queued = np.zeros(len(last_output_ns), np.bool_)
    for url in np.unique(table["url"]):
        at_url = table["url"] == url
        is_working = table["ended_ns"] - _max_or_zero(last_output_ns[at_url]) < max_wait_ns
        newest_answered_ns = _max_or_zero(table["sent_ns"][at_url & ~np.isnan(last_output_ns)])
        queued |= at_url & is_working & (newest_answered_ns < table["sent_ns"] + max_wait_ns / 2)
    return queued


def _max_or_zero(values: Floats) -> float:
    return float(np.nan_to_num(values).max(initial=0))
