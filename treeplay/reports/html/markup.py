"""This module builds the small elements that all pages share. htpy escapes every string."""

import json
import os
from collections.abc import Container, Iterable, Sequence
from itertools import zip_longest
from urllib.parse import quote

import htpy as h
from htpy import Node

from treeplay.reports.text import cost_text, number_text


def amount(value: float | None, unit: str = "") -> str:
    """Format a value with its unit. A "share" becomes a percentage, and None becomes a dash."""
    if value is None:
        return "\N{EN DASH}"
    if unit == "share":
        return f"{value:.1%}"
    if unit == "cost":
        return cost_text(value)
    number = f"{value:,}" if isinstance(value, int) else number_text(value)
    return f"{number} {unit}".strip()


def href(path: str) -> str:
    """Return a relative link to another file in the same folder of runs."""
    return "./" + quote(os.fsencode(path))


def code(value: object) -> Node:
    return h.code[value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)]


def badge(word: str | None) -> Node:
    """Return a badge for a verdict or a status. report.css chooses its colour by the word."""
    if not word:
        return None
    return h.span(".badge", data_word=word)[word.replace("_", " ")]


def notices(kind: str, texts: Iterable[Node]) -> Node:
    """Return a boxed paragraph for each text. `kind` is a CSS class, such as "warn" or "bad"."""
    return [h.p(f".notice.{kind}")[text] for text in texts if text]


def data_table(
    headings: Sequence[str],
    rows: Iterable[Sequence[Node]],
    text_columns: Container[int] = (),
    notes: Iterable[str | None] = (),
) -> Node:
    """Return a table, or None if there are no rows.

    The first column and those in `text_columns` are aligned left. The others hold numbers.
    `notes` has a sentence or None for each row. It goes below its row, where a phone can show it.
    """

    def row(tag: h.Element, cells: Sequence[Node]) -> Node:
        return h.tr[[tag(class_={"text": i in text_columns})[cell] for i, cell in enumerate(cells)]]

    body = []
    for cells, note in zip_longest(rows, notes):
        body.append(row(h.td, cells))
        if note:
            body.append(h.tr(".note")[h.td(colspan=len(headings))[h.p[note]]])
    if not body:
        return None
    return h.div(".scroll", tabindex=0)[h.table[h.thead[row(h.th, headings)], h.tbody[body]]]


def panel(title: Node, caption: str, *content: Node) -> Node:
    return h.figure[h.figcaption[h.h3[title], h.p(".caption")[caption]], content]


def section(title: Node, *content: Node) -> Node:
    return h.section[h.h2[title], content]


def columns(*panels: Node) -> Node:
    """Put the panels side by side, as far as the page's width allows."""
    return h.div(".columns")[panels]
