"""Format a plan for the terminal, as tables and bar charts."""

import textwrap
from collections.abc import Iterator
from itertools import groupby

from treeplay.reports.plan_tables import (
    LOSS_HEADING,
    POOL_NOTE,
    SPEED_METRICS,
    flags_from_run,
    pool_mark,
    simulation_error_rows,
)
from treeplay.reports.text import number_text, printable_line, table
from treeplay.store.plan import (
    Curve,
    CurvePoint,
    Plan,
    ReferenceSummary,
    format_token_count,
)

_BAR_WIDTH = 40
_WIDTH = 100


def plan_text(plan: Plan) -> str:
    return "\n".join(_lines(plan))


def _lines(plan: Plan) -> Iterator[str]:
    has_speed = any(curve.unlimited_speed for curve in plan.curves)
    subject = "Prefix hit rate and speed" if has_speed else "Prefix hit rate"
    yield f"{subject} by the device's KV cache size, in tokens per DP rank (SIMULATED)"
    yield textwrap.fill(plan.speed_basis, _WIDTH, break_on_hyphens=False)
    for host, curves in groupby(plan.curves, lambda curve: curve.host):
        yield f"\n{host}\n{_table_text(list(curves))}"
    yield "\nThe loss is a share of an unlimited cache's hits. It can grow fast below that size."
    highest_conc = max(curve.conc for curve in plan.curves)
    shown = (c.all_points if c.conc == highest_conc else c.points for c in plan.curves)
    if any(pool_mark(point) for points in shown for point in points):
        yield POOL_NOTE
    for curve in plan.curves:
        if curve.conc == highest_conc:
            legend = "# device hits, + host hits, . short of the ideal"
            yield f"\nconc {highest_conc}, {curve.host}: {legend}"
            yield table([_bar_row(point) for point in curve.all_points], left_columns=0)
    if plan.like:
        yield from _like_lines(plan.like)
    lists = {
        "assumptions": plan.assumptions,
        "not modelled": plan.omissions,
        "warnings": plan.warnings,
    }
    for title, items in lists.items():
        if items:
            yield f"\n{title}"
            yield from map(_bullet, items)


def _bullet(text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
    )


def _like_lines(like: ReferenceSummary) -> Iterator[str]:
    """Yield the flags that were taken from the run of --like, and how well the model fits it."""
    yield f"\ntaken from {printable_line(like.run)}"
    for part, flags in flags_from_run(like).items():
        yield _bullet(printable_line(f"{part}: {flags}"))
    if like.check:
        yield "\n" + table(
            [["that run", "measured", "simulated", "error"], *simulation_error_rows(like)]
        )


def _table_text(curves: list[Curve]) -> str:
    """Return a table with a column for each size, and a few rows for each concurrency."""
    points = curves[0].points
    sizes = [format_token_count(point.device_tokens) for point in points]
    rows = [["conc", *_padded(sizes), "unlimited", LOSS_HEADING]]
    if points[0].device_gb is not None:
        rows.append(["GB on a GPU", *_padded([number_text(p.device_gb) for p in points]), "", ""])
        if points[0].host_tokens:
            rows.append(
                ["GB on the host", *_padded([number_text(p.host_gb) for p in points]), "", ""]
            )
    for curve in curves:
        rows += _curve_rows(curve)
    return table(rows)


def _curve_rows(curve: Curve) -> Iterator[list[str]]:
    points = curve.points
    rates = list(map(_marked_rate, points))
    yield [str(curve.conc), *rates, _percent(curve.unlimited.rate), curve.collapse]
    if points[0].host_tokens:
        host_rates = [_percent(p.by_tier.host if p.by_tier else None) for p in points]
        yield ["  from host", *_padded(host_rates), "", ""]
    if curve.unlimited_speed:
        for name, value_of in SPEED_METRICS.items():
            values = [_figure_or_dash(value_of(p.speed) if p.speed else None) for p in points]
            unlimited = _figure_or_dash(value_of(curve.unlimited_speed))
            yield [f"  {name}", *_padded(values), unlimited, ""]


def _padded(cells: list[str]) -> list[str]:
    """Leave room for the asterisk that may follow a hit rate, so that the columns line up."""
    return [f"{cell} " for cell in cells]


def _bar_row(point: CurvePoint) -> list[str]:
    bar = ""
    if point.by_tier:
        ends = {"#": point.by_tier.device, "+": point.rate, ".": point.ideal}
        for mark, share in ends.items():
            bar = bar.ljust(round((share or 0) * _BAR_WIDTH), mark)
    return [format_token_count(point.device_tokens), f"|{bar:{_BAR_WIDTH}}|", _marked_rate(point)]


def _marked_rate(point: CurvePoint) -> str:
    return _percent(point.rate) + (pool_mark(point) or " ")


def _figure_or_dash(value: float | None) -> str:
    return "-" if value is None else number_text(value)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
