"""This module gives the overview of `compare` or `history`, which has one row for each point."""

import textwrap
from collections.abc import Callable, Sequence

from treeplay.reports.text import Rows, number_text
from treeplay.reports.verdict.phrases import (
    amount_text,
    change_text,
    deciding_metrics,
    metric_change_text,
    verdict_text,
)
from treeplay.store.comparison import (
    ComparedPoint,
    Comparison,
    History,
    JudgedMetric,
    Trend,
    TrendEvent,
    TrendPoint,
    Verdict,
)
from treeplay.store.frontier import OperatingPoint

_MAX_PROBLEM_CHARS = 60


def overview_points(report: Comparison | History) -> Sequence[ComparedPoint | TrendPoint]:
    return history_points_worst_first(report) if isinstance(report, History) else report.points


def overview_rows(report: Comparison | History) -> Rows:
    """Return the headings and a row for each point, in the order of `overview_points`."""
    if isinstance(report, History):
        return [
            ["Point", "metric", "base", "new", "change", "verdict"],
            *map(_night_row, history_points_worst_first(report)),
        ]
    sides = [side for p in report.points for side in (p.base_figures, p.new_figures) if side]
    measured = [side for side in sides if side.output_tok_s]
    if not measured:  # The runs are calibrations, or none is valid.
        return [
            ["Point", "metric", "base", "new", "change", "verdict"],
            *map(_metric_row, report.points),
        ]
    is_per_gpu = all(side.gpus for side in measured)
    unit = "tok/s/GPU" if is_per_gpu else "tok/s"

    def output(side: OperatingPoint) -> float | None:
        return side.output_tok_s and side.output_tok_s / (side.gpus or 1 if is_per_gpu else 1)

    after = "new", "change"
    rows = [["Point", f"base {unit}", *after, "base tok/s/user p90", *after, "verdict"]]
    for point in report.points:
        per_user = _figure_cells(point, lambda side: side.user_tok_s)
        rows.append([point.name, *_figure_cells(point, output), *per_user, _verdict_cell(point)])
    return rows


def _figure_cells(
    point: ComparedPoint, figure_of: Callable[[OperatingPoint], float | None]
) -> list[str]:
    base, new = (side and figure_of(side) for side in (point.base_figures, point.new_figures))
    change = change_text(new / base - 1 if base and new else None, "")
    return [*(number_text(value) if value else "-" for value in (base, new)), change]


def _metric_row(point: ComparedPoint) -> list[str]:
    primary = [row for row in point.metrics if row.is_primary and row.unit == "ms"]
    return [point.name, *_metric_cells(deciding_metrics(point) or primary), _status(point)]


def _night_row(point: TrendPoint) -> list[str]:
    trends = sorted(point.metrics, key=lambda t: (t.verdict != point.verdict, not t.is_primary))
    return [point.name, *_metric_cells(trends), _status(point)]


def _metric_cells(metrics: Sequence[JudgedMetric | Trend]) -> list[str]:
    """Return the title, the two values and the change of the first metric."""
    if not metrics:
        return ["-"] * 4
    row = metrics[0]
    change = change_text(None if row.base is None else row.change, row.unit)
    return [row.title, amount_text(row.base, row.unit), amount_text(row.new, row.unit), change]


def _status(point: ComparedPoint | TrendPoint, detail: str = "") -> str:
    if point.problem:
        detail = textwrap.shorten(point.problem, _MAX_PROBLEM_CHARS, placeholder=" ...")
    status = verdict_text(point) + (", waived" if point.waived else "")
    return f"{status}: {detail}" if detail else status


def _verdict_cell(point: ComparedPoint) -> str:
    """Return the verdict with the metric behind it, which need not be one of the table's."""
    undecided = [row for row in point.metrics if row.is_primary and row.verdict == "too_noisy"]
    detail = ""
    if rows := deciding_metrics(point) or [row for row in undecided if row.is_loss]:
        detail = metric_change_text(rows[0])
    elif undecided:
        detail = "no clear loss"
    cell = _status(point, detail)
    before, after = (side and side.slo_met for side in (point.base_figures, point.new_figures))
    if after is None or point.problem:
        return cell
    if after:
        return f"{cell}; now meets the SLO" if before is False else cell
    return f"{cell}; {'now misses' if before else 'misses'} the SLO"


def lasting_events(point: TrendPoint, verdict: Verdict) -> list[TrendEvent]:
    """Return the events behind the verdict, which are those that were not accepted or undone."""
    metrics = {trend.name for trend in point.metrics if trend.verdict == verdict}
    events = [event for event in point.events if event.is_standing and event.metric in metrics]
    return events if any(event.verdict == verdict for event in events) else []


def history_points_worst_first(report: History) -> list[TrendPoint]:
    """Order the points by verdict, and within a verdict as the lead chooses among them."""
    best_first = (None, "unchanged", "improved", "too_noisy", "regressed")

    def severity(point: TrendPoint) -> tuple[int, bool, tuple[bool, bool, float]]:
        size = history_severity(point, point.verdict or "unchanged")
        return best_first.index(point.verdict), not point.waived, size

    return sorted(report.points, key=severity, reverse=True)


def history_severity(point: TrendPoint, verdict: Verdict) -> tuple[bool, bool, float]:
    """Return a sort key that is largest for the point that the lead should describe."""
    sizes = [abs(event.change) for event in lasting_events(point, verdict)]
    return bool(sizes), point.needs_rerun, max(sizes, default=0)
