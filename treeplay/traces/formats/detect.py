"""Which format a corpus has, judged by the content of its first row."""

from collections.abc import Iterator
from typing import Protocol

from treeplay.traces.formats import aiperf, mlperf, mooncake, openai_log, sharegpt, weka
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.rows import ReadOptions, Row


class Format(Protocol):
    """A module of this package."""

    NAME: str

    def claims(self, row: Row) -> bool: ...

    def read(self, rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
        """Every row ends in a tree or a Skipped. `rows` starts with the claimed row."""


# The first to claim a row reads the corpus.
FORMATS: list[Format] = [weka, mooncake, mlperf, aiperf, sharegpt, openai_log]


def format_of(row: Row) -> Format | None:
    return next((known for known in FORMATS if known.claims(row)), None)
