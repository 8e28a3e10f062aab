"""The pages of a comparison and of a history: the verdict, then the evidence for each point."""

from collections.abc import Sequence

import htpy as h

from treeplay.metrics.catalogue import COMPARED, METRICS, Metric
from treeplay.reports.html.charts import Axis, Line, chart
from treeplay.reports.html.markup import amount, badge, code, columns, grid, notices, panel, section
from treeplay.reports.html.page import page
from treeplay.store.comparison import (
    Change,
    ComparedPoint,
    Comparison,
    Difference,
    History,
    Trend,
    TrendPoint,
)


def verdict_page(report: Comparison | History) -> bytes:
    if isinstance(report, History):
        title, nights = "History", report.nights
        subtitle = f"{len(nights)} nights, from {nights[0]} to {nights[-1]}"
        body = [_point(point, _trends(point, nights)) for point in report.points]
    else:
        title, subtitle = "Comparison", f"base {report.base} · new {report.new}"
        measured = [point for point in report.points if point.metrics]
        body = [columns(_sides(measured, metric) for metric in COMPARED[:3])]
        body += [_point(point, _compared(point, report)) for point in report.points]
    badges = [report.verdict, "simulated" if report.simulated else None]
    lead = h.p(".lead")[report.summary], notices("plain", report.notes)
    return page(title, badges, subtitle, lead, body)


def _point(point: ComparedPoint | TrendPoint, content: h.Node) -> h.Node:
    title = [point.name, badge(point.verdict), badge("waived" if point.waived else None)]
    return section(title, notices("bad", [point.problem]), content)


def _sides(points: list[ComparedPoint], metric: Metric) -> h.Node:
    found = [(i, m) for i, p in enumerate(points) for m in p.metrics if m.name == metric.name]
    places = [place for place, _ in found]
    base = Line("base", places, [each.base for _, each in found], colour="muted")
    new = Line("new", places, [each.new for _, each in found], colour="c0")
    aid = f"{'Lower' if metric.worse > 0 else 'Higher'} is better."
    x = Axis(names=[point.name for point in points])
    return chart(metric.title, aid, [base, new], x, Axis(metric.unit))


def _compared(point: ComparedPoint, comparison: Comparison) -> h.Node:
    def threshold(metric: Change) -> float:
        least = METRICS[metric.name].threshold
        return least(comparison.thresholds, metric.base or 0) if least else 0.0

    metrics = [(m, m.verdict, threshold(m) if m.verdict else 0.0) for m in point.metrics]
    words = {True: "moved", False: "held", None: None}
    factors = [(f, words[f.moved], 0.0) for f in point.cause.factors] if point.cause else []
    noisy = [f"{m.title} {amount(m.settle_s, 's')}" for m in point.metrics if m.settle_s]
    aid = f"Lines are intervals at {comparison.confidence:.0%} confidence."
    return [
        notices("warn", [point.cause.summary] if point.cause else []),
        _intervals("Changes", f"{aid} The grey band is the threshold.", metrics),
        noisy and h.p(".aid")[f"Runs this long would settle it: {'; '.join(noisy)}."],
        _intervals("Causes", "What moved inside the server.", factors),
        _differences("What differs", point.changes),
        notices("plain", point.notes),
    ]


def _intervals(title: str, aid: str, rows: Sequence[tuple[Change, str | None, float]]) -> h.Node:
    """Each row is a metric, a word for it, and its threshold. All share one scale."""
    ends = [end for m, _, limit in rows for end in (*(m.interval or ()), m.change or 0, limit)]
    reach = min(max([0, *map(abs, ends)]), 0.5) * 1.1 or 1  # lest a wild one flatten the others

    def place(change: float) -> str:
        return f"{min(max(0.5 + change / reach / 2, 0), 1):.1%}"

    def row(metric: Change, word: str | None, limit: float) -> list[h.Node]:
        change, ends, unit = metric.change, metric.interval or (), metric.unit
        bar = h.svg(".bar", data_word=word)[
            h.rect(".band", x=place(-limit), width=f"{min(limit / reach, 1):.1%}", height="100%"),
            h.line(".zero", x1="50%", x2="50%", y1=-6, y2=18),
            h.line(x1=place(ends[0]), x2=place(ends[1]), y1=6, y2=6) if ends else None,
            None if change is None else h.circle(cx=place(change), cy=6, r="3.5"),
        ]
        interval = " to ".join(_change(end, unit) for end in ends)
        sides = amount(metric.base, unit), amount(metric.new, unit)
        return [metric.title, badge(word), h.b[_change(change, unit)], bar, interval, *sides]

    heads = ["", "", "Change", "", "Interval", "Base", "New"]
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


def _trends(point: TrendPoint, nights: list[str]) -> h.Node:
    places = list(range(len(nights)))
    rules = [(nights.index(event.night), event.kind, "warn") for event in point.events]

    def trend(metric: Trend) -> h.Node:
        fitted = Line("trend", places, metric.levels, "lines", "muted", dashed=True)
        lines = [Line("night", places, metric.values), fitted]
        aid = f"{_change(metric.change, metric.unit)} along the fitted trend."
        axes = Axis(names=nights), Axis(metric.unit, tight=True)
        return chart([metric.title, " ", badge(metric.verdict)], aid, lines, *axes, rules)

    events = [
        notices("bad" if e.verdict == "regressed" else "plain", [f"{e.summary} {e.cause or ''}"])
        for e in point.events
    ]
    changes = {f"What changed on {event.night}": event.changes for event in point.events}
    return events, columns(map(trend, point.metrics)), [_differences(*c) for c in changes.items()]
