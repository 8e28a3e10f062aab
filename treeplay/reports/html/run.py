"""This module writes the page of one run, from its headline metrics down to its settings."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

import htpy as h
from msgspec import to_builtins

from treeplay.metrics.table import Table
from treeplay.replay.schedule.shapes import SHAPES
from treeplay.reports.html.charts import Axis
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
from treeplay.reports.html.over_time import charts_over_time
from treeplay.reports.html.page import page
from treeplay.reports.html.per_request import percentiles_chart, session_panels, ttft_scatter_chart
from treeplay.reports.run_tables import ACCEPT_LENGTH_NOTES, calibration_tables, diagnostics_rows
from treeplay.reports.sizing import cost_summary
from treeplay.servers.redaction.variables import redact_stored_env
from treeplay.store.folder import RunFolder
from treeplay.store.result import HistogramStats, Result, Stats


def run_page(
    folder: RunFolder, table: Table, result: Result, sweep_page: str | None = None
) -> bytes:
    """Return the page of a run. `sweep_page` is the path of the page to link back to, if any."""
    status = None if result.status == "complete" else result.status
    simulated = "simulated" if result.simulated else None
    badges = ["valid" if result.valid else "invalid", status, simulated]
    body = [
        notices("bad", result.invalid_reasons),
        None if result.settings.only_calibrates else _cards(result),
        notices("plain", [f"Cost: {cost_summary(result.cost)}."] if result.cost else []),
        notices("warn", [text for text in result.warnings if text not in result.invalid_reasons]),
        _failures_section(result),
        _slo_section(result),
        _replay_sections(folder, table, result) if len(table["play"]) else None,
        _calibration_section(result),
        _diagnostics_section(result),
        _settings_section(result),
    ]
    back = (h.a(href=href(sweep_page))["← all points"], " · ") if sweep_page else None
    return page(_title(result), badges, [back, _subtitle(result)], body)


def _replay_sections(folder: RunFolder, table: Table, result: Result) -> h.Node:
    series = result.series
    time = Axis("s", span=(series.t_s[0] - series.step_s, series.t_s[-1]))
    caption = (
        f"Each value covers {series.step_s} s. Where values are dense, the solid line is their "
        "mean. Drag to zoom, and double-click to reset."
    )
    latency_charts = columns(percentiles_chart(table), ttft_scatter_chart(table))
    latency_tables = columns(_latency_panel(result), _roles_panel(result))
    return [
        section(
            ["Over time", h.span(".caption")[caption]], columns(charts_over_time(result, time))
        ),
        section("Sessions", session_panels(folder, table, time, result.ttft_ms.p99)),
        section("Latency", latency_charts, latency_tables),
        section("Cache and client", columns(_cache_misses_panel(result), _client_panel(result))),
    ]


def _title(result: Result) -> str:
    settings = result.settings
    model = "The simulator" if result.simulated else result.model_name or "A server"
    if settings.only_calibrates:
        return f"{model}, calibrated"
    load = SHAPES[settings.arrival].describe(settings)
    return f"{model} at {load}"


def _subtitle(result: Result) -> str:
    settings, counts = result.settings, result.requests
    workload = Path(settings.trace).name if settings.trace else settings.workload
    parts = [result.server.kind_and_version, workload]
    started = f"{datetime.fromtimestamp(result.window.start_unix, UTC):%Y-%m-%d %H:%M} UTC"
    if settings.only_calibrates:
        parts.append(started)
    else:
        parts.append(f"{amount(result.window.seconds, 's')} from {started}")
        parts.append(f"{counts.ok:,} ok, {counts.failed:,} failed, {counts.cancelled:,} cancelled")
    parts += [f"{key}={value}" for key, value in result.labels.items()]
    return " · ".join(filter(None, parts))


def _cards(result: Result) -> h.Node:
    """Return the headline metrics, each as a large number with a line of detail."""
    throughput_detail = f"input {amount(result.input_tok_s, 'tok/s')}"
    if result.per_gpu.gpus:
        throughput_detail = f"{amount(result.per_gpu.output_tok_s)} per GPU · {throughput_detail}"

    per_user, tpot = result.interactivity_tok_s, result.tpot_ms
    per_user_detail = f"p90 {amount(per_user.p90, 'tok/s')} · TPOT p50 {amount(tpot.p50, 'ms')}"

    ttft = result.ttft_ms
    ttft_detail = f"p90 {amount(ttft.p90, 'ms')} · p99 {amount(ttft.p99, 'ms')}"
    if ttft.still_waiting:
        ttft_detail += f" · {ttft.still_waiting:,} still waiting"

    hit = result.prefix_hit
    rates = {"ideal": hit.ideal, **(hit.by_tier or {})}
    hit_detail = " · ".join(f"{name} {amount(rate, 'share')}" for name, rate in rates.items())

    accept = result.accept_length
    accept_detail = ACCEPT_LENGTH_NOTES[accept.text] or "1 without speculative decoding"
    return h.div(".cards")[
        _card("Output throughput", result.output_tok_s, "tok/s", throughput_detail, None),
        _card("Per user, median", per_user.p50, "tok/s", per_user_detail, tpot.reason),
        _card("TTFT, median", ttft.p50, "ms", ttft_detail, ttft.reason),
        _card("Prefix hit rate", hit.rate, "share", hit_detail, hit.reason),
        _card("Acceptance length", accept.mean, "tok/step", accept_detail, accept.reason),
    ]


def _card(name: str, value: float | None, unit: str, detail: str, reason: str | None) -> h.Node:
    """Return one headline metric. If its value is unknown, `reason` replaces `detail`."""
    number: h.Node
    if value is None:
        number = h.span(".unknown")["unknown"]
        detail = reason or "nothing was measured"
    elif unit == "share":
        number = amount(value, unit)
    else:
        number = amount(value), h.small[unit]
    return h.div[h.h3[name], h.p(".number")[number], h.p(".caption")[detail]]


def _failures_section(result: Result) -> h.Node:
    rows = [
        [group.cause + phase, amount(group.count), amount(group.first_s, "s"), code(group.message)]
        for phase, groups in (("", result.failures), (" (warm-up)", result.warmup.failures))
        for group in groups
    ]
    if not rows:
        return None
    headings = ["Cause", "Requests", "First at", "First message"]
    return section("Failures", data_table(headings, rows, text_columns=[3]))


def _latency_panel(result: Result) -> h.Node:
    latencies: dict[str, Stats | HistogramStats | None] = {
        "TTFT": result.ttft_ms,
        "First output": result.first_output_ms,
        "TTFT from the scheduled time": result.ttft_from_due_ms,
        "TPOT": result.tpot_ms,
        "Inter-token latency (ITL)": result.chunk_gap_ms,
        "End to end": result.e2e_ms,
    }
    rows = [
        [name, *map(amount, (stats.mean, stats.p50, stats.p90, stats.p99, stats.max))]
        for name, stats in latencies.items()
        if stats
    ]
    caption = (
        "TTFT counts requests still waiting at the end. End to end counts only finished ones. ITL "
        "is the time between streamed chunks."
    )
    table = data_table(["ms", "mean", "p50", "p90", "p99", "max"], rows)
    return panel("Latency statistics", caption, table)


def _roles_panel(result: Result) -> h.Node:
    roles = result.by_role.root, result.by_role.subagent
    rows = [
        ["Requests ok / failed", *(f"{r.requests.ok:,} / {r.requests.failed:,}" for r in roles)],
        ["Output tokens", *(amount(role.output_tokens) for role in roles)],
        ["TTFT p50, ms", *(amount(role.ttft_ms.p50) for role in roles)],
        ["TTFT p99, ms", *(amount(role.ttft_ms.p99) for role in roles)],
        ["TPOT p50, ms", *(amount(role.tpot_ms.p50) for role in roles)],
        ["Prefix hit rate", *(amount(role.prefix_hit, "share") for role in roles)],
    ]
    caption = "An agent waits for its subagents, so their tail latency delays the whole session."
    return panel("Root agents and subagents", caption, data_table(["", "root", "subagent"], rows))


def _slo_section(result: Result) -> h.Node:
    slo = result.slo
    if not slo:
        return None
    labels = {True: "met", False: "missed", None: "unknown"}
    rows = [
        [
            [code(name), badge(labels[limit.met])],
            amount(limit.limit),
            limit.reason or amount(limit.value),
            amount(limit.share, "share"),
        ]
        for name, limit in slo.limits.items()
    ]
    goodput = (
        f"Goodput is {amount(slo.goodput.output_tok_s, 'tok/s')}, from the "
        f"{amount(slo.goodput.share, 'share')} of requests that met every limit."
    )
    if slo.sessions_per_gpu:
        goodput += f" The SLO is met with {amount(slo.sessions_per_gpu)} sessions per GPU."
    table = data_table(["", "Limit", "Measured", "Requests within the limit"], rows)
    return section(["SLO", badge(labels[slo.met])], table, h.p(".caption")[goodput])


def _cache_misses_panel(result: Result) -> h.Node:
    """Return a table that splits the gap between the ideal and the measured hit rate by cause."""
    hit, gap = result.prefix_hit, result.prefix_hit.gap
    causes = {
        "Page rounding": gap.page_rounding,
        "Prefix still being computed": gap.still_computing,
        "Prefix lost": gap.lost,
        "\N{EM SPACE}evicted": gap.evicted,
        "\N{EM SPACE}routed to another rank": gap.routed_elsewhere,
        "Other": gap.other,
    }
    largest = max(share or 0 for share in causes.values()) or 1

    def cause_row(name: str, share: float) -> list[h.Node]:
        bar = h.rect(".part", width=f"{max(share, 0) / largest:.1%}", height="100%")
        return [name, f"{-share:z.2%}", h.svg(".bar")[bar]]

    def rate_row(name: str, rate: float | None) -> list[h.Node]:
        return [h.b[name], h.b["unknown" if rate is None else f"{rate:.2%}"], ""]

    rows = [
        rate_row("Ideal hit rate", hit.ideal),
        *(cause_row(name, share) for name, share in causes.items() if share is not None),
        rate_row("Measured hit rate", hit.rate),
    ]
    notes: list[str | None] = []
    if gap.lost_reason:
        notes.append(f"Lost prefixes cannot be split by cause: {gap.lost_reason}. ")
    if gap.prefill_s is None:
        notes.append(gap.reason or hit.reason)
    else:
        notes.append(f"Prefilling the missed tokens took about {amount(gap.prefill_s, 's')}.")
    table = data_table(["", "of prompt tokens", ""], rows)
    caption = "Each row is a reason why the server reused less than an unlimited cache would."
    return panel("Causes of cache misses", caption, table, h.p(".caption")[notes])


def _client_panel(result: Result) -> h.Node:
    client = result.client
    caption = "If a process uses almost a full core, the run measures the client, not the server."
    if not client.processes:
        return panel("Client health", caption, h.p(".empty")["No data."])
    rows = [
        [p.name, amount(p.cpu, "share"), amount(p.added_delay_ms), amount(p.peak_rss_mb)]
        for p in client.processes
    ]
    table = data_table(["Process", "CPU", "Added delay, ms", "Memory, MB"], rows)
    lags = (
        f"At p99, requests were sent {amount(client.send_lag_ms.p99, 'ms')} late, and the event "
        f"loop lagged by {amount(client.loop_lag_ms.p99, 'ms')}."
    )
    return panel("Client health", caption, table, h.p(".caption")[lags])


def _calibration_section(result: Result) -> h.Node:
    calibration = result.calibration
    if not calibration:
        return None
    tables = [data_table(headings, rows) for headings, *rows in calibration_tables(calibration)]
    if not tables:
        return None
    caption = (
        f"Each time is the median of {calibration.passes} passes, measured by the client at a "
        "fixed batch size."
    )
    return section(["Calibration", h.span(".caption")[caption]], tables)


def _diagnostics_section(result: Result) -> h.Node:
    table = data_table(["", ""], diagnostics_rows(result), text_columns=[1])
    return section("Diagnostics", table) if table else None


def _settings_section(result: Result) -> h.Node:
    def listing(title: str, values: Mapping[str, object] | None) -> h.Node:
        if not values:
            return None
        rows = [[code(key), code(value)] for key, value in sorted(values.items())]
        table = data_table(["Name", "Value"], rows, text_columns=[1])
        return panel(f"{title} ({len(rows)})", "", table)

    facts = {
        key: value
        for key, value in to_builtins(result.server).items()
        if key not in ("flags", "env")
    }
    environment = redact_stored_env(result.server.env, result.settings.show_env)
    listings = h.div(".columns.filtered")[
        listing("Run", to_builtins(result.settings) | {"fingerprint": result.workload.fingerprint}),
        listing("Server flags", result.server.flags),
        listing("Server", facts),
        listing("Labels", result.labels),
        listing("Server environment", environment),
    ]
    search = h.input("#filter", type="search", placeholder="Filter by name or value")
    return section("Settings", search, listings)
