"""This module writes the pages of `compare` and `history`: the verdict, and then each point."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import htpy as h

from treeplay.reports.frontier import Frontier
from treeplay.reports.html.charts import Axis, Line, chart
from treeplay.reports.html.frontier import frontier_charts, sizing_section
from treeplay.reports.html.kernels import kernel_panels
from treeplay.reports.html.markup import (
    amount,
    badge,
    code,
    columns,
    data_table,
    href,
    notices,
    panel,
    section,
)
from treeplay.reports.html.page import page
from treeplay.reports.verdict.cause import cause_text
from treeplay.reports.verdict.document import (
    event_diagnostics_lines,
    footnotes,
    in_table_order,
    marked_title,
)
from treeplay.reports.verdict.overview import (
    history_points_worst_first,
    overview_points,
    overview_rows,
)
from treeplay.reports.verdict.phrases import (
    amount_text,
    factor_source_text,
    verdict_label,
    verdict_text,
)
from treeplay.reports.verdict.summary import kernels_and_numerics_lines
from treeplay.store.comparison import (
    Acceptance,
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
from treeplay.store.folder import REPORT
from treeplay.values import count_of

_MAX_WARNING_KINDS = 20
_MAX_BAR_CHANGE = 0.5  # A larger change is clipped, so that it does not flatten the other bars.


def verdict_page(report: Comparison | History, folder: Path) -> bytes:
    """Return the page. Its links to the runs' own pages start from `folder`, where it is saved."""
    if isinstance(report, History):
        nights = report.nights
        title = "History"
        subtitle = f"{count_of(len(nights), 'night')}, from {nights[0]} to {nights[-1]}"
        body = [
            _point_section(point, _trends(point, nights, report.accepted))
            for point in history_points_worst_first(report)
        ]
    else:
        title = "Comparison"
        subtitle = f"base {report.base} · new {report.new}"
        body = _comparison_body(report, folder)
    outcome = "unfinished" if report.verdict == "too_noisy" and report.pending else report.verdict
    badges = [outcome, "simulated" if report.simulated else None]
    notes = notices("plain", [*report.notes, *footnotes(report)])
    return page(title, badges, subtitle, lead_markup(report.lead), _overview(report), body, notes)


def lead_markup(lines: Sequence[str]) -> h.Node:
    """Return the first line as a headline, and each "Label: text" line after it as a definition."""
    definitions = []
    for line in lines[1:]:
        label, _, text = line.partition(": ")
        definitions.append((h.dt[label], h.dd[text]))
    return h.p(".lead")[lines[0]], h.dl(".answer")[definitions]


def _overview(report: Comparison | History) -> h.Node:
    """Return a row for each point, which links to that point's details."""
    if len(report.points) == 1:
        return None
    headings, *rows = overview_rows(report)
    body: list[list[h.Node]] = []
    for point, (name, *values, status) in zip(overview_points(report), rows, strict=True):
        word = verdict_text(point)
        detail = h.span(".caption")[status.removeprefix(word).lstrip(":;, ")]
        label = h.span(".badge", data_word=word.replace(" ", "_"))[word]
        body.append([h.a(href=f"#{_anchor(point)}")[name], [label, " ", detail], *values])
    table = data_table([headings[0], headings[-1], *headings[1:-1]], body, text_columns=[1])
    return h.div(".overview")[table]


def _anchor(point: ComparedPoint | TrendPoint) -> str:
    return "point-" + quote(point.name, safe="", errors="replace").replace("%", "_")


def _comparison_body(report: Comparison, folder: Path) -> list[h.Node]:
    link_to = partial(_run_link, folder)
    is_one_of_many = len(report.points) > 1
    body = [
        frontier_charts(Frontier.of_comparison(report), link_to) if is_one_of_many else None,
        sizing_section([(each.base, each.new) for each in report.sizing]),
    ]
    for point in sorted(report.points, key=lambda point: point.verdict != "regressed"):
        if point in report.pending:
            continue
        links = [
            h.a(href=link)[f"{side} run"]
            for side, figures in (("base", point.base_figures), ("new", point.new_figures))
            if figures and (link := link_to(figures.run))
        ]
        details = point_details(point, report.confidence, is_one_of_many)
        body.append(_point_section(point, details, h.span(".caption.links")[links]))
    return body


def _run_link(folder: Path, run: str) -> str | None:
    report = Path(run, REPORT)
    return href(os.path.relpath(report.resolve(), folder.resolve())) if report.is_file() else None


def _point_section(
    point: ComparedPoint | TrendPoint, content: h.Node, links: h.Node = None
) -> h.Node:
    name = h.span(id=_anchor(point))[point.name]
    title = [name, badge(point.verdict), badge("waived" if point.waived else None), links]
    return section(title, notices("bad", [point.problem]), content)


