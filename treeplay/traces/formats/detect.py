"""Which format a corpus has, judged by the content of its first row."""

from collections.abc import Iterator
from typing import Protocol

from treeplay.errors import InputError
from treeplay.traces.chat.bodies import holds_request
from treeplay.traces.formats import (
    aiperf,
    dynamo,
    litellm,
    mlperf,
    mooncake,
    openhands,
    otel,
    recording,
    request_log,
    sglang_log,
    sharegpt,
    table,
    trajectory,
    weka,
)
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row


class Format(Protocol):
    """A module of this package."""

    NAME: str

    def claims(self, row: Row) -> bool: ...

    def read(self, rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
        """Every row ends in a tree or a Skipped. `rows` starts with the claimed row."""


# The first to claim a row reads the corpus.
FORMATS: list[Format] = [
    *(weka, recording, sglang_log, dynamo, otel, litellm, openhands, mooncake, mlperf, sharegpt),
    *(trajectory, aiperf, request_log, table),
]


def format_of(row: Row, options: ReadOptions) -> Format | None:
    if "messages" in options.columns:
        return request_log
    if options.columns.keys() & {"input", "prompt"} and not holds_request(row):
        return table
    found = next((known for known in FORMATS if _claims(known, row)), None)
    if not options.columns or found in (table, request_log):
        return found
    if found is None or found is mooncake:
        return table
    raise InputError(f"{row.origin}: this is the {found.NAME} format; leave out --column")


def _claims(known: Format, row: Row) -> bool:
    try:
        return known.claims(row)
    except Malformed:  # it has the format's fields, and the format will say what is wrong with them
        return True
