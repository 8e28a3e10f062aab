"""Which reader a corpus needs, judged by the content of its first row."""

from collections.abc import Iterator
from typing import Protocol

from treeplay.traces.formats import aiperf, mlperf, mooncake, openai_log, sharegpt, weka
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.rows import ReadOptions, Row


class Reader(Protocol):
    """A module of this package."""

    NAME: str

    def claims(self, row: Row) -> bool: ...

    def read(self, rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
        """Every row ends in a tree or a Skipped. `rows` starts with the claimed row."""


# The first to claim a row reads the corpus.
READERS: list[Reader] = [weka, mooncake, mlperf, aiperf, sharegpt, openai_log]


def reader_for(row: Row) -> Reader | None:
    return next((reader for reader in READERS if reader.claims(row)), None)