def point_details(point: ComparedPoint, confidence: float, is_one_of_many: bool = False) -> h.Node:
    """Return the tables of one compared point.

    The page's lead gives the cause of only one point, so each of several points gives its own.
    """
    details = []
    if point.cause and is_one_of_many and point.verdict != "unchanged":
        details.append(notices("warn", [cause_text(point.cause)]))
    if is_one_of_many:
        details.append(notices("plain", kernels_and_numerics_lines(point.evidence)))
    caption = (
        f"Each line is a {confidence:.0%} confidence interval, and the grey band is the threshold. "
        "The verdict is unchanged only if every metric marked * is unchanged."
    )
    if point.paired_requests:
        shared = count_of(point.paired_requests, "paired request")
        caption = f"The runs share {shared}. {caption}"
    details.append(_metrics_panel("Metrics", caption, point.metrics))
    needed = [f"{row.title} {amount(row.settle_s, 's')}" for row in point.metrics if row.settle_s]
    if needed:
        text = f"Noisy metrics need runs of about this length: {'; '.join(needed)}."
        details.append(h.p(".caption")[text])
    if point.cause:
        details.append(_cause_panels(point.cause))
    caption = "Each microbenchmark is tested by itself. The time of a prefill is its whole TTFT."
    details.append(_metrics_panel("Calibration", caption, point.cells))
    if point.evidence:
        details.append(_diagnostics_panels(point.evidence))
    details.append(_differences_panel("What changed", point.changes))
    details.append(notices("plain", point.notes))
    return details


class _BarRow(NamedTuple):
    """A bar row shows one change, with its confidence interval drawn as a bar."""

    title: str
    change: Change
    label: str | None = None  # the word on its badge
    threshold: float = 0.0
    extra_cells: Sequence[str] = ()


def _metrics_panel(title: str, caption: str, metrics: list[JudgedMetric]) -> h.Node:
    rows = [
        _BarRow(marked_title(metric), metric, verdict_label(metric), metric.threshold or 0)
        for metric in in_table_order(metrics)
    ]
    return _bar_panel(title, caption, rows)


def _cause_panels(cause: Cause) -> h.Node:
    def effect_cells(effect: float | None, share: float | None, source: str) -> list[str]:
        return [
            _change_text(effect, ""),
            amount(None) if share is None else f"{share:z.0%}",
            source,
        ]

    labels = {True: "changed", False: "unchanged", None: None}
    factors = []
    for factor in cause.factors:
        cells = effect_cells(factor.effect, factor.share, factor_source_text(factor))
        factors.append(_BarRow(factor.title, factor, labels[factor.moved], extra_cells=cells))
    caption = "These factors show what changed inside the server."
    if cause.request_time is not None:
        caption += (
            f" The mean E2E latency changed by {_change_text(cause.request_time, '')}. A factor's "
            "effect on it is the direct one, without the larger batches that a slowdown causes."
        )
        cells = effect_cells(cause.unexplained, cause.unexplained_share, "")
        no_change = Change(name="", title="", unit="")
        factors.append(_BarRow("Unexplained", no_change, extra_cells=cells))
    stages = [_BarRow(stage.title, stage) for stage in cause.stages]
    return [
        _bar_panel(
            "Mean E2E latency by stage", "The stages come from the server's own timings.", stages
        ),
        _bar_panel("Causes", caption, factors, ("Effect on E2E", "Share", "Source")),
    ]


def _bar_panel(
    title: str, caption: str, rows: Sequence[_BarRow], extra_headings: Sequence[str] = ()
) -> h.Node:
    """Return a table of changes whose bars all share one scale, or None if there are no rows."""
    if not rows:
        return None
    largest = 0.0
    for row in rows:
        values = (*(row.change.interval or ()), row.change.change or 0, row.threshold)
        largest = max(largest, *map(abs, values))
    half_width = min(largest, _MAX_BAR_CHANGE) * 1.1 or 1
    if largest > half_width:
        caption += (
            f" The scale ends at ±{half_width:.0%}. A solid arrow is a change beyond that, and an "
            "open one is an interval that goes on."
        )
    headings = ["", "", "Change", "", "Interval", "Base", "New", *extra_headings]
    table = data_table(headings, [_bar_cells(row, half_width) for row in rows], text_columns=[1])
    return panel(title, caption, h.div(".aligned")[table])


def _bar_cells(row: _BarRow, half_width: float) -> list[h.Node]:
    """Return the cells of one row. Its bar reaches a change of `half_width` on either side."""
    change, interval, unit = row.change.change, row.change.interval or (), row.change.unit

    def x(value: float) -> str:
        return f"{min(max(0.5 + value / half_width / 2, 0), 1):.1%}"

    def arrow(value: float, style: str) -> h.Node:
        # A path takes no percentages, so an inner svg carries it to the end of the scale.
        back = -6 if value > 0 else 6
        return h.svg(x=x(value))[h.path(style, d=f"M{back},1.5L0,6L{back},10.5")]

    bar = None
    if change is not None:
        dot = h.circle(cx=x(change), cy=6, r="3.5")
        band_width = f"{min(row.threshold / half_width, 1):.1%}"
        bar = h.svg(".bar", data_word=row.label)[
            h.rect(".band", x=x(-row.threshold), width=band_width, height="100%"),
            h.line(".zero", x1="50%", x2="50%", y1=-6, y2=18),
            h.line(x1=x(interval[0]), x2=x(interval[1]), y1=6, y2=6) if interval else None,
            [arrow(end, ".open") for end in interval if abs(end) > half_width],
            dot if abs(change) <= half_width else arrow(change, ".solid"),
        ]
    return [
        row.title,
        badge(row.label),
        h.b[_change_text(change, unit)],
        bar,
        " to ".join(_change_text(end, unit) for end in interval),
        amount(row.change.base, unit),
        amount(row.change.new, unit),
        *row.extra_cells,
    ]


