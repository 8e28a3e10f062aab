"""This module describes charts as data, which lines.js then draws in the browser.

The fields of `Axis` and `Line` are read by name in the scripts.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import htpy as h

from treeplay.reports.html.markup import panel
from treeplay.reports.html.page import embed_compressed

_KEYBOARD_HELP = "Arrow keys show values, + and - zoom, Enter opens, Esc resets"
_PALETTE_SIZE = 8  # report.css defines the colours --c0 to --c7.
# These are Plotly's names for the shapes of a dot, each with the sign that the legend shows.
Symbol = Literal["circle", "circle-open", "x-thin-open", "star-open", "square-open"]
_SIGNS = {
    "x-thin-open": "\N{MULTIPLICATION X}",
    "star-open": "\N{WHITE STAR}",
    "square-open": "\N{WHITE SQUARE}",
}


@dataclass
class Axis:
    unit: str = ""  # A "share" is shown as a percentage, and a "change" as one with a sign.
    log: bool = False
    tight: bool = False  # The axis need not start at zero.
    names: Sequence[str] | None = None  # the tick labels of a categorical axis, from position 0 on
    span: tuple[float, float] | None = None  # the range of a time axis; all of those zoom together


@dataclass
class Line:
    name: str
    x: Sequence[float | None]
    y: Sequence[float | None]
    mode: Literal["lines", "markers", "lines+markers"] = "lines+markers"
    colour: str = ""  # a variable of report.css; if empty, the next colour of the palette
    dashed: bool = False
    symbol: Symbol = "circle"
    labels: Sequence[str] | None = None  # a text to write beside each dot
    tips: Sequence[str] | None = None  # a text for the tooltip of each dot
    links: Sequence[str | None] | None = None  # the page that a click on each dot opens


Rule = tuple[float, str, str]  # the x, the label and the colour of a vertical line


def chart(
    title: h.Node, caption: str, lines: list[Line], x: Axis, y: Axis, rules: Sequence[Rule] = ()
) -> h.Node:
    """Return a panel with a chart and its legend. A line without any value is left out.

    List the most important rule first, since a label that would cover an earlier one is left out.
    """
    lines = [replace(line, colour=line.colour or palette_colour(i)) for i, line in enumerate(lines)]
    lines = [line for line in lines if any(value is not None for value in line.y)]
    if not lines:
        return panel(title, caption, h.p(".empty")["No data."])
    unit = None if y.unit in ("", "share", "change") else h.span(".caption")[y.unit]
    entries = [legend_entry(line.name, line.colour, line.dashed, line.symbol) for line in lines]
    legend = h.div(".legend-row")[unit, entries]
    return panel(title, caption, legend, plot(lines=lines, x=x, y=y, rules=rules))


def palette_colour(index: int) -> str:
    return f"c{index % _PALETTE_SIZE}"


def legend_entry(name: str, colour: str, dashed: bool = False, symbol: str = "") -> h.Node:
    style = f"--swatch: var(--{colour})"
    return h.span(class_=["key", {"dashed": dashed}], style=style, data_sign=_SIGNS.get(symbol))[
        name
    ]


def plot(**spec: object) -> h.Node:
    """Return the element in which the scripts draw a chart, with the chart's data inside it."""
    data = json.dumps(spec, default=vars, allow_nan=False, separators=(",", ":")).encode()
    element = h.div(
        ".chart", tabindex=0, role="application", aria_label=_KEYBOARD_HELP, aria_busy="true"
    )
    return element[embed_compressed(data)]
