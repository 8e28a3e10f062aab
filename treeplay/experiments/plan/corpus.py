"""A corpus for many runs, which parses each trace only once."""

from collections.abc import Iterator

from treeplay.traces.corpus import Corpus
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.rows import ReadOptions


class KeptCorpus(Corpus):
    def __init__(self, source: str, options: ReadOptions | None = None) -> None:
        super().__init__(source, options)
        self._kept: list[Tree | Skipped] = []
        self._unread = super().trees()

    def trees(self) -> Iterator[Tree | Skipped]:
        place = 0
        while place < len(self._kept) or self._keep_next():
            yield self._kept[place]
            place += 1

    def _keep_next(self) -> bool:
        if item := next(self._unread, None):
            self._kept.append(item)
        return item is not None
