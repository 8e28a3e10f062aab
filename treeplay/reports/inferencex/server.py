"""The server's samples as the harness's series, and InferenceX's figures from such series."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from treeplay.metrics.stats import ratio
from treeplay.reports.inferencex.requests import Json
from treeplay.servers.counters import COUNTERS
from treeplay.store.record import NS_PER_S
from treeplay.store.sample import GAUGES, Reading, Sample

_Readings = list[tuple[int, float]]  # (time, value)
_SeriesKey = tuple[str, str, tuple[tuple[str, str], ...]]  # type, name, labels

PERCENTILES = (1, 5, 10, 25, 50, 75, 90, 95, 99)

# These are saved only at the start and the end.
_MARKED = {
    "sglang:max_total_num_tokens": "gauge",
    "vllm:external_prefix_cache_queries_total": "counter",
    "vllm:prompt_tokens_by_source_total": "counter",
}
_LOOKUPS = [f"{tier}prefix_cache_{n}" for tier in ("", "external_") for n in ("hits", "queries")]
_DYNAMO_KEYS = (
    *("frontend_cache_hit_rate", "frontend_cached_tokens", "frontend_input_tokens"),
    *("router_kv_hit_rate", "router_shared_cache_hit_rate"),
)


def harness_series(samples: Iterable[Sample], origin_ns: int) -> Json:
    """`metrics` of server_metrics_export.json, from the "start" mark to the "end" mark."""
    points: dict[tuple[str, _SeriesKey], _Readings] = defaultdict(list)
    began_ns: dict[str, int] = {}  # by source
    for sample in samples:
        if sample.mark != "start" and not began_ns:
            continue
        # One server may have been given two names.
        once = {r.process or source: (source, r) for source, r in sample.sources.items()}
        for source, reading in once.values():
            began_ns.setdefault(source, origin_ns + sample.t_ns)
            for key, value in _named(reading):
                points[source, key].append((origin_ns + sample.t_ns, value))
        if sample.mark == "end":
            break
    metrics: Json = {}
    for (source, (kind, name, labels)), seen in sorted(points.items()):
        if kind == "counter" and seen[0][0] > began_ns[source]:
            seen.insert(0, (began_ns[source], 0))  # it is listed only after its first increase
        url = source if source.endswith("metrics") else f"{source}/metrics"
        metric = metrics.setdefault(name, {"type": kind, "description": "", "series": []})
        figures = _counter(seen) if kind == "counter" else _gauge(seen)
        metric["series"].append({"endpoint_url": url, "labels": dict(labels), **figures})
    return metrics


def _named(reading: Reading) -> Iterator[tuple[_SeriesKey, float]]:
    """Back to the server's names, which the harness writes without `_total`."""
    counters = COUNTERS[reading.kind]
    for rule in (rule for rule in counters.rules if rule.is_exported):
        name = rule.series.removesuffix("_total")
        for field, value in reading.totals.items():
            stem, _, tier = field.partition(".")
            if rule.field in (field, stem):
                is_whole = rule.field == field or tier == "total"
                yield ("counter", name, () if is_whole else ((rule.tier_label, tier),)), value
        for number, rank in reading.ranks.items():
            if (of_rank := getattr(rank, rule.field, None)) is not None:
                labels = [(counters.rank_label, number)]
                labels += [(rule.label, value) for value in rule.values if value]
                yield ("gauge" if rule.field in GAUGES else "counter", name, tuple(labels)), of_rank
    for name, all_labels, value in reading.raw:
        if name in _MARKED and not all_labels.get("priority"):
            # Without the shard's labels, so that the shards of a rank are one series.
            kept = tuple(p for p in all_labels.items() if p[0] in ("dp_rank", "engine", "source"))
            yield (_MARKED[name], name.removesuffix("_total"), kept), value


def _counter(points: _Readings) -> Json:
    slices = [
        {
            "start_ns": a_ns,
            "end_ns": b_ns,
            "total": b - a,
            "rate": (b - a) * NS_PER_S / (b_ns - a_ns),
        }
        for (a_ns, a), (b_ns, b) in pairwise(points)
        if b_ns > a_ns
    ]
    if not slices or any(part["total"] < 0 for part in slices):
        return {"stats": None}  # read once, or it fell: its increase is unknown
    rates, total = np.array([part["rate"] for part in slices]), points[-1][1] - points[0][1]
    stats = {"total": total, "rate": total * NS_PER_S / (points[-1][0] - points[0][0])}
    stats |= {f"rate_{name}": value for name, value in _spread(rates).items()}
    return {"stats": stats, "timeslices": slices}


def _gauge(points: _Readings) -> Json:
    slices = [
        {"start_ns": a_ns, "end_ns": b_ns, "avg": value, "min": value, "max": value}
        for (a_ns, value), (b_ns, _) in pairwise(points)
        if b_ns > a_ns
    ]
    return {"stats": harness_stats([value for _, value in points]), "timeslices": slices}


