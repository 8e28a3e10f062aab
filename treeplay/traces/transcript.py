"""This module stores a prompt's messages once for all later prompts that begin with them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

Item = TypeVar("Item")


class Transcript(Sequence[Item]):
    """A transcript is an immutable sequence that shares storage with its extensions.

    Copying the messages for each turn would take quadratic memory in a long conversation. Instead,
    a longer transcript appends to the same list, and each transcript reads only up to its own
    length.
    """

    __slots__ = ("_appended", "_inherited", "_length", "_start")

    def __init__(self, items: Iterable[Item] = (), inherited: Sequence[Item] = ()) -> None:
        self._inherited, self._start = inherited, len(inherited)
        self._appended = list(items)  # Longer transcripts append to this same list.
        self._length = self._start + len(self._appended)

    def plus(self, items: Iterable[Item]) -> "Transcript[Item]":
        """Return a transcript with `items` added at the end."""
        if self._length != self._start + len(self._appended):
            # Another transcript has already extended the shared list.
            return Transcript(items, self)
        longer: Transcript[Item] = Transcript((), self._inherited)
        self._appended += items
        longer._appended = self._appended
        longer._length = self._start + len(self._appended)
        return longer

    def fork(self) -> "Transcript[Item]":
        """Return an equal transcript for another agent, so that this one can grow in place."""
        return Transcript((), self)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        return chain(self._inherited, self._appended[: self._length - self._start])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Transcript) and self[:] == other[:]

    def __getitem__(self, index: Any) -> Any:
        indexes = range(self._length)[index]
        if isinstance(indexes, int):
            return self[indexes : indexes + 1][0]
        if indexes.step != 1:
            return self[:][index]
        appended = self._appended[
            max(indexes.start - self._start, 0) : max(indexes.stop - self._start, 0)
        ]
        return [*self._inherited[indexes.start : indexes.stop], *appended]
