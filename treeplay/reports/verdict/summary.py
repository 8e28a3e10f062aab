"""The answer in a few lines: what moved and by how much, since when, why, and what changed."""

import math
import shlex
from collections.abc import Sequence

from treeplay.reports.verdict.cause import cause_text
from treeplay.reports.verdict.remarks import note_text, prior_text
from treeplay.reports.verdict.words import (
    amount_text,
    change_text,
    difference_text,
    listed,
    lower,
    size_text,
)
from treeplay.store.comparison import (
    Change,
    ComparedEvidence,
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
)

_MOST_NAMED = 3
_CHANGES_CHARS, _WARNING_CHARS = 160, 90
_ALIKE = {"share": 0.05, "MHz": 0.005}  # figures within this count as equal
_ALIKE_OTHERWISE = 0.03
_BOUNDED = {
    "token_time": "decoding",
    "fixed_token_time": "decoding",
    "user_tok_s_mean": "decoding",
    "prefill_speed": "prefill",
    "e2e_mean_ms": "whole requests",
}
# The metrics that show a blamed factor best, where they do not share its name.
_SHOWN_BY = {
    "step_time": ("step_time", "token_time"),
    "queueing": ("ttft_mean_ms",),
    "stalls": ("stall_share", "silent_share"),
}
_TITLES = {"too_noisy": "Too noisy to tell"}


def summary_text(report: Comparison | History) -> str:
    verdicts = [point.verdict for point in report.points if not point.waived]
    summary = _TITLES.get(report.verdict, report.verdict.capitalize())
    if report.points[1:]:
        summary += f": {verdicts.count(report.verdict)} of {len(report.points)} points"
    if waived := len(report.points) - len(verdicts):
        summary += f" ({waived} waived)"
    return f"{summary}."


def comparison_lead(report: Comparison) -> list[str]:
    counted = [point for point in report.points if not point.waived]
    if not (alike := [point for point in counted if point.verdict == report.verdict]):
        return [_first_line(report, "every point is waived", None, 0)]
    point = max(alike, key=_gravity)
    words = ruled_out(alike) if report.verdict == "unchanged" else findings(point)
    lines = [_first_line(report, words, point, len(alike))]
    has_moved = report.verdict in ("regressed", "improved") and point.metrics and not point.problem
    if has_moved and point.noise:
        restart = "; the server was restarted in between" if point.noise.is_restart else ""
        lines += [f"Since: {point.since}, against {point.last_base}{restart}."]
    else:
        lines += [f"Compared: {report.base} -> {report.new}"]
    if point.cause and has_moved:
        lines += [f"Why: {cause_text(point.cause)}"]
    elif point.noise:
        lines += [f"Noise: {noise_text(point.noise)}"]
    if point.metrics or point.changes:
        lines += closing(point.changes, point.evidence)
    return [*lines, *_problem_lines(counted, point), *bad_request_lines(counted)]


def history_lead(report: History) -> list[str]:
    counted = [point for point in report.points if not point.waived]
    nights = f"Nights: {len(report.nights)}, from {report.nights[0]} to {report.nights[-1]}."
    if last := next(reversed(report.accepted), None):
        kept = f" The baseline is {last.night}, accepted: {last.reason}"
        gone = f" The accepted night {last.night} is gone, so the baseline is the next one kept."
        nights += kept if last.night in report.nights else gone
    if not (alike := [point for point in counted if point.verdict == report.verdict]):
        return [_first_line(report, "every point is waived", None, 0), nights]
    point = max(alike, key=lambda each: _history_gravity(each, report))
    if events := _standing_events(point, report):
        main = max(events, key=lambda event: (event.verdict == report.verdict, abs(event.change)))
        words = listed([lower(event.summary).rstrip(".") for event in events[-_MOST_NAMED:]])
        lines = [
            _first_line(report, words, point, len(alike)),
            f"Since: {events[0].night}. {nights}",
            f"Why: {f'On {main.night}: ' if events[1:] else ''}{main.cause}",
            *closing(main.changes, main.evidence),
        ]
        lines += _problem_lines(counted, None)
    else:
        lines = [_first_line(report, _standing(report, alike, point), point, len(alike)), nights]
        if past := [event.summary for each in counted for event in each.events]:
            lines += [f"Earlier: {' '.join(list(dict.fromkeys(past))[-_MOST_NAMED:])}"]
        if point.latest and point.latest.noise:
            lines += [f"Noise: {noise_text(point.latest.noise)}"]
        lines += _problem_lines(counted, point)
    lines += bad_request_lines([each.latest for each in counted if each.latest])
    if any(trend.verdict == "regressed" for each in counted for trend in each.metrics):
        night = shlex.quote(events[-1].until if events else report.nights[-1])
        lines += [f'If intended: --accept {night} --reason "..." makes that night the baseline.']
    return lines


