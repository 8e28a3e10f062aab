"""The page of a cache plan."""

from itertools import groupby

import htpy as h

from treeplay.reports.html.charts import Axis, Line, chart, hue
from treeplay.reports.html.markup import amount, columns, grid, section
from treeplay.reports.html.page import page
from treeplay.store.plan import COLLAPSE_LOSS, Curve, Plan, short

_AID = (
    f"The hit collapses at the size that loses {COLLAPSE_LOSS:.0%} of an unlimited cache's hits. "
    "A dotted rule marks it: choose a size to its right."
)


def plan_page(plan: Plan) -> bytes:
    settings = [f"{key} {value}" for key, value in plan.settings.items() if value]
    hosts = groupby(plan.curves, lambda curve: curve.host)
    lists = {"Assumed": plan.assumptions, "Left out": [*plan.warnings, *plan.omissions]}
    body = [section(host.capitalize(), _curves(list(curves))) for host, curves in hosts]
    body += [columns(section(k, h.ul[[h.li[text] for text in v]]) for k, v in lists.items())]
    return page("Cache plan", ["simulated"], " · ".join([plan.trace, *settings]), body)


def _curves(curves: list[Curve]) -> h.Node:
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
        [amount(n), *(amount(line.y[i], "share") for line in lines)] for i, n in enumerate(sizes)
    ]
    heads = ["Device tokens per rank", *(line.name for line in lines)]
    table = grid(heads, [*rows, unlimited, [h.b[text] for text in collapses]])
    partial = [p.device_tokens for c in curves for p in c.points if p.traces_left_out]
    note = partial and f"Up to {amount(max(partial))} tokens, traces too long to fit are left out."
    axes = Axis("device tokens per rank", log=True), Axis("share")
    drawn = chart("Predicted prefix hit", _AID, lines, *axes, rules)
    return columns(drawn, h.figure[table, h.p(".aid")[note]])
