"""The page of a sweep, a ramp, a search or any folder of runs."""

import os
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import htpy as h

from treeplay.reports.html.charts import Axis, Line, chart, hue
from treeplay.reports.html.markup import amount, badge, columns, grid, notices, section
from treeplay.reports.html.page import page
from treeplay.reports.html.untyped import dotted
from treeplay.store.folder import REPORT

Row = Any
Sweep = Any

# Column of a row: heading and unit.
_COLUMNS = {
    "output_tok_s": ("Output", "tok/s"),
    "output_tok_s_per_gpu": ("Output", "tok/s per GPU"),
    "interactivity_p90_tok_s": ("p90", "tok/s per user"),
    "ttft_p50_ms": ("TTFT p50", "ms"),
    "ttft_p90_ms": ("TTFT p90", "ms"),
    "prefix_hit": ("Prefix hit", "share"),
    "accept_length": ("Acceptance", "tok/step"),
    "goodput_tok_s": ("Goodput", "tok/s"),
    "requests_failed": ("Failed", "requests"),
}
_AGAINST_LOAD = {
    "output_tok_s": "Where it levels off, the server is full.",
    "ttft_p90_ms": "A sharp rise means that requests queue.",
    "prefix_hit": "A fall means that the cache no longer holds the trees.",
}


def sweep_page(sweep: Sweep) -> bytes:
    """The page belongs in the folder that holds the points, which its links start from."""
    sweep = dotted(sweep)
    rows, invalid = sweep.rows, [row for row in sweep.rows if not row.valid]
    configs: dict[str, list[Row]] = {}
    for row in rows:
        if row.valid:
            configs.setdefault(row.config, []).append(row)
    body = [
        notices("bad", [f"{_name(row)}: {row.reason or row.status}" for row in invalid]),
        [h.p(".lead")[found.text] for found in (sweep.knee, sweep.search) if found],
        notices("warn", sweep.warnings),
        _frontier(sweep, configs),
        section("Against load", columns(_against_load(sweep, configs, k) for k in _AGAINST_LOAD)),
        section("Points", _points(rows)),
    ]
    simulated = "simulated" if any(row.simulated for row in rows) else None
    drawn = f"{len(rows) - len(invalid)} of {len(rows)} points are valid and drawn"
    return page("Sweep", ["valid" if sweep.valid else "invalid", simulated], drawn, body)


def _load(row: Row) -> str:
    loads = {"rate": row.rate, "conc": row.conc}
    return ", ".join(f"{name} {load:g}" for name, load in loads.items() if load) or row.path


def _name(row: Row) -> str:
    return f"{row.config}, {_load(row)}" if row.config else _load(row)


def _link(row: Row) -> str | None:
    has_report = row.status != "failed" and not row.path.endswith(".json")
    return "./" + quote(os.fsencode(f"{row.path}/{REPORT}")) if has_report else None


def _line(name: str, rows: list[Row], x: str, y: str) -> Line:
    xs, ys = ([getattr(row, column) for row in rows] for column in (x, y))
    return Line(name, xs, ys, links=[_link(row) for row in rows])


def _frontier(sweep: Sweep, configs: dict[str, list[Row]]) -> h.Node:
    x, y = sweep.frontier.x, sweep.frontier.y
    dots = []
    for place, (config, rows) in enumerate(configs.items()):
        line, labels = _line(config or "point", rows, x, y), [_load(row) for row in rows]
        dots.append(replace(line, mode="markers", colour=hue(place), labels=labels))
    best = sorted((getattr(r, x), getattr(r, y)) for r in sweep.rows if r.on_frontier)
    edge = Line("frontier", [at[0] for at in best], [at[1] for at in best], "lines", "muted")
    aid = "Up and to the right is better. The line joins the points that no other beats on both."
    axes = Axis("tok/s per user at p90"), Axis(_COLUMNS[y][1])
    return chart("Frontier", f"{aid} A dot opens its run.", [edge, *dots], *axes)


def _against_load(sweep: Sweep, configs: dict[str, list[Row]], column: str) -> h.Node:
    title, unit = _COLUMNS[column]
    is_closed = len({row.rate for row in sweep.rows}) == 1 and all(row.conc for row in sweep.rows)
    by, x = ("conc", Axis("live trees")) if is_closed else ("rate", Axis("trees/s"))
    lines = [_line(config or title, rows, by, column) for config, rows in configs.items()]
    knee = [(sweep.knee.load, "knee", "warn")] if sweep.knee and sweep.knee.load else []
    return chart(title, _AGAINST_LOAD[column], lines, x, Axis(unit, log=unit == "ms"), knee)


def _points(rows: list[Row]) -> h.Node:
    known = {k: v for k, v in _COLUMNS.items() if any(getattr(r, k) is not None for r in rows)}
    units = {column: "share" if unit == "share" else "" for column, (_, unit) in known.items()}

    def cells(row: Row) -> list[h.Node]:
        slo = {True: "SLO met", False: "SLO missed", None: None}[row.slo_met]
        words = [None if row.valid else "invalid", "frontier" if row.on_frontier else None, slo]
        figures = [amount(getattr(row, column), unit) for column, unit in units.items()]
        return [h.a(href=_link(row))[_name(row)], [badge(word) for word in words], *figures]

    heads = [title if unit == "share" else f"{title}, {unit}" for title, unit in known.values()]
    return grid(["Point", "", *heads], map(cells, rows), words=[1])
