"""A run's charts against time."""

from collections.abc import Callable, Sequence
from statistics import fmean

import htpy as h

from treeplay.reports.html.charts import Axis, Line, chart
from treeplay.store.result import Result


def over_time(result: Result, time: Axis) -> h.Node:
    series, server = result.series, result.server_metrics.series
    middles_s = [end_s - series.step_s / 2 for end_s in series.t_s]

    def ours(name: str, values: Sequence[float | None], colour: str = "") -> Line:
        return Line(name, middles_s, values, "lines", colour, dashed=colour == "muted")

    def theirs(name: str, gauge: str, combine: Callable[[Sequence[float]], float]) -> Line:
        steps = zip(*server.columns(gauge)[0], strict=True)
        values = [None if None in step else combine(step) for step in steps]
        return Line(name, server.t_s, values, "lines")

    output, prompts = [ours("output", series.output_tok_s)], [ours("input", series.input_tok_s)]
    latency = [ours("TTFT p50", series.ttft_p50_ms), ours("TTFT p90", series.ttft_p90_ms)]
    latency += [ours("TPOT p50", series.tpot_p50_ms)]
    load = [ours("in flight", series.in_flight), theirs("queued", "queued", sum)]
    load += [theirs("running", "running", sum), ours("live trees", series.live_trees, "muted")]
    load += [ours("failed", series.failed, "bad")] if any(series.failed) else []
    hits = [ours("real", series.prefix_hit), ours("ideal", series.ideal_hit, "muted")]
    use = [theirs("KV, mean", "kv_usage", fmean), theirs("KV, fullest rank", "kv_usage", max)]
    use += [theirs("host, fullest", "host_usage", max)]
    rate, ms, share = Axis("tok/s"), Axis("ms", log=True), Axis("share")
    charts = [
        ("Output throughput", "Level after the shaded warm-up means a steady run.", output, rate),
        ("Latency", "TTFT that keeps rising means a growing queue.", latency, ms),
        ("Load", "Fan-out adds requests to a tree; think time takes them away.", load, Axis()),
        ("Input throughput", "Prompt tokens, cached or not, at their first token.", prompts, rate),
        ("Prefix hit", "Ideal is what an unlimited cache would give.", hits, share),
        ("Cache use", "From the server's gauges. A full pool evicts prefixes.", use, share),
    ]
    return [chart(title, aid, lines, time, y) for title, aid, lines, y in charts]
