"""This module formats numbers and tables as plain text, and makes untrusted text safe to print."""

import math
import re
from collections.abc import Sequence

from treeplay.values import escape_surrogates

Rows = list[list[str]]  # the cells of a table, with its headings in the first row

# This matches C0 and C1 control codes except the line feed, other line breaks, and the Unicode
# marks that reorder text.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# A CI runner treats a line as a command if it begins with ::, or contains ##[ or ##vso[.
_CI_LINE = re.compile(r"^[^\S\n]*(?=::)", re.MULTILINE)
CI_BRACKET = re.compile(r"(##\w*)\[")


def printable(text: str) -> str:
    """Escape everything in the text that a terminal or a CI runner would act on."""
    text = _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], escape_surrogates(text))
    return CI_BRACKET.sub(r"\1\\[", _CI_LINE.sub(r"\g<0>\\", text))


def printable_line(text: str) -> str:
    """Escape line breaks too, so that text from a trace, a server or a user stays on its line."""
    return printable(text.replace("\n", "\\n"))


def number_text(value: float | None) -> str:
    """Format a number with about three significant digits, but never round its integer part."""
    if value is None:
        return "unknown"
    if abs(value) >= 100:
        return f"{value:,.0f}"
    if abs(value) >= 10:
        return f"{value:,.1f}"
    return f"{value:,.2f}"


def cost_text(cost: float | None) -> str:
    """Format a cost with cents, and with three significant digits however small it is."""
    if not cost:
        return "unknown"
    return f"{cost:,.{max(2, 2 - math.floor(math.log10(cost)))}f}"


def first_few(items: Sequence[str], limit: int) -> list[str]:
    """Return the first items, followed by one such as "3 more" if any are left out."""
    rest = [f"{len(items) - limit} more"] if len(items) > limit else []
    return [*items[:limit], *rest]


def load_text(conc: int | None, rate: float | None) -> str:
    loads = {"rate": rate, "conc": conc}
    return ", ".join(f"{name} {load:g}" for name, load in loads.items() if load)


def table(rows: Sequence[Sequence[str]], left_columns: int = 1, ends_in_text: bool = False) -> str:
    """Return the rows as text. The first columns, and a last one of text, are aligned left."""
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [
            cell.ljust(width) if column < left_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        if ends_in_text:
            padded[-1] = row[-1]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)
