"""This module writes the page of `treeplay plan`."""

from itertools import groupby

import htpy as h

from treeplay.reports.html.charts import Axis, Line, Rule, chart, palette_colour
from treeplay.reports.html.markup import amount, columns, data_table, notices, panel, section
from treeplay.reports.html.page import page
from treeplay.reports.plan_tables import (
    LOSS_HEADING,
    POOL_NOTE,
    SPEED_METRICS,
    flags_from_run,
    pool_mark,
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
    f"Each dot is a simulated run. Left of a dotted line, over {COLLAPSE_LOSS:.0%} of an unlimited "
    "cache's hits are lost. The loss can grow fast there, so leave a margin."
)
# These speed metrics get a chart. Each has a title and a y axis.
_SPEED_CHARTS = {
    "output tok/s": ("Simulated output throughput", Axis("tok/s")),
    "TTFT p50, ms": ("Simulated TTFT p50", Axis("ms", log=True)),
    "TPOT mean, ms": ("Simulated mean TPOT", Axis("ms")),
}
_SIZE_AXIS = Axis("GPU KV cache tokens per rank", log=True)


def plan_page(plan: Plan) -> bytes:
    body = [notices("info", [plan.speed_basis]), notices("warn", plan.warnings)]
    for host, group in groupby(plan.curves, lambda curve: curve.host):
        curves = list(group)
        title = host[0].upper() + host[1:]
        body.append(section(title, _hit_rates(curves), _speeds(curves)))
    if plan.like:
        body.append(_like_section(plan.like))
    assumptions = _list_section("Assumptions", plan.assumptions)
    omissions = _list_section("Left out", plan.omissions)
    body.append(columns(assumptions, omissions))

    # The settings that came from the `--like` run have a section of their own.
    from_run = plan.like.server | plan.like.load | plan.like.speeds if plan.like else {}
    settings = [
        f"{key} {value:,.10g}" if isinstance(value, float) else f"{key} {value}"
        for key, value in plan.settings.items()
        if value and key not in from_run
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


def _sizes(curve: Curve) -> list[int]:
    return [point.device_tokens for point in curve.all_points]


def _size_text(point: CurvePoint) -> str:
    if point.device_gb is None:
        return amount(point.device_tokens)
    host = f", host {amount(point.host_gb, 'GB')}" if point.host_gb else ""
    return f"{amount(point.device_tokens)} ({amount(point.device_gb, 'GB')}{host})"


def _speeds(curves: list[Curve]) -> h.Node:
    """Return charts and a table of the simulated speeds, or None if speed was not simulated."""
    if not any(curve.unlimited_speed for curve in curves):
        return None
    charts = []
    for name, (title, y_axis) in _SPEED_CHARTS.items():
        get = SPEED_METRICS[name]
        lines = []
        for curve in curves:
            values = [get(point.speed) if point.speed else None for point in curve.all_points]
            lines.append(Line(f"conc {curve.conc}", _sizes(curve), values))
        charts.append(chart(title, "", lines, _SIZE_AXIS, y_axis))
    rows = []
    for curve in curves:
        speeds = [(_size_text(point), point.speed) for point in curve.points]
        for size, speed in [*speeds, ("unlimited", curve.unlimited_speed)]:
            cells = [amount(get(speed) if speed else None) for get in SPEED_METRICS.values()]
            rows.append([size, amount(curve.conc), *cells])
    table = data_table([_SIZE_AXIS.unit, "conc", *SPEED_METRICS], rows)
    caption = "The metrics are defined as for a real run."
    return [columns(*charts), panel("Simulated speed", caption, table)]


def _hit_rates(curves: list[Curve]) -> h.Node:
    """Return a chart and a table of the predicted prefix hit rate at each cache size."""
    is_marked = any(pool_mark(point) for curve in curves for point in curve.points)
    note = h.p(".caption")[POOL_NOTE] if is_marked else None
    return columns(_hit_rate_chart(curves), h.figure[_hit_rate_table(curves), note])


def _hit_rate_chart(curves: list[Curve]) -> h.Node:
    lines = []
    rules: list[Rule] = []
    for index, curve in enumerate(curves):
        name, colour, sizes = f"conc {curve.conc}", palette_colour(index), _sizes(curve)
        lines.append(Line(name, sizes, [point.rate for point in curve.all_points], colour=colour))
        if curve.collapse_tokens:
            rules.append((curve.collapse_tokens, format_token_count(curve.collapse_tokens), colour))
        if _has_host_tier(curve):
            shares = list(map(_host_share, curve.all_points))
            lines.append(Line(f"{name}, from host", sizes, shares, "lines", colour, dashed=True))
    title = "Predicted prefix hit rate"
    return chart(title, _HIT_RATE_CAPTION, lines, _SIZE_AXIS, Axis("share"), rules)


def _hit_rate_table(curves: list[Curve]) -> h.Node:
    """Return a table with a row for each size that all the curves share."""
    sizes = map(_size_text, curves[0].points)
    table_columns: list[list[h.Node]] = [[*sizes, "unlimited", h.b[LOSS_HEADING]]]
    headings = [_SIZE_AXIS.unit]
    for curve in curves:
        rates = [amount(point.rate, "share") + pool_mark(point) for point in curve.points]
        headings.append(f"conc {curve.conc}")
        table_columns.append([*rates, amount(curve.unlimited.rate, "share"), h.b[curve.collapse]])
        if _has_host_tier(curve):
            shares = [amount(_host_share(point), "share") for point in curve.points]
            headings.append(f"conc {curve.conc}, from host")
            table_columns.append([*shares, "", ""])
    return data_table(headings, zip(*table_columns, strict=True))


def _has_host_tier(curve: Curve) -> bool:
    return any(point.host_tokens for point in curve.points)


def _host_share(point: CurvePoint) -> float | None:
    return point.by_tier.host if point.by_tier else None