def event_text(event: TrendEvent, point: TrendPoint) -> str:
    trend = next(each for each in point.metrics if each.name == event.metric)
    moved = f"{'rose' if event.change > 0 else 'fell'} by {size_text(event.change, trend.unit)}"
    drift = f"in a slow drift that began about {event.night}, up to {event.until}"
    return f"{trend.title} {moved} {drift if event.kind == 'drift' else f'on {event.night}'}."


def noise_text(noise: Noise) -> str:
    between = "launches" if noise.is_restart else "runs"
    size = f"{noise.deviation:.1%} between {between}"
    if noise.source == "repeats":
        return f"decoding varies by {size}, as the {noise.starts} here show."
    assumed = f"decoding is assumed to vary by {size} ({prior_text(noise.is_other_machine)})"
    check = "several baselines would measure it" if noise.starts == 2 else "these runs agree"
    return f"{assumed}; {check}."


def bad_request_lines(points: Sequence[ComparedPoint]) -> list[str]:
    """They are told even when they are too few for a verdict."""
    remarks = [r for point in points for r in point.remarks if r.topic == Topic.MORE_BAD_REQUESTS]
    more = f" So it is at {len(remarks) - 1} more of the points." if remarks[1:] else ""
    return [f"Bad requests: {lower(note_text(remarks[0]))}{more}"] if remarks else []


def _problem_lines(points: Sequence[Point], told: Point | None) -> list[str]:
    """Return a line for the other points that failed, or that the client spoiled."""
    others = [
        p for p in points if p.problem and p.verdict in ("regressed", "too_noisy") and p is not told
    ]
    named = [f"{point.name}: {point.problem}" for point in others[:_MOST_NAMED]]
    more = [f"{len(others) - _MOST_NAMED} more"] if others[_MOST_NAMED:] else []
    return [f"Also: {'; '.join([*named, *more]).rstrip('.')}."] if others else []


def evidence_text(evidence: ComparedEvidence) -> str:
    figures = {figure.name: figure for figure in evidence.figures}
    clock, lowest = "sm_mhz", figures.get("lowest_sm_mhz")
    if lowest and not _is_equal(lowest) and _is_equal(figures[clock]):
        clock = lowest.name  # their mean would hide it
    always = (clock, "graph_share")
    parts = [
        _figure_text(figure)
        for name in (*always, "throttled_share", "joules_per_token", "memory_mhz")
        if (figure := figures.get(name)) and (name in always or not _is_equal(figure))
    ]
    if kinds := evidence.new_warnings:
        count, text = sum(kind.count for kind in kinds), kinds[0].text
        text = text if len(text) <= _WARNING_CHARS else f"{text[:_WARNING_CHARS]}..."
        several = f" of {len(kinds)} kinds, most often" if kinds[1:] else ""
        parts.append(f'{count:,} new warning{"s" * (count > 1)} in the log{several}: "{text}"')
    elif kinds is not None:
        parts.append("no new kind of warning in the log")
    return "; ".join(parts)


def _first_line(report: Comparison | History, words: str, point: Point | None, alike: int) -> str:
    points = len(report.points)
    notes = ["simulated"] if report.simulated else []
    if points > 1 and point:
        words = words if report.verdict == "unchanged" else f"at {point.name}, {words}"
        notes.insert(0, f"{alike} of {points} points")
    if waived := sum(each.waived for each in report.points):
        notes.append(f"{waived} waived")
    title = _TITLES.get(report.verdict, report.verdict.capitalize())
    return f"{title}: {words}" + (f" ({'; '.join(notes)})." if notes else ".")


def _standing_events(point: TrendPoint, report: History) -> list[TrendEvent]:
    """Return the events behind the point's verdict: those that were neither accepted nor undone."""
    alike = {trend.name for trend in point.metrics if trend.verdict == report.verdict}
    events = [event for event in point.events if event.is_standing and event.metric in alike]
    return events if any(event.verdict == report.verdict for event in events) else []


def _history_gravity(point: TrendPoint, report: History) -> tuple[bool, bool, float]:
    sizes = [abs(event.change) for event in _standing_events(point, report)]
    return bool(sizes), point.needs_rerun, max(sizes, default=0)


def _standing(report: History, alike: Sequence[TrendPoint], point: TrendPoint) -> str:
    """Return the words for a verdict that no event accounts for."""
    latest = [each.latest for each in alike if each.latest]
    if report.verdict == "unchanged" and latest:
        return f"on {report.nights[-1]}, {ruled_out(latest)}"
    if point.problem:
        return point.problem
    if point.latest and point.latest.verdict == report.verdict:
        return f"on {report.nights[-1]}, {findings(point.latest)}"
    trends = [each for each in point.metrics if each.verdict == report.verdict]
    trends.sort(key=lambda trend: not trend.is_primary)
    moved = [f"{lower(t.title)} {change_text(t.change, t.unit)}" for t in trends[:_MOST_NAMED]]
    return f"{listed(moved)} against the baseline"


