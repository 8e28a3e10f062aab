"""What a chart shows. lines.js draws it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import htpy as h

from treeplay.reports.html.markup import panel
from treeplay.reports.html.page import packed

_KEYS = "Arrows read, + and - zoom, Enter opens, Esc resets"


@dataclass
class Axis:
    unit: str = ""  # a "share" is shown in percent, and a "change" with its sign too
    log: bool = False
    tight: bool = False  # need not reach 0
    names: Sequence[str] | None = None  # of the places 0, 1, 2...
    span: tuple[float, float] | None = None  # of a time axis; these zoom together


@dataclass
class Line:
    name: str
    x: Sequence[float | None]
    y: Sequence[float | None]
    mode: Literal["lines", "markers", "lines+markers"] = "lines+markers"
    colour: str = ""  # a variable of the style sheet; the next of the palette if empty
    dashed: bool = False
    labels: Sequence[str] | None = None  # written beside the dots
    tips: Sequence[str] | None = None  # instead, shown only for the dot that is pointed at
    links: Sequence[str | None] | None = None  # opened by a click on a dot


Mark = tuple[float, str, str]  # a vertical one: its x, its name and its colour


def chart(
    title: h.Node, aid: str, lines: list[Line], x: Axis, y: Axis, rules: Sequence[Mark] = ()
) -> h.Node:
    """A line with no known value is left out."""
    lines = [replace(line, colour=line.colour or hue(i)) for i, line in enumerate(lines)]
    lines = [line for line in lines if any(value is not None for value in line.y)]
    if not lines:
        return panel(title, aid, h.p(".empty")["No data."])
    unit = y.unit not in ("", "share", "change") and h.span(".aid")[y.unit]
    keys = h.div(".keys")[unit, [key(line.name, line.colour, line.dashed) for line in lines]]
    return panel(title, aid, keys, plot(lines=lines, x=x, y=y, rules=rules))


def hue(place: int) -> str:
    return f"c{place % 8}"


def key(name: str, colour: str, dashed: bool = False) -> h.Node:
    return h.span(class_=["key", {"dashed": dashed}], style=f"--swatch: var(--{colour})")[name]


def plot(**spec: object) -> h.Node:
    data = packed(json.dumps(spec, default=vars, allow_nan=False, separators=(",", ":")).encode())
    return h.div(".chart", tabindex=0, role="application", aria_label=_KEYS, aria_busy="true")[data]
