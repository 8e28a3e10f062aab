"""This module writes CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable

from treeplay.metrics.sweep import COLUMNS, Sweep

_FORMULA_STARTS = ("=", "+", "-", "@")


def sweep_csv(sweep: Sweep) -> bytes:
    columns = [name for name in COLUMNS if name != "labels"]
    rows = [[row[name] for name in columns] for row in sweep.rows()]
    return to_csv([columns, *rows])


def to_csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue().encode(errors="replace")


def _escape_formula(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
