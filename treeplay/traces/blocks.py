"""This module stores lists of block ids as ranges of consecutive ids.

A request in a real trace lists about 2,000 ids, but they form only about three ranges. Prefix
operations therefore take time in proportion to the ranges, not to the ids.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from operator import sub
from typing import Generic, TypeVar

from msgspec import Struct

# Each range is a (first id, count) pair. Adjacent ranges are always merged, so equal lists of ids
# have equal ranges.
IdRanges = tuple[tuple[int, int], ...]

Owner = TypeVar("Owner")


class IdList(Struct, frozen=True):
    """This holds a row's `hash_ids` as ranges, at a tenth of the cost of a list of every id."""

    ranges: IdRanges


def to_ranges(ids: Sequence[int]) -> IdRanges:
    """Return the ranges of a list of ids. The iterators avoid running Python code for each id."""
    if not ids:
        return ()
    first, count = ids[0], len(ids)
    if ids[-1] == first + count - 1 and ids == list(range(first, first + count)):
        return ((first, count),)  # This is the usual case, and is found over twice as fast.
    steps = map(sub, ids[1:], ids)
    run_starts = itertools.compress(itertools.count(1), map((1).__ne__, steps))
    bounds = itertools.pairwise([0, *run_starts, len(ids)])
    return tuple((ids[start], stop - start) for start, stop in bounds)


def merge(pieces: Iterable[tuple[int, int]]) -> IdRanges:
    """Join adjacent ranges and drop empty ones."""
    ranges: list[tuple[int, int]] = []
    for first, count in pieces:
        if ranges and ranges[-1][0] + ranges[-1][1] == first:
            ranges[-1] = (ranges[-1][0], ranges[-1][1] + count)
        elif count:
            ranges.append((first, count))
    return tuple(ranges)


def to_ids(ranges: IdRanges) -> Iterator[int]:
    for first, count in ranges:
        yield from range(first, first + count)


def length(ranges: IdRanges) -> int:
    return sum(count for _, count in ranges)


def head(ranges: IdRanges, blocks: int) -> IdRanges:
    """Return the first `blocks` ids."""
    prefix = []
    for first, count in ranges:
        if blocks <= 0:
            break
        prefix.append((first, min(count, blocks)))
        blocks -= count
    return tuple(prefix)


def common_prefix(left: IdRanges, right: IdRanges) -> int:
    """Return how many leading ids the two lists share."""
    shared = 0
    for (first, count), (other_first, other_count) in zip(left, right, strict=False):
        if first != other_first:
            break
        shared += min(count, other_count)
        if count != other_count:
            break
    return shared


class _IndexedRange(Struct, Generic[Owner]):
    """This is one range of ids in the trie of a `PrefixIndex`."""

    count: int
    owner: Owner | None
    # The key is the offset at which another range branches off, and that range's first id.
    forks: dict[tuple[int, int], "_IndexedRange[Owner]"] = {}


class PrefixIndex(Generic[Owner]):
    """A prefix index acts as an unlimited prefix cache that remembers who added each list."""

    def __init__(self) -> None:
        self._root: _IndexedRange[Owner] = _IndexedRange(0, None)

    def match(self, ranges: IdRanges) -> tuple[int, Owner | None]:
        """Return the longest prefix length shared with an added list, and that list's owner."""
        matched, owner = 0, None
        branch, offset = self._root, 0
        for first, count in ranges:
            fork = branch.forks.get((offset, first))
            if fork is None:
                break
            matched, owner = matched + min(count, fork.count), fork.owner
            if count > fork.count:
                break
            branch, offset = fork, count
        return matched, owner

    def add(self, ranges: IdRanges, owner: Owner | None = None) -> None:
        branch, offset = self._root, 0
        for first, count in ranges:
            fork = branch.forks.get((offset, first))
            if fork is None:
                fork = branch.forks[offset, first] = _IndexedRange(count, owner)
            elif count > fork.count:
                fork.count, fork.owner = count, owner
            branch, offset = fork, count