def _spread(numbers: Any) -> Json:
    reducers: Json = {"avg": np.mean, "min": np.min, "max": np.max, "std": np.std}
    return {name: float(reduce(numbers)) for name, reduce in reducers.items()}


def harness_stats(numbers: list[float]) -> Json:
    ranked = zip(PERCENTILES, np.percentile(numbers, PERCENTILES), strict=True)
    return _spread(numbers) | {f"p{p}": float(value) for p, value in ranked}


def csv_rows(metrics: Json) -> Iterator[list[Any]]:
    """server_metrics_export.csv: a table of gauges, an empty line, and a table of counters."""
    by_type = sorted(metrics.items(), key=lambda item: (item[1]["type"] != "gauge", item[0]))
    for number, (kind, group) in enumerate(groupby(by_type, lambda item: item[1]["type"])):
        found = [(name, one) for name, metric in group for one in metric["series"] if one["stats"]]
        labels = sorted({label for _, one in found for label in one["labels"]})
        stats = list(found[0][1]["stats"]) if found else []
        if number:
            yield []
        yield ["Endpoint", "Type", "Metric", "Unit", *stats, *labels, "Description"]
        for name, one in found:
            host = one["endpoint_url"].partition("://")[2].removesuffix("/metrics")
            figures = [f"{value:.4f}" for value in one["stats"].values()]
            yield [host, kind, name, "", *figures, *map(one["labels"].get, labels), ""]


def server_metrics(metrics: Json, pool_tokens: int | None, own_totals: Json) -> Json:
    """`own_totals` are the sums over the requests, which stand in for missing counters."""
    adapter = next(iter(metrics), "none").partition(":")[0]

    def figure(name: str, stat: str = "total", combine: Callable[..., Any] = sum) -> Any:
        found = [(one["stats"] or {}).get(stat) for one in series(name)]
        return combine(found) if found and None not in found else None

    def series(name: str) -> list[Json]:
        return list(metrics.get(f"{adapter}:{name}", {}).get("series", ()))

    def by_label(name: str, label: str) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        for one in series(name) if figure(name) is not None else ():
            sums[one["labels"].get(label, "total")] += one["stats"]["total"]
        return dict(sums)

    prompt = figure("prompt_tokens")
    if adapter == "vllm":
        raw = by_label("prompt_tokens_by_source", "source")
        gpu, cpu = raw.get("local_cache_hit"), raw.get("external_kv_transfer")
        computed, whole = raw.get("local_compute"), sum(raw.values())
        cached = (gpu or 0) + (cpu or 0)
    else:
        raw = by_label("cached_tokens", "cache_source")
        gpu, cpu = raw.get("device"), raw.get("host")
        computed, whole, cached = figure("realtime_tokens"), prompt, sum(raw.values())
    hit = {"gpu": ratio(gpu, whole), "cpu": ratio(cpu, whole), "overall": ratio(cached, whole)}
    lookups = {name: figure(name) for name in _LOOKUPS}
    if not raw:  # older vLLM has only these; for any other server they are null
        hits, queries, external_hits, external_queries = lookups.values()
        hit["gpu"] = hit["overall"] = ratio(hits, queries)
        hit["cpu"] = ratio(external_hits, external_queries)
    used, size = (figure(f"hicache_host_{name}_tokens", "max", max) for name in ("used", "total"))
    usage = figure("kv_cache_usage_perc" if adapter == "vllm" else "token_usage", "max", max)
    totals = {"prompt_total": prompt, "generation_total": figure("generation_tokens")}
    return {
        "present": bool(metrics),
        "adapter": adapter,
        "metric_count": len(metrics),
        "cache": {
            **{f"{tier}_cache_hit_rate": rate for tier, rate in hit.items()},
            "external_cache_hit_rate": hit["cpu"],
            "cached_tokens_by_source": {} if adapter == "vllm" else raw,
            **lookups,
            **dict.fromkeys(_DYNAMO_KEYS),
        },
        "kv_cache": {
            "gpu_usage_pct": usage,
            "gpu_total_tokens": pool_tokens or figure("max_total_num_tokens", "max"),
            "cpu_usage_pct": ratio(used, size),
            "cpu_used_tokens": used,
            "cpu_total_tokens": size,
        },
        "kv_offload": {
            name.format(way): None
            for name in ("bytes_{}", "time_{}", "bandwidth_{}_bytes_per_second")
            for way in ("gpu_to_cpu", "cpu_to_gpu")
        },
        "tokens": {
            **own_totals,
            **{name: total for name, total in totals.items() if total is not None},
            "prompt_by_source": {
                "gpu_cache_hit": gpu,
                "cpu_or_external_cache_hit": cpu,
                "computed": computed,
                "raw": raw,
            },
        },
        "sources": [],
    }
