"""Requests that fell silent for good. They never end, so no count of endings shows them."""

from dataclasses import dataclass

import numpy as np

from treeplay.metrics.table import CANCELLED, OK, Floats, Mask, Table
from treeplay.replay.schedule.shapes import SHAPES
from treeplay.settings import Settings
from treeplay.store.histogram import Histogram
from treeplay.store.record import NS_PER_MS, NS_PER_S
from treeplay.store.state import State

_SHORTEST_S, _ALWAYS_LONG_S = 1.5, 5.0
_TIMES_THE_LONGEST = 2
_MOST_LANES = 0.999


@dataclass(frozen=True)
class Stalls:
    rows: Mask
    lane_share: float  # of the lanes' time in the window, which they held in silence
    kept_back: int  # requests that those lanes would have sent meanwhile


def find_stalls(table: Table, state: State, settings: Settings) -> Stalls:
    """A silence is a stall if it is far longer than any that a request came through."""
    heard_ns = np.fmax(table["last_output_ns"], table["last_token_ns"])
    silent_from_ns = np.fmax(heard_ns, table["sent_ns"])
    silent_ns = table["ended_ns"] - silent_from_ns
    is_left = table.in_window & (table["outcome"] == CANCELLED)
    rows = np.zeros_like(is_left)
    if is_left.any():
        least_ns = float(np.clip(table.seconds / 3, _SHORTEST_S, _ALWAYS_LONG_S)) * NS_PER_S
        first_ns = np.fmin(table["first_output_ns"], table["first_token_ns"])
        pause_ns = max(least_ns, _TIMES_THE_LONGEST * _longest_pause_ns(table, state))
        waits_ns = (first_ns - table["sent_ns"])[table.in_window]
        wait_ns = max(least_ns, _TIMES_THE_LONGEST * _longest(waits_ns))
        is_forgotten = (silent_ns > wait_ns) & ~_is_queued(table, heard_ns, wait_ns)
        rows = is_left & np.where(np.isnan(heard_ns), is_forgotten, silent_ns > pause_ns)
    if not (rows.any() and settings.conc and table.seconds) or SHAPES[settings.arrival].is_open:
        return Stalls(rows, 0.0, 0)
    held_ns = np.zeros(table["lane"].max() + 1)
    in_window_ns = table.end_ns - np.clip(silent_from_ns[rows], table.start_ns, table.end_ns)
    np.maximum.at(held_ns, table["lane"][rows], in_window_ns)
    share = min(float(held_ns.sum()) / NS_PER_S / table.seconds / settings.conc, _MOST_LANES)
    ended = int((table.in_window & (table["outcome"] != CANCELLED)).sum())
    return Stalls(rows, share, max(round(ended * share / (1 - share) - rows.sum()), 0))


def _longest_pause_ns(table: Table, state: State) -> float:
    """Between two chunks, or while tokens had no text."""
    first_ns, last_ns = table["first_output_ns"], table["last_output_ns"]
    before_text_ns = np.fmin(table["first_token_ns"], last_ns) - first_ns
    textless_ns = np.fmax(before_text_ns, last_ns - table["last_token_ns"])
    gap_ms = Histogram([state.chunk_gap_us]).in_ms().max or 0
    return max(gap_ms * NS_PER_MS, _longest(textless_ns[table["outcome"] == OK]))


def _is_queued(table: Table, heard_ns: Floats, wait_ns: float) -> Mask:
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
