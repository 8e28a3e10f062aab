"""A comparison or a history as an outline, which each text format renders in its way."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from treeplay.reports.verdict.cause import cause_text
from treeplay.reports.verdict.lead import evidence_text
from treeplay.reports.verdict.words import amount_text, change_text, difference_text, value_text
from treeplay.store.comparison import (
    Cause,
    Change,
    ComparedEvidence,
    ComparedPoint,
    Comparison,
    Difference,
    History,
    JudgedMetric,
    Trend,
    TrendPoint,
)

Rows = list[list[str]]
Block = tuple[str, Any]  # "title", "heading" or "text"; "lead" or "list" of lines; "table"

_MOST_WARNINGS = 10
_MOST_LISTED = 25
_MOST_NIGHTS_DRAWN = 40
THRESHOLDS_OF_A_CHANGE = (
    "A change counts from {limits.step:.1%} for the time of a token (twice that for one calibrated "
    "cell), {limits.prefill:.1%} for prefill speed, {limits.throughput:.1%} for tok/s, and "
    "{limits.latency:.1%} for a latency (TTFT and E2E: and {limits.latency_ms:g} ms). It must also "
    "be significant at 1% over all rows together, which takes more than its 95% interval."
)
_PRIMARY = " The metrics marked * decide whether a point is unchanged."
_PAIRED = (
    "Latencies and hits are of the requests that all runs measured, so they differ from each "
    "run's own."
)
_COLUMNS = ("base", "new", "change", "95% interval")
_BARS = "▁▂▃▄▅▆▇█"


def outline(report: Comparison | History) -> Iterator[Block]:
    yield "title", report.lead[0]
    yield "lead", report.lead[1:]
    points: Sequence[ComparedPoint | TrendPoint] = report.points
    listed: list[list[Difference]] = []  # the points of a sweep mostly share their changes
    for point in sorted(points, key=lambda point: point.verdict != "regressed"):
        yield "heading", f"{point.name}: {headline(point)}"
        yield from point_blocks(point, listed, is_led=len(points) == 1)
    for note in (*footnotes(report), *report.notes):
        yield "text", note


def footnotes(report: Comparison | History) -> list[str]:
    notes = [THRESHOLDS_OF_A_CHANGE.format(limits=report.thresholds)] if report.thresholds else []
    points = [p.latest for p in report.points] if isinstance(report, History) else report.points
    notes = [note + _PRIMARY for note in notes]
    return [*notes, _PAIRED] if any(point and point.paired_requests for point in points) else notes


def headline(point: ComparedPoint | TrendPoint) -> str:
    verdict = _words(point.verdict) or "not compared"
    problem = f" ({point.problem})" if point.problem else ""
    return verdict + problem + (", waived" if point.waived else "")


def point_blocks(
    point: ComparedPoint | TrendPoint, listed: list[list[Difference]], is_led: bool = False
) -> Iterator[Block]:
    """`is_led`: the lead is of this point, and has said its cause."""
    if isinstance(point, TrendPoint):
        yield from _trend_blocks(point)
        return
    factors = point.cause.factors if point.cause else []
    has_moved = point.verdict in ("regressed", "improved")
    is_suspect = point.verdict == "too_noisy" and any(factor.moved for factor in factors)
    if point.cause and (is_suspect or (has_moved and (point.waived or not is_led))):
        yield "text", point.cause.summary if is_suspect else f"Cause: {cause_text(point.cause)}"
    if point.metrics:
        paired = point.paired_requests
        yield (
            "table",
            _judged_rows(f"{paired:,} paired requests" if paired else "Metric", point.metrics),
        )
    if point.cause and (has_moved or is_suspect):
        if stages := point.cause.stages:
            yield "table", [["A request's time", *_COLUMNS], *map(_figures, stages)]
        yield "table", _factor_rows(point.cause)
    if point.cells:
        yield "table", _judged_rows("Calibration", point.cells)
    yield from _evidence_blocks(point.evidence)
    if point.changes in listed:
        yield "text", "The same changes as above."
    elif point.changes:
        yield from _change_blocks(point.changes, "between the runs")
        listed.append(point.changes)
    for note in point.notes:
        yield "text", note


def _trend_blocks(point: TrendPoint) -> Iterator[Block]:
    if point.metrics:
        yield "table", _trend_rows(point.metrics)
    for event in point.events:
        accepted = "Accepted." if event.is_accepted else ""
        yield "text", " ".join(filter(None, [event.summary, event.cause, accepted]))
        during = f"between {event.night} and {event.until}"
        when = f"on {event.night}" if event.kind == "shift" else during
        yield from _change_blocks(event.changes, when)
        if event.evidence and (seen := evidence_text(event.evidence)):
            yield "text", f"Evidence: {seen}."


def _judged_rows(first: str, metrics: Sequence[JudgedMetric]) -> Rows:
    ordered = sorted(metrics, key=lambda metric: not metric.is_primary)
    rows = [[*_figures(m, " *" * m.is_primary), _settling(m)] for m in ordered]
    return [[first, *_COLUMNS, "verdict"], *rows]


def _factor_rows(cause: Cause) -> Rows:
    def effect(on_time: float | None, share: float | None) -> list[str]:
        return [change_text(on_time, ""), "-" if share is None else f"{share:z.0%}"]

    rows = [["Factor", *_COLUMNS, "request time", "share", "from"]]
    for factor in cause.factors:
        rows += [
            [*_figures(factor), *effect(factor.effect, factor.share), factor.source or "no data"]
        ]
    if cause.request_time is None:
        return [[*row[:5], row[-1]] for row in rows]
    whole = None if cause.unexplained_share is None else 1.0
    rows += [["Unexplained", *[""] * 4, *effect(cause.unexplained, cause.unexplained_share), ""]]
    return [*rows, ["In all", *[""] * 4, *effect(cause.request_time, whole), ""]]


def _evidence_blocks(evidence: ComparedEvidence | None) -> Iterator[Block]:
    if evidence and len(evidence.figures) > 1:
        rows = [_figures(figure)[:-1] for figure in evidence.figures]
        yield "table", [["Evidence", "base", "new", "change"], *rows]
    if evidence and (kinds := evidence.new_warnings):
        yield "text", "New in the server's log:"
        more = [f"{len(kinds) - _MOST_WARNINGS} more kinds (all are in --json)"]
        lines = [f"{kind.count:,} x {kind.text}" for kind in kinds[:_MOST_WARNINGS]]
        yield "list", lines + (more if kinds[_MOST_WARNINGS:] else [])


def _change_blocks(changes: list[Difference], when: str) -> Iterator[Block]:
    if not changes:
        yield "text", f"No recorded version, flag, label or variable changed {when}."
        return
    notable = [change for change in changes if change.notable][:_MOST_LISTED]
    lines = list(map(difference_text, notable))
    for how in ("changed", "added", "removed"):
        rest = [change for change in changes[len(notable) :] if change.how == how]
        if names := [
            f"{change.key}={value_text(change, is_new=how != 'removed')}" for change in rest
        ]:
            cut = ", ... (all are in --json)" if len(names) > _MOST_LISTED else ""
            lines.append(f"{len(names)} more {how}: {', '.join(names[:_MOST_LISTED])}{cut}")
    yield "text", f"Changed {when}:"
    yield "list", lines


def _figures(row: Change, mark: str = "") -> list[str]:
    unit = row.unit
    interval = " to ".join(change_text(end, unit) for end in row.interval or ())
    base, new = amount_text(row.base, unit), amount_text(row.new, unit)
    return [row.title + mark, base, new, change_text(row.change, unit), interval]


def _words(verdict: str | None) -> str:
    return "too noisy to tell" if verdict == "too_noisy" else verdict or ""


def _settling(metric: JudgedMetric) -> str:
    if metric.verdict == "unchanged" and _has_moved(metric):
        return "within the threshold"
    if metric.verdict != "too_noisy":
        return _words(metric.verdict)
    if not (seconds := metric.settle_s):
        return "too noisy"
    unit, size = ("h", 3600) if seconds > 7200 else ("min", 60) if seconds > 120 else ("s", 1)
    length = "over a day" if seconds > 86_400 else f"{math.ceil(seconds / size)} {unit}"
    return f"too noisy; run {length}"


def _has_moved(metric: JudgedMetric) -> bool:
    """So plainly that "unchanged" beside its figures would mislead."""
    low, high = metric.interval or (0, 0)
    return low * high > 0 and abs(metric.change or 0) > (metric.threshold or 0) / 2


def _trend_rows(metrics: list[Trend]) -> Rows:
    rows = [["Metric", "baseline", "latest", "change", "trend", "verdict"]]
    for metric in sorted(metrics, key=lambda each: not each.is_primary):
        known, unit = [value for value in metric.values if value is not None], metric.unit
        # The bars span at least 5%, so that a steady series looks steady.
        low, span = min(known), max(max(known) - min(known), 0.05 * max(known)) or 1
        bars = "".join(
            " " if value is None else _BARS[round((value - low) / span * (len(_BARS) - 1))]
            for value in metric.values[-_MOST_NIGHTS_DRAWN:]
        )
        ends = amount_text(metric.base, unit), amount_text(metric.new, unit)
        change = change_text(None if metric.base is None else metric.change, unit)
        rows.append(
            [metric.title + " *" * metric.is_primary, *ends, change, bars, _words(metric.verdict)]
        )
    return rows
