"""The few series that a run's samples hold, for a run folder without the server's pages."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from treeplay.reports.inferencex.requests import Json, harness_stats, spread
from treeplay.reports.inferencex.saved_pages import page_url
from treeplay.servers.counters import COUNTERS
from treeplay.store.record import NS_PER_S
from treeplay.store.sample import GAUGES, Reading, Sample

_Readings = list[tuple[int, float]]  # (time, value)
_SeriesKey = tuple[str, str, tuple[tuple[str, str], ...]]  # type, name, labels

# These are saved only at the start and the end.
_MARKED = {
    "sglang:max_total_num_tokens": "gauge",
    "vllm:external_prefix_cache_queries_total": "counter",
    "vllm:prompt_tokens_by_source_total": "counter",
}


def sample_series(samples: Iterable[Sample], origin_ns: int) -> Json:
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
        url = page_url(source)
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
    stats |= {f"rate_{name}": value for name, value in spread(rates).items()}
    return {"stats": stats, "timeslices": slices}


def _gauge(points: _Readings) -> Json:
    slices = [
        {"start_ns": a_ns, "end_ns": b_ns, "avg": value, "min": value, "max": value}
        for (a_ns, value), (b_ns, _) in pairwise(points)
        if b_ns > a_ns
    ]
    return {"stats": harness_stats([value for _, value in points]), "timeslices": slices}
