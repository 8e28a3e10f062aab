"""Detect the format of a trace set from the content of its first row.

A format claims a row only if the row's fields identify that format. A row that no format claims is
reported, and its format is never guessed. A file that opens with an event of an unknown agent's log
is refused as a whole.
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
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.traces.read.table.columns import find_columns, format_names, normalize_name


class Format(Protocol):
    """Each module that reads one format provides these names."""

    NAME: str

    def claims(self, row: Row) -> bool:
        """Return whether the row's fields identify this format."""

    def read(self, rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
        """Turn every row into part of a tree or a Skipped. `rows` starts with the claimed row."""


# The first format to claim a row reads the trace set, so specific formats precede general ones.
FORMATS: list[Format] = [
    *(weka, recording, sglang_log, dynamo, otel, litellm, openhands, mooncake, mlperf, sharegpt),
    *(trajectory, aiperf, request_log, table),
]


_KIND_FIELDS = ("type", "event", "kind")
_SPEAKER_FIELDS = frozenset(("role", "speaker", "sender"))
_PART_TYPES = ("text", "message", "user", "assistant", "system", "reasoning")
_EVENT_LISTS = ("steps", "events", "trajectory", "history", "observations")
_AIPERF_TYPES = ("single_turn", "random_pool", "mooncake_trace")


def format_of(row: Row, options: ReadOptions) -> Format | None:
    """Return the format that reads the row, taking `--column` into account, or None."""
    if "messages" in options.columns:
        return request_log
    if options.columns.keys() & {"input", "prompt"} and not holds_request(row):
        return table
    found = next((candidate for candidate in FORMATS if _claims(candidate, row)), None)
    if found is table and (_is_event_with_text(row) or _lists_events(row)):
        found = None
    if not options.columns or found in (table, request_log):
        return found
    if found is None or found is mooncake:
        return table
    raise InputError(f"{row.origin}: this is the {found.NAME} format; leave out --column")


def unclaimed(row: Row) -> Skipped:
    """Return a Skipped for a row that no format claims.

    Raise InputError instead if the row shows that the whole file is an unknown agent's log.
    """
    fields = f"the fields {format_names(list(row.value))}"
    remedy = (
        "record an agent with treeplay record, or name the token counts with --column "
        "input=NAME --column output=NAME, or the prompt text with --column prompt=NAME"
    )
    # Reading must stop, or a later event could be mistaken for a request.
    if isinstance(row.get(_KIND_FIELDS), str) or _is_event_with_text(row):
        problem = f"{fields} belong to an event or a message of an unknown log format"
        raise InputError(f"{row.origin}: {problem}; {remedy}")
    return Malformed(row.origin, f"{fields} fit no known format", remedy).skipped


def _lists_events(row: Row) -> bool:
    """Return whether a row is a whole agent run, in which the prompt is only the first step."""
    lists = (row.get(name) for name in _EVENT_LISTS)
    return any(isinstance(value, list) and dict in map(type, value) for value in lists)


def _is_event_with_text(row: Row) -> bool:
    """Return whether a row's `text` could be a reply or a tool result, and not a prompt."""
    try:
        columns = find_columns([row], {})
    except Malformed:
        return False
    if (
        "input" in columns
        or "prompt" not in columns
        or normalize_name(columns["prompt"].name) != "text"
    ):
        return False
    kind = row.get(_KIND_FIELDS)
    if kind in _AIPERF_TYPES:
        return False
    has_speaker = not _SPEAKER_FIELDS.isdisjoint(map(normalize_name, row.value))
    is_event = kind is not None or "level" in row.value
    return has_speaker or kind in _PART_TYPES or (is_event and "time" in columns)


def _claims(candidate: Format, row: Row) -> bool:
    try:
        return candidate.claims(row)
    except Malformed:  # the row has this format's fields, and its reader will report the fault
        return True
