"""This module lays out the full report of `compare` or `history` as a sequence of blocks.

The blocks are independent of any format. `render` writes them as text, Markdown or JUnit XML.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from treeplay.reports.blocks import Block
from treeplay.reports.sizing import sizing_rows, slo_sentence
from treeplay.reports.text import Rows
from treeplay.reports.verdict.cause import cause_text
from treeplay.reports.verdict.kernels import kernels_table
from treeplay.reports.verdict.overview import overview_points, overview_rows
from treeplay.reports.verdict.phrases import (
    amount_text,
    change_text,
    difference_text,
    factor_source_text,
    interval_text,
    is_token_time,
    join_list,
    source_text,
    verdict_label,
    verdict_text,
)
from treeplay.reports.verdict.summary import diagnostics_lines, kernels_and_numerics_lines
from treeplay.store.comparison import (
    Cause,
    Change,
    ComparedDiagnostics,
    ComparedPoint,
    Comparison,
    Difference,
    History,
    JudgedMetric,
    Trend,
    TrendEvent,
    TrendPoint,
)
from treeplay.values import count_of

_MAX_WARNING_KINDS = 10
_MAX_KERNELS = 8
_MAX_CHANGES_LISTED = 25
_MAX_SPARKLINE_NIGHTS = 40
_SPARKLINE_BARS = "▁▂▃▄▅▆▇█"
_CHANGE_HEADINGS = ("base", "new", "change", "95% interval")

THRESHOLDS_NOTE = (
    "The thresholds are {limits.step:.1%} for decode time per token (twice that for a single "
    "microbenchmark), {limits.prefill:.1%} for prefill speed, {limits.throughput:.1%} for tok/s, "
    "and {limits.latency:.1%} for latencies. TTFT, E2E and front end time must also change by "
    "{limits.latency_ms:g} ms, so a short one can be unchanged despite a wide interval. A change "
    "counts only if it is past its threshold and significant at 1% after Holm correction, which is "
    "stricter than its 95% interval. Decode step time and acceptance length are judged through "
    "decode time per token."
)
_PRIMARY_NOTE = (
    "The verdict is unchanged only if every primary metric, marked *, is unchanged. A bad request "
    "is one that failed, stalled or was shorter than requested."
)
_PAIRED_NOTE = (
    "Latencies and prefix hit rates cover only the requests that all runs measured, so they differ "
    "from those in each run's own report."
)


def answer_blocks(report: Comparison | History) -> Iterator[Block]:
    """Yield what fits a pull request: the lead, a row for each point, and the sizing."""
    yield "title", report.lead[0]
    yield "lead", report.lead[1:]
    yield "overview", overview_rows(report)
    if isinstance(report, Comparison) and report.sizing:
        sides = [(each.base, each.new) for each in report.sizing]
        yield "table", sizing_rows(sides)
        yield "text", slo_sentence(sizing.slo for pair in sides for sizing in pair if sizing)


def details_by_point(report: Comparison | History) -> Iterator[tuple[str, list[Block]]]:
    """Yield the heading and the details of each point, with the regressed ones first."""
    points = overview_points(report)
    listed_changes: list[list[Difference]] = []
    for point in sorted(points, key=lambda point: point.verdict != "regressed"):
        blocks = point_blocks(point, listed_changes, is_led=len(points) == 1)
        yield f"{point.name}: {point_status(point)}", list(blocks)


def footnotes(report: Comparison | History) -> list[str]:
    """Return the notes that explain how to read the tables."""
    notes = []
    if report.thresholds:
        notes.append(f"{THRESHOLDS_NOTE.format(limits=report.thresholds)} {_PRIMARY_NOTE}")
    points = [p.latest for p in report.points] if isinstance(report, History) else report.points
    if any(point and point.paired_requests for point in points):
        notes.append(_PAIRED_NOTE)
    return notes


def point_status(point: ComparedPoint | TrendPoint) -> str:
    """Return the point's verdict, followed by its problem and by whether it is waived."""
    status = verdict_text(point)
    if point.problem:
        status += f" ({point.problem})"
    if point.waived:
        status += ", waived"
    return status


