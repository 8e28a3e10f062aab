"""The page of one run, from the verdict down to the settings."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from treeplay.metrics.table import Table
from treeplay.reports.html import requests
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
from treeplay.store.folder import RunFolder

_STATISTICS = ("mean", "p50", "p90", "p99", "max")
_LATENCIES = {
    "ttft_ms": "TTFT",
    "ttft_from_due_ms": "TTFT from when due",
    "tpot_ms": "TPOT",
    "chunk_gap_ms": "Gap between chunks",
    "e2e_ms": "End to end",
}
_GAP_PARTS = {
    "page_rounding": "Page rounding",
    "still_computing": "Still being computed",
    "lost": "Lost",
    "evicted": "\N{EM SPACE}evicted",
    "routed_elsewhere": "\N{EM SPACE}routed elsewhere",
    "other": "Other",
}


def run_page(folder: RunFolder, table: Table, result: Json) -> bytes:
    reasons = result["invalid_reasons"]
    status = None if result["status"] == "complete" else result["status"]
    return page(
        _title(result),
        ["valid" if result["valid"] else "invalid", status, result["simulated"] and "simulated"],
        _subtitle(result),
        notices("bad", reasons),
        _four_numbers(result),
        notices("warn", [text for text in result["warnings"] if text not in reasons]),
        _failures(result),
        _objectives(result["slo"]),
        _details(folder, table, result) if len(table["play"]) else None,
        _settings(result),
    )


def _details(folder: RunFolder, table: Table, result: Json) -> list[Html]:
    series, slow_ms = result["series"], result["ttft_ms"]["p99"]
    span_s = [series["t_s"][0] - series["step_s"], series["t_s"][-1]]
    time_axis = {"unit": "s", "time": True, "range": span_s}
    how = (
        f"Steps of {series['step_s']} s; where they crowd, the strong line is their mean. "
        "Drag to zoom, double-click to reset."
    )
    return [
        section(["Over time", tag("span.aid", how)], columns(_over_time(result, time_axis))),
        section("Session trees", requests.timeline(folder, table, time_axis, slow_ms)),
        section(
            "Latency",
            columns(requests.percentiles(table), requests.ttft_against_uncached(table)),
            columns(_latencies(result), _roles(result)),
        ),
        section(
            "Cache and client", columns(_hits(result["prefix_hit"]), _client(result["client"]))
        ),
    ]


def _title(result: Json) -> str:
    settings = result["settings"]
    load = (
        f"{settings['rate']:g} trees/s" if settings["rate"] else f"concurrency {settings['conc']}"
    )
    load = "recorded arrivals" if settings["arrival"] == "recorded" else load
    model = "The simulator" if result["simulated"] else result["server"]["model"] or "A server"
    return f"{model} at {load}"


def _subtitle(result: Json) -> str:
    server, settings, window = result["server"], result["settings"], result["window"]
    parts = [
        f"{server['kind']} {server['version'] or ''}",
        Path(settings["trace"]).name if settings["trace"] else settings["workload"],
        f"{amount(window['seconds'], 's')} from "
        f"{datetime.fromtimestamp(window['start_unix'], UTC):%Y-%m-%d %H:%M} UTC",
        ", ".join(f"{count:,} {outcome}" for outcome, count in result["requests"].items()),
        *(f"{key}={value}" for key, value in result["labels"].items()),
    ]
    return " · ".join(filter(None, parts))


def _four_numbers(result: Json) -> Html:
    def card(name: str, value: float | None, unit: str, detail: str, reason: str | None) -> Html:
        number = amount(value, "share") if unit == "share" else [amount(value), tag("small", unit)]
        if value is None:
            number, detail = tag("span.unknown", "unknown"), reason or "nothing was measured"
        return tag("div", tag("h3", name), tag("p.number", number), tag("p.aid", detail))

    ttft, hit, accept, gpu = (
        result[k] for k in ("ttft_ms", "prefix_hit", "accept_length", "per_gpu")
    )
    rates = f"input {amount(result['input_tok_s'], 'tok/s')}"
    rates = f"{amount(gpu['output_tok_s'])} per GPU · {rates}" if gpu["gpus"] else rates
    tail = f"p90 {amount(ttft['p90'], 'ms')} · p99 {amount(ttft['p99'], 'ms')}"
    tail += f" · {ttft['still_waiting']:,} still waiting" if ttft["still_waiting"] else ""
    shares = {"ideal": hit["ideal"], **(hit["by_tier"] or {})}
    tiers = " · ".join(f"{name} {amount(share, 'share')}" for name, share in shares.items())
    tpot = f"TPOT p50 {amount(result['tpot_ms']['p50'], 'ms')}"
    return tag(
        "div.cards",
        card("Output", result["output_tok_s"], "tok/s", rates, None),
        card("TTFT, median", ttft["p50"], "ms", tail, ttft.get("reason")),
        card("Prefix hit", hit["rate"], "share", tiers, hit.get("reason")),
        card("Acceptance length", accept["mean"], "tok/step", tpot, accept.get("reason")),
    )


def _failures(result: Json) -> Html | None:
    groups = [(group, "") for group in result["failures"]]
    groups += [(group, " (warm-up)") for group in result["warmup"]["failures"]]
    rows = [
        [g["cause"] + phase, amount(g["count"]), amount(g["first_s"], "s"), literal(g["message"])]
        for g, phase in groups
    ]
    heads = ["Cause", "Requests", "First at", "First message"]
    return section("Failures", grid(heads, rows, words=(0, 3))) if rows else None


def _over_time(result: Json, time_axis: Json) -> list[Html]:
    series, server = result["series"], result["server_metrics"]["series"]
    middles_s = [end_s - series["step_s"] / 2 for end_s in series["t_s"]]

    def ours(name: str, column: str, **style: Any) -> Json:
        return line(name, middles_s, series[column], **style)

    def theirs(name: str, column: str, combine: Any) -> Json:
        ranks = [rank[column] for rank in server["ranks"].values() if column in rank]
        values = [None if None in step else combine(step) for step in zip(*ranks, strict=True)]
        return line(name, server["t_s"], values)

    def over_time(title: str, aid: str, unit: str, *lines: Json, log: bool = False) -> Html:
        return chart(title, aid, list(lines), x=time_axis, y={"unit": unit, "log": log})

    failed = [ours("failed", "failed", colour="bad")] if any(series["failed"]) else []
    return [
        over_time(
            "Output throughput",
            "Level after the shaded warm-up means a steady run.",
            "tok/s",
            ours("output", "output_tok_s"),
        ),
        over_time(
            "Latency",
            "TTFT that keeps rising means a growing queue.",
            "ms",
            ours("TTFT p50", "ttft_p50_ms"),
            ours("TTFT p90", "ttft_p90_ms"),
            ours("TPOT p50", "tpot_p50_ms"),
            log=True,
        ),
        over_time(
            "Load",
            "Fan-out adds requests to a tree; think time takes them away.",
            "count",
            ours("in flight", "in_flight"),
            theirs("queued", "queued", sum),
            theirs("running", "running", sum),
            ours("live trees", "live_trees", colour="muted", dash=True),
            *failed,
        ),
        over_time(
            "Input throughput",
            "Prompt tokens, cached or not, at their first output token.",
            "tok/s",
            ours("input", "input_tok_s"),
        ),
        over_time(
            "Prefix hit",
            "Ideal is what an unlimited cache would give.",
            "share",
            ours("real", "prefix_hit"),
            ours("ideal", "ideal_hit", colour="muted", dash=True),
        ),
        over_time(
            "Cache use",
            "From the server's gauges. A full pool evicts prefixes.",
            "share",
            theirs("KV, mean", "kv_usage", lambda shares: sum(shares) / len(shares)),
            theirs("KV, fullest rank", "kv_usage", max),
            theirs("host, fullest", "host_usage", max),
        ),
    ]


def _latencies(result: Json) -> Html:
    rows = [
        [name, *(amount(result[key][statistic]) for statistic in _STATISTICS)]
        for key, name in _LATENCIES.items()
    ]
    aid = "Measured requests. One still waiting at the end counts with its wait so far."
    return panel("In figures", aid, grid(["ms", *_STATISTICS], rows))


def _roles(result: Json) -> Html:
    def column(role: Json) -> list[str]:
        return [
            f"{role['requests']['ok']:,} / {role['requests']['failed']:,}",
            amount(role["output_tokens"]),
            f"{amount(role['ttft_ms']['p50'])} / {amount(role['ttft_ms']['p99'])}",
            amount(role["tpot_ms"]["p50"]),
            amount(role["prefix_hit"], "share"),
        ]

    names = [
        "Requests ok / failed",
        "Output tokens",
        "TTFT p50 / p99, ms",
        "TPOT p50, ms",
        "Prefix hit",
    ]
    roles = result["by_role"]
    rows = zip(names, column(roles["root"]), column(roles["subagent"]), strict=True)
    aid = "A parent waits for its subagents, so their tail delays the whole tree."
    return panel("Root against subagent", aid, grid(["", "root", "subagent"], rows))


def _objectives(slo: Json | None) -> Html | None:
    if not slo:
        return None
    words, good = {True: "met", False: "missed", None: "unknown"}, slo["goodput"]
    rows = [
        [
            [literal(name), badge(words[each["met"]])],
            amount(each["limit"]),
            each.get("reason") or amount(each["value"]),
            amount(each["share"], "share"),
        ]
        for name, each in slo["limits"].items()
    ]
    goodput = (
        f"Goodput is {amount(good['output_tok_s'], 'tok/s')}, from the "
        f"{amount(good['share'], 'share')} of requests that met every limit."
    )
    table = grid(["", "Limit", "Measured", "Requests within"], rows)
    return section(["SLO", badge(words[slo["met"]])], table, tag("p.aid", goodput))


def _hits(hit: Json) -> Html:
    gap = hit.get("gap") or {}
    widest = max([gap.get(key) or 0 for key in _GAP_PARTS]) or 1

    def part(key: str) -> list[Any]:
        bar = tag("rect.part", width=f"{max(gap[key], 0) / widest:.1%}", height="100%")
        return [_GAP_PARTS[key], f"{-gap[key]:z.2%}", tag("svg.bar", bar)]

    def total(name: str, share: float | None) -> list[Any]:
        return [tag("b", name), tag("b", "unknown" if share is None else f"{share:.2%}"), ""]

    rows = [
        total("Ideal hit", hit["ideal"]),
        *(part(key) for key in _GAP_PARTS if gap.get(key) is not None),
        total("Real hit", hit["rate"]),
    ]
    cost_s = gap.get("prefill_s")
    cost = f"Computing the missed tokens took about {amount(cost_s, 's')} of prefill."
    return panel(
        "Where the hits went",
        "From an unlimited cache down to what the server reused.",
        grid(["", "of prompt tokens", ""], rows),
        tag("p.aid", gap.get("lost_reason") and f"Lost is not split: {gap['lost_reason']}."),
        tag("p.aid", gap.get("reason") or hit.get("reason") if cost_s is None else cost),
    )


def _client(client: Json) -> Html:
    rows = [
        [
            p["name"],
            amount(p["cpu"], "share"),
            amount(p["added_delay_ms"]),
            amount(p["peak_rss_mb"]),
        ]
        for p in client["processes"]
    ]
    lags = (
        f"At p99, requests left {amount(client['send_lag_ms']['p99'], 'ms')} late "
        f"and the event loop lagged {amount(client['loop_lag_ms']['p99'], 'ms')}."
    )
    return panel(
        "Client health",
        "A process near a full core would measure itself and not the server.",
        grid(["Process", "CPU", "Added delay, ms", "Memory, MB"], rows),
        tag("p.aid", lags) if rows else tag("p.empty", "No data."),
    )


def _settings(result: Json) -> Html:
    def listing(title: str, values: Json) -> Html | None:
        rows = [[literal(key), literal(value)] for key, value in sorted(values.items())]
        return (
            tag("div", tag("h3", f"{title} ({len(rows)})"), grid(["Name", "Value"], rows, (0, 1)))
            if rows
            else None
        )

    server = result["server"]
    facts = {key: value for key, value in server.items() if key not in ("flags", "env")}
    return section(
        "Settings",
        Html('<input id="filter" type="search" placeholder="Filter by name or value">'),
        tag(
            "div.columns.filtered",
            listing("Run", result["settings"] | {"fingerprint": result["workload"]["fingerprint"]}),
            listing("Server flags", server["flags"] or {}),
            listing("Server", facts),
            listing("Labels", result["labels"]),
            listing("Server environment", server["env"] or {}),
        ),
    )
