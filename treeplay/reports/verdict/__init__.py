"""Every sentence of a verdict. The `verdict` package gives only figures and remarks."""

from treeplay.reports.verdict.cause import cause_summary, cause_text
from treeplay.reports.verdict.lead import comparison_lead, event_text, history_lead, summary_text
from treeplay.reports.verdict.remarks import LEFT_OUT, note_text, problem_text
from treeplay.store.comparison import ComparedPoint, Comparison, History, Point, TrendPoint


def put_into_words(report: Comparison | History) -> None:
    """Fill in the report's texts."""
    for point in report.points:
        describe_point(point)
    report.notes = list(map(note_text, report.remarks))
    report.summary = summary_text(report)
    report.lead = history_lead(report) if isinstance(report, History) else comparison_lead(report)


def describe_point(point: Point) -> None:
    if remark := point.problem_remark:
        point.problem_code, point.problem = remark.code, problem_text(remark)
    if isinstance(point, ComparedPoint):
        point.notes = list(map(note_text, point.remarks))
        point.left_out = [note_text(each) for each in point.remarks if each.topic in LEFT_OUT]
        if point.cause:
            has_moved = point.verdict in ("regressed", "improved")
            point.cause.summary = cause_summary(point.cause, has_moved)
    elif isinstance(point, TrendPoint):
        if point.latest:
            describe_point(point.latest)
        for event in point.events:
            event.summary = event_text(event, point)
            if event.attribution:
                event.attribution.summary = cause_summary(event.attribution, has_moved=True)
                event.cause = cause_text(event.attribution)
