"""The page of a sweep, a ramp, a search or any folder of runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import htpy as h

from treeplay.metrics.catalogue import METRICS, Metric
from treeplay.metrics.run import Run
from treeplay.metrics.sweep import Knee, Sweep
from treeplay.reports.html.charts import Axis, Line, chart, hue
from treeplay.reports.html.markup import amount, badge, columns, grid, href, notices, section
from treeplay.reports.html.page import page
from treeplay.reports.slo import misses_in
from treeplay.store.folder import REPORT
from treeplay.store.result import Result

_AGAINST_LOAD = {
    "output_tok_s": "Where it levels off, the server is full.",
    "ttft_p90_ms": "A sharp rise means that requests queue.",
    "prefix_hit": "A fall means that the cache no longer holds the trees.",
}


def sweep_page(sweep: Sweep) -> bytes:
    """The page belongs in the folder that holds the points, which its links start from."""
    invalid = [run for run in sweep.runs if not run.valid]
    drawn = f"{len(sweep.runs) - len(invalid)} of {len(sweep.runs)} points are valid and drawn."
    body = [
        notices("bad", [f"{_name(run)}: {run.reason or run.status}" for run in invalid]),
        h.p(".lead")[sweep.finding.text] if sweep.finding else None,
        notices("warn", sweep.warnings),
        _frontier(sweep),
        section("Against load", columns(_against_load(sweep, name) for name in _AGAINST_LOAD)),
        section(["Points", h.span(".aid")[drawn]], _points(sweep), _warnings(sweep.runs)),
    ]
    simulated = "simulated" if any(run.result.simulated for run in sweep.runs) else None
    about = _about([run.result for run in sweep.runs if run.has_begun])
    return page("Sweep", ["valid" if sweep.valid else "invalid", simulated], about, body)


def _about(results: list[Result]) -> str:
    """The models, servers, traces and days of the points, and the labels that they share."""
    days = {datetime.fromtimestamp(r.window.start_unix, UTC).date().isoformat() for r in results}
    labels = [{f"{key}={value}" for key, value in r.labels.items()} for r in results] or [set()]
    facts: list[Iterable[str | None]] = [
        (r.server.model for r in results),
        (r.server.kind_and_version for r in results),
        (Path(r.settings.trace).name if r.settings.trace else r.settings.workload for r in results),
        days,
        set.intersection(*labels),
    ]
    return " · ".join(filter(None, (", ".join(sorted(filter(None, set(each)))) for each in facts)))


def _load(run: Run) -> str:
    loads = {"rate": run.result.settings.rate, "conc": run.result.settings.conc}
    return ", ".join(f"{name} {load:g}" for name, load in loads.items() if load) or run.path.name


def _name(run: Run) -> str:
    return f"{run.config}, {_load(run)}" if run.config else _load(run)


def _link(sweep: Sweep, run: Run) -> str | None:
    has_report = run.has_begun and not run.path.is_file()
    return href(f"{sweep.name_of(run)}/{REPORT}") if has_report else None


def _lines(sweep: Sweep, name: str, x: Callable[[Result], float | None], y: Metric) -> list[Line]:
    """One for each configuration, of its valid runs."""
    configs = defaultdict(list)
    for run in sweep.runs:
        if run.valid:
            configs[run.config or name].append(run)
    return [
        Line(
            config,
            [x(run.result) for run in runs],
            [y.of(run.result) for run in runs],
            colour=hue(place),
            labels=list(map(_load, runs)),
            links=[_link(sweep, run) for run in runs],
        )
        for place, (config, runs) in enumerate(configs.items())
    ]


def _frontier(sweep: Sweep) -> h.Node:
    x, y = sweep.axes
    dots = [replace(line, mode="markers") for line in _lines(sweep, "point", x.of, y)]
    best = sorted((run.result for run in sweep.frontier), key=lambda result: x.of(result) or 0)
    edge = Line("frontier", list(map(x.of, best)), list(map(y.of, best)), "lines", "muted")
    aid = "Up and to the right is better. The line joins the points that no other beats on both."
    return chart(
        "Frontier", f"{aid} A dot opens its run.", [edge, *dots], Axis(x.title), Axis(y.title)
    )


def _against_load(sweep: Sweep, name: str) -> h.Node:
    metric, settings = METRICS[name], [run.result.settings for run in sweep.runs]
    is_closed = len({each.rate for each in settings}) == 1 and all(each.conc for each in settings)
    lines = _lines(
        sweep, metric.title, lambda r: r.settings.conc if is_closed else r.settings.rate, metric
    )
    axes = Axis("live trees" if is_closed else "trees/s"), Axis(metric.unit, metric.unit == "ms")
    load = sweep.finding.load if isinstance(sweep.finding, Knee) else None
    knee = [(load, "knee", "warn")] if load else []
    unlabelled = [replace(line, labels=None) for line in lines]
    return chart(metric.title, _AGAINST_LOAD[name], unlabelled, *axes, knee)


def _points(sweep: Sweep) -> h.Node:
    shown = [*(metric for metric in METRICS.values() if metric.heading), METRICS["requests_failed"]]
    shown = [m for m in shown if any(m.of(run.result) is not None for run in sweep.runs)]

    def cells(run: Run) -> list[h.Node]:
        met = run.result.slo.met if run.result.slo else None
        words = [None if run.valid else "invalid", "frontier" if run in sweep.frontier else None]
        words += [{True: "SLO met", False: "SLO missed", None: None}[met]]
        figures = [
            amount(m.of(run.result), m.unit if m.unit in ("share", "ms") else "") for m in shown
        ]
        return [h.a(href=_link(sweep, run))[_name(run)], list(map(badge, words)), *figures]

    heads = ["Point", "", *(metric.title for metric in shown)]
    return [grid(heads, map(cells, sweep.runs), [1]), notices("plain", misses_in(sweep))]


def _warnings(runs: list[Run]) -> h.Node:
    """Each once, with the points that gave it."""
    points = defaultdict(list)
    for run in runs:
        for warning in run.result.warnings[len(run.result.invalid_reasons) :]:
            points[warning].append(_name(run))
    return notices("warn", [f"{'; '.join(names)}: {text}" for text, names in points.items()])
