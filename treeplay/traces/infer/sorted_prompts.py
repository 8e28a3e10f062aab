"""Lists of block ids in sorted order, where those that share a prefix lie side by side."""

from bisect import bisect_left
from collections.abc import Iterator

from treeplay.traces import blocks
from treeplay.traces.blocks import Runs


class SortedPrompts:
    """Each has a rank, which is a number of its own. Queries answer with ranks."""

    def __init__(self) -> None:
        self._keys: list[tuple[Runs, int]] = []
        self._ranks: list[int] = []  # apart, so that a range of them is one slice

    def add(self, ids: Runs, rank: int) -> None:
        place = bisect_left(self._keys, (ids, rank))
        self._keys.insert(place, (ids, rank))
        self._ranks.insert(place, rank)

    def remove(self, ids: Runs, rank: int) -> None:
        place = bisect_left(self._keys, (ids, rank))
        del self._keys[place], self._ranks[place]

    def prefixes(self, ids: Runs) -> Iterator[int]:
        """Those that `ids` begins with: the longest first, and equal ones by rank."""
        while ids:
            start, stop = self._place(ids), self._place((*ids, (-1, 0)))
            yield from self._ranks[start:stop]
            ids = blocks.head(ids, self._shared(start - 1, ids))

    def sharing(self, ids: Runs) -> Iterator[tuple[int, range]]:
        """Ever fewer blocks, each with the places of all that share at least so many with `ids`."""
        start = stop = self._place(ids)
        while shared := max(self._shared(start - 1, ids), self._shared(stop, ids)):
            *whole, (first, _) = prefix = blocks.head(ids, shared)
            start, stop = self._place(prefix), self._place((*whole, (first + 1, 0)))
            yield shared, range(start, stop)

    def ranks_at(self, places: range) -> list[int]:
        return self._ranks[places.start : places.stop]

    def _place(self, ids: Runs) -> int:
        return bisect_left(self._keys, (ids,))

    def _shared(self, place: int, ids: Runs) -> int:
        is_held = 0 <= place < len(self._keys)
        return blocks.common_prefix(self._keys[place][0], ids) if is_held else 0
