"""Lists of block ids, held as runs of consecutive ids.

Real traces list about 2,000 ids a request but only three runs, so everything that follows a
prefix costs by the run and not by the id.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from operator import sub
from typing import Generic, TypeVar

from msgspec import Struct

# (first id, count) pairs. No run continues the one before it, so equal lists have equal runs.
Runs = tuple[tuple[int, int], ...]

Owner = TypeVar("Owner")


class IdList(Struct, frozen=True):
    """`hash_ids` in a row, kept as runs: spelled out and read back, they cost ten times more."""

    runs: Runs


def to_runs(ids: Sequence[int]) -> Runs:
    """With no Python step for each id."""
    breaks = itertools.compress(itertools.count(1), map((1).__ne__, map(sub, ids[1:], ids)))
    bounds = itertools.pairwise([0, *breaks, len(ids)]) if ids else ()
    return tuple((ids[start], stop - start) for start, stop in bounds)


def merge(pieces: Iterable[tuple[int, int]]) -> Runs:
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
    kept = []
    for first, count in runs:
        if blocks <= 0:
            break
        kept.append((first, min(count, blocks)))
        blocks -= count
    return tuple(kept)


def common_prefix(left: Runs, right: Runs) -> int:
    shared = 0
    for (first, count), (other_first, other_count) in zip(left, right, strict=False):
        if first != other_first:
            break
        shared += min(count, other_count)
        if count != other_count:
            break
    return shared


class _IndexedRun(Struct, Generic[Owner]):
    """A run of ids. Other runs hang from it, by (blocks passed, their first id)."""

    count: int
    owner: Owner | None
    forks: dict[tuple[int, int], "_IndexedRun[Owner]"] = {}


class PrefixIndex(Generic[Owner]):
    """An unlimited prefix cache: how much of a list has been seen, and in whose list."""

    def __init__(self) -> None:
        self._root: _IndexedRun[Owner] = _IndexedRun(0, None)

    def match(self, runs: Runs) -> tuple[int, Owner | None]:
        """The longest prefix shared with an added list, and the owner of one such list."""
        matched, owner = 0, None
        branch, passed = self._root, 0
        for first, count in runs:
            fork = branch.forks.get((passed, first))
            if fork is None:
                break
            matched, owner = matched + min(count, fork.count), fork.owner
            if count > fork.count:
                break
            branch, passed = fork, count
        return matched, owner

    def add(self, runs: Runs, owner: Owner | None = None) -> None:
        branch, passed = self._root, 0
        for first, count in runs:
            fork = branch.forks.get((passed, first))
            if fork is None:
                fork = branch.forks[passed, first] = _IndexedRun(count, owner)
            elif count > fork.count:
                fork.count, fork.owner = count, owner
            branch, passed = fork, count
