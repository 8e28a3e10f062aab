"""The pages of a comparison and of a history: the verdict, then the evidence for each point."""

from collections.abc import Sequence
from typing import NamedTuple

import htpy as h

from treeplay.reports.html.charts import Axis, Line, chart
from treeplay.reports.html.markup import amount, badge, code, columns, grid, notices, panel, section
from treeplay.reports.html.page import page
from treeplay.reports.verdict.cause import cause_text
from treeplay.reports.verdict.lead import evidence_text
from treeplay.reports.verdict.outline import footnotes
from treeplay.reports.verdict.words import amount_text
from treeplay.store.comparison import (
    Acceptance,
    Cause,
    Change,
    ComparedEvidence,
    ComparedPoint,
    Comparison,
    Difference,
    History,
    JudgedMetric,
    Trend,
    TrendEvent,
    TrendPoint,
)

_OF_ALL_POINTS = ("output_tok_s", "user_tok_s", "token_time")
_MOST_WARNINGS = 20


def verdict_page(report: Comparison | History) -> bytes:
    if isinstance(report, History):
        title, nights = "History", report.nights
        subtitle = f"{len(nights)} nights, from {nights[0]} to {nights[-1]}"
        body = [_point(point, _trends(point, nights, report.accepted)) for point in report.points]
    else:
        title, subtitle = "Comparison", f"base {report.base} · new {report.new}"
        measured = [point for point in report.points if point.metrics]
        worst_first = sorted(report.points, key=lambda point: point.verdict != "regressed")
        has_others = len(report.points) > 1
        body = [_point(each, compared(each, report.confidence, has_others)) for each in worst_first]
        if len(measured) > 1:
            body.insert(0, columns(_sides(measured, name) for name in _OF_ALL_POINTS))
    badges = [report.verdict, "simulated" if report.simulated else None]
    small_print = notices("plain", [*report.notes, *footnotes(report)])
    return page(title, badges, subtitle, lead_of(report.lead), body, small_print)


def lead_of(lines: Sequence[str]) -> h.Node:
    parts = (line.partition(": ") for line in lines[1:])
    return h.p(".lead")[lines[0]], h.dl(".answer")[[(h.dt[a], h.dd[b]) for a, _, b in parts]]


def _point(point: ComparedPoint | TrendPoint, content: h.Node) -> h.Node:
    title = [point.name, badge(point.verdict), badge("waived" if point.waived else None)]
    return section(title, notices("bad", [point.problem]), content)


def _sides(points: list[ComparedPoint], name: str) -> h.Node:
    found = [(i, m) for i, p in enumerate(points) for m in p.metrics if m.name == name]
    if not (places := [place for place, _ in found]):
        return None
    base = Line("base", places, [each.base for _, each in found], colour="muted")
    new = Line("new", places, [each.new for _, each in found], colour="c0")
    metric = found[0][1]
    aid = f"{'Lower' if metric.worse > 0 else 'Higher'} is better."
    x = Axis(names=[point.name for point in points])
    return chart(metric.title, aid, [base, new], x, Axis(metric.unit))


def compared(point: ComparedPoint, confidence: float, has_others: bool = False) -> h.Node:
    noisy = [f"{m.title} {amount(m.settle_s, 's')}" for m in point.metrics if m.settle_s]
    aid = f"Of {point.paired_requests:,} paired requests. " if point.paired_requests else ""
    aid += f"Lines are intervals at {confidence:.0%} confidence, and the grey band is "
    aid += "the threshold. Those marked * decide whether the point is unchanged."
    is_one_of_many = has_others and point.verdict != "unchanged"
    return [
        notices("warn", [cause_text(point.cause)] if point.cause and is_one_of_many else []),
        _judged("Changes", aid, point.metrics),
        noisy and h.p(".aid")[f"Runs this long would settle it: {'; '.join(noisy)}."],
        _causes(point.cause) if point.cause else None,
        _judged("Calibration", "Each cell by itself. A prefill is its whole TTFT.", point.cells),
        _evidence(point.evidence),
        _differences("What differs", point.changes),
        notices("plain", point.notes),
    ]


def _judged(title: str, aid: str, metrics: list[JudgedMetric]) -> h.Node:
    ordered = sorted(metrics, key=lambda metric: not metric.is_primary)
    rows = [_BarRow(m, m.verdict, m.threshold or 0, " *" * m.is_primary) for m in ordered]
    return _intervals(title, aid, rows)


def _causes(cause: Cause) -> h.Node:
    def share(part: float | None) -> str:
        return amount(None) if part is None else f"{part:z.0%}"

    words = {True: "moved", False: "unchanged", None: None}
    rows = [
        _BarRow(
            f, words[f.moved], more=(_change(f.effect, ""), share(f.share), f.source or "no data")
        )
        for f in cause.factors
    ]
    aid = "What moved inside the server."
    if cause.request_time is not None:
        aid += f" The mean request's time changed by {_change(cause.request_time, '')}."
        aid += " A factor's part is its direct effect, without the larger batches that follow."
        rest = _change(cause.unexplained, ""), share(cause.unexplained_share), ""
        rows.append(_BarRow(Change(name="", title="Unexplained", unit=""), None, more=rest))
    stages = [_BarRow(stage, None) for stage in cause.stages]
    return [
        _intervals("A request's time", "The mean request, by the server's own timings.", stages),
        _intervals("Causes", aid, rows, ("Request time", "Share", "From")),
    ]


