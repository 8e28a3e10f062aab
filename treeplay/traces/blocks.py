"""This module stores lists of block ids as runs of consecutive ids.

A request in a real trace lists about 2,000 ids, but they form only about three runs. Prefix
operations therefore take time in proportion to the runs, not to the ids.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from operator import sub
from typing import Generic, TypeVar

from msgspec import Struct

# Each run is a (first id, count) pair. Adjacent runs are always merged, so equal lists of ids have
# equal runs.
Runs = tuple[tuple[int, int], ...]

Owner = TypeVar("Owner")


class IdList(Struct, frozen=True):
    """This holds a row's `hash_ids` as runs, which costs a tenth as much as a list of every id."""

    runs: Runs


def to_runs(ids: Sequence[int]) -> Runs:
    """Return the runs of a list of ids. The iterators avoid running Python code for each id."""
    if not ids:
        return ()
    first, count = ids[0], len(ids)
    if ids[-1] == first + count - 1 and ids == list(range(first, first + count)):
        return ((first, count),)  # This is the usual case, and is found three times as fast.
    steps = map(sub, ids[1:], ids)
    run_starts = itertools.compress(itertools.count(1), map((1).__ne__, steps))
    bounds = itertools.pairwise([0, *run_starts, len(ids)])
    return tuple((ids[start], stop - start) for start, stop in bounds)


def merge(pieces: Iterable[tuple[int, int]]) -> Runs:
    """Join adjacent runs and drop empty ones."""
    runs: list[tuple[int, int]] = []
    for first, count in pieces:
        if runs and runs[-1][0] + runs[-1][1] == first:
            runs[-1] = (runs[-1][0], runs[-1][1] + count)
        elif count:
            runs.append((first, count))
    return tuple(runs)


def to_ids(runs: Runs) -> Iterator[int]:
    for first, count in runs:
        yield from range(first, first + count)


def length(runs: Runs) -> int:
    return sum(count for _, count in runs)


def head(runs: Runs, blocks: int) -> Runs:
    """Return the first `blocks` ids."""
    prefix = []
    for first, count in runs:
        if blocks <= 0:
            break
        prefix.append((first, min(count, blocks)))
        blocks -= count
    return tuple(prefix)


def common_prefix(left: Runs, right: Runs) -> int:
    """Return how many leading ids the two lists share."""
    shared = 0
    for (first, count), (other_first, other_count) in zip(left, right, strict=False):
        if first != other_first:
            break
        shared += min(count, other_count)
        if count != other_count:
            break
    return shared


class _IndexedRun(Struct, Generic[Owner]):
    """This is one run of ids in the trie of a `PrefixIndex`."""

    count: int
    owner: Owner | None
    # The key is the offset in this run at which another run branches off, and that run's first id.
    forks: dict[tuple[int, int], "_IndexedRun[Owner]"] = {}


class PrefixIndex(Generic[Owner]):
    """A prefix index acts as an unlimited prefix cache that remembers who added each list."""

    def __init__(self) -> None:
        self._root: _IndexedRun[Owner] = _IndexedRun(0, None)

    def match(self, runs: Runs) -> tuple[int, Owner | None]:
        """Return the longest prefix length shared with an added list, and that list's owner."""
        matched, owner = 0, None
        branch, offset = self._root, 0
        for first, count in runs:
            fork = branch.forks.get((offset, first))
            if fork is None:
                break
            matched, owner = matched + min(count, fork.count), fork.owner
            if count > fork.count:
                break
            branch, offset = fork, count
        return matched, owner

    def add(self, runs: Runs, owner: Owner | None = None) -> None:
        branch, offset = self._root, 0
        for first, count in runs:
            fork = branch.forks.get((offset, first))
            if fork is None:
                fork = branch.forks[offset, first] = _IndexedRun(count, owner)
            elif count > fork.count:
                fork.count, fork.owner = count, owner
            branch, offset = fork, count
