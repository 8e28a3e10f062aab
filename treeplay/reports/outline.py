"""A comparison or a history as an outline, which each text format renders in its way."""

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import orjson

from treeplay.servers.secrets import HIDDEN
from treeplay.store.comparison import (
    Change,
    ComparedPoint,
    Comparison,
    Difference,
    History,
    JudgedMetric,
    Trend,
    TrendPoint,
)

Rows = list[list[str]]
Block = tuple[str, Any]  # "title", "heading" or "text" with a string; "list"; or "table" with rows

_LONGEST_VALUE = 80
_MOST_LISTED = 25
_MOST_NIGHTS_DRAWN = 40
_THRESHOLDS = (
    "Unchanged means within {limits.throughput:.1%} for tok/s, and within {limits.latency:.1%} or "
    "{limits.latency_ms:g} ms for a latency. To call a change takes more than its 95% interval, so "
    "that a false alarm has a chance of 1% over all the metrics."
)
_BARS = "▁▂▃▄▅▆▇█"


def outline(report: Comparison | History) -> Iterator[Block]:
    yield "title", f"{report.summary} (simulated)" if report.simulated else report.summary
    if isinstance(report, History):
        nights = report.nights
        yield "text", f"Nights: {len(nights)}, from {nights[0]} to {nights[-1]}"
    else:
        yield "text", f"{report.base} -> {report.new}"
    points: Sequence[ComparedPoint | TrendPoint] = report.points
    listed: list[list[Difference]] = []  # the points of a sweep mostly share their changes
    for point in sorted(points, key=lambda point: point.verdict != "regressed"):
        yield "heading", f"{point.name}: {headline(point)}"
        yield from point_blocks(point, listed)
    if isinstance(report, Comparison):
        yield "text", _THRESHOLDS.format(limits=report.thresholds)
    for note in report.notes:
        yield "text", note


def headline(point: ComparedPoint | TrendPoint) -> str:
    verdict = _words(point.verdict) or "not compared"
    problem = f" ({point.problem})" if point.problem else ""
    return verdict + problem + (", waived" if point.waived else "")


def point_blocks(
    point: ComparedPoint | TrendPoint, listed: list[list[Difference]]
) -> Iterator[Block]:
    if isinstance(point, TrendPoint):
        if point.metrics:
            yield "table", _trend_rows(point.metrics)
        for event in point.events:
            yield "text", " ".join(filter(None, [event.summary, event.cause]))
            when = "on" if event.kind == "shift" else "within a night of"
            yield from _change_blocks(event.changes, f"{when} {event.night}")
        return
    factors = point.cause.factors if point.cause else []
    is_suspect = point.verdict == "too_noisy" and any(factor.moved for factor in factors)
    is_moved = is_suspect or point.verdict in ("regressed", "improved")
    if point.cause and is_moved:
        yield "text", f"{'What moved' if is_suspect else 'Cause'}: {point.cause.summary}"
    if point.changes in listed:
        yield "text", "The same changes as above."
    elif point.changes or (is_moved and point.metrics):
        yield from _change_blocks(point.changes, "between the runs")
        listed += [point.changes] if point.changes else []
    if point.metrics:
        paired = point.paired_requests
        first = f"{paired:,} paired requests" if paired else "Metric"
        rows = [[*_figures(metric), _settling(metric)] for metric in point.metrics]
        yield "table", [[first, "base", "new", "change", "95% interval", "verdict"], *rows]
    if point.cause and is_moved:
        head = ["Factor", "base", "new", "change", "95% interval", "request time", "from"]
        rows = [
            [*_figures(factor), _change(factor.effect, ""), factor.source or "no data"]
            for factor in point.cause.factors
        ]
        yield "table", [head, *rows]
    for note in point.notes:
        yield "text", note


