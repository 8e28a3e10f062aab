"""This module writes the page of a sweep, a ramp, a search or any other folder of runs.

The page links to each run's page, so it must be saved in the folder that holds the runs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path

import htpy as h

from treeplay.metrics.catalogue import METRICS, RunMetric
from treeplay.metrics.run import Run
from treeplay.metrics.sweep import Knee, Sweep
from treeplay.reports.frontier import Frontier
from treeplay.reports.html.charts import Axis, Line, Rule, chart, palette_colour
from treeplay.reports.html.frontier import frontier_charts, sizing_section
from treeplay.reports.html.markup import amount, badge, columns, data_table, href, notices, section
from treeplay.reports.html.page import page
from treeplay.reports.slo import still_waiting_lines, sweep_miss_lines
from treeplay.reports.text import load_text
from treeplay.store.folder import REPORT
from treeplay.store.result import Result

# Each of these metrics is charted against the load, with this caption.
_LOAD_CHARTS = {
    "output_tok_s": "If this levels off, the server is saturated.",
    "ttft_p90_ms": "A sharp rise means that requests are queueing.",
    "prefix_hit": "A fall means that the sessions no longer fit in the prefix cache.",
}
_SHOWN_UNITS = ("share", "ms", "cost")


def sweep_page(sweep: Sweep) -> bytes:
    invalid = [run for run in sweep.runs if not run.valid]
    caption = f"{len(sweep.runs) - len(invalid)} of {len(sweep.runs)} points are valid and drawn."
    lead = sweep.comparison.lead if sweep.comparison else []
    links = {str(run.path): _report_link(sweep, run) for run in sweep.runs}
    body = [
        notices("bad", [f"{_point_name(run)}: {run.reason or run.status}" for run in invalid]),
        h.p(".lead")[sweep.finding.text] if sweep.finding else None,
        h.p(".lead")[h.a(href=href("comparison.html"))[lead[0]]] if lead else None,
        notices("warn", sweep.warnings),
        frontier_charts(Frontier.of_sweep(sweep), links.get),
        sizing_section([[sizing] for sizing in sweep.sizing]),
        section("Metrics by load", columns(_load_chart(sweep, name) for name in _LOAD_CHARTS)),
        section(
            ["Points", h.span(".caption")[caption]],
            _points_table(sweep),
            notices("plain", [*sweep_miss_lines(sweep), *still_waiting_lines(sweep)]),
            _run_warnings(sweep.runs),
        ),
    ]
    simulated = "simulated" if any(run.result.simulated for run in sweep.runs) else None
    subtitle = _subtitle([run.result for run in sweep.runs if run.reached_server])
    return page("Sweep", ["valid" if sweep.valid else "invalid", simulated], subtitle, body)


def _subtitle(results: list[Result]) -> str:
    """List the points' models, servers, traces and dates, and the labels that all points share."""
    labels = [{f"{key}={value}" for key, value in r.labels.items()} for r in results]
    fields: list[Iterable[str | None]] = [
        (r.model_name for r in results),
        (r.server.kind_and_version for r in results),
        (Path(r.settings.trace).name if r.settings.trace else r.settings.workload for r in results),
        (datetime.fromtimestamp(r.window.start_unix, UTC).date().isoformat() for r in results),
        set.intersection(*labels) if labels else (),
    ]
    parts = [", ".join(sorted({value for value in values if value})) for values in fields]
    return " · ".join(filter(None, parts))


def _load_text(run: Run) -> str:
    return load_text(run.result.settings.conc, run.result.settings.rate) or run.path.name


def _point_name(run: Run) -> str:
    return f"{run.config}, {_load_text(run)}" if run.config else _load_text(run)


def _report_link(sweep: Sweep, run: Run) -> str | None:
    has_report = run.reached_server and not run.path.is_file()
    return href(f"{sweep.name_of(run)}/{REPORT}") if has_report else None


def _lines(sweep: Sweep, x: Callable[[Result], float | None], y: RunMetric) -> list[Line]:
    """Return one line for each configuration, through its valid runs."""
    lines = []
    for index, config in enumerate(dict.fromkeys(run.config for run in sweep.runs)):
        runs = [run for run in sweep.runs if run.valid and run.config == config]
        xs, ys = [x(run.result) for run in runs], [y.of(run.result) for run in runs]
        links = [_report_link(sweep, run) for run in runs]
        lines.append(Line(config or y.title, xs, ys, colour=palette_colour(index), links=links))
    return lines


def _load_chart(sweep: Sweep, name: str) -> h.Node:
    metric = METRICS[name]
    settings = [run.result.settings for run in sweep.runs]
    varies_conc = len({s.rate for s in settings}) == 1 and all(s.conc for s in settings)

    def load(result: Result) -> float | None:
        return result.settings.conc if varies_conc else result.settings.rate

    lines = _lines(sweep, load, metric)
    x = Axis("concurrent sessions" if varies_conc else "sessions/s")
    y = Axis(metric.unit, log=metric.unit == "ms")
    rules: list[Rule] = []
    if isinstance(sweep.finding, Knee) and sweep.finding.load:
        rules.append((sweep.finding.load, "knee", "warn"))
    return chart(metric.title, _LOAD_CHARTS[name], lines, x, y, rules)


def _points_table(sweep: Sweep) -> h.Node:
    metrics = [metric for metric in METRICS.values() if metric.heading]
    metrics.append(METRICS["requests_failed"])
    metrics = [m for m in metrics if any(m.of(run.result) is not None for run in sweep.runs)]

    def cells(run: Run) -> list[h.Node]:
        badges = []
        if not run.valid:
            badges.append(badge("invalid"))
        if run in sweep.frontier:
            badges.append(badge("frontier"))
        if run.result.slo and run.result.slo.met is not None:
            badges.append(badge("SLO met" if run.result.slo.met else "SLO missed"))
        values = [
            amount(metric.of(run.result), metric.unit if metric.unit in _SHOWN_UNITS else "")
            for metric in metrics
        ]
        return [h.a(href=_report_link(sweep, run))[_point_name(run)], badges, *values]

    headings = ["Point", "", *(metric.title for metric in metrics)]
    return data_table(headings, map(cells, sweep.runs), text_columns=[1])


def _run_warnings(runs: list[Run]) -> h.Node:
    """Return each warning once, with the names of the points that gave it."""
    names_by_warning = defaultdict(list)
    for run in runs:
        # A result's warnings begin with its reasons for being invalid, which are shown above.
        for warning in run.result.warnings[len(run.result.invalid_reasons) :]:
            names_by_warning[warning].append(_point_name(run))
    texts = [f"{'; '.join(names)}: {warning}" for warning, names in names_by_warning.items()]
    return notices("warn", texts)
