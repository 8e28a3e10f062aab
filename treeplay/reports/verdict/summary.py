"""This module writes the lead: the few lines that open a report of `compare` or `history`.

The first line gives the verdict and what changed at the worst point. Each later line has the form
"Label: text", which the HTML page splits at the first colon. Those lines say what was compared,
why it changed, and what else differs between the runs.
"""

import math
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from treeplay.reports.text import first_few
from treeplay.reports.verdict.cause import cause_text
from treeplay.reports.verdict.kernels import kernels_line
from treeplay.reports.verdict.overview import history_severity, lasting_events
from treeplay.reports.verdict.phrases import (
    amount_text,
    deciding_metrics,
    difference_text,
    interval_excludes_zero,
    interval_text,
    is_token_time,
    join_list,
    lowercase_first,
    magnitude_text,
    metric_change_text,
    movement_text,
)
from treeplay.reports.verdict.remarks import note_text, prior_text
from treeplay.reports.verdict.scope import scope_lines
from treeplay.store.codes import Code
from treeplay.store.comparison import (
    Change,
    ComparedDiagnostics,
    ComparedPoint,
    Comparison,
    Difference,
    History,
    JudgedMetric,
    Noise,
    Point,
    Topic,
    TrendEvent,
    TrendPoint,
    Verdict,
)
from treeplay.store.diagnostics import WarningKind
from treeplay.values import count_of

_MAX_NAMED = 3  # the most metrics, events or points that one line names
_MAX_CHANGES_CHARS = 160
_MAX_WARNING_CHARS = 90  # A warning that names a flag is never cut.
_MAX_QUOTED_WARNINGS = 2
# With SmolLM2, healthy servers differed by up to 0.08, and 4-bit weights by 0.33 or more.
_MIN_LOGPROB_GAP = 0.2
# An "unchanged" verdict gives an upper bound on the slowdown in each of these metrics.
_BOUNDED_METRICS = {
    "token_time": "decoding",
    "fixed_token_time": "decoding",
    "user_tok_s_mean": "decoding",
    "prefill_speed": "prefill",
    "e2e_mean_ms": "E2E latency",
}


def summary_text(report: Comparison | History) -> str:
    """Return the verdict in a few words, as in "Regressed: 1 of 2 points."."""
    verdicts = [point.verdict for point in report.points if not point.waived]
    summary = _verdict_title(report.verdict)
    if len(report.points) > 1:
        summary += f": {verdicts.count(report.verdict)} of {len(report.points)} points"
    if waived := len(report.points) - len(verdicts):
        summary += f" ({waived} waived)"
    return f"{summary}."


def _verdict_title(verdict: Verdict) -> str:
    return "Too noisy to tell" if verdict == "too_noisy" else verdict.capitalize()


def _first_line(
    report: Comparison | History, finding: str, point: Point | None, agreeing_count: int
) -> str:
    """Return the verdict and its finding. `agreeing_count` points have that verdict."""
    notes = []
    if point and len(report.points) > 1:
        if report.verdict != "unchanged":
            finding = f"at {point.name}, {finding}"
        notes.append(f"{agreeing_count} of {len(report.points)} points")
    if report.simulated:
        notes.append("simulated")
    if waived := sum(other.waived for other in report.points):
        notes.append(f"{waived} waived")
    in_brackets = f" ({'; '.join(notes)})" if notes else ""
    has_both_failed = point and point.problem_code == Code.BOTH_FAILED
    title = "No answer" if has_both_failed else _verdict_title(report.verdict)
    return f"{title}: {finding}{in_brackets}."


def comparison_lead(report: Comparison) -> list[str]:
    return _unfinished_lead(report) if report.pending else _lead(report, scope_lines(report))


