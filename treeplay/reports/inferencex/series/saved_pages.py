"""Transpose a run's saved metrics pages into the values of each series over time.

An hour of a large server has hundreds of megabytes of values, so they are kept in a scratch file.
"""

import os
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from treeplay.store.pages import PageChange

Values = NDArray[np.float64]  # one value per page; NaN where the series was absent

_BLOCK_VALUES = 1 << 19
_VALUE_BYTES = 8


def page_url(source: str) -> str:
    return source if source.endswith("metrics") else f"{source}/metrics"


class SourcePages:
    """This holds the values of every line of one source's pages."""

    def __init__(self, name: str, scratch: BinaryIO) -> None:
        self.url = page_url(name)
        self.lines: list[str] = []
        self.times_ns: list[int] = []
        self.marks: set[str | None] = set()
        self._scratch = scratch
        self._latest: Values = np.empty(0)
        self._buffered: list[Values] = []
        self._blocks: list[tuple[int, int, int]] = []  # file offset, page count, line count

    def add(self, change: PageChange) -> None:
        self.lines += change.new_lines
        self.times_ns.append(change.t_ns)
        self.marks.add(change.mark)
        self._latest = np.append(self._latest, np.full(len(change.new_lines), np.nan))
        known = {n: value for n, value in change.values.items() if 0 <= n < len(self.lines)}
        self._latest[list(known)] = np.array(list(known.values()), float)
        self._buffered.append(self._latest)
        if len(self._buffered) * len(self.lines) > _BLOCK_VALUES:
            self.flush()

    def flush(self) -> None:
        """Write the buffered pages line by line, so that one read gives a series' values."""
        block = np.full((len(self.lines), len(self._buffered)), np.nan)
        for page, values in enumerate(self._buffered):
            block[: len(values), page] = values
        self._blocks.append((self._scratch.tell(), len(self._buffered), len(self.lines)))
        self._scratch.write(block.tobytes())
        self._scratch.flush()
        self._buffered = []

    def values(self, line: int) -> Values:
        """Return the value of this line on each page."""
        parts = []
        for offset, pages, lines in self._blocks:
            size = pages * _VALUE_BYTES
            if line < lines:
                parts.append(os.pread(self._scratch.fileno(), size, offset + line * size))
            else:
                parts.append(np.full(pages, np.nan).tobytes())
        return np.frombuffer(b"".join(parts))


def by_source(changes: Iterable[PageChange], scratch: BinaryIO) -> list[SourcePages]:
    """Collect each source's pages, up to the one that marks the end of the load."""
    sources: dict[str, SourcePages] = {}
    for change in changes:
        if change.source not in sources:
            sources[change.source] = SourcePages(change.source, scratch)
        source = sources[change.source]
        if "end" not in source.marks:
            source.add(change)
    for source in sources.values():
        source.flush()
    return sorted(sources.values(), key=lambda source: source.url)