def _change_text(change: float | None, unit: str) -> str:
    if change is None:
        return amount(None)
    return f"{100 * change:+z.1f} pt" if unit == "share" else f"{change:+z.1%}"


def _diagnostics_panels(diagnostics: ComparedDiagnostics) -> h.Node:
    rows = [
        [
            row.title,
            amount_text(row.base, row.unit),
            amount_text(row.new, row.unit),
            _change_text(row.change, row.unit),
        ]
        for row in diagnostics.figures
    ]
    table = data_table(["", "Base", "New", "Change"], rows)
    panels = [kernel_panels(diagnostics.kernels)]
    if table:
        panels.append(panel("Diagnostics", "These do not affect the verdict.", table))
    if kinds := diagnostics.new_warnings:
        kinds = sorted(kinds, key=lambda kind: kind not in diagnostics.flag_warnings)
        warnings = [[amount(kind.count), code(kind.text)] for kind in kinds[:_MAX_WARNING_KINDS]]
        table = data_table(["Count", "Warning"], warnings, text_columns=[1])
        caption = f"Kinds of warning that no baseline has: {len(kinds)}."
        panels.append(panel("New warnings in the server log", caption, table))
    return panels


def _differences_panel(title: str, changes: list[Difference]) -> h.Node:
    if not changes:
        return None

    def cells(change: Difference) -> list[h.Node]:
        before = "absent" if change.how == "added" else code(change.base)
        after = "absent" if change.how == "removed" else code(change.new)
        return [code(change.key), change.kind, before, after]

    headings = ["Name", "Kind", "Before", "After"]

    def table(is_notable: bool) -> h.Node:
        rows = (cells(change) for change in changes if change.notable == is_notable)
        return data_table(headings, rows, text_columns=range(len(headings)))

    rest = sum(not change.notable for change in changes)
    summary = f"{count_of(rest, 'more flag')} that the other release lacks or leaves unset"
    fold = h.details[h.summary[summary], table(is_notable=False)] if rest else None
    return panel(title, "The likeliest to matter come first.", table(is_notable=True), fold)


def _trends(point: TrendPoint, nights: list[str], acceptances: list[Acceptance]) -> h.Node:
    """Return a point's events, a chart of each of its metrics, and what changed at each event."""
    positions = list(range(len(nights)))
    marks: dict[str, tuple[str, str]] = {}
    # The axis names the nights of the first rules, where there is no room for all.
    for event in sorted(point.events, key=lambda e: (not e.is_standing, -abs(e.change))):
        marks.setdefault(event.night, (event.kind, "warn"))
    for acceptance in acceptances:
        if acceptance.night in nights:
            marks[acceptance.night] = "accepted", "good"
    rules = [(nights.index(night), label, colour) for night, (label, colour) in marks.items()]

    def trend_chart(trend: Trend) -> h.Node:
        lines = [
            Line("nightly value", positions, trend.values),
            Line("fitted level", positions, trend.levels, "lines", "muted", dashed=True),
        ]
        title = [trend.title, " ", badge(trend.verdict)]
        caption = f"The latest level is {_change_text(trend.change, trend.unit)} from the baseline."
        if trend.base is None:
            caption = "There is no baseline to compare with."
        return chart(title, caption, lines, Axis(names=nights), Axis(trend.unit, tight=True), rules)

    trends = sorted(point.metrics, key=lambda t: (t.verdict != "regressed", not t.is_primary))
    changes_by_night = {event.night: event.changes for event in point.events}
    kernels_by_night = {e.night: e.evidence.kernels for e in point.events if e.evidence}
    if not kernels_by_night and point.latest and point.latest.evidence:
        kernels_by_night[nights[-1]] = point.latest.evidence.kernels
    return (
        [_event_notice(event) for event in point.events],
        notices("plain", [f"{a.night} was accepted: {a.reason}" for a in acceptances]),
        columns(map(trend_chart, trends)),
        [kernel_panels(phases, f" on {night}") for night, phases in kernels_by_night.items()],
        [
            _differences_panel(f"What changed on {night}", changes)
            for night, changes in changes_by_night.items()
        ],
    )


def _event_notice(event: TrendEvent) -> h.Node:
    sentences = [event.summary, event.cause, *event_diagnostics_lines(event)]
    is_loss = event.verdict == "regressed" and not event.is_accepted
    return notices("bad" if is_loss else "plain", [" ".join(filter(None, sentences))])