def _lead(report: Comparison, where: list[str]) -> list[str]:
    counted = [point for point in report.points if not point.waived]
    agreeing = [point for point in counted if point.verdict == report.verdict]
    if not agreeing:
        return [_first_line(report, "every point is waived", None, 0)]
    point = max(agreeing, key=_severity)
    finding = unchanged_text(agreeing) if report.verdict == "unchanged" else finding_text(point)
    lines = [_first_line(report, finding, point, len(agreeing)), *where]

    has_moved = report.verdict in ("regressed", "improved") and point.metrics and not point.problem
    if report.side_names:
        before, after = report.side_names
        lines.append(f"Compared: {after} with {before}, with one launch of each at every point.")
    elif has_moved and point.noise:
        restart = " (the server was restarted in between)" if point.noise.is_restart else ""
        base = point.last_base
        if len(point.base) > 1:
            base = f"{len(point.base)} baselines, of which the latest is {base}"
        lines.append(f"Compared: {point.since} with {base}{restart}.")
    else:
        lines.append(f"Compared: {report.new} with {report.base}.")
    if point.cause and has_moved:
        lines.append(f"Why: {cause_text(point.cause)}")
    elif point.noise:
        lines.append(_noise_line(point.noise))
    if point.metrics or point.changes:
        lines += changes_and_diagnostics_lines(point.changes, point.evidence)
    lines += _other_problem_lines(counted, point)
    return [*lines, *bad_request_lines(counted), *_unlike_reply_lines([point, *counted])]


def _unlike_reply_lines(points: Sequence[ComparedPoint]) -> list[str]:
    """Return a line on the first point whose replies were not of the requested length, if any."""
    remarks = (r for point in points for r in point.remarks if r.topic == Topic.UNLIKE_REPLIES)
    remark = next(remarks, None)
    return [f"Unforced length: {note_text(remark)}"] if remark else []


def _unfinished_lead(report: Comparison) -> list[str]:
    """Return the lead of a grid that has points left to run. Only a regression is an answer yet."""
    finished = replace(
        report, points=[point for point in report.points if point not in report.pending]
    )
    progress = f"Unfinished: {len(finished.points)} of {len(report.points)} points have run"
    remedy = "repeat the command with --resume"
    if report.verdict == "regressed":
        return [*_lead(finished, scope_lines(report)), f"{progress}; {remedy}."]
    outcome = ", and none of them regressed" if finished.points else ""
    simulated = " (simulated)" if report.simulated else ""
    return [f"{progress}{outcome}{simulated}; {remedy}."]


def _severity(point: ComparedPoint) -> tuple[bool, bool, float]:
    """Return a sort key that is largest for the point that the lead should describe.

    A point with metrics beats a failed one, since a failure needs only its own "Also" line.
    """
    sizes = [
        abs(row.change or 0) / (row.threshold or 1)
        for row in point.metrics
        if row.is_primary and row.verdict == point.verdict
    ]
    return point.needs_rerun, bool(point.metrics), max(sizes, default=0)


def history_lead(report: History) -> list[str]:
    counted = [point for point in report.points if not point.waived]
    agreeing = [point for point in counted if point.verdict == report.verdict]
    if not agreeing:
        return [_first_line(report, "every point is waived", None, 0), _nights_line(report)]
    point = max(agreeing, key=lambda point: history_severity(point, report.verdict))
    events = lasting_events(point, report.verdict)
    if events:
        main = max(events, key=lambda event: (event.verdict == report.verdict, abs(event.change)))
        summaries = [lowercase_first(event.summary).rstrip(".") for event in events[-_MAX_NAMED:]]
        when = f"On {main.night}: " if len(events) > 1 else ""
        lines = [
            _first_line(report, join_list(summaries), point, len(agreeing)),
            f"Since: {events[0].night}. {_nights_line(report)}",
            f"Why: {when}{main.cause}",
            *changes_and_diagnostics_lines(main.changes, main.evidence),
            *_other_problem_lines(counted, None),
        ]
    else:
        finding = _finding_without_events(report, agreeing, point)
        lines = [_first_line(report, finding, point, len(agreeing)), _nights_line(report)]
        earlier = dict.fromkeys(event.summary for other in counted for event in other.events)
        if earlier:
            lines.append(f"Earlier: {' '.join(list(earlier)[-_MAX_NAMED:])}")
        if point.latest and point.latest.noise:
            lines.append(_noise_line(point.latest.noise))
        if point.latest:
            lines += kernels_and_numerics_lines(point.latest.evidence)
        lines += _other_problem_lines(counted, point)
    lines += bad_request_lines([other.latest for other in counted if other.latest])
    if any(trend.verdict == "regressed" for other in counted for trend in other.metrics):
        night = shlex.quote(events[-1].until if events else report.nights[-1])
        lines.append(f'If intended: --accept {night} --reason "..." makes that night the baseline.')
    return lines


