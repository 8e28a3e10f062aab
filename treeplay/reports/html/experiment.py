"""This module writes the page of `ab`, `bisect` or `tune`.

The page links to each run's page, so it must be saved in the folder that holds the runs.
"""

from collections import defaultdict
from collections.abc import Sequence

import htpy as h

from treeplay.reports.experiment_tables import (
    EXPERIMENT_THRESHOLDS_NOTE,
    SCREENING_NOTE,
    build_rows,
    candidate_rows,
    followed_metric,
    labels_text,
    launch_rows,
)
from treeplay.reports.frontier import Frontier
from treeplay.reports.html.charts import Axis, Line, Rule, chart
from treeplay.reports.html.comparison import lead_markup, point_details
from treeplay.reports.html.frontier import Marks, frontier_charts
from treeplay.reports.html.markup import badge, data_table, href, notices, section
from treeplay.reports.html.page import page
from treeplay.store.diagnostics import LAUNCH_LOG
from treeplay.store.experiment import (
    AbTest,
    Bisection,
    Candidate,
    Experiment,
    LaunchSummary,
    Tuning,
)
from treeplay.store.folder import REPORT
from treeplay.verdict.constants import CONFIDENCE

_LAUNCHES_CAPTION = (
    "Each dot is a server launch, relative to the first one that ran. Click a dot to open its run."
)


def experiment_page(experiment: Experiment) -> bytes:
    outcome: str | None
    if isinstance(experiment, AbTest):
        title = "A/B test"
        outcome = experiment.verdict
        body = [_ab_chart(experiment), _comparison_section(experiment)]
    elif isinstance(experiment, Bisection):
        title = "Bisection"
        outcome = "found" if experiment.first_bad is not None else "not_found"
        body = [_builds(experiment), _comparison_section(experiment)]
    else:
        assert isinstance(experiment, Tuning)
        title = "Tuning"
        outcome = "confirmed" if experiment.confirmed else "not_confirmed"
        body = [_frontier_chart(experiment), _candidates_table(experiment, experiment.frontier)]
        if experiment.dropped:
            dropped = _candidates_table(experiment, experiment.dropped, with_reasons=True)
            body.append(section("Dropped candidates", dropped))
    badges = [
        outcome,
        None if experiment.finished else "unfinished",
        "simulated" if experiment.simulated else None,
    ]
    top = lead_markup(experiment.lead), notices("warn", experiment.notes)
    return page(title, badges, experiment.folder, top, body, _launches_section(experiment))


def _report_link(run_path: str) -> str:
    return href(f"{run_path}/{REPORT}")


def _launch_dots(name: str, launches: Sequence[tuple[int, LaunchSummary]], colour: str) -> Line:
    """Return a dot for each launch. Each launch comes with its position on the x axis."""
    xs = [position for position, _ in launches]
    ys = [launch.change for _, launch in launches]
    links = [_report_link(launch.path) for _, launch in launches]
    return Line(name, xs, ys, "markers", colour, links=links)


def _ab_chart(test: AbTest) -> h.Node:
    lines = []
    for value, colour in {test.base: "muted", test.new: "c0"}.items():
        launches = [
            (index, launch)
            for index, launch in enumerate(test.starts)
            if launch.labels.get(test.name) == value
        ]
        lines.append(_launch_dots(value or "none", launches, colour))
    x = Axis(names=[f"launch {index + 1}" for index in range(len(test.starts))])
    title, _ = followed_metric(test)
    return chart(title, _LAUNCHES_CAPTION, lines, x, Axis("change"))


def _builds(bisection: Bisection) -> h.Node:
    headings, *rows = build_rows(bisection)
    cells = [[name, badge(result), *rest] for name, result, *rest in rows]
    table = section("Builds", data_table(headings, cells, text_columns=[1]))
    return _builds_chart(bisection) if bisection.metric else None, table


def _builds_chart(bisection: Bisection) -> h.Node:
    values = [build.value for build in bisection.builds]
    lines = []
    for result, colour in (("good", "good"), ("bad", "bad"), ("undecided", "muted")):
        with_result = [build.value for build in bisection.builds if build.standing == result]
        launches = [
            (values.index(launch.labels[bisection.name]), launch)
            for launch in bisection.starts
            if launch.labels.get(bisection.name) in with_result
        ]
        lines.append(_launch_dots(result, launches, colour))
    rules: list[Rule] = [(values.index(build), label, "warn") for build, label in _marks(bisection)]
    title, _ = followed_metric(bisection)
    return chart(title, _LAUNCHES_CAPTION, lines, Axis(names=values), Axis("change"), rules)


def _marks(bisection: Bisection) -> list[tuple[str, str]]:
    """Return the builds that the answer names, each with its label in the chart."""
    suspects = bisection.range
    if bisection.first_bad is not None:
        return [(bisection.first_bad, "first bad")]
    if len(suspects) > 1:
        return [(suspects[-1], "last suspect"), (suspects[0], "first suspect")]
    return [(build, "likely first bad") for build in suspects]


def _comparison_section(experiment: AbTest | Bisection) -> h.Node:
    point = experiment.comparison
    if not point or not (point.metrics or point.changes):
        return None
    note = notices("plain", [EXPERIMENT_THRESHOLDS_NOTE.format(limits=experiment.thresholds)])
    return section([point.name, badge(point.verdict)], point_details(point, CONFIDENCE), note)


def _frontier_chart(tuning: Tuning) -> h.Node:
    configs = defaultdict(list)
    screened = []
    for candidate in (tuning.best, *tuning.dropped):
        if candidate and candidate.figures:
            configs[labels_text(candidate.labels)].append(candidate.figures)
            screened += [candidate.figures] if candidate.is_short else []
    best = [tuning.best.figures] if tuning.best and tuning.best.figures else []
    marks = [
        Marks("best", best, "good", "star-open"),
        Marks("screening run only", screened, "muted", "square-open"),
    ]
    charts = frontier_charts(Frontier.of_configs(configs, tuning.simulated), _report_link, marks)
    return charts, notices("plain", [SCREENING_NOTE] if screened else [])


def _candidates_table(
    tuning: Tuning, candidates: Sequence[Candidate], with_reasons: bool = False
) -> h.Node:
    headings, *rows = candidate_rows(candidates, tuning.per_gpu)
    body = []
    for candidate, (name, *values) in zip(candidates, rows, strict=True):
        link = h.a(href=_report_link(candidate.runs[-1]))[name] if candidate.runs else name
        body.append([link, *values])
    reasons = [candidate.reason for candidate in candidates] if with_reasons else []
    return data_table(headings, body, notes=reasons)


def _launches_section(experiment: Experiment) -> h.Node:
    headings, *rows = launch_rows(experiment)
    body = []
    for launch, (name, *values, status) in zip(experiment.starts, rows, strict=True):
        link = h.a(href=_report_link(launch.path))[name]
        log = h.a(href=href(f"{launch.path}/{LAUNCH_LOG}"))["log"]
        body.append([link, *values, badge(status), log])
    purpose_column, status_column = 1, len(headings) - 1
    reasons = [launch.reason for launch in experiment.starts]
    table = data_table([*headings, ""], body, [purpose_column, status_column], reasons)
    return section("Server launches", table)
