"""This module writes the page of `treeplay plan`."""

from itertools import groupby

import htpy as h

from treeplay.reports.html.charts import Axis, Line, Rule, chart, palette_colour
from treeplay.reports.html.markup import amount, columns, data_table, notices, panel, section
from treeplay.reports.html.page import page
from treeplay.reports.plan_tables import (
    SPEED_METRICS,
    flags_from_run,
    is_too_small,
    simulation_error_rows,
)
from treeplay.store.plan import (
    COLLAPSE_LOSS,
    Curve,
    CurvePoint,
    Plan,
    ReferenceSummary,
    format_token_count,
)

_HIT_RATE_CAPTION = (
    f"The hit rate collapses at the size that loses {COLLAPSE_LOSS:.0%} of an unlimited cache's "
    "hits. A dotted line marks that size; choose one to its right."
)
# These speed metrics get a chart. Each has a title and a unit.
_SPEED_CHARTS = {
    "output tok/s": ("Simulated output throughput", "tok/s"),
    "TTFT p50, ms": ("Simulated TTFT p50", "ms"),
    "TPOT mean, ms": ("Simulated mean TPOT", "ms"),
}
_SIZE_AXIS = Axis("GPU KV cache tokens per rank", log=True)


def plan_page(plan: Plan) -> bytes:
    body = [notices("info", [plan.speed_basis]), notices("warn", plan.warnings)]
    for host, group in groupby(plan.curves, lambda curve: curve.host):
        curves = list(group)
        title = host[0].upper() + host[1:]
        body.append(section(title, _hit_rates(curves, plan), _speeds(curves)))
    if plan.like:
        body.append(_like_section(plan.like))
    assumptions = _list_section("Assumptions", plan.assumptions)
    omissions = _list_section("Left out", plan.omissions)
    body.append(columns(assumptions, omissions))

    # The settings that came from the `--like` run have a section of their own.
    from_run = plan.like.server | plan.like.load | plan.like.speeds if plan.like else {}
    settings = [
        f"{key} {value}" for key, value in plan.settings.items() if value and key not in from_run
    ]
    return page("Cache plan", ["simulated"], " · ".join([plan.trace, *settings]), body)


def _list_section(title: str, texts: list[str]) -> h.Node:
    return section(title, h.ul[[h.li[text] for text in texts]])


def _like_section(like: ReferenceSummary) -> h.Node:
    flags = h.ul[[h.li[f"{part}: ", h.code[text]] for part, text in flags_from_run(like).items()]]
    caption = "Flags that you gave yourself are not listed."
    panels = [panel("Settings taken from that run", caption, flags)]
    if like.check:
        headings = ["Metric", "Measured", "Simulated", "Error"]
        table = data_table(headings, simulation_error_rows(like))
        caption = "The simulator replays that run's load with that run's server settings."
        panels.append(panel("Accuracy of the simulation", caption, table))
    return section(f"Based on {like.run}", columns(*panels))


def _size_text(point: CurvePoint) -> str:
    if point.device_gb is None:
        return amount(point.device_tokens)
    host = f", host {amount(point.host_gb, 'GB')}" if point.host_gb else ""
    return f"{amount(point.device_tokens)} ({amount(point.device_gb, 'GB')}{host})"


def _speeds(curves: list[Curve]) -> h.Node:
    """Return charts and a table of the simulated speeds, or None if speed was not simulated."""
    if not any(curve.unlimited_speed for curve in curves):
        return None
    sizes = [point.device_tokens for point in curves[0].points]
    charts = []
    for name, (title, unit) in _SPEED_CHARTS.items():
        get = SPEED_METRICS[name]
        lines = []
        for curve in curves:
            values = [get(point.speed) if point.speed else None for point in curve.points]
            lines.append(Line(f"conc {curve.conc}", sizes, values))
        charts.append(chart(title, "", lines, _SIZE_AXIS, Axis(unit)))
    rows = []
    for curve in curves:
        speeds = [(_size_text(point), point.speed) for point in curve.points]
        for size, speed in [*speeds, ("unlimited", curve.unlimited_speed)]:
            cells = [amount(get(speed) if speed else None) for get in SPEED_METRICS.values()]
            rows.append([size, amount(curve.conc), *cells])
    table = data_table([_SIZE_AXIS.unit, "conc", *SPEED_METRICS], rows)
    caption = "The metrics are defined as for a real run."
    return [columns(*charts), panel("Simulated speed", caption, table)]


def _hit_rates(curves: list[Curve], plan: Plan) -> h.Node:
    """Return a chart and a table of the predicted prefix hit rate at each cache size."""
    sizes = [point.device_tokens for point in curves[0].points]
    lines = []
    rules: list[Rule] = []
    unlimited_row = ["unlimited"]
    collapse_row = ["collapses"]
    for index, curve in enumerate(curves):
        name = f"conc {curve.conc}"
        colour = palette_colour(index)
        lines.append(Line(name, sizes, [point.rate for point in curve.points], colour=colour))
        unlimited_row.append(amount(curve.unlimited.rate, "share"))
        collapse_row.append(curve.collapse)
        if curve.collapse_tokens:
            rules.append((curve.collapse_tokens, format_token_count(curve.collapse_tokens), colour))
        if any(point.host_tokens for point in curve.points):
            shares = [point.by_tier.host if point.by_tier else None for point in curve.points]
            lines.append(Line(f"{name}, from host", sizes, shares, "lines", colour, dashed=True))
            unlimited_row.append("")
            collapse_row.append("")
    rows = [
        [_size_text(point), *(amount(line.y[index], "share") for line in lines)]
        for index, point in enumerate(curves[0].points)
    ]
    headings = [_SIZE_AXIS.unit, *(line.name for line in lines)]
    table = data_table(headings, [*rows, unlimited_row, [h.b[text] for text in collapse_row]])

    points = [point for curve in curves for point in curve.points]
    too_small = [point.device_tokens for point in points if is_too_small(point, plan)]
    note = ""
    if too_small:
        note = f"Sizes up to {amount(max(too_small))} tokens leave out the traces that do not fit."
    title = "Predicted prefix hit rate"
    hit_chart = chart(title, _HIT_RATE_CAPTION, lines, _SIZE_AXIS, Axis("share"), rules)
    return columns(hit_chart, h.figure[table, h.p(".caption")[note]])
