"""This package writes every sentence of a verdict. `treeplay.verdict` returns only data.

`summary` writes the opening lines of `compare` and `history`, and `experiments` those of `ab` and
`bisect`. `cause` and `remarks` write the sentences on the cause and the notes, all from the parts
in `phrases`. `document` lays out the whole report, which `render` writes as text, Markdown or XML.
"""

from treeplay.reports.verdict.cause import cause_summary, cause_text
from treeplay.reports.verdict.remarks import LEFT_OUT_TOPICS, note_text, problem_text
from treeplay.reports.verdict.summary import (
    comparison_lead,
    event_text,
    history_lead,
    summary_text,
)
from treeplay.store.comparison import ComparedPoint, Comparison, History, Point, TrendPoint


def describe_report(report: Comparison | History) -> None:
    """Fill in the text fields of the report and of all its points."""
    for point in report.points:
        describe_point(point)
    report.notes = list(map(note_text, report.remarks))
    report.summary = summary_text(report)
    report.lead = history_lead(report) if isinstance(report, History) else comparison_lead(report)


def describe_point(point: Point) -> None:
    """Fill in the text fields of one point."""
    if remark := point.problem_remark:
        point.problem_code = remark.code
        point.problem = problem_text(remark)
    if isinstance(point, ComparedPoint):
        point.notes = list(map(note_text, point.remarks))
        point.left_out = [note_text(r) for r in point.remarks if r.topic in LEFT_OUT_TOPICS]
        if point.cause:
            has_changed = point.verdict in ("regressed", "improved")
            point.cause.summary = cause_summary(point.cause, has_changed)
    elif isinstance(point, TrendPoint):
        if point.latest:
            describe_point(point.latest)
        for event in point.events:
            event.summary = event_text(event, point)
            if event.attribution:
                event.attribution.summary = cause_summary(event.attribution, has_changed=True)
                event.cause = cause_text(event.attribution)
