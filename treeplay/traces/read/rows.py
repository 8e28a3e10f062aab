"""This module defines what a format works with: rows, read options, and the error for a bad row.

Error messages may be saved with a run, so they never quote a value that could be private text.
"""

import json
import math
import re
import reprlib
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar

from msgspec import Struct

from treeplay.errors import InputError
from treeplay.traces import limits
from treeplay.traces.model import JsonObject, Skipped

FieldName = str | tuple[str, ...]  # a field's name, or its alternative spellings
FieldValue = TypeVar("FieldValue")
# A value with words or an email address may be private.
_MAY_BE_PRIVATE = re.compile(r"[^\W\d]{2} +[^\W\d]{2}|@")
_ROUNDED_ID = re.compile(r"\d([.,]\d+)?[eE]\+\d\d")
_TYPE_DESCRIPTIONS: dict[type, str] = {
    str: "a string",
    list: "another kind of list",
    dict: "an object",
}


class ReadOptions(Struct, frozen=True):
    """Read options hold the flags that change how a trace set is read."""

    packed_forks: bool = False  # As in AgentX, put an agent's inherited history into one message.
    # This applies if the trace declares no block size. None selects the format's default.
    block_size: int | None = None
    # This counts the tokens of real text. If it is None, they are estimated.
    count_tokens: Callable[[list[str]], list[int]] | None = None
    columns: Mapping[str, str] = {}  # `--column`: NAME or NAME:UNIT for each role
    sends_text: bool = False  # `--send-text`: send the text of agents' own logs
    finds_breaks: bool = False  # Look for prefix breaks, which only `inspect` reports.


class Malformed(InputError):
    """One trace is invalid, and reading can go on. Any other InputError ends the reading."""

    def __init__(self, origin: str, problem: str, remedy: str) -> None:
        self.skipped = Skipped.with_remedy(origin, "malformed", problem, remedy)
        super().__init__(f"{origin}: {self.skipped.message}")