def _nights_line(report: History) -> str:
    line = f"Nights: {len(report.nights)}, from {report.nights[0]} to {report.nights[-1]}."
    if not report.accepted:
        return line
    night, reason = report.accepted[-1].night, report.accepted[-1].reason
    if night in report.nights:
        return f"{line} The baseline is {night}, which was accepted with this reason: {reason}"
    return f"{line} The accepted night {night} is gone, so the next night is the baseline."


def _finding_without_events(
    report: History, agreeing: Sequence[TrendPoint], point: TrendPoint
) -> str:
    """Explain a verdict that no event accounts for."""
    last_night = report.nights[-1]
    latest = [other.latest for other in agreeing if other.latest]
    if report.verdict == "unchanged" and latest:
        return f"on {last_night}, {unchanged_text(latest)}"
    if point.problem:
        return point.problem
    if point.latest and point.latest.verdict == report.verdict:
        return f"on {last_night}, {finding_text(point.latest)}"
    trends = [trend for trend in point.metrics if trend.verdict == report.verdict]
    trends.sort(key=lambda trend: not trend.is_primary)
    changes = [metric_change_text(trend) for trend in trends[:_MAX_NAMED]]
    return f"{join_list(changes)} against the baseline"


def event_text(event: TrendEvent, point: TrendPoint) -> str:
    """Return a sentence that says which metric changed, by how much, and when."""
    trend = next(trend for trend in point.metrics if trend.name == event.metric)
    verb = "rose" if event.change > 0 else "fell"
    when = f"on {event.night}"
    if event.kind == "drift":
        when = f"in a slow drift from about {event.night} to {event.until}"
    return f"{trend.title} {verb} by {magnitude_text(event.change, trend.unit)} {when}."


def finding_text(point: ComparedPoint, with_remedy: bool = True) -> str:
    """Name the metrics behind a point's verdict, or else the point's problem."""
    if point.problem:
        return point.problem
    if point.verdict == "too_noisy":
        return _too_noisy_text(point, with_remedy)
    rows = deciding_metrics(point)
    # Metrics that only restate another are dropped.
    if any(row.name in ("step_time", "accept_length") for row in rows[:_MAX_NAMED]):
        rows = [row for row in rows if not is_token_time(row)]
    others = [row for row in rows[1:] if row.name not in ("user_tok_s", "tpot_p50_ms")]
    others = [row for row in others if bool(row.cell) == bool(rows[0].cell)]
    return join_list([_with_interval(rows[0]), *map(metric_change_text, others[: _MAX_NAMED - 1])])


def _too_noisy_text(point: ComparedPoint, with_remedy: bool) -> str:
    """Name the primary metrics that are inconclusive, and what would make them conclusive."""
    rows = [row for row in point.metrics if row.is_primary and row.verdict == "too_noisy"]
    if not rows:
        return "the runs are too short to give a confidence interval"
    first = min(rows, key=lambda row: (not row.is_loss, not is_token_time(row)))
    threshold = f"the threshold is {magnitude_text(first.threshold or 0, first.unit)}"
    details = f"{interval_text(first)}; {threshold}" if first.interval else threshold
    if first.is_loss:
        other_losses = [_with_interval(row) for row in rows if row.is_loss and row is not first]
        text = join_list([f"{metric_change_text(first)} ({details})", *other_losses])
    else:
        title = lowercase_first(first.title)
        text = f"no regression is seen, but the data cannot rule out a worse {title} ({details})"
    if not with_remedy:
        return text
    if not any(row.source_code and row.source_code.is_calibrated for row in point.metrics):
        return f"{text}; add --calibrate, or repeat the runs"
    return f"{text}; run longer" if first.settle_s else f"{text}; repeat the runs"


