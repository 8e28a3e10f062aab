"""A plan as tables and bars."""

import textwrap
from collections.abc import Iterator
from itertools import groupby

from treeplay.reports.plan_words import SPEED_FIGURES, check_rows, is_too_small, taken_flags
from treeplay.reports.text import figure, printable_line, table
from treeplay.store.plan import COLLAPSE_LOSS, Curve, CurvePoint, Likeness, Plan, short

_BAR_WIDTH = 40
_WIDTH = 100


def plan_text(plan: Plan) -> str:
    return "\n".join(_lines(plan))


def _lines(plan: Plan) -> Iterator[str]:
    has_speed = any(curve.unlimited_speed for curve in plan.curves)
    what = "Prefix hit and speed" if has_speed else "Prefix hit"
    yield f"{what} by device tokens on each rank (SIMULATED)"
    yield textwrap.fill(plan.speed_basis, _WIDTH, break_on_hyphens=False)
    for host, curves in groupby(plan.curves, lambda curve: curve.host):
        yield f"\n{host}\n{_table(list(curves), plan)}"
    yield f"\nThe hit collapses at the size that loses {COLLAPSE_LOSS:.0%} of the unlimited hits."
    if any(is_too_small(point, plan) for curve in plan.curves for point in curve.points):
        yield "* Traces too long for the device or --max-context are left out, as in a run."
    busiest = max(curve.conc for curve in plan.curves)
    for curve in plan.curves:
        if curve.conc == busiest:
            yield f"\nconc {busiest}, {curve.host}: # device, + host, . short of the ideal"
            yield table([_bar(point) for point in curve.points], left_columns=0)
    if plan.like:
        yield from _likeness(plan.like)
    parts = plan.assumptions, plan.omissions, plan.warnings
    for title, lines in zip(("assumptions", "omissions", "warnings"), parts, strict=True):
        yield from [f"\n{title}"] if lines else []
        for line in lines:
            yield _item(line)


def _item(text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
    )


def _likeness(like: Likeness) -> Iterator[str]:
    yield f"\ntaken from {printable_line(like.run)}"
    for part, flags in taken_flags(like).items():
        yield _item(printable_line(f"{part}: {flags}"))
    if like.check:
        yield "\n" + table([["that run", "measured", "simulated", "error"], *check_rows(like)])


def _table(curves: list[Curve], plan: Plan) -> str:
    sizes = [short(point.device_tokens) + " " for point in curves[0].points]
    rows = [["conc", *sizes, "unlimited", "collapses"]]
    if (points := curves[0].points)[0].device_gb is not None:
        rows.append(["GB on a GPU", *(f"{figure(p.device_gb)} " for p in points), "", ""])
        if points[0].host_tokens:
            rows.append(["GB on the host", *(f"{figure(p.host_gb)} " for p in points), "", ""])
    for curve in curves:
        points = curve.points
        cells = [_percent(p.rate) + ("*" if is_too_small(p, plan) else " ") for p in points]
        unlimited = _percent(curve.unlimited.rate)
        rows.append([str(curve.conc), *cells, unlimited, curve.collapse])
        if points[0].host_tokens:
            from_host = [_percent(p.by_tier.host if p.by_tier else None) + " " for p in points]
            rows.append(["  from host", *from_host, "", ""])
        for name, of in SPEED_FIGURES.items() if curve.unlimited_speed else ():
            speeds = *(point.speed for point in points), curve.unlimited_speed
            values = [of(speed) if speed else None for speed in speeds]
            *cells, unlimited = ("-" if value is None else figure(value) for value in values)
            rows.append([f"  {name}", *(f"{cell} " for cell in cells), unlimited, ""])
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