class Row(Struct, frozen=True):
    """A row is one JSON object of a file, or an object nested in one.

    The getters are lenient where the meaning is clear: null means absent, and 5.0 or "5" means 5.
    Write `row.count("out") or 0` for a default, and `row.required(row.count, "in")` for a required
    field.
    """

    value: JsonObject
    origin: str  # "file:line"
    path: str = ""  # a nested object's path for messages, such as "requests[3]."
    opens_list: bool = False  # The row is the first item of a JSON array.
    is_from_table: bool = False  # The row comes from a CSV file, so every value is text.

    def get(self, name: FieldName) -> Any:
        return self.value.get(name if isinstance(name, str) else self.spelling(name))

    def required(
        self, getter: Callable[[FieldName], FieldValue | None], name: FieldName
    ) -> FieldValue:
        if (value := getter(name)) is not None:
            return value
        present = reprlib.repr([key for key, item in self.value.items() if item is not None])
        field = self.path + self.spelling(name)
        raise Malformed(self.origin, f"{field} is missing (found {present})", "add it")

    def value_error(self, name: FieldName, expected: str) -> Malformed:
        """Return the error for a bad value, such as "in is -3; set it to {expected}"."""
        field, value = self.path + self.spelling(name), self.get(name)
        description = "some text" if _MAY_BE_PRIVATE.search(str(value)) else reprlib.repr(value)
        return Malformed(self.origin, f"{field} is {description}", f"set it to {expected}")

    def type_error(self, name: FieldName, expected: str) -> Malformed:
        """Return the error for a value of the wrong type. It names the type and quotes no text."""
        value = self.get(name)
        items = value if isinstance(value, list) else [value]
        may_hold_text = any(isinstance(item, str | list | dict) for item in items)
        description = _TYPE_DESCRIPTIONS[type(value)] if may_hold_text else reprlib.repr(value)
        return Malformed(
            self.origin,
            f"{self.path}{self.spelling(name)} is {description}",
            f"set it to {expected}",
        )

    def count(self, name: FieldName) -> int | None:
        """Return a number of tokens."""
        if (amount := _to_float(self.get(name))) is None:
            return None
        if 0 <= amount <= limits.TOKENS and amount.is_integer():
            return int(amount)
        raise self.value_error(name, f"a whole number from 0 to {limits.TOKENS:,}")

    def number(self, name: FieldName) -> float | None:
        """Return a finite number of either sign, such as a time in the format's own unit."""
        amount = _to_float(self.get(name))
        if amount is None or abs(amount) <= limits.TIME:
            return amount
        raise self.value_error(name, f"a finite number no larger than {limits.TIME:.0e}")

    def duration(self, name: FieldName) -> float:
        """Return a duration in the format's own unit, or 0 if it is absent or negative."""
        return max(0.0, self.number(name) or 0.0)

    def time_s(self, name: FieldName) -> float | None:
        """Return a time in seconds, from an ISO date, seconds, or a Unix time in any unit."""
        if (value := self.get(name)) is None:
            return None
        amount = _to_float(value) or 0.0
        time = iso_time_s(str(value)) if math.isnan(amount) else amount
        if time is None or not 0 <= time < 1e20:
            raise self.value_error(name, "a Unix time, or a date such as 2026-01-31T12:00:00Z")
        return unix_s(time)

    def text(self, name: FieldName) -> str | None:
        value = self.get(name)
        if value is None or isinstance(value, str):
            return value
        raise self.type_error(name, "a string")

    def identifier(self, name: FieldName) -> str | None:
        """Return an id or a name, which the file may write as a string or as a number."""
        if (value := self.get(name)) is None:
            return None
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, list | dict):
            raise self.type_error(name, "a string or a number")
        # An unpaired surrogate could not be saved as UTF-8.
        return str(value).encode(errors="replace").decode()

    def key(self, name: FieldName) -> str | None:
        """Return a label that groups rows. Reject a rounded one, which would merge groups."""
        if not isinstance(name, str):  # An empty id must not hide an id under another spelling.
            return next(filter(None, map(self.key, name)), None)
        value = self.get(name)
        if isinstance(value, str | float) and _ROUNDED_ID.fullmatch(str(value)):
            problem = f"{self.spelling(name)} is {value!r}, so a spreadsheet rounded a long id"
            raise Malformed(self.origin, problem, "export it again, with that column as text")
        return self.identifier(name)

    def objects(self, name: FieldName) -> "list[Row] | None":
        """Return a list of objects, each as a row that knows its path."""
        if (value := self.get(name)) is None:
            return None
        return self._rows(name, value)

    def embedded_objects(self, name: FieldName) -> "list[Row]":
        """Return a list of objects, where the list or each object may be JSON inside a string."""
        value = self.embedded(name)
        if isinstance(value, list) and str in map(type, value):
            value = list(map(_parsed, value))
        return self._rows(name, [value] if isinstance(value, dict) else value)

    def inner(self, name: FieldName) -> "Row | None":
        """Return a nested object, which may be JSON inside a string, or else None."""
        value = self.embedded(name)
        is_object = isinstance(value, dict) and value
        return Row(value, self.origin, f"{self.path}{self.spelling(name)}.") if is_object else None

    def _rows(self, name: FieldName, value: Any) -> "list[Row]":
        if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
            raise self.type_error(name, "a list of objects")
        field = self.path + self.spelling(name)
        return [Row(item, self.origin, f"{field}[{i}].") for i, item in enumerate(value)]

    def embedded(self, name: FieldName) -> Any:
        """Return a value, parsing it as JSON if it is a string. Return None if that JSON is bad."""
        return _parsed(self.get(name))

    def spelling(self, name: FieldName) -> str:
        """Return the first spelling of a name that the row has, or else the first spelling."""
        if isinstance(name, str):
            return name
        return next((field for field in name if self.value.get(field) is not None), name[0])


def iso_time_s(text: str) -> float | None:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def unix_s(time: float) -> float:
    """Convert a Unix time in seconds, milliseconds, microseconds or nanoseconds to seconds."""
    while time > 1e11:  # No Unix time in seconds is this large.
        time /= 1000
    return time


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _to_float(value: Any) -> float | None:
    """Return None for an absent value, and NaN, which fails every range check, for a non-number."""
    if value is None:
        return None
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