def _with_interval(row: JudgedMetric) -> str:
    change = metric_change_text(row)
    return f"{change} ({interval_text(row)})" if row.interval else change


def unchanged_text(points: Sequence[ComparedPoint]) -> str:
    """Say how large a slowdown the unchanged points can still have."""
    if slowdown := ruled_out_slowdown(points):
        return f"no {slowdown}"
    return next((point.problem for point in points if point.problem), "no metric has changed")


def ruled_out_slowdown(points: Sequence[ComparedPoint]) -> str | None:
    """Return "slowdown of more than ...", with the loosest bound of any point, or None if unknown.

    The text goes on to name any other metric that looks worse by more than its threshold.
    """
    bounds: dict[str, float] = {}
    metrics = [row for point in points for row in point.metrics]
    for name, subject in _BOUNDED_METRICS.items():
        for row in metrics:
            if row.name == name and row.is_primary and row.ruled_out is not None:
                bounds[subject] = max(bounds.get(subject, 0), row.ruled_out)
    if not bounds:
        return None
    # An upper bound must be rounded up.
    parts = [f"{math.ceil(1000 * bound) / 10:.1f}% in {name}" for name, bound in bounds.items()]
    text = f"slowdown of more than {join_list(parts, 'or')}"

    rows = [row for point in points for row in (*point.metrics, *point.cells) if not row.is_primary]
    losses = [row for row in rows if row.is_loss and row.verdict and interval_excludes_zero(row)]
    if not losses:
        return text
    losses.sort(key=lambda row: -abs(row.change or 0))
    named = [movement_text(row) for row in losses[:_MAX_NAMED]]
    return f"{text}; {join_list(named)}, which may be noise"


def _noise_line(noise: Noise) -> str:
    samples = "launches" if noise.is_restart else "runs"
    size = f"{noise.deviation:.1%} between {samples}"
    if noise.source == "repeats":
        return f"Noise: decode time varies by {size}, as measured over {noise.starts} {samples}."
    assumed = f"decode time is assumed to vary by {size} ({prior_text(noise.is_other_machine)})"
    if noise.has_one_baseline:
        return f"Noise: {assumed}; give several baselines to measure it."
    return f"Noise: {assumed}; these runs are consistent with that."


def _other_problem_lines(points: Sequence[Point], already_named: Point | None) -> list[str]:
    """Return a line on the other points that failed or were client-limited, if there are any."""
    others = [
        point
        for point in points
        if point.problem
        and point.verdict in ("regressed", "too_noisy")
        and point is not already_named
    ]
    if not others:
        return []
    parts = first_few([f"{point.name}: {point.problem}" for point in others], _MAX_NAMED)
    return [f"Also: {'; '.join(parts).rstrip('.')}."]


def bad_request_lines(points: Sequence[ComparedPoint]) -> list[str]:
    """Return a line if more requests went wrong than in the baseline, however few they are."""
    remarks = [r for point in points for r in point.remarks if r.topic == Topic.MORE_BAD_REQUESTS]
    if not remarks:
        return []
    line = f"Bad requests: {lowercase_first(note_text(remarks[0]))}"
    if len(remarks) > 1:
        line += f" Bad requests also rose at {len(remarks) - 1} of the other points."
    return [line]


