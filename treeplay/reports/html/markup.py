"""The small parts of a page. htpy escapes every string."""

import json
import os
from collections.abc import Container, Iterable, Sequence
from urllib.parse import quote

import htpy as h
from htpy import Node

from treeplay.reports.text import figure


def amount(value: float | None, unit: str = "") -> str:
    if value is None:
        return "\N{EN DASH}"
    if unit == "share":
        return f"{value:.1%}"
    return f"{f'{value:,}' if isinstance(value, int) else figure(value)} {unit}".strip()


def href(path: str) -> str:
    """To another page of the same folder of runs."""
    return "./" + quote(os.fsencode(path))


def code(value: object) -> Node:
    return h.code[value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)]


def badge(word: str | None) -> Node:
    """The style sheet gives each verdict its colour."""
    return word and h.span(".badge", data_word=word)[word.replace("_", " ")]


def notices(kind: str, texts: Iterable[Node]) -> Node:
    return [h.p(f".notice.{kind}")[text] for text in texts if text]


def grid(heads: Sequence[str], rows: Iterable[Sequence[Node]], words: Container[int] = ()) -> Node:
    """A table, if there are rows. Columns hold numbers, but for the first and those in `words`."""

    def row(cell: h.Element, texts: Sequence[Node]) -> Node:
        return h.tr[[cell(class_={"words": i in words})[text] for i, text in enumerate(texts)]]

    body = [row(h.td, texts) for texts in rows]
    return body and h.div(".scroll", tabindex=0)[h.table[h.thead[row(h.th, heads)], h.tbody[body]]]


def panel(title: Node, aid: str, *content: Node) -> Node:
    return h.figure[h.figcaption[h.h3[title], h.p(".aid")[aid]], content]


def section(title: Node, *content: Node) -> Node:
    return h.section[h.h2[title], content]


def columns(*panels: Node) -> Node:
    return h.div(".columns")[panels]
