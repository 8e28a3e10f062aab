"""This module draws the chart of throughput against tok/s per user as a PNG, with no browser."""

import io
import textwrap
import warnings
from collections.abc import Iterator
from typing import get_args

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from treeplay.reports.blocks import one_line
from treeplay.reports.frontier import X_TITLE, Curve, Frontier, Tokens

# These are the colours of the pages' light theme.
_PALETTE = ("#2a68c8", "#dd8a1c", "#1d9a85", "#9061c9", "#c9588f", "#7d8b2a", "#35aee0", "#8f5b3c")
_MUTED, _BAD = "#59636f", "#b72626"
_NAME_WIDTH = 50
_CAPTION_WIDTH = 125


def frontier_images(frontier: Frontier, stem: str) -> Iterator[tuple[str, bytes]]:
    """Yield the file name and the content of the chart of output tokens, and of all tokens."""
    for tokens in get_args(Tokens) if frontier.curves else ():
        image = io.BytesIO()
        with warnings.catch_warnings(action="ignore"):  # The font may lack a label's characters.
            frontier_figure(frontier, tokens).savefig(image, format="png", dpi=160)
        yield f"{stem}.png" if tokens == "output" else f"{stem}-total.png", image.getvalue()


def frontier_figure(frontier: Frontier, tokens: Tokens) -> Figure:
    legend_rows = len(frontier.curves) // 2
    figure = Figure(figsize=(8, 5 + 0.2 * legend_rows), layout="constrained")
    axes = figure.subplots()
    handles = [_draw_curve(axes, frontier, curve, tokens) for curve in frontier.curves]
    names = [textwrap.fill(one_line(curve.name), _NAME_WIDTH) for curve in frontier.curves]
    if misses := frontier.misses:
        xs = [point.user_tok_s or 0 for point in misses]
        ys = [frontier.y_of(point, tokens) or 0 for point in misses]
        handles += axes.plot(xs, ys, "x", color=_BAD, markersize=12, markeredgewidth=1.5, zorder=1)
        names.append("misses the SLO")
    for speed in frontier.slo_speeds:
        handles.append(axes.axvline(speed, color=_BAD, linestyle=":", linewidth=1.2))
        names.append(f"SLO of {speed:.3g} tok/s per user")

    simulated = " (simulated)" if frontier.is_simulated else ""
    title = f"{frontier.y_title(tokens)} against tok/s per user{simulated}"
    figure.suptitle(title, fontweight="bold")
    lines = (textwrap.fill(one_line(text), _CAPTION_WIDTH) for text in frontier.captions(tokens))
    axes.set_title("\n".join(lines), fontsize=8, color=_MUTED, parse_math=False)
    axes.set(xlabel=X_TITLE, ylabel=frontier.y_title(tokens))
    axes.update_datalim([(0, 0)])
    axes.margins(0.08)
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.yaxis.set_major_formatter("{x:,.6g}")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    entries = [(handle, name) for handle, name in zip(handles, names, strict=True) if name]
    entries = entries[::2] + entries[1::2]  # The legend fills its columns one after the other.
    if entries:
        legend = figure.legend(
            *zip(*entries, strict=True), loc="outside lower center", ncols=2, frameon=False
        )
        for text in legend.get_texts():
            text.set(parse_math=False, fontsize=9)  # A label with two $ is not a formula.
    return figure


def _draw_curve(axes: Axes, frontier: Frontier, curve: Curve, tokens: Tokens) -> Line2D:
    colour = _PALETTE[curve.colour % len(_PALETTE)]
    xs = [point.user_tok_s or 0 for point in curve.points]
    ys = [frontier.y_of(point, tokens) or 0 for point in curve.points]
    [line] = axes.plot(xs, ys, "o-", color=colour, markersize=5)
    if curve.is_baseline:
        # A wider ring still shows where the new dot lies on top of it.
        line.set(linestyle="--", linewidth=1.2, markerfacecolor="none", markersize=8)
    for label, x, y in zip(frontier.dot_labels(curve), xs, ys, strict=True):
        axes.annotate(label, (x, y), (6, 6), textcoords="offset points", color=colour, fontsize=8)
    return line
