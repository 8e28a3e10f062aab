"""Typed fields of a row. Lenient where the meaning is plain: null is absent, and 5.0 or "5" is 5.

A getter takes a field's name, or its spellings in a tuple, and returns None when it is absent:
write `count(row, "out") or 0` for a default, and `required(count, row, "in")` to insist.
"""

import reprlib
from collections.abc import Callable
from typing import Any, TypeVar

from treeplay.traces import limits
from treeplay.traces.read.rows import Malformed, Row

Name = str | tuple[str, ...]
Value = TypeVar("Value")


def required(getter: Callable[[Row, Name], Value | None], row: Row, name: Name) -> Value:
    value = getter(row, name)
    if value is None:
        field = name if isinstance(name, str) else name[0]
        present = reprlib.repr([key for key, held in row.value.items() if held is not None])
        raise Malformed(row.origin, f"{row.path}{field} is missing; add it (found {present})")
    return value


def wrong(row: Row, name: Name, wanted: str) -> Malformed:
    """The error for a field that is present: "in is -3; set it to {wanted}"."""
    field, value = _find(row, name)
    return Malformed(row.origin, f"{row.path}{field} is {reprlib.repr(value)}; set it to {wanted}")


def count(row: Row, name: Name) -> int | None:
    """A number of tokens."""
    value = _find(row, name)[1]
    if value is None:
        return None
    amount = _to_float(value)
    if not (0 <= amount <= limits.TOKENS and amount.is_integer()):
        raise wrong(row, name, f"a whole number from 0 to {limits.TOKENS:,}")
    return int(amount)


def number(row: Row, name: Name) -> float | None:
    """A finite number of either sign, such as a time in the format's own unit."""
    value = _find(row, name)[1]
    if value is None:
        return None
    amount = _to_float(value)
    if not abs(amount) <= limits.TIME:
        raise wrong(row, name, f"a finite number no larger than {limits.TIME:.0e}")
    return amount


def text(row: Row, name: Name) -> str | None:
    value = _find(row, name)[1]
    if value is None or isinstance(value, str):
        return value
    raise wrong(row, name, "a string")


def label(row: Row, name: Name) -> str | None:
    """An id or a name, written as a string or a number."""
    value = _find(row, name)[1]
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, list | dict):
        raise wrong(row, name, "a string or a number")
    return str(value).encode(errors="replace").decode()  # half a surrogate pair cannot be saved


def objects(row: Row, name: Name) -> list[Row] | None:
    """A list of objects, each as a row that knows its place."""
    field, value = _find(row, name)
    if value is None:
        return None
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise wrong(row, name, "a list of objects")
    return [Row(item, row.origin, f"{row.path}{field}[{i}].") for i, item in enumerate(value)]


def _find(row: Row, name: Name) -> tuple[str, Any]:
    if isinstance(name, str):
        return name, row.value.get(name)
    field = next((field for field in name if row.value.get(field) is not None), name[0])
    return field, row.value.get(field)


def _to_float(value: Any) -> float:
    """NaN, which fails every comparison, for what is not a number."""
    try:
        return float("nan" if isinstance(value, bool) else value)
    except (TypeError, ValueError, OverflowError):
        return float("nan")