def point_blocks(
    point: ComparedPoint | TrendPoint, listed_changes: list[list[Difference]], is_led: bool = False
) -> Iterator[Block]:
    """Yield the tables and the notes of one point.

    The points of a sweep mostly share their changes, so `listed_changes` collects the lists that
    were already shown. `is_led` is true if the report's lead has given this point's cause.
    """
    if isinstance(point, TrendPoint):
        yield from _trend_blocks(point)
        return
    cause = point.cause
    has_changed = point.verdict in ("regressed", "improved")
    has_moved_factor = bool(cause and any(factor.moved for factor in cause.factors))
    may_have_changed = point.verdict == "too_noisy" and has_moved_factor
    if cause and may_have_changed:
        yield "text", cause.summary
    elif cause and has_changed and (point.waived or not is_led):
        yield "text", f"Cause: {cause_text(cause)}"
    if not is_led:
        for line in kernels_and_numerics_lines(point.evidence):
            yield "text", line
    if point.metrics:
        paired = point.paired_requests
        heading = f"Metric ({count_of(paired, 'paired request')})" if paired else "Metric"
        yield "table", _metric_rows(heading, point.metrics)
    if cause and (has_changed or may_have_changed):
        if cause.stages:
            headings = ["Mean E2E latency by stage", *_CHANGE_HEADINGS]
            yield "table", [headings, *map(_change_cells, cause.stages)]
        yield "table", _factor_rows(cause)
    if point.cells:
        yield "table", _metric_rows("Calibration", point.cells)
    if point.evidence:
        yield from _diagnostics_blocks(point.evidence)
    if point.changes in listed_changes:
        yield "text", "The changes are the same as above."
    elif point.changes:
        yield from _difference_blocks(point.changes, "between the runs")
        listed_changes.append(point.changes)
    for note in point.notes:
        yield "text", note


def _trend_blocks(point: TrendPoint) -> Iterator[Block]:
    if point.metrics:
        yield "table", _trend_rows(point.metrics)
    for event in point.events:
        accepted = "This change was accepted." if event.is_accepted else ""
        yield "text", " ".join(filter(None, [event.summary, event.cause, accepted]))
        if event.kind == "shift":
            when = f"on {event.night}"
        else:
            when = f"between {event.night} and {event.until}"
        yield from _difference_blocks(event.changes, when)
        for line in event_diagnostics_lines(event):
            yield "text", line


def event_diagnostics_lines(event: TrendEvent) -> list[str]:
    return [*kernels_and_numerics_lines(event.evidence), *diagnostics_lines(event.evidence)]


def marked_title(metric: JudgedMetric | Trend) -> str:
    """Return the metric's title, with an asterisk if it is a primary metric."""
    title = metric.title
    # Decode time per token has a row for each way of measuring it, so each row names its source.
    if isinstance(metric, JudgedMetric) and metric.source_code and is_token_time(metric):
        source = source_text(metric.source_code)
        if metric.name == "fixed_token_time":
            source = "calibration, standard sizes"
        title = f"Decode time per token ({source})"
    return f"{title} *" if metric.is_primary else title


def in_table_order(metrics: Sequence[JudgedMetric]) -> list[JudgedMetric]:
    """Put the rows of decode time per token first, and then the other primary metrics."""
    return sorted(metrics, key=lambda metric: (not is_token_time(metric), not metric.is_primary))


def _metric_rows(heading: str, metrics: Sequence[JudgedMetric]) -> Rows:
    rows = [[heading, *_CHANGE_HEADINGS, "verdict"]]
    for metric in in_table_order(metrics):
        rows.append([marked_title(metric), *_change_cells(metric)[1:], _verdict_cell(metric)])
    return rows


def _factor_rows(cause: Cause) -> Rows:
    """Return the table of factors. Their effects are shown if the mean request time is known."""
    has_effects = cause.request_time is not None

    def effect_cells(effect: float | None, share: float | None) -> list[str]:
        if not has_effects:
            return []
        return [change_text(effect, ""), "-" if share is None else f"{share:z.0%}"]

    effect_headings = ["effect on E2E", "share"] if has_effects else []
    rows = [["Factor", *_CHANGE_HEADINGS, *effect_headings, "source"]]
    for factor in cause.factors:
        effect = effect_cells(factor.effect, factor.share)
        rows.append([*_change_cells(factor), *effect, factor_source_text(factor)])
    if has_effects:
        blanks = [""] * len(_CHANGE_HEADINGS)
        unexplained = effect_cells(cause.unexplained, cause.unexplained_share)
        total = effect_cells(cause.request_time, None if cause.unexplained_share is None else 1.0)
        rows.append(["Unexplained", *blanks, *unexplained, ""])
        rows.append(["Total", *blanks, *total, ""])
    return rows


