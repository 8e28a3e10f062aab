"""Figures and differences as words, for the verdict's sentences and its tables."""

from collections.abc import Sequence
from itertools import takewhile

import orjson

from treeplay.servers.secrets import HIDDEN
from treeplay.store.comparison import Difference

_LONGEST_VALUE = 80


def lower(title: str) -> str:
    """But not an abbreviation."""
    return title if title[1].isupper() or title[1].isdigit() else title[0].lower() + title[1:]


def listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def amount_text(value: float | None, unit: str) -> str:
    if value is None or unit == "share":
        return "-" if value is None else f"{value:.1%}"
    if unit in ("lines", "requests"):
        return f"{value:,.0f}"
    digits = f"{value:,.{0 if value >= 1000 else 1 if value >= 100 else 2 if value >= 1 else 3}f}"
    return f"{digits} {unit}" if unit in ("ms", "MHz", "W", "J") else digits


def change_text(change: float | None, unit: str) -> str:
    if change is None or change > 100:
        return "-" if change is None else ">100x"
    return f"{change * 100:+z.1f}{' pt' if unit == 'share' else '%'}"


def size_text(size: float, unit: str) -> str:
    return f"{abs(size) * 100:.1f} points" if unit == "share" else f"{abs(size):.1%}"


def difference_text(change: Difference) -> str:
    values = f"{value_text(change, is_new=False)} -> {value_text(change, is_new=True)}"
    if change.base == change.new == HIDDEN:
        values = "changed (hidden; a run saves it with --show-env)"
    return f"{change.kind.replace('version', 'server')} {change.key}: {values}"


def value_text(change: Difference, is_new: bool) -> str:
    value = change.new if is_new else change.base
    text = value if value and isinstance(value, str) else orjson.dumps(value).decode()
    if len(text) > _LONGEST_VALUE:  # show where the two part
        both = zip(str(change.base), str(change.new), strict=False)
        same = len(list(takewhile(lambda pair: pair[0] == pair[1], both)))
        start = max(min(same - 20, len(text) - _LONGEST_VALUE), 0)
        end = start + _LONGEST_VALUE
        text = ("..." if start else "") + text[start:end] + ("..." if end < len(text) else "")
    return "absent" if change.how == ("removed" if is_new else "added") else text