def _evidence(evidence: ComparedEvidence | None) -> h.Node:
    if not evidence:
        return None
    figures = [
        [
            f.title,
            amount_text(f.base, f.unit),
            amount_text(f.new, f.unit),
            _change(f.change, f.unit),
        ]
        for f in evidence.figures
    ]
    kinds = [[amount(kind.count), code(kind.text)] for kind in evidence.new_warnings or ()]
    warnings = grid(["Count", "Warning"], kinds[:_MOST_WARNINGS], words=[1])
    return [
        panel("Evidence", "Shown, and not judged.", grid(["", "Base", "New", "Change"], figures)),
        warnings and panel("New in the server's log", f"{len(kinds)} in no baseline.", warnings),
    ]


class _BarRow(NamedTuple):
    metric: Change
    word: str | None
    threshold: float = 0.0
    mark: str = ""
    more: Sequence[str] = ()


def _intervals(title: str, aid: str, rows: Sequence[_BarRow], more: Sequence[str] = ()) -> h.Node:
    """All rows share one scale."""
    ends = [end for m, _, limit, *_ in rows for end in (*(m.interval or ()), m.change or 0, limit)]
    reach = min(max([0, *map(abs, ends)]), 0.5) * 1.1 or 1  # lest a wild one flatten the others

    def place(change: float) -> str:
        return f"{min(max(0.5 + change / reach / 2, 0), 1):.1%}"

    def row(
        metric: Change, word: str | None, limit: float, mark: str, more: Sequence[str]
    ) -> list[h.Node]:
        change, ends, unit = metric.change, metric.interval or (), metric.unit
        bar = h.svg(".bar", data_word=word)[
            h.rect(".band", x=place(-limit), width=f"{min(limit / reach, 1):.1%}", height="100%"),
            h.line(".zero", x1="50%", x2="50%", y1=-6, y2=18),
            h.line(x1=place(ends[0]), x2=place(ends[1]), y1=6, y2=6) if ends else None,
            None if change is None else h.circle(cx=place(change), cy=6, r="3.5"),
        ]
        interval = " to ".join(_change(end, unit) for end in ends)
        sides = amount(metric.base, unit), amount(metric.new, unit)
        figures = h.b[_change(change, unit)], bar if change is not None else "", interval, *sides
        return [metric.title + mark, badge(word), *figures, *more]

    heads = ["", "", "Change", "", "Interval", "Base", "New", *more]
    table = grid(heads, [row(*each) for each in rows], words=[1])
    return table and panel(title, aid, h.div(".aligned")[table])


def _change(change: float | None, unit: str) -> str:
    if change is None:
        return amount(None)
    return f"{100 * change:+z.1f} pt" if unit == "share" else f"{change:+z.1%}"


def _differences(title: str, changes: list[Difference]) -> h.Node:
    def row(change: Difference) -> list[h.Node]:
        name = h.b[code(change.key)] if change.notable else code(change.key)
        before = "absent" if change.how == "added" else code(change.base)
        after = "absent" if change.how == "removed" else code(change.new)
        return [name, change.kind, before, after]

    table = grid(["Name", "Kind", "Before", "After"], map(row, changes), words=range(4))
    return table and panel(title, "Notable ones are in bold.", table)


def _trends(point: TrendPoint, nights: list[str], accepted: list[Acceptance]) -> h.Node:
    places = list(range(len(nights)))
    marks: dict[str, tuple[str, str]] = {
        event.night: (event.kind, "warn") for event in point.events
    }
    marks |= {each.night: ("accepted", "good") for each in accepted if each.night in nights}
    rules = [(nights.index(night), *mark) for night, mark in marks.items()]

    def trend(metric: Trend) -> h.Node:
        fitted = Line("trend", places, metric.levels, "lines", "muted", dashed=True)
        lines = [Line("night", places, metric.values), fitted]
        aid = f"{_change(metric.change, metric.unit)} against the baseline."
        axes = Axis(names=nights), Axis(metric.unit, tight=True)
        return chart([metric.title, " ", badge(metric.verdict)], aid, lines, *axes, rules)

    def told(event: TrendEvent) -> h.Node:
        seen = evidence_text(event.evidence) if event.evidence else ""
        words = " ".join(filter(None, [event.summary, event.cause, seen and f"Evidence: {seen}."]))
        is_loss = event.verdict == "regressed" and not event.is_accepted
        return notices("bad" if is_loss else "plain", [words])

    events = list(map(told, point.events))
    changes = {f"What changed on {event.night}": event.changes for event in point.events}
    return (
        events,
        notices("plain", [f"{each.night} was accepted: {each.reason}" for each in accepted]),
        columns(map(trend, sorted(point.metrics, key=lambda each: not each.is_primary))),
        [_differences(*c) for c in changes.items()],
    )
