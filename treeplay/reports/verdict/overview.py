"""This module gives the overview of a comparison: where it regressed, and a row for each point."""

import textwrap
from collections.abc import Callable, Sequence

from treeplay.reports.text import Rows, load_text, number_text
from treeplay.reports.verdict.phrases import (
    amount_text,
    change_text,
    deciding_metrics,
    join_list,
    lowercase_first,
    metric_change_text,
    trait_text,
    verdict_text,
)
from treeplay.store.comparison import (
    ComparedPoint,
    Comparison,
    History,
    JudgedMetric,
    Scope,
    Trend,
    TrendPoint,
)
from treeplay.store.frontier import OperatingPoint
from treeplay.values import count_of

_MAX_TRAITS = 4
_MAX_CONFIGS = 6
_MAX_PROBLEM_CHARS = 60


def overview_points(report: Comparison | History) -> Sequence[ComparedPoint | TrendPoint]:
    return report.points


def overview_rows(report: Comparison | History) -> Rows:
    """Return the headings and a row for each point, in the order of `report.points`."""
    if isinstance(report, History):
        return [
            ["Point", "metric", "base", "new", "change", "verdict"],
            *map(_night_row, report.points),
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

    rows = [
        ["Point", f"base {unit}", "new", "change", "base tok/s/user", "new", "change", "verdict"]
    ]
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
    rows = deciding_metrics(point) or [
        row for row in point.metrics if row.is_primary and row.is_loss
    ]
    cell = _status(point, metric_change_text(rows[0]) if rows else "")
    before, after = (side and side.slo_met for side in (point.base_figures, point.new_figures))
    if after is None or point.problem:
        return cell
    if after:
        return f"{cell}; now meets the SLO" if before is False else cell
    return f"{cell}; {'now misses' if before else 'misses'} the SLO"


def scope_lines(report: Comparison) -> list[str]:
    """Say where a comparison of several points regressed, and what those points have in common."""
    points = [point for point in report.points if not point.waived]
    if report.verdict != "regressed" or len(points) < 2:
        return []
    by_config: dict[str, list[ComparedPoint]] = {}
    for point in points:
        by_config.setdefault(point.config, []).append(point)
    regressed = {name: group for name, group in by_config.items() if _regressed(group)}
    parts = [_regression_text(name, group) for name, group in regressed.items()]
    lines = [f"Where: {_some(parts)}."]
    if others := [_outcome_text(*item) for item in by_config.items() if item[0] not in regressed]:
        lines.append(f"Elsewhere: {_some(others)}.")
    if report.scope:
        lines.append(_traits_line(report.scope, points))
    return lines


def _regressed(points: Sequence[ComparedPoint]) -> list[ComparedPoint]:
    return [point for point in points if point.verdict == "regressed"]


def _some(parts: Sequence[str]) -> str:
    rest = [f"{len(parts) - _MAX_CONFIGS} more"] if len(parts) > _MAX_CONFIGS else []
    return "; ".join([*parts[:_MAX_CONFIGS], *rest])


def _regression_text(config: str, points: Sequence[ComparedPoint]) -> str:
    """Say at which loads a configuration regressed, and give the range of its main change."""
    regressed = _regressed(points)
    where = f"at {_loads_text(regressed)}"
    if len(regressed) == len(points) > 1:
        where = f"at every load ({_loads_text(regressed)})"
    text = " ".join(filter(None, [config, "regressed", where]))
    deciding = [rows[0] for point in regressed if (rows := deciding_metrics(point))]
    if not deciding:
        return text
    names = [row.name for row in deciding]
    main = max(deciding, key=lambda row: names.count(row.name))
    changes = [row.change or 0 for p in regressed for row in p.metrics if row.name == main.name]
    ends = sorted({min(changes), max(changes)} if changes else [main.change or 0], key=abs)
    sizes = " to ".join(dict.fromkeys(change_text(end, main.unit) for end in ends))
    return f"{text}, with {lowercase_first(main.title)} {sizes}"


def _loads_text(points: Sequence[ComparedPoint]) -> str:
    if all(point.conc and not point.rate for point in points):
        return "conc " + join_list([str(point.conc) for point in points])
    return join_list([load_text(point.conc, point.rate) or point.name for point in points])


def _outcome_text(config: str, points: Sequence[ComparedPoint]) -> str:
    verdicts = list(map(verdict_text, points))
    if set(verdicts) == {"unchanged"}:
        return f"{config} did not move"
    counts = [
        f"{verdict} at {count_of(verdicts.count(verdict), 'load')}"
        for verdict in dict.fromkeys(verdicts)
    ]
    return f"{config} is {join_list(counts)}"


def _traits_line(scope: Scope, points: Sequence[ComparedPoint]) -> str:
    subject = scope.regressed[0] if len(scope.regressed) == 1 else "what regressed"
    others = scope.spared[0] if len(scope.spared) == 1 else "those that did not regress"
    traits = list(map(trait_text, scope.shared[:_MAX_TRAITS]))
    if len(scope.shared) > _MAX_TRAITS:
        traits.append(f"{len(scope.shared) - _MAX_TRAITS} more")
    line = f"In common: {subject} has {join_list(traits)}, unlike {others}."
    if not traits:
        line = f"In common: no recorded setting sets {subject} apart from {others}."
    inside = [point.conc or 0 for point in _regressed(points)]
    outside = [point.conc or 0 for point in points if point.config in scope.spared]
    if outside and 0 not in (*inside, *outside) and min(inside) > max(outside):
        line += " It also ran at higher loads."
    return line
