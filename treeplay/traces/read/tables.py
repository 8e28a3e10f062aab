"""CSV to rows, as a program writes it or a spreadsheet saves it."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from msgspec import Struct

from treeplay.errors import InputError
from treeplay.traces import limits
from treeplay.traces.read.columns import is_known_column
from treeplay.traces.read.lines import lines_of
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 30
_SUM = re.compile(r"(grand )?(totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)


class _Header(Struct):
    line: int  # counted from 0
    delimiter: str
    names: list[str]
    known: int  # how many of the names treeplay knows


def has_header(opening: bytes, options: ReadOptions, may_be_prose: bool) -> bool:
    """Whether a file that is not named as a table is one."""
    lines = list(islice(lines_of(iter([opening]), ""), _MOST_TITLE_LINES))
    header = _find_header(lines, options)
    if header is None or header.known < 2:
        return False
    if not may_be_prose or header.delimiter == "\t":
        return True
    rows = _reader(iter(lines[1:-1] or lines[1:]), header.delimiter, is_strict=False)
    return header.line == 0 and {len(row) for row in rows if row} == {len(header.names)}


def csv_rows(chunks: Iterator[bytes], name: str, options: ReadOptions) -> Iterator[Row | Malformed]:
    csv.field_size_limit(limits.ROW_BYTES)
    lines = lines_of(chunks, name)
    opening = list(islice(lines, _MOST_TITLE_LINES))
    if (header := _find_header(opening, options)) is None:
        return
    names = header.names
    has_data = any(len(cell.split()) > 4 or re.fullmatch(r"\d[\d\W_TZ]*", cell) for cell in names)
    if has_data and not header.known:
        remedy = "add a first line that names them, such as time_s,input_tokens,output_tokens"
        raise InputError(f"{name}:{header.line + 1}: the columns have no names; {remedy}")
    if twice := next((n for n in names if names.count(n) > 1 and is_known_column(n, options)), ""):
        raise InputError(f"{name}:{header.line + 1}: two columns are named {twice}; rename one")
    reader = _reader(chain(opening[header.line + 1 :], lines), header.delimiter, is_strict=True)
    while True:
        origin = f"{name}:{header.line + reader.line_num + 2}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield Malformed(origin, f"bad CSV ({error}); double each quote inside a quoted cell")
            continue
        cells = [cell.strip() for cell in cells]
        if any(cells[len(names) :]):
            yield Malformed(
                origin,
                f"the row has {len(cells)} cells and the header {len(names)}; "
                f"put quotes around a cell that holds {header.delimiter!r}",
            )
        elif any(cells) and cells != names and not _is_remark(cells):
            value = {key: cell or None for key, cell in zip(names, cells, strict=False) if key}
            yield Row(value, origin, is_of_table=True)


def _is_remark(cells: list[str]) -> bool:
    """A comment, Markdown's fence, or the sums below a table."""
    first, *rest = filter(None, cells)
    if first.startswith("```") and not rest:
        return True
    if first.startswith("#") and not rest:
        return len(cells) > 1 or first.startswith("# ")
    return bool(rest and _SUM.fullmatch(first)) and not any(map(re.compile("[a-z]").search, rest))


def _find_header(lines: list[str], options: ReadOptions) -> _Header | None:
    """The line with most known names, or else the first of those with most cells."""
    found = []
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS if line.strip() else ():
            names = [cell.strip() for cell in next(_reader(iter([line]), delimiter, False))]
            known = sum(is_known_column(cell, options) for cell in names)
            found.append(_Header(number, delimiter, names, known))
    best = max(found, key=lambda header: header.known, default=None)
    if best and not best.known:
        return max(found, key=lambda header: sum(map(bool, header.names)))
    return best


def _reader(lines: Iterator[str], delimiter: str, is_strict: bool) -> Any:
    # Tab-separated files seldom quote, so there a quote may open a cell and never close.
    strict = is_strict and delimiter != "\t"
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