def _gravity(point: ComparedPoint) -> tuple[bool, bool, float]:
    """A point with figures comes first, since a failed one needs only a line of its own."""
    called = [each for each in point.metrics if each.verdict == point.verdict and each.is_primary]
    sizes = [abs(each.change or 0) / (each.threshold or 1) for each in called]
    return point.needs_rerun, bool(point.metrics), max(sizes, default=0)


def findings(point: ComparedPoint, with_remedy: bool = True) -> str:
    if point.problem:
        return point.problem
    if point.verdict == "too_noisy":
        return _doubt(point, with_remedy)
    rows = [row for row in (*point.metrics, *point.cells) if row.verdict == point.verdict]
    blamed = point.cause.blamed if point.cause else []
    leading = [name for factor in blamed for name in _SHOWN_BY.get(factor, (factor,))]
    rows.sort(
        key=lambda row: (
            (*leading, row.name).index(row.name) + (not row.is_primary and row.name not in leading)
        )
    )
    if {"step_time", "accept_length"} & {row.name for row in rows[:_MOST_NAMED]}:
        rows = [row for row in rows if not row.name.endswith("token_time")]  # they say the same
    others = [row for row in rows[1:] if row.name not in ("user_tok_s", "tpot_p50_ms")]
    return listed([_with_interval(rows[0]), *map(_finding, others[: _MOST_NAMED - 1])])


def _doubt(point: ComparedPoint, with_remedy: bool) -> str:
    rows = [row for row in point.metrics if row.is_primary and row.verdict == "too_noisy"]
    if not rows:
        return "the runs are too short to give any interval"
    row = min(rows, key=lambda each: (not each.is_loss, "token_time" not in each.name))
    words = f"{_with_interval(row)}, where {size_text(row.threshold or 0, row.unit)} would count"
    if others := [each for each in rows if each.is_loss and each is not row]:
        words += f", and {listed(list(map(_with_interval, others)))}"
    if not any(each.source_code and each.source_code.is_calibrated for each in point.metrics):
        remedy = "add --calibrate, or repeat the runs"
    else:
        remedy = "run longer" if row.settle_s else "repeat the runs"
    return f"{words}; {remedy}" if with_remedy else words


def _finding(row: JudgedMetric) -> str:
    return f"{lower(row.title)} {change_text(row.change, row.unit)}"


def _with_interval(row: JudgedMetric) -> str:
    ends = " to ".join(change_text(end, row.unit) for end in row.interval or ())
    return f"{_finding(row)} ({ends})" if ends else _finding(row)


def ruled_out(points: Sequence[ComparedPoint]) -> str:
    """Return the loosest bound among the points, and any other metric that may be past it."""
    bounds: dict[str, float] = {}
    for name, words in _BOUNDED.items():
        for row in (row for point in points for row in point.metrics if row.name == name):
            if row.is_primary and row.ruled_out is not None:
                bounds[words] = max(bounds.get(words, 0), row.ruled_out)
    if not bounds:
        return next((point.problem for point in points if point.problem), "nothing has moved")
    # Rounded up, as it is a promise.
    parts = [f"{math.ceil(1000 * bound) / 10:.1f}% in {words}" for words, bound in bounds.items()]
    promise = f"nothing slower by more than {listed(parts).replace(' and ', ' or ')}"
    rows = [row for point in points for row in (*point.metrics, *point.cells) if not row.is_primary]
    doubts = [
        row for row in rows if row.is_loss and row.verdict and math.prod(row.interval or [0]) > 0
    ]
    doubts.sort(key=lambda row: -abs(row.change or 0))
    unsure = listed(list(map(_finding, doubts[:_MOST_NAMED])))
    return f"{promise}; {unsure} may be noise" if doubts else promise


def closing(changes: list[Difference], evidence: ComparedEvidence | None) -> list[str]:
    notable = [difference_text(change) for change in changes if change.notable]
    count = 1
    while count < len(notable) and len("; ".join(notable[: count + 1])) <= _CHANGES_CHARS:
        count += 1
    more = [f"{len(changes) - count} more"] if changes[count:] else []
    words = "; ".join([*notable[:count], *more]) or "no recorded version, flag, label or variable"
    seen = evidence_text(evidence) if evidence else ""
    return [f"Changed: {words}.", *([f"Evidence: {seen}."] if seen else [])]


def _is_equal(figure: Change) -> bool:
    least = 0.005 if figure.name == "graph_share" else _ALIKE.get(figure.unit, _ALIKE_OTHERWISE)
    return abs(figure.change or 0) <= least


def _figure_text(figure: Change) -> str:
    before, after = (amount_text(value, figure.unit) for value in (figure.base, figure.new))
    values = f"equal at {after}" if _is_equal(figure) else f"{before} -> {after}"
    return f"{lower(figure.title)} {values}"
