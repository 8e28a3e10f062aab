"""This module groups a stream's chunks into the one-second buckets of `Record.arrivals`.

Seconds count from the start of the measurement window, and a bucket also ends at the window's end.
So every bucket lies wholly inside or wholly outside the window.
"""

from bisect import bisect_right
from collections.abc import Sequence

from treeplay.store.record import NS_PER_S
from treeplay.store.state import Window


def next_edge_ns(window: Window, at_ns: int) -> int:
    """Return the end of the bucket that contains `at_ns`."""
    edge_ns = at_ns + ((window.start_ns or 0) - at_ns) % NS_PER_S
    end_ns = window.end_ns
    return end_ns if end_ns is not None and at_ns <= end_ns < edge_ns else edge_ns


def bucket_by_second(
    window: Window, times_ns: Sequence[int], weights: Sequence[int]
) -> list[tuple[int, int]]:
    """Return the time of each bucket's last chunk, with the total weight of its chunks."""
    buckets = []
    first = 0
    while first < len(times_ns):
        end = bisect_right(times_ns, next_edge_ns(window, times_ns[first]), first)
        buckets.append((times_ns[end - 1], sum(weights[first:end])))
        first = end
    return buckets
