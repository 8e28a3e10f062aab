"""The messages of a prompt, held once for all the later prompts that begin with them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

Item = TypeVar("Item")


class Transcript(Sequence[Item]):
    """It never changes. A copy for each turn would cost the square of a long conversation."""

    __slots__ = ("_inherited", "_length", "_own", "_start")

    def __init__(self, items: Iterable[Item] = (), inherited: Sequence[Item] = ()) -> None:
        self._inherited, self._start = inherited, len(inherited)
        self._own = list(items)  # longer transcripts append to it
        self._length = self._start + len(self._own)

    def plus(self, items: Iterable[Item]) -> "Transcript[Item]":
        if self._length != self._start + len(self._own):
            return Transcript(items, self)
        longer: Transcript[Item] = Transcript((), self._inherited)
        self._own += items
        longer._own, longer._length = self._own, self._start + len(self._own)
        return longer

    def fork(self) -> "Transcript[Item]":
        """For another agent, so that this one can still grow in place."""
        return Transcript((), self)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        return chain(self._inherited, self._own[: self._length - self._start])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Transcript) and self[:] == other[:]

    def __getitem__(self, place: Any) -> Any:
        places = range(self._length)[place]
        if isinstance(places, int):
            return self[places : places + 1][0]
        if places.step != 1:
            return self[:][place]
        own = self._own[max(places.start - self._start, 0) : max(places.stop - self._start, 0)]
        return [*self._inherited[places.start : places.stop], *own]
