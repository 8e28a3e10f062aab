"""The page of a cache plan."""

from itertools import groupby

import htpy as h

from treeplay.reports.html.charts import Axis, Line, chart, hue
from treeplay.reports.html.markup import amount, columns, grid, notices, panel, section
from treeplay.reports.html.page import page
from treeplay.reports.plan_words import SPEED_FIGURES, check_rows, is_too_small, taken_flags
from treeplay.store.plan import COLLAPSE_LOSS, Curve, CurvePoint, Likeness, Plan, short

_AID = (
    f"The hit collapses at the size that loses {COLLAPSE_LOSS:.0%} of an unlimited cache's hits. "
    "A dotted rule marks it: choose a size to its right."
)
_CHARTED = {  # of the speed figures: the title, and the unit
    "output tok/s": ("Simulated output", "tok/s"),
    "TTFT p50, ms": ("Simulated TTFT p50", "ms"),
    "TPOT mean, ms": ("Simulated mean TPOT", "ms"),
}
_SIZE_AXIS = Axis("device tokens per rank", log=True)


def plan_page(plan: Plan) -> bytes:
    taken = plan.like.server | plan.like.load | plan.like.speeds if plan.like else {}
    settings = [
        f"{key} {value}" for key, value in plan.settings.items() if value and key not in taken
    ]
    lists = {"Assumed": plan.assumptions, "Left out": plan.omissions}
    body = [notices("info", [plan.speed_basis]), notices("warn", plan.warnings)]
    for host, group in groupby(plan.curves, lambda curve: curve.host):
        curves = list(group)
        body.append(section(host[0].upper() + host[1:], _curves(curves, plan), _speeds(curves)))
    body += [_likeness(plan.like)] if plan.like else []
    body += [columns(section(k, h.ul[[h.li[text] for text in v]]) for k, v in lists.items())]
    return page("Cache plan", ["simulated"], " · ".join([plan.trace, *settings]), body)


def _likeness(like: Likeness) -> h.Node:
    flags = h.ul[[h.li[f"{part}: ", h.code[text]] for part, text in taken_flags(like).items()]]
    check = grid(["Figure", "Measured", "Simulated", "Error"], check_rows(like))
    aid = "The model plays the run's own load on the run's own server."
    panels = [panel("Taken from it", "Flags that were given are not listed.", flags)]
    panels += [panel("The run, simulated", aid, check)] if like.check else []
    return section(f"Like {like.run}", columns(*panels))


def _size(point: CurvePoint) -> str:
    if point.device_gb is None:
        return amount(point.device_tokens)
    host = f", host {amount(point.host_gb, 'GB')}" if point.host_gb else ""
    return f"{amount(point.device_tokens)} ({amount(point.device_gb, 'GB')}{host})"


def _speeds(curves: list[Curve]) -> h.Node:
    if not any(curve.unlimited_speed for curve in curves):
        return None
    sizes, charts = [point.device_tokens for point in curves[0].points], []
    for name, (title, unit) in _CHARTED.items():
        of = SPEED_FIGURES[name]
        lines = [
            Line(f"conc {c.conc}", sizes, [of(p.speed) if p.speed else None for p in c.points])
            for c in curves
        ]
        charts.append(chart(title, "", lines, _SIZE_AXIS, Axis(unit)))
    rows = []
    for curve in curves:
        speeds = [(_size(point), point.speed) for point in curve.points]
        for size, speed in [*speeds, ("unlimited", curve.unlimited_speed)]:
            figures = [amount(of(speed) if speed else None) for of in SPEED_FIGURES.values()]
            rows.append([size, amount(curve.conc), *figures])
    table = grid(["Device tokens per rank", "conc", *SPEED_FIGURES], rows)
    return [columns(*charts), panel("Simulated speed", "Defined as in a run's result.", table)]


def _curves(curves: list[Curve], plan: Plan) -> h.Node:
    sizes = [point.device_tokens for point in curves[0].points]
    lines, rules, unlimited, collapses = [], [], ["unlimited"], ["collapses"]
    for place, curve in enumerate(curves):
        name, points, colour = f"conc {curve.conc}", curve.points, hue(place)
        lines.append(Line(name, sizes, [point.rate for point in points], colour=colour))
        unlimited.append(amount(curve.unlimited.rate, "share"))
        collapses.append(curve.collapse)
        if curve.collapse_tokens:
            rules.append((curve.collapse_tokens, short(curve.collapse_tokens), colour))
        if any(point.host_tokens for point in points):
            shares = [point.by_tier.host if point.by_tier else None for point in points]
            lines.append(Line(f"{name}, from host", sizes, shares, "lines", colour, dashed=True))
            unlimited.append("")
            collapses.append("")
    rows = [
        [_size(point), *(amount(line.y[i], "share") for line in lines)]
        for i, point in enumerate(curves[0].points)
    ]
    heads = ["Device tokens per rank", *(line.name for line in lines)]
    table = grid(heads, [*rows, unlimited, [h.b[text] for text in collapses]])
    partial = [p.device_tokens for c in curves for p in c.points if is_too_small(p, plan)]
    note = partial and f"Up to {amount(max(partial))} tokens, traces too long to fit are left out."
    drawn = chart("Predicted prefix hit", _AID, lines, _SIZE_AXIS, Axis("share"), rules)
    return columns(drawn, h.figure[table, h.p(".aid")[note]])
