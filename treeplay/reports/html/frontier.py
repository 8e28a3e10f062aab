"""This module puts the charts of throughput against tok/s per user on a page."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, get_args

import htpy as h

from treeplay.reports.frontier import X_TITLE, Frontier, Tokens
from treeplay.reports.html.charts import Axis, Line, Symbol, chart, palette_colour
from treeplay.reports.html.markup import columns, data_table, section
from treeplay.reports.sizing import sizing_rows, slo_sentence
from treeplay.reports.text import load_text
from treeplay.store.frontier import OperatingPoint, Sizing


class Marks(NamedTuple):
    """Marks set some of the dots apart."""

    name: str
    points: Sequence[OperatingPoint]
    colour: str
    symbol: Symbol


def frontier_charts(
    frontier: Frontier, link_to: Callable[[str], str | None], marks: Sequence[Marks] = ()
) -> h.Node:
    """Return the chart of output tokens beside that of all tokens. `link_to` takes a run."""
    if not frontier.curves:
        return None

    def line(name: str, points: Sequence[OperatingPoint], tokens: Tokens, colour: str) -> Line:
        xs = [point.user_tok_s for point in points]
        ys = [frontier.y_of(point, tokens) for point in points]
        tips = [load_text(point.conc, point.rate) for point in points]
        links = [link_to(point.run) for point in points]
        return Line(name, xs, ys, colour=colour, tips=tips, links=links)

    def tokens_chart(tokens: Tokens) -> h.Node:
        lines = []
        for curve in frontier.curves:
            drawn = line(
                curve.name or "all points", curve.points, tokens, palette_colour(curve.colour)
            )
            if curve.is_baseline:
                drawn.dashed, drawn.symbol = True, "circle-open"
            drawn.labels = frontier.dot_labels(curve)
            lines.append(drawn)
        for mark in (*marks, Marks("misses the SLO", frontier.misses, "bad", "x-thin-open")):
            drawn = line(mark.name, mark.points, tokens, mark.colour)
            lines.append(replace(drawn, mode="markers", symbol=mark.symbol))
        rules = [(speed, "SLO", "bad") for speed in frontier.slo_speeds]
        caption = " ".join([*frontier.captions(tokens), "Click a dot to open its run."])
        title = frontier.y_title(tokens)
        return chart(title, caption, lines, Axis(X_TITLE), Axis("tok/s"), rules)

    return h.div(".tall")[columns(map(tokens_chart, get_args(Tokens)))]


def sizing_section(configs: Sequence[Sequence[Sizing | None]]) -> h.Node:
    if not configs:
        return None
    headings, *rows = sizing_rows(configs)
    slo = slo_sentence(sizing.slo for sides in configs for sizing in sides if sizing)
    return section(["Sizing", h.span(".caption")[slo]], data_table(headings, rows))
