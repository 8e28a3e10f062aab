"""Rebuild the main series of SGLang and vLLM from the samples of a run that has no saved pages."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from treeplay.reports.inferencex.requests import Json, basic_stats, harness_stats
from treeplay.reports.inferencex.series.saved_pages import page_url
from treeplay.servers.scraping.counters import COUNTERS
from treeplay.store.record import NS_PER_S
from treeplay.store.sample import GAUGES, Reading, Sample

_Readings = list[tuple[int, float]]  # (time, value)
_SeriesKey = tuple[str, str, tuple[tuple[str, str], ...]]  # type, name, labels

# The samples hold these series only at the start and at the end of the load.
_START_AND_END_SERIES = {
    "sglang:max_total_num_tokens": "gauge",
    "vllm:external_prefix_cache_queries_total": "counter",
    "vllm:prompt_tokens_by_source_total": "counter",
}
_KEPT_LABELS = ("dp_rank", "engine", "source")


def sample_series(samples: Iterable[Sample], origin_ns: int) -> Json:
    """Return the `metrics` of server_metrics_export.json, from the "start" mark to the "end"."""
    points: dict[tuple[str, _SeriesKey], _Readings] = defaultdict(list)
    began_ns: dict[str, int] = {}  # by source
    for sample in samples:
        if sample.mark != "start" and not began_ns:
            continue
        # One server process may have been given under two names, and must count once.
        by_process = {r.process or source: (source, r) for source, r in sample.sources.items()}
        for source, reading in by_process.values():
            began_ns.setdefault(source, origin_ns + sample.t_ns)
            for key, value in _series_values(reading):
                points[source, key].append((origin_ns + sample.t_ns, value))
        if sample.mark == "end":
            break
    metrics: Json = {}
    for (source, (kind, name, labels)), readings in sorted(points.items()):
        if kind == "counter" and readings[0][0] > began_ns[source]:
            # A server lists a counter only after its first increase.
            readings.insert(0, (began_ns[source], 0))
        url = page_url(source)
        metric = metrics.setdefault(name, {"type": kind, "description": "", "series": []})
        figures = _counter(readings) if kind == "counter" else _gauge(readings)
        metric["series"].append({"endpoint_url": url, "labels": dict(labels), **figures})
    return metrics


def _series_values(reading: Reading) -> Iterator[tuple[_SeriesKey, float]]:
    """Yield each value under the server's own name, which the harness writes without `_total`."""
    counters = COUNTERS[reading.kind]
    for rule in (rule for rule in counters.rules if rule.is_exported):
        name = rule.series.removesuffix("_total")
        for field, value in reading.totals.items():
            stem, _, tier = field.partition(".")
            if rule.field in (field, stem):
                is_total = rule.field == field or tier == "total"
                tier_labels = () if is_total else ((rule.tier_label, tier),)
                yield ("counter", name, tier_labels), value
        kind = "gauge" if rule.field in GAUGES else "counter"
        for number, rank in reading.ranks.items():
            rank_value = getattr(rank, rule.field, None)
            if rank_value is not None:
                labels = [(counters.rank_label, number)]
                labels += [(rule.label, value) for value in rule.values if value]
                yield (kind, name, tuple(labels)), rank_value
    for name, all_labels, value in reading.raw:
        if name in _START_AND_END_SERIES and not all_labels.get("priority"):
            # The shard's labels are dropped, so that the shards of a DP rank are one series.
            kept_labels = tuple(
                (label, text) for label, text in all_labels.items() if label in _KEPT_LABELS
            )
            yield (_START_AND_END_SERIES[name], name.removesuffix("_total"), kept_labels), value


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
        return {"stats": None}  # It was read only once or it fell, so its increase is unknown.
    rates = np.array([part["rate"] for part in slices])
    total = points[-1][1] - points[0][1]
    stats = {"total": total, "rate": total * NS_PER_S / (points[-1][0] - points[0][0])}
    stats |= {f"rate_{name}": value for name, value in basic_stats(rates).items()}
    return {"stats": stats, "timeslices": slices}


def _gauge(points: _Readings) -> Json:
    slices = [
        {"start_ns": a_ns, "end_ns": b_ns, "avg": value, "min": value, "max": value}
        for (a_ns, value), (b_ns, _) in pairwise(points)
        if b_ns > a_ns
    ]
    return {"stats": harness_stats([value for _, value in points]), "timeslices": slices}
