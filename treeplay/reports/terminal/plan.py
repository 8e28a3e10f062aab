"""A plan as tables and bars."""

import textwrap
from collections.abc import Iterator
from itertools import groupby

from treeplay.reports.text import table
from treeplay.store.plan import COLLAPSE_LOSS, Curve, CurvePoint, Plan, short

_BAR_WIDTH = 40
_WIDTH = 100


def plan_text(plan: Plan) -> str:
    return "\n".join(_lines(plan))


def _lines(plan: Plan) -> Iterator[str]:
    yield "Prefix hit by device tokens on each rank (SIMULATED)"
    for host, curves in groupby(plan.curves, lambda curve: curve.host):
        yield f"\n{host}\n{_table(list(curves))}"
    yield f"\nThe hit collapses at the size that loses {COLLAPSE_LOSS:.0%} of the unlimited hits."
    if any(point.traces_left_out for curve in plan.curves for point in curve.points):
        yield "* Traces too long for the device or --max-context are left out, as in a run."
    busiest = max(curve.conc for curve in plan.curves)
    for curve in plan.curves:
        if curve.conc == busiest:
            yield f"\nconc {busiest}, {curve.host}: # device, + host, . short of the ideal"
            yield table([_bar(point) for point in curve.points], left_columns=0)
    parts = plan.assumptions, plan.omissions, plan.warnings
    for title, lines in zip(("assumptions", "omissions", "warnings"), parts, strict=True):
        yield from [f"\n{title}"] if lines else []
        for line in lines:
            yield textwrap.fill(line, _WIDTH, initial_indent="- ", subsequent_indent="  ")


def _table(curves: list[Curve]) -> str:
    sizes = [short(point.device_tokens) + " " for point in curves[0].points]
    rows = [["conc", *sizes, "unlimited", "collapses"]]
    for curve in curves:
        points = curve.points
        cells = [_percent(p.rate) + ("*" if p.traces_left_out else " ") for p in points]
        unlimited = _percent(curve.unlimited.rate)
        rows.append([str(curve.conc), *cells, unlimited, curve.collapse])
        if points[0].host_tokens:
            from_host = [_percent(p.by_tier.host if p.by_tier else None) + " " for p in points]
            rows.append(["  from host", *from_host, "", ""])
    return table(rows)


def _bar(point: CurvePoint) -> list[str]:
    bar = ""
    if point.by_tier:
        ends = (point.by_tier.device, point.rate, point.ideal)
        for mark, share in zip("#+.", ends, strict=True):
            bar = bar.ljust(round((share or 0) * _BAR_WIDTH), mark)
    return [short(point.device_tokens), f"|{bar:{_BAR_WIDTH}}|", _percent(point.rate)]


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
