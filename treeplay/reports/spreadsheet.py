"""CSV in which users' text stays text."""

import csv
import io
from collections.abc import Iterable

from treeplay.metrics.sweep import COLUMNS, Sweep

_FORMULA_STARTS = ("=", "+", "-", "@")


def sweep_csv(sweep: Sweep) -> bytes:
    columns = [name for name in COLUMNS if name != "labels"]
    return to_csv([columns, *([row[name] for name in columns] for row in sweep.rows())])


def to_csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode(errors="replace")


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
