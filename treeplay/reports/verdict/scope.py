"""This module says where a comparison regressed, and what those configurations have in common."""

from collections.abc import Sequence

from treeplay.reports.text import first_few, load_text
from treeplay.reports.verdict.phrases import (
    change_text,
    deciding_metrics,
    join_list,
    lowercase_first,
    trait_text,
    verdict_text,
)
from treeplay.store.comparison import ComparedPoint, Comparison, JudgedMetric, Scope
from treeplay.values import count_of

_MAX_TRAITS = 4
_MAX_CONFIGS = 6


def scope_lines(report: Comparison) -> list[str]:
    """Say where a comparison of several points regressed, and what those points have in common."""
    points = report.points
    if report.verdict != "regressed" or len(points) < 2:
        return []
    by_config: dict[str, list[ComparedPoint]] = {}
    for point in points:
        by_config.setdefault(point.config, []).append(point)
    regressed = {name: group for name, group in by_config.items() if _regressed(group)}
    parts = [_regression_text(name, group) for name, group in regressed.items()]
    lines = [f"Where: {_some(parts)}."]
    main = _main_metric(_regressed(points))
    others = [
        _outcome_text(name, group, main)
        for name, group in by_config.items()
        if name not in regressed
    ]
    if others:
        lines.append(f"Elsewhere: {_some(others)}.")
    if report.scope:
        lines.append(_traits_line(report.scope, points))
    return lines


def _regressed(points: Sequence[ComparedPoint]) -> list[ComparedPoint]:
    return [point for point in points if point.verdict == "regressed" and not point.waived]


def _some(parts: Sequence[str]) -> str:
    return "; ".join(first_few(parts, _MAX_CONFIGS))


def _regression_text(config: str, points: Sequence[ComparedPoint]) -> str:
    """Say at which loads a configuration regressed, and give the range of its main change."""
    regressed = _regressed(points)
    where = f"at {_loads_text(regressed)}"
    if len(regressed) == len(points) > 1:
        where = f"at all its loads, {_loads_text(regressed)}"
    verb = "regressed"
    if not any(point.metrics for point in regressed):
        verb = "failed" if any(point.new for point in regressed) else "is missing"
    text = " ".join(filter(None, [config, verb, where]))
    main = _main_metric(regressed)
    return f"{text}, in {_range_text(main, regressed)}" if main else text


def _main_metric(regressed: Sequence[ComparedPoint]) -> JudgedMetric | None:
    """Return the metric that decided the most points."""
    deciding = [rows[0] for point in regressed if (rows := deciding_metrics(point))]
    names = [row.name for row in deciding]
    return max(deciding, key=lambda row: names.count(row.name), default=None)


def _rows_of(metric: JudgedMetric, points: Sequence[ComparedPoint]) -> list[JudgedMetric]:
    return [row for p in points for row in (*p.metrics, *p.cells) if row.name == metric.name]


def _range_text(metric: JudgedMetric, points: Sequence[ComparedPoint]) -> str:
    """Give the range of a metric's changes, as in "TTFT p90 (+12.0% to +30.1%)"."""
    changes = [row.change or 0 for row in _rows_of(metric, points)]
    ends = sorted((min(changes), max(changes)), key=lambda change: metric.worse * change)
    sizes = " to ".join(dict.fromkeys(change_text(end, metric.unit) for end in ends))
    return f"{lowercase_first(metric.title)} ({sizes})"


def _loads_text(points: Sequence[ComparedPoint]) -> str:
    if all(point.conc and not point.rate for point in points):
        return "conc " + join_list([str(point.conc) for point in points])
    return join_list([load_text(point.conc, point.rate) or point.name for point in points])


def _outcome_text(config: str, points: Sequence[ComparedPoint], main: JudgedMetric | None) -> str:
    """Say what became of a configuration that did not regress, above all in the metric that did."""
    verdicts = ["waived" if point.waived else verdict_text(point) for point in points]
    counts = [
        f"{verdict} at {count_of(verdicts.count(verdict), 'load')}"
        for verdict in dict.fromkeys(verdicts)
    ]
    rows = _rows_of(main, points) if main else []
    losses = [row.ruled_out for row in rows if row.ruled_out is not None]
    if not (main and len(losses) == len(points)):
        return f"{config} is {join_list(counts)}"
    if any(row.verdict != "unchanged" for row in rows):
        text = f"{config} is {join_list(counts)}, with {_range_text(main, points)}"
        worst = change_text(main.worse * max(losses), main.unit)
        return f"{text} at worst {worst}" if max(losses) > 0 else text
    unmoved = f"{config} did not move in {_range_text(main, points)}"
    if set(verdicts) == {"unchanged"}:
        return f"{unmoved} or otherwise"
    return f"{unmoved}, and is otherwise {join_list(counts)}"


def _traits_line(scope: Scope, points: Sequence[ComparedPoint]) -> str:
    subject = scope.regressed[0] if len(scope.regressed) == 1 else "what regressed"
    others = scope.spared[0] if len(scope.spared) == 1 else "those that did not regress"
    traits = first_few(list(map(trait_text, scope.shared)), _MAX_TRAITS)
    line = f"In common: {subject} has {join_list(traits)}, unlike {others}."
    if not traits:
        line = f"In common: no recorded setting sets {subject} apart from {others}."
    inside = [point.conc or 0 for point in _regressed(points) if point.config in scope.regressed]
    outside = [point.conc or 0 for point in points if point.config in scope.spared]
    if outside and 0 not in (*inside, *outside) and min(inside) > max(outside):
        line += " It also ran at higher loads."
    return line
