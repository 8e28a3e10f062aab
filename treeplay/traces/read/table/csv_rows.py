"""This module reads CSV into rows, whether a program wrote it or a spreadsheet saved it.

The delimiter is detected, and title lines, comments and repeated headers are skipped.
"""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

from msgspec import Struct

from treeplay.errors import InputError
from treeplay.traces import limits
from treeplay.traces.read.encoding import lines_of
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.traces.read.table.columns import is_known_column

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 30
_MAX_HEADER_CHARACTERS = 2**16
_FIGURES = re.compile(r"\d[\d\s.,:/-]*")


class _Header(Struct):
    line: int  # counted from 0
    delimiter: str
    names: list[str]
    known_names: int  # how many of the names treeplay knows


def has_header(opening: bytes, options: ReadOptions, may_be_prose: bool) -> bool:
    """Return whether a file without a table's suffix begins with a table."""
    first_lines = b"\n".join(opening.splitlines()[:_MAX_TITLE_LINES])
    lines = list(lines_of(iter([first_lines]), ""))
    header = _find_header(lines, options)
    if header is None:
        return False
    below = lines[header.line + 1 :]
    # The last line may be cut off.
    complete_lines = below[:-1] or below
    rows = [_split(line, header.delimiter) for line in complete_lines if line.strip()]
    is_rectangular = set(map(len, rows)) == {len(header.names)}
    has_tabs = header.delimiter == "\t" and len(header.names) > 1
    if header.known_names >= 2 and (
        has_tabs or not may_be_prose or (is_rectangular and header.line == 0)
    ):
        return True
    # Even with unknown names, tabs on every line or a column of numbers rule out prose.
    columns = zip(*rows, strict=True)
    return is_rectangular and (
        has_tabs or any(all(map(_FIGURES.fullmatch, cells)) for cells in columns)
    )


def csv_rows(chunks: Iterator[bytes], name: str, options: ReadOptions) -> Iterator[Row | Malformed]:
    lines = lines_of(chunks, name)
    opening = list(islice(lines, _MAX_TITLE_LINES))
    if (header := _find_header(opening, options)) is None:
        return
    names = header.names
    looks_like_data = any(
        len(cell.split()) > 4 or re.fullmatch(r"\d[\d\W_TZ]*", cell) for cell in names
    )
    if looks_like_data and not header.known_names:
        remedy = "add a first line that names them, such as time_s,input_tokens,output_tokens"
        raise InputError(f"{name}:{header.line + 1}: the columns have no names; {remedy}")
    for column in names:
        if column and names.count(column) > 1 and is_known_column(column, options):
            problem = f"two columns are named {column}"
            raise InputError(f"{name}:{header.line + 1}: {problem}; rename one")
    below = chain(opening[header.line + 1 :], lines)
    for origin, cells in _records(below, header, name):
        if isinstance(cells, Malformed):
            yield cells
        elif any(cells[len(names) :]):
            yield Malformed(
                origin,
                f"the row has {len(cells)} cells and the header {len(names)}",
                f"put quotes around a cell that holds {header.delimiter!r}",
            )
        elif any(cells) and cells != names and not _is_comment(cells):
            value = {key: cell or None for key, cell in zip(names, cells, strict=False) if key}
            yield Row(value, origin, is_from_table=True)


def _records(
    lines: Iterator[str], header: _Header, name: str
) -> Iterator[tuple[str, list[str] | Malformed]]:
    """Yield the origin and the cells of each row below the header."""
    csv.field_size_limit(limits.CELL_CHARACTERS)
    last_line = ""
    # The reader does not expose the text of a bad line, so this generator keeps the latest one.
    remembered = (last_line := line for line in lines)
    reader = csv.reader(remembered, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        lines_before = reader.line_num
        origin = f"{name}:{header.line + lines_before + 2}"
        try:
            yield origin, [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            remedy = "put quotes around a cell that has any, and double those inside it"
            # The cell spans lines, so the start of the next row is unknown.
            if reader.line_num > lines_before + 1:
                problem = f"a quote opens a cell that does not end properly ({error})"
                raise InputError(f"{origin}: {problem}; close it, or {remedy}") from None
            if header.delimiter == "\t":  # TSV files seldom use quoting, so the quote is text.
                yield origin, [cell.strip() for cell in last_line.split("\t")]
            else:
                yield origin, Malformed(origin, f"bad CSV ({error})", remedy)


def _is_comment(cells: list[str]) -> bool:
    """Return whether a row is a comment or a Markdown code fence."""
    first, *rest = filter(None, cells)
    is_comment = first.startswith("# ") or (first.startswith("#") and len(cells) > 1)
    return not rest and (is_comment or first.startswith("```"))


def _find_header(lines: list[str], options: ReadOptions) -> _Header | None:
    """Return the line with the most known column names, or else the first with the most cells."""
    candidates = []
    for number, line in enumerate(lines):
        if not line.strip():
            continue
        for delimiter in _DELIMITERS:
            names = _split(line, delimiter)
            known_names = sum(is_known_column(cell, options) for cell in names)
            candidates.append(_Header(number, delimiter, names, known_names))
    best = max(candidates, key=lambda header: header.known_names, default=None)
    if best and not best.known_names:
        return max(candidates, key=lambda header: sum(map(bool, header.names)))
    return best


def _split(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]
