"""Which format a corpus has, judged by the content of its first row.

A format claims a row only for what the row shows. What none claims is refused, and never guessed.
"""

from collections.abc import Iterator
from typing import Protocol

from treeplay.errors import InputError
from treeplay.traces.chat.bodies import holds_request
from treeplay.traces.formats.benchmarks import aiperf, mlperf, mooncake, weka
from treeplay.traces.formats.datasets import sharegpt, table, trajectory
from treeplay.traces.formats.gateways import (
    dynamo,
    litellm,
    openhands,
    otel,
    recording,
    request_log,
    sglang_log,
)
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.columns import find_columns, listed, squeezed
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


_KIND = ("type", "event", "kind")
_SPEAKERS = frozenset(("role", "speaker", "sender"))
_PART_TYPES = ("text", "message", "user", "assistant", "system", "reasoning")
_EVENT_LISTS = ("steps", "events", "trajectory", "history", "observations")
_AIPERF_TYPES = ("single_turn", "random_pool", "mooncake_trace")


def format_of(row: Row, options: ReadOptions) -> Format | None:
    if "messages" in options.columns:
        return request_log
    if options.columns.keys() & {"input", "prompt"} and not holds_request(row):
        return table
    found = next((known for known in FORMATS if _claims(known, row)), None)
    if found is table and (_is_an_event_with_text(row) or _lists_events(row)):
        found = None
    if not options.columns or found in (table, request_log):
        return found
    if found is None or found is mooncake:
        return table
    raise InputError(f"{row.origin}: this is the {found.NAME} format; leave out --column")


def unclaimed(row: Row) -> Skipped:
    """Return the problem of a row that no format claims, or raise it if it is the whole file's."""
    fields = f"the fields {listed(list(row.value))}"
    remedy = (
        "record an agent with treeplay record, or name a request's counts with --column "
        "input=NAME --column output=NAME, or its text with --column prompt=NAME"
    )
    # Some later event may look like a request, though it is a message or a sum of requests.
    if isinstance(row.get(_KIND), str) or _is_an_event_with_text(row):
        problem = f"{fields} are those of an event or a message, in no log that treeplay knows"
        raise InputError(f"{row.origin}: {problem}; {remedy}")
    return Skipped(row.origin, "malformed", f"{fields} fit no known format; {remedy}")


def _lists_events(row: Row) -> bool:
    """Return whether a row is a whole run of an agent, of which its prompt is only the start."""
    lists = (row.get(name) for name in _EVENT_LISTS)
    return any(isinstance(each, list) and dict in map(type, each) for each in lists)


def _is_an_event_with_text(row: Row) -> bool:
    """Return whether a row's `text` may as well be a reply or a tool's result as a prompt."""
    try:
        columns = find_columns([row], {})
    except Malformed:
        return False
    if "input" in columns or "prompt" not in columns or squeezed(columns["prompt"].name) != "text":
        return False
    kind = row.get(_KIND)
    if kind in _AIPERF_TYPES:
        return False
    has_speaker = not _SPEAKERS.isdisjoint(map(squeezed, row.value))
    is_event = kind is not None or "level" in row.value
    return has_speaker or kind in _PART_TYPES or (is_event and "time" in columns)


def _claims(known: Format, row: Row) -> bool:
    try:
        return known.claims(row)
    except Malformed:  # it has the format's fields, and the format will say what is wrong with them
        return True
