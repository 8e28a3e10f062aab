"""Every page, as bytes. Those of a sweep and of a plan are made here."""

import os
from typing import Any
from urllib.parse import quote

from treeplay.reports.html.comparison import comparison_page, history_page
from treeplay.reports.html.markup import (
    Html,
    Json,
    amount,
    badge,
    chart,
    columns,
    grid,
    line,
    notices,
    page,
    section,
    tag,
)
from treeplay.reports.html.run import run_page
from treeplay.store.folder import REPORT

__all__ = ["comparison_page", "history_page", "plan_page", "run_page", "sweep_page"]

# Key in a sweep's rows: heading and unit.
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


def sweep_page(summary: Json) -> bytes:
    """The page belongs in the folder that holds the points, which its links start from."""
    rows, knee = summary["rows"], summary.get("knee") or {}
    by = "conc" if len({r["rate"] for r in rows}) == 1 and all(r["conc"] for r in rows) else "rate"
    configs: dict[str, list[Json]] = {}
    for row in rows:
        if row["valid"]:
            configs.setdefault(row["config"], []).append(row)
    marks = [{"x": knee["load"], "name": "knee"}] if knee.get("load") else []

    def against_load(key: str, aid: str) -> Html:
        title, unit = _COLUMNS[key]
        series = [
            line(config or title, [r[by] for r in group], [r[key] for r in group], joined=True)
            for config, group in configs.items()
        ]
        x = {"unit": "trees/s" if by == "rate" else "live trees"}
        y = {"unit": unit, "log": unit == "ms"}
        return chart(title, aid, series, kind="dots", x=x, y=y, marks=marks)

    invalid = [row for row in rows if not row["valid"]]
    return page(
        "Sweep",
        [
            "valid" if summary["valid"] else "invalid",
            any(r["simulated"] for r in rows) and "simulated",
        ],
        f"{len(rows) - len(invalid)} of {len(rows)} points are valid and drawn",
        notices("bad", [f"{_name(row)}: {row['reason'] or row['status']}" for row in invalid]),
        [tag("p.lead", found["text"]) for found in (knee, summary.get("search")) if found],
        notices("warn", summary["warnings"]),
        _frontier(configs, summary["frontier"]),
        section(
            "Against load",
            columns(
                against_load("output_tok_s", "Where it levels off, the server is full."),
                against_load("ttft_p90_ms", "A sharp rise means that requests queue."),
                against_load(
                    "prefix_hit", "A fall means that the cache no longer holds the trees."
                ),
            ),
        ),
        section("Points", _points(rows)),
    )


def _load(row: Json) -> str:
    loads = [f"{name} {row[name]:g}" for name in ("rate", "conc") if row[name]]
    return ", ".join(loads) or str(row["path"])


def _name(row: Json) -> str:
    return f"{row['config']}, {_load(row)}" if row["config"] else _load(row)


def _frontier(configs: dict[str, list[Json]], axes: Json) -> Html:
    def series(name: str, rows: list[Json], **style: Any) -> Json:
        rows = [row for row in rows if row[axes["x"]] and row[axes["y"]]]
        xs, ys = ([row[axes[axis]] for row in rows] for axis in "xy")
        return line(name, xs, ys, **{"labels": [_load(row) for row in rows]} | style)

    best = [row for group in configs.values() for row in group if row["on_frontier"]]
    best.sort(key=lambda row: row[axes["x"]])
    return chart(
        "Frontier",
        "Up and to the right is better. The line joins the points that no other beats on both.",
        [
            *(series(config or "point", group) for config, group in configs.items()),
            series("frontier", best, colour="muted", joined=True, labels=None, guide=True),
        ],
        kind="dots",
        x={"unit": "tok/s per user at p90"},
        y={"unit": _COLUMNS[axes["y"]][1]},
        height=340,
    )


def _points(rows: list[Json]) -> Html:
    known = {key: head for key, head in _COLUMNS.items() if any(r[key] is not None for r in rows)}

    def cells(row: Json) -> list[Any]:
        link = tag("a", _name(row), href="./" + quote(os.fsencode(f"{row['path']}/{REPORT}")))
        has_report = row["status"] != "failed" and not row["path"].endswith(".json")
        words = [
            None if row["valid"] else "invalid",
            row["on_frontier"] and "frontier",
            {True: "SLO met", False: "SLO missed"}.get(row["slo_met"]),
        ]
        figures = [amount(row[key], unit * (unit == "share")) for key, (_, unit) in known.items()]
        return [link if has_report else _name(row), [badge(word) for word in words], *figures]

    heads = [title if unit == "share" else f"{title}, {unit}" for title, unit in known.values()]
    return grid(["Point", "", *heads], map(cells, rows), words=(0, 1))


def plan_page(plan: Json) -> bytes:
    hosts: dict[str, list[Json]] = {}
    for curve in plan["curves"]:
        hosts.setdefault(curve["host"], []).append(curve)
    left_out = [*plan.get("warnings", ()), *plan["omissions"]]
    settings = [f"{key} {value}" for key, value in plan["settings"].items() if value]
    return page(
        "Cache plan",
        ["simulated"],
        " · ".join([str(plan["trace"]), *settings]),
        [_curves(host, curves) for host, curves in hosts.items()],
        columns(
            section("Assumed", tag("ul", [tag("li", text) for text in plan["assumptions"]])),
            section("Left out", tag("ul", [tag("li", text) for text in left_out])),
        ),
    )


def _curves(host: str, curves: list[Json]) -> Html:
    sizes = sorted({point["device_tokens"] for curve in curves for point in curve["points"]})
    names = [f"conc {curve['conc']}" for curve in curves]
    rates = [{p["device_tokens"]: p["rate"] for p in curve["points"]} for curve in curves]
    rows = [[amount(size), *(amount(each.get(size), "share") for each in rates)] for size in sizes]
    rows += [
        ["unlimited", *(amount(curve["unlimited"]["rate"], "share") for curve in curves)],
        [tag("b", "collapses"), *(tag("b", curve["collapse"]) for curve in curves)],
    ]
    drawn = chart(
        "Predicted prefix hit",
        "Choose a size to the right of where the curve falls.",
        [line(n, [*r], [*r.values()], dots=True) for n, r in zip(names, rates, strict=True)],
        x={"unit": "device tokens per rank", "log": True},
        y={"unit": "share"},
    )
    partial = [p["device_tokens"] for c in curves for p in c["points"] if p["traces_left_out"]]
    note = f"Up to {amount(max(partial, default=0))} tokens, traces too long to fit are left out."
    table = tag(
        "figure",
        grid(["Device tokens per rank", *names], rows),
        tag("p.aid", note) if partial else None,
    )
    return section(host.capitalize(), columns(drawn, table))