def _change_blocks(changes: list[Difference], when: str) -> Iterator[Block]:
    if not changes:
        yield "text", f"No recorded version, flag, label or variable changed {when}."
        return
    notable = [change for change in changes if change.notable][:_MOST_LISTED]
    lines = [f"{c.kind.replace('version', 'server')} {c.key}: {_both_values(c)}" for c in notable]
    for how in ("changed", "added", "removed"):
        rest = [change for change in changes[len(notable) :] if change.how == how]
        if names := [f"{change.key}={_value(change, is_new=how != 'removed')}" for change in rest]:
            cut = ", ... (all are in --json)" if len(names) > _MOST_LISTED else ""
            lines.append(f"{len(names)} more {how}: {', '.join(names[:_MOST_LISTED])}{cut}")
    yield "text", f"Changed {when}:"
    yield "list", lines


def _both_values(change: Difference) -> str:
    if change.base == change.new == HIDDEN:
        return "changed (hidden; a run saves it with --show-env)"
    return f"{_value(change, is_new=False)} -> {_value(change, is_new=True)}"


def _value(change: Difference, is_new: bool) -> str:
    value = change.new if is_new else change.base
    text = value if value and isinstance(value, str) else orjson.dumps(value).decode()
    if len(text) > _LONGEST_VALUE:  # show where the two part
        both = zip(str(change.base), str(change.new), strict=False)
        same = len(list(takewhile(lambda pair: pair[0] == pair[1], both)))
        start = max(min(same - 20, len(text) - _LONGEST_VALUE), 0)
        end = start + _LONGEST_VALUE
        text = ("..." if start else "") + text[start:end] + ("..." if end < len(text) else "")
    return "absent" if change.how == ("removed" if is_new else "added") else text


def _figures(row: Change) -> list[str]:
    unit = row.unit
    interval = " to ".join(_change(end, unit) for end in row.interval or ())
    base, new = _amount(row.base, unit), _amount(row.new, unit)
    return [row.title, base, new, _change(row.change, unit), interval]


def _amount(value: float | None, unit: str) -> str:
    if value is None or unit == "share":
        return "-" if value is None else f"{value:.1%}"
    digits = f"{value:,.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"
    return f"{digits} ms" if unit == "ms" else digits


def _change(change: float | None, unit: str) -> str:
    if change is None or change > 100:
        return "-" if change is None else ">100x"
    return f"{change * 100:+z.1f}{' pt' if unit == 'share' else '%'}"


def _words(verdict: str | None) -> str:
    return "too noisy to tell" if verdict == "too_noisy" else verdict or ""


def _settling(metric: JudgedMetric) -> str:
    if metric.verdict == "unchanged" and metric.unit == "ms" and (metric.change or 0) > 0.25:
        return "within the threshold"  # as by its floor in milliseconds
    if metric.verdict != "too_noisy":
        return _words(metric.verdict)
    if not (seconds := metric.settle_s):
        return f"too noisy; {'repeat the runs' if metric.interval else 'run longer'}"
    unit, size = ("h", 3600) if seconds > 7200 else ("min", 60) if seconds > 120 else ("s", 1)
    length = "over a day" if seconds > 86_400 else f"{math.ceil(seconds / size)} {unit}"
    return f"too noisy; run {length}"


def _trend_rows(metrics: list[Trend]) -> Rows:
    rows = [["Metric", "first level", "latest", "change", "trend", "verdict"]]
    for metric in metrics:
        known, unit = [value for value in metric.values if value is not None], metric.unit
        # The bars span at least 5%, so that a steady series looks steady.
        low, span = min(known), max(max(known) - min(known), 0.05 * max(known)) or 1
        bars = "".join(
            " " if value is None else _BARS[round((value - low) / span * (len(_BARS) - 1))]
            for value in metric.values[-_MOST_NIGHTS_DRAWN:]
        )
        levels = [level for level in metric.levels if level is not None]
        ends = _amount(levels[0], unit), _amount(levels[-1], unit)
        change = _change(metric.change, unit)
        rows.append([metric.title, *ends, change, bars, _words(metric.verdict)])
    return rows