def changes_and_diagnostics_lines(
    changes: list[Difference], diagnostics: ComparedDiagnostics | None
) -> list[str]:
    """Return a line on what differs in the server's setup, amid those on any diagnostics."""
    notable = [difference_text(change) for change in changes if change.notable]
    count = 1
    while count < len(notable) and len("; ".join(notable[: count + 1])) <= _MAX_CHANGES_CHARS:
        count += 1
    parts = notable[:count]
    if len(changes) > count:
        parts.append(f"{len(changes) - count} more")
    nothing = "nothing in the recorded versions, flags, labels or environment"
    lines = [*kernels_and_numerics_lines(diagnostics), f"Changed: {'; '.join(parts) or nothing}."]
    return [*lines, *diagnostics_lines(diagnostics)]


def diagnostics_lines(diagnostics: ComparedDiagnostics | None) -> list[str]:
    """Quote the first new warnings about flags, and add a line on the other diagnostics."""
    if not diagnostics:
        return []
    quoted = diagnostics.flag_warnings[:_MAX_QUOTED_WARNINGS]
    lines = [f'New warning: "{kind.text}"' for kind in quoted]
    return [*lines, *filter(None, [_diagnostics_line(diagnostics, quoted)])]


def kernels_and_numerics_lines(diagnostics: ComparedDiagnostics | None) -> list[str]:
    """Return a line if kernels were compared, and one if the logprobs have changed."""
    if not diagnostics:
        return []
    lines = [kernels_line(diagnostics.kernels)] if diagnostics.kernels else []
    if (diagnostics.logprob_gap or 0) > _MIN_LOGPROB_GAP:
        lines.append(
            "Answers: the numerics changed, as with other weights or another precision; logprobs "
            f"differ by {diagnostics.logprob_gap:.2f}."
        )
    return lines


def _diagnostics_line(diagnostics: ComparedDiagnostics, quoted: Sequence[WarningKind]) -> str:
    """Return a line on the GPUs, CUDA graphs and the server log, or "" if none is known.

    The SM clock and the CUDA graph coverage are always given, and the rest only if they changed.
    """
    rows = {row.name: row for row in diagnostics.figures}
    clock = "sm_mhz"
    slowest = rows.get("lowest_sm_mhz")
    if slowest and not _is_about_equal(slowest) and _is_about_equal(rows["sm_mhz"]):
        clock = slowest.name  # The mean over all GPUs would hide one slow GPU.
    shown = [rows[name] for name in (clock, "graph_share") if name in rows]
    for name in ("throttled_share", "joules_per_token", "memory_mhz"):
        if name in rows and not _is_about_equal(rows[name]):
            shown.append(rows[name])
    parts = [_diagnostic_text(row) for row in shown]

    if kinds := [kind for kind in diagnostics.new_warnings or () if kind not in quoted]:
        count = sum(kind.count for kind in kinds)
        warnings = count_of(count, "other new warning" if quoted else "new warning")
        several = f" ({len(kinds)} kinds), most often" if len(kinds) > 1 else ""
        text = kinds[0].text
        if len(text) > _MAX_WARNING_CHARS and kinds[0] not in diagnostics.flag_warnings:
            text = f"{text[:_MAX_WARNING_CHARS]}..."
        parts.append(f'{warnings} in the server log{several}: "{text}"')
    elif diagnostics.new_warnings == []:
        parts.append("no new kind of warning in the server log")
    return f"Diagnostics: {'; '.join(parts)}." if parts else ""


def _is_about_equal(diagnostic: Change) -> bool:
    if diagnostic.name == "graph_share" or diagnostic.unit == "MHz":
        tolerance = 0.005
    elif diagnostic.unit == "share":
        tolerance = 0.05
    else:
        tolerance = 0.03
    return abs(diagnostic.change or 0) <= tolerance


def _diagnostic_text(diagnostic: Change) -> str:
    title = lowercase_first(diagnostic.title)
    before = amount_text(diagnostic.base, diagnostic.unit)
    after = amount_text(diagnostic.new, diagnostic.unit)
    if _is_about_equal(diagnostic):
        return f"{title} unchanged at {after}"
    return f"{title} {before} -> {after}"
