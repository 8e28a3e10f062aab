"""The pages of a comparison and of a history: the verdict, then the evidence for each point."""

from typing import Any

from treeplay.metrics.verdict.measures import METRICS, Thresholds
from treeplay.reports.html.markup import (
    Html,
    Json,
    amount,
    badge,
    chart,
    columns,
    grid,
    line,
    literal,
    notices,
    page,
    panel,
    section,
    tag,
)


def comparison_page(comparison: Json) -> bytes:
    return page(
        "Comparison",
        [comparison["verdict"], comparison["simulated"] and "simulated"],
        f"base {comparison['base']} · new {comparison['new']}",
        tag("p.lead", comparison["summary"]),
        notices("plain", comparison["notes"]),
        _overview([point for point in comparison["points"] if point["metrics"]]),
        [_compared(point, comparison) for point in comparison["points"]],
    )


def history_page(history: Json) -> bytes:
    nights = history["nights"]
    return page(
        "History",
        [history["verdict"], history["simulated"] and "simulated"],
        f"{len(nights)} nights, from {nights[0]} to {nights[-1]}",
        tag("p.lead", history["summary"]),
        notices("plain", history["notes"]),
        [_trends(point, nights) for point in history["points"]],
    )


def _overview(points: list[Json]) -> Html:
    def sides(name: str, title: str, unit: str) -> Html:
        found: list[Json] = [
            next((m for m in p["metrics"] if m["name"] == name), {}) for p in points
        ]
        places = list(range(len(points)))
        series = [
            line(side, places, [each.get(side) for each in found], dots=True, colour=colour)
            for side, colour in (("base", "muted"), ("new", "c0"))
        ]
        aid = f"{'Lower' if unit == 'ms' else 'Higher'} is better."
        x = {"names": [point["name"] for point in points]}
        return chart(title, aid, series, x=x, y={"unit": unit}, height=170)

    return columns([sides(each.name, each.title, each.unit) for each in METRICS[:3]])


def _point(point: Json, *content: Any) -> Html:
    title = [point["name"], badge(point["verdict"]), badge(point["waived"] and "waived")]
    return section(title, notices("bad", [point["problem"]]), content)


def _compared(point: Json, comparison: Json) -> Html:
    cause = point["cause"] or {"summary": None, "factors": []}
    aid = (
        f"Lines are intervals at {comparison['confidence']:.0%} confidence. "
        "The grey band is the threshold."
    )
    metrics = [(m, m["verdict"], _threshold(m, comparison["thresholds"])) for m in point["metrics"]]
    factors = [(f, {True: "moved", False: "held"}.get(f["moved"]), 0.0) for f in cause["factors"]]
    noisy = [
        f"{metric['title']} {amount(metric['settle_s'], 's')}"
        for metric in point["metrics"]
        if metric["settle_s"]
    ]
    return _point(
        point,
        notices("warn", [cause["summary"]]),
        panel("Changes", aid, _intervals(metrics)) if metrics else None,
        tag("p.aid", f"Runs this long would settle it: {'; '.join(noisy)}.") if noisy else None,
        panel("Causes", "What moved inside the server.", _intervals(factors)) if factors else None,
        _differences(point["changes"]),
        notices("plain", point["notes"]),
    )


def _threshold(metric: Json, thresholds: Json) -> float:
    rule = next(each for each in METRICS if each.name == metric["name"])
    return rule.threshold(Thresholds(**thresholds), metric["base"]) if metric["verdict"] else 0.0


def _intervals(rows: list[tuple[Json, str | None, float]]) -> Html:
    """Each row is a metric, a word for it, and its threshold. All share one scale."""
    sizes = [
        abs(end)
        for m, _, limit in rows
        for end in (*(m["interval"] or ()), m["change"] or 0, limit)
    ]
    reach = min(max(sizes), 0.5) * 1.1 or 1  # one wild interval must not flatten the others

    def place(change: float) -> str:
        return f"{min(max(0.5 + change / reach / 2, 0), 1):.1%}"

    def row(metric: Json, word: str | None, limit: float) -> list[Any]:
        change, ends, unit = metric["change"], metric["interval"] or (), metric["unit"]
        marks = [
            tag("rect.band", x=place(-limit), width=f"{min(limit / reach, 1):.1%}", height="100%"),
            tag("line.zero", x1="50%", x2="50%", y1=-6, y2=18),
            tag("line", x1=place(ends[0]), x2=place(ends[1]), y1=6, y2=6) if ends else None,
            None if change is None else tag("circle", cx=place(change), cy=6, r=3.5),
        ]
        return [
            metric["title"],
            badge(word),
            tag("b", _change(change, unit)),
            tag("svg.bar", marks, **{"data-word": word or ""}),
            " to ".join(_change(end, unit) for end in ends),
            amount(metric["base"], unit),
            amount(metric["new"], unit),
        ]

    heads = ["", "", "Change", "", "Interval", "Base", "New"]
    return tag("div.aligned", grid(heads, [row(*each) for each in rows], words=(0, 1)))


def _change(change: float | None, unit: str) -> str:
    if change is None:
        return amount(None)
    return f"{100 * change:+z.1f} pt" if unit == "share" else f"{change:+z.1%}"


def _differences(changes: list[Json], title: str = "What differs") -> Html | None:
    rows = [
        [
            tag("b" if change["notable"] else "span", literal(change["key"])),
            change["kind"],
            "absent" if change["how"] == "added" else literal(change["base"]),
            "absent" if change["how"] == "removed" else literal(change["new"]),
        ]
        for change in changes
    ]
    table = grid(["Name", "Kind", "Before", "After"], rows, words=range(4))
    return panel(title, "Notable ones are in bold.", table) if rows else None


def _trends(point: Json, nights: list[str]) -> Html:
    places = list(range(len(nights)))

    def trend(metric: Json) -> Html:
        return chart(
            [metric["title"], " ", badge(metric["verdict"])],
            f"{_change(metric['change'], metric['unit'])} along the fitted trend.",
            [
                line("night", places, metric["values"], dots=True),
                line("trend", places, metric["levels"], colour="muted", dash=True),
            ],
            x={"names": nights},
            y={"unit": metric["unit"], "tight": True},
            marks=[{"x": nights.index(e["night"]), "name": e["kind"]} for e in point["events"]],
            height=150,
        )

    events = [
        notices(
            "bad" if e["verdict"] == "regressed" else "plain",
            [f"{e['summary']} {e['cause'] or ''}"],
        )
        for e in point["events"]
    ]
    changes = {event["night"]: event["changes"] for event in point["events"]}
    differences = [
        _differences(each, f"What changed on {night}") for night, each in changes.items()
    ]
    return _point(point, events, columns(*map(trend, point["metrics"])), differences)