def _diagnostics_blocks(diagnostics: ComparedDiagnostics) -> Iterator[Block]:
    for phase in diagnostics.kernels:
        if phase.is_same_load and (changed := [kernel for kernel in phase.kernels if kernel.how]):
            yield "table", kernels_table(phase, changed[:_MAX_KERNELS])
    if len(diagnostics.figures) > 1:
        rows = [_change_cells(row)[:-1] for row in diagnostics.figures]  # They have no interval.
        yield "table", [["Diagnostics", "base", "new", "change"], *rows]
    if kinds := diagnostics.new_warnings:
        kinds = sorted(kinds, key=lambda kind: kind not in diagnostics.flag_warnings)
        lines = [f"{kind.count:,} x {kind.text}" for kind in kinds[:_MAX_WARNING_KINDS]]
        if len(kinds) > _MAX_WARNING_KINDS:
            lines.append(f"{len(kinds) - _MAX_WARNING_KINDS} more kinds (all are in --json)")
        yield "text", "New warnings in the server log:"
        yield "list", lines


def _difference_blocks(changes: list[Difference], when: str) -> Iterator[Block]:
    """List the changed versions, flags, labels and variables. The notable ones come first."""
    if not changes:
        yield "text", f"No recorded version, flag, label or environment variable changed {when}."
        return
    notable = [change for change in changes if change.notable][:_MAX_CHANGES_LISTED]
    lines = list(map(difference_text, notable))
    if rest := Counter(change.how for change in changes if change not in notable):
        counts = join_list([f"{count} {how}" for how, count in rest.items()])
        lines.append(f"{rest.total()} more ({counts}), which the page and --json list")
    yield "text", f"Changed {when}:"
    yield "list", lines


def _change_cells(row: Change) -> list[str]:
    """Return the row's title, followed by its cells under `_CHANGE_HEADINGS`."""
    base, new = amount_text(row.base, row.unit), amount_text(row.new, row.unit)
    return [row.title, base, new, change_text(row.change, row.unit), interval_text(row)]


def _verdict_cell(metric: JudgedMetric) -> str:
    """Return the metric's verdict, with the run length that it needs if it is too noisy."""
    if metric.verdict != "too_noisy":
        return verdict_label(metric) or ""
    seconds = metric.settle_s
    if not seconds:
        return "too noisy"
    if seconds > 86_400:
        length = "over a day"
    elif seconds > 7200:
        length = f"{math.ceil(seconds / 3600)} h"
    elif seconds > 120:
        length = f"{math.ceil(seconds / 60)} min"
    else:
        length = f"{seconds} s"
    return f"too noisy; needs runs of {length}"


def _trend_rows(trends: list[Trend]) -> Rows:
    rows = [["Metric", "baseline", "latest", "change", "trend", "verdict"]]
    for trend in sorted(trends, key=lambda trend: not trend.is_primary):
        rows.append(
            [
                marked_title(trend),
                amount_text(trend.base, trend.unit),
                amount_text(trend.new, trend.unit),
                change_text(None if trend.base is None else trend.change, trend.unit),
                _sparkline(trend.values),
                "too noisy to tell" if trend.verdict == "too_noisy" else trend.verdict or "",
            ]
        )
    return rows


def _sparkline(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None]
    low, high = min(known), max(known)
    # The bars span at least 5%, so that a steady series looks steady.
    span = max(high - low, 0.05 * high) or 1
    top_bar = len(_SPARKLINE_BARS) - 1
    return "".join(
        " " if value is None else _SPARKLINE_BARS[round((value - low) / span * top_bar)]
        for value in values[-_MAX_SPARKLINE_NIGHTS:]
    )
