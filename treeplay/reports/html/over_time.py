"""This module builds the charts that show a run over time."""

from collections.abc import Callable, Sequence
from statistics import fmean

import htpy as h

from treeplay.reports.html.charts import Axis, Line, chart
from treeplay.store.result import Result


def charts_over_time(result: Result, time: Axis) -> h.Node:
    client, server = result.series, result.server_metrics.series
    midpoints_s = [end_s - client.step_s / 2 for end_s in client.t_s]

    def client_line(name: str, values: Sequence[float | None], colour: str = "") -> Line:
        return Line(name, midpoints_s, values, "lines", colour, dashed=colour == "muted")

    def gauge_line(name: str, gauge: str, combine: Callable[[Sequence[float]], float]) -> Line:
        scrapes = zip(*server.columns(gauge)[0], strict=True)
        values = [None if None in by_rank else combine(by_rank) for by_rank in scrapes]
        return Line(name, server.t_s, values, "lines")

    latency = [
        client_line("TTFT p50", client.ttft_p50_ms),
        client_line("TTFT p90", client.ttft_p90_ms),
        client_line("TPOT p50", client.tpot_p50_ms),
    ]
    load = [
        client_line("requests in flight", client.in_flight),
        gauge_line("queued", "queued", sum),
        gauge_line("running", "running", sum),
        client_line("concurrent sessions", client.live_trees, "muted"),
    ]
    if any(client.failed):
        load.append(client_line("failed", client.failed, "bad"))
    hit_rates = [
        client_line("measured", client.prefix_hit),
        client_line("ideal", client.ideal_hit, "muted"),
    ]
    usage = [
        gauge_line("GPU, mean", "kv_usage", fmean),
        gauge_line("GPU, fullest rank", "kv_usage", max),
        gauge_line("host tier, fullest rank", "host_usage", max),
    ]
    return [
        chart(
            "Output throughput",
            "In a steady run, this is flat after the shaded priming and warm-up.",
            [client_line("output", client.output_tok_s)],
            time,
            Axis("tok/s"),
        ),
        chart(
            "Latency",
            "If TTFT keeps rising, the queue is growing.",
            latency,
            time,
            Axis("ms", log=True),
        ),
        chart(
            "Load",
            "Subagents add requests in flight; think time removes them.",
            load,
            time,
            Axis(),
        ),
        chart(
            "Input throughput",
            "Prompt tokens, cached or not, count when the first output token arrives.",
            [client_line("input", client.input_tok_s)],
            time,
            Axis("tok/s"),
        ),
        chart(
            "Prefix hit rate",
            "The ideal rate is what an unlimited cache would give.",
            hit_rates,
            time,
            Axis("share"),
        ),
        chart(
            "KV cache usage",
            "The server's gauges report this. A full cache evicts prefixes.",
            usage,
            time,
            Axis("share"),
        ),
    ]
