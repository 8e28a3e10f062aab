"""Chunks, summed up by the window's seconds and cut at its edges, as `Record.arrivals` has them."""

from bisect import bisect_right
from collections.abc import Sequence

from treeplay.store.record import NS_PER_S
from treeplay.store.state import Window


def next_edge_ns(window: Window, at_ns: int) -> int:
    """The end of the second, counted from the window's start, that holds this moment."""
    edge_ns = at_ns + ((window.start_ns or 0) - at_ns) % NS_PER_S
    end_ns = window.end_ns
    return end_ns if end_ns is not None and at_ns <= end_ns < edge_ns else edge_ns


def sum_up(
    window: Window, times_ns: Sequence[int], weights: Sequence[int]
) -> list[tuple[int, int]]:
    arrivals, first = [], 0
    while first < len(times_ns):
        end = bisect_right(times_ns, next_edge_ns(window, times_ns[first]), first)
        arrivals.append((times_ns[end - 1], sum(weights[first:end])))
        first = end
    return arrivals
