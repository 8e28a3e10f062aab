"""Figures and tables as plain text, without control codes."""

import re
from collections.abc import Sequence

from treeplay.values import well_formed

# C0 and C1 controls but the line feed, other line breaks, and the marks that reorder text.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# CI runners obey a line that begins with ::, and ##[ or ##vso[ anywhere in a line.
_CI_LINE = re.compile(r"^[^\S\n]*(?=::)", re.MULTILINE)
CI_BRACKET = re.compile(r"(##\w*)\[")


def printable(text: str) -> str:
    """Lines that neither a terminal nor a CI runner acts on."""
    text = _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], well_formed(text))
    return CI_BRACKET.sub(r"\1\\[", _CI_LINE.sub(r"\g<0>\\", text))


def printable_line(text: str) -> str:
    """For text of a trace, a server or a user, which must not begin a line of its own."""
    return printable(text.replace("\n", "\\n"))


def figure(value: float | None) -> str:
    """Three digits at least, and no false precision beyond."""
    if value is None:
        return "unknown"
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def table(rows: Sequence[Sequence[str]], left_columns: int = 1) -> str:
    """Align columns: the first few to the left, the rest to the right."""
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if place < left_columns else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
