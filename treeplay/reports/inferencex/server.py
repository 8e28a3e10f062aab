"""Compute the aggregate's `server_metrics` from the harness's series, as InferenceX's adapters do.

There are adapters for SGLang, vLLM, TensorRT-LLM, ATOM and Dynamo. Dynamo's TensorRT-LLM workers
are read as TensorRT-LLM, and its SGLang workers as SGLang if the framework is `dynamo-sglang`.
Older checkouts of InferenceX read every Dynamo deployment as vLLM. The TensorRT-LLM adapter and
the choice for Dynamo's workers follow InferenceX's source, and have not been run against it.

These keys differ from InferenceX's:

- `gpu_total_tokens` counts each DP rank once. InferenceX takes it from the server's log, or else
  sums over the TP shards too.
- If SGLang has no counter by `cache_source`, `overall_cache_hit_rate` comes from the unlabelled
  counter, or is null. InferenceX takes the mean of a gauge.
- TensorRT-LLM's token and byte totals come from its counters. Some revisions of InferenceX look
  for names that end in `_total`, and find none.
"""

from collections import defaultdict
from collections.abc import Callable
from operator import itemgetter
from statistics import fmean

from treeplay.metrics.stats import ratio
from treeplay.reports.inferencex.requests import Json

_DIRECTIONS = ("gpu_to_cpu", "cpu_to_gpu")
_LOOKUPS = [f"{tier}prefix_cache_{n}" for tier in ("", "external_") for n in ("hits", "queries")]
# These keys are always present. They are null unless an adapter fills them in.
_NULLABLE_KEYS = {
    "cache": (
        *(f"{tier}_cache_hit_rate" for tier in ("gpu", "cpu", "external", "overall", "frontend")),
        *_LOOKUPS,
        *("frontend_cached_tokens", "frontend_input_tokens"),
        *("router_kv_hit_rate", "router_shared_cache_hit_rate"),
    ),
    "kv_cache": (
        *("gpu_usage_pct", "gpu_total_tokens"),
        *("cpu_usage_pct", "cpu_used_tokens", "cpu_total_tokens"),
    ),
    "kv_offload": tuple(
        name.format(direction)
        for name in ("bytes_{}", "time_{}", "bandwidth_{}_bytes_per_second")
        for direction in _DIRECTIONS
    ),
}
_VLLM_USAGE = ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc")
_VLLM_SOURCE_SERIES = (
    *("vllm:prompt_tokens", "vllm:generation_tokens", "vllm:prompt_tokens_by_source"),
    *("vllm:prefix_cache_hits", "vllm:prefix_cache_queries", "vllm:kv_cache_usage_perc"),
)
_COMPONENT_ROLES = {"prefill": "prefill", "backend": "decode", "decode": "decode"}
_COMPONENT_ROLES |= {"frontend": "router", "router": "router"}
_TRTLLM_ROLES = {
    **dict.fromkeys(("context", "ctx"), "prefill"),
    **dict.fromkeys(("generation", "gen", "backend"), "decode"),
    **dict.fromkeys(("aggregated", "prefill_and_decode", "agg"), "combined"),
}


class _Figures:
    """This combines the series of named families into one figure.

    A figure is None if there is no such series, or if any of them is unknown.
    """

    def __init__(self, metrics: Json, predicate: Callable[[Json], bool] = lambda _: True) -> None:
        self._metrics = metrics
        self._predicate = predicate

    def where(self, predicate: Callable[[Json], bool]) -> "_Figures":
        return _Figures(self._metrics, predicate)

    def series(self, *names: str) -> list[Json]:
        families = (self._metrics[name] for name in names if name in self._metrics)
        return [
            series for family in families for series in family["series"] if self._predicate(series)
        ]

    def all_series(self) -> list[Json]:
        return self.series(*self._metrics)

    def total(self, *names: str) -> float | None:
        return self._combined(names, ("total", "sum", "max"), sum)

    def peak(self, *names: str) -> float | None:
        return self._combined(names, ("max", "avg", "total"), max)

    def mean(self, *names: str) -> float | None:
        return self._combined(names, ("avg", "total"), fmean)

    def by_label(self, name: str, label: str) -> dict[str, float]:
        def value_of(series: Json) -> str:
            return str(series["labels"].get(label, "total"))

        if self.total(name) is None:
            return {}
        values = dict.fromkeys(map(value_of, self.series(name)))
        return {value: self._with_value(value_of, value).total(name) or 0.0 for value in values}

    def by_source(self, *names: str) -> dict[str, "_Figures"]:
        ids = sorted(set(map(_source_id, self.series(*names))))
        return {source_id: self._with_value(_source_id, source_id) for source_id in ids}

    def by_endpoint(self) -> dict[str, "_Figures"]:
        url_of = itemgetter("endpoint_url")
        return {
            url: self._with_value(url_of, url)
            for url in sorted(set(map(url_of, self.all_series())))
        }

    def _with_value(self, key: Callable[[Json], str], value: str) -> "_Figures":
        return self.where(lambda series: key(series) == value)

    def _combined(
        self, names: tuple[str, ...], keys: tuple[str, ...], combine: Callable[[list[float]], float]
    ) -> float | None:
        """Combine, over the series, the first of `keys` that each one's statistics have."""
        all_stats = [series["stats"] for series in self.series(*names)]
        if None in all_stats:
            return None
        values = []
        for stats in all_stats:
            present = [stats[key] for key in keys if key in stats]
            if present:  # An empty histogram has none of the keys.
                values.append(present[0])
        return combine(values) if values else None


def adapter_of(metrics: Json, framework: str) -> str | None:
    """Return the name of the adapter that InferenceX would choose, or None if it has none."""
    candidates = [
        adapter
        for adapter, (prefixes, _) in _ADAPTERS.items()
        if any(name.startswith(prefixes) for name in metrics)
    ]
    if framework.lower() == "dynamo-sglang" and "sglang" in candidates:
        return "sglang"
    if metrics and framework.lower().startswith("dynamo") and "trtllm" not in candidates:
        return "dynamo-vllm"
    return next(iter(candidates), None)


def server_metrics(
    metrics: Json, framework: str, pool_tokens: int | None, request_totals: Json
) -> Json:
    """Return `server_metrics`. `request_totals` stand in for any counters that are missing."""
    adapter = adapter_of(metrics, framework)
    out: Json = {
        "present": bool(metrics),
        "adapter": adapter or "none",
        "metric_count": len(metrics),
        **{section: dict.fromkeys(keys) for section, keys in _NULLABLE_KEYS.items()},
        "tokens": request_totals | {"prompt_by_source": _prompt_by_source(None, None, None, {})},
        "sources": [],
    }
    out["cache"]["cached_tokens_by_source"] = {}
    if adapter:
        _, fill_in = _ADAPTERS[adapter]
        fill_in(_Figures(metrics), out)
    out["cache"]["external_cache_hit_rate"] = out["cache"]["cpu_cache_hit_rate"]
    out["kv_cache"]["gpu_total_tokens"] = pool_tokens or out["kv_cache"]["gpu_total_tokens"]
    return out


def _sglang(figures: _Figures, out: Json) -> None:
    prompt = figures.total("sglang:prompt_tokens")
    _set_totals(out, prompt, figures.total("sglang:generation_tokens"))
    cached = figures.by_label("sglang:cached_tokens", "cache_source")
    device = cached.get("device")
    host = cached.get("host")
    out["cache"] |= {
        "gpu_cache_hit_rate": ratio(device, prompt),
        "cpu_cache_hit_rate": ratio(host, prompt),
        "overall_cache_hit_rate": ratio(sum(cached.values()), prompt) if cached else None,
        "cached_tokens_by_source": cached,
    }
    used = figures.peak("sglang:hicache_host_used_tokens")
    size = figures.peak("sglang:hicache_host_total_tokens")
    out["kv_cache"] |= {
        "gpu_usage_pct": _as_fraction(figures.peak("sglang:token_usage")),
        "gpu_total_tokens": _sglang_pool(figures),
        "cpu_usage_pct": ratio(used, size),
        "cpu_used_tokens": used,
        "cpu_total_tokens": size,
    }
    computing = figures.where(lambda series: series["labels"].get("mode") == "prefill_compute")
    computed = computing.total("sglang:realtime_tokens")
    out["tokens"]["prompt_by_source"] = _prompt_by_source(device, host, computed, cached)


def _sglang_pool(figures: _Figures) -> float | None:
    """Return the total size of the KV pools. Each TP shard repeats the size of its DP rank."""
    by_rank: dict[object, float] = defaultdict(float)
    for series in figures.series("sglang:max_total_num_tokens"):
        rank = series["endpoint_url"], *map(series["labels"].get, ("worker_addr", "dp_rank"))
        by_rank[rank] = max(by_rank[rank], (series["stats"] or {}).get("max", 0))
    return sum(by_rank.values()) or None


def _vllm(figures: _Figures, out: Json) -> None:
    _set_totals(out, figures.total("vllm:prompt_tokens"), figures.total("vllm:generation_tokens"))
    lookups = {name: figures.total(f"vllm:{name}") for name in _LOOKUPS}
    hits, queries, external_hits, external_queries = lookups.values()
    gpu_rate = overall = ratio(hits, queries)
    cpu_rate = ratio(external_hits, external_queries)
    if raw := figures.by_label("vllm:prompt_tokens_by_source", "source"):
        local = raw.get("local_cache_hit")
        external = raw.get("external_kv_transfer")
        all_tokens = sum(raw.values())
        gpu_rate = _or_else(ratio(local, all_tokens), gpu_rate)
        cpu_rate = _or_else(ratio(external, all_tokens), cpu_rate)
        overall = ratio((local or 0) + (external or 0), all_tokens)
        by_source = _prompt_by_source(local, external, raw.get("local_compute"), raw)
        out["tokens"]["prompt_by_source"] = by_source
    out["cache"] |= lookups | {"overall_cache_hit_rate": overall}
    out["cache"] |= {"gpu_cache_hit_rate": gpu_rate, "cpu_cache_hit_rate": cpu_rate}
    out["kv_cache"]["gpu_usage_pct"] = _as_fraction(figures.peak(*_VLLM_USAGE))
    out["kv_cache"]["cpu_usage_pct"] = _as_fraction(figures.peak("vllm:cpu_kv_cache_usage_perc"))
    for direction in _DIRECTIONS:
        moved_bytes = figures.total(f"vllm:kv_offload_bytes_{direction}")
        seconds = figures.total(f"vllm:kv_offload_time_{direction}")
        out["kv_offload"] |= {f"bytes_{direction}": moved_bytes, f"time_{direction}": seconds}
        out["kv_offload"][f"bandwidth_{direction}_bytes_per_second"] = ratio(moved_bytes, seconds)
    out["sources"] = [
        {
            "id": name,
            "role": name.partition("|")[0],
            "prompt_tokens": source.total("vllm:prompt_tokens"),
            "generation_tokens": source.total("vllm:generation_tokens"),
            "prefix_cache_hit_rate": ratio(
                source.total("vllm:prefix_cache_hits"), source.total("vllm:prefix_cache_queries")
            ),
            "gpu_kv_cache_usage_pct": _as_fraction(source.peak(*_VLLM_USAGE)),
        }
        for name, source in figures.by_source(*_VLLM_SOURCE_SERIES).items()
    ]


def _source_id(series: Json) -> str:
    labels = series["labels"]
    component = labels.get("dynamo_component") or labels.get("component")
    ranks = [f"{key}={labels[key]}" for key in ("worker_id", "dp_rank", "engine") if key in labels]
    return "|".join([_COMPONENT_ROLES.get(component, "combined"), series["endpoint_url"], *ranks])


def _dynamo(figures: _Figures, out: Json) -> None:
    _vllm(figures, out)
    prompt = figures.total("dynamo_frontend_input_sequence_tokens")
    cached = figures.total("dynamo_frontend_cached_tokens")
    _set_totals(out, prompt, figures.total("dynamo_frontend_output_tokens"))
    out["cache"] |= {"frontend_cached_tokens": cached, "frontend_input_tokens": prompt}
    out["cache"]["frontend_cache_hit_rate"] = ratio(cached, prompt)
    for name in ("router_kv_hit_rate", "router_shared_cache_hit_rate"):
        out["cache"][name] = _as_fraction(figures.mean(f"dynamo_component_{name}"))
    usage = _as_fraction(figures.peak("dynamo_component_gpu_cache_usage_percent"))
    out["kv_cache"]["gpu_usage_pct"] = _or_else(out["kv_cache"]["gpu_usage_pct"], usage)


def _atom(figures: _Figures, out: Json) -> None:
    def total(stem: str) -> float | None:
        names = f"atom:{stem}", f"atom:{stem}_total", f"atom_{stem}", f"atom_{stem}_total"
        return figures.total(*names)

    _set_totals(out, total("prompt_tokens"), total("generation_tokens"))
    cached = total("prefix_cache_cached_tokens")
    all_tokens = total("prefix_cache_full_tokens")
    loaded = total("lmcache_loaded_tokens")
    out["cache"] |= dict(zip(_LOOKUPS, (cached, all_tokens, loaded, all_tokens), strict=True))
    out["cache"] |= {
        "gpu_cache_hit_rate": ratio(cached, all_tokens),
        "cpu_cache_hit_rate": ratio(loaded, all_tokens),
        # The cached tokens may already include the loaded ones, so the two are not added.
        "overall_cache_hit_rate": ratio(cached, all_tokens),
    }
    usage = figures.peak("atom:kv_cache_usage_ratio", "atom_kv_cache_usage_ratio")
    out["kv_cache"]["gpu_usage_pct"] = _as_fraction(usage)


def _trtllm(figures: _Figures, out: Json) -> None:
    prompt = _or_else(
        figures.total("dynamo_frontend_input_sequence_tokens"),
        figures.total("trtllm_prompt_tokens"),
    )
    generation = _or_else(
        figures.total("dynamo_frontend_output_tokens"), figures.total("trtllm_generation_tokens")
    )
    _set_totals(out, prompt, generation)
    cached = figures.total("trtllm_prompt_cached_tokens")
    by_tier = {} if cached is None else {"device": cached}
    rate = _trtllm_hit_rate(figures, prompt)
    out["cache"] |= {"gpu_cache_hit_rate": rate, "overall_cache_hit_rate": rate}
    out["cache"]["cached_tokens_by_source"] = by_tier
    computed = None if prompt is None or cached is None else max(prompt - cached, 0)
    out["tokens"]["prompt_by_source"] = _prompt_by_source(cached, None, computed, by_tier)
    block_tokens = figures.peak("trtllm_kv_cache_tokens_per_block")
    blocks = figures.total("trtllm_kv_cache_max_blocks")
    out["kv_cache"] |= {
        "gpu_usage_pct": _as_fraction(figures.peak("trtllm_kv_cache_utilization")),
        "cpu_usage_pct": _as_fraction(figures.peak("trtllm_kv_cache_host_utilization")),
        "gpu_total_tokens": blocks * block_tokens if blocks and block_tokens else None,
    }
    out["kv_offload"]["bytes_gpu_to_cpu"] = figures.total("trtllm_kv_cache_offload_bytes")
    out["kv_offload"]["bytes_cpu_to_gpu"] = figures.total("trtllm_kv_cache_onboard_bytes")
    out["sources"] = [
        _trtllm_source(url, endpoint) for url, endpoint in figures.by_endpoint().items()
    ]


def _trtllm_hit_rate(figures: _Figures, prompt: float | None) -> float | None:
    counted = ratio(figures.total("trtllm_prompt_cached_tokens"), prompt)
    return _or_else(_as_fraction(figures.mean("trtllm_kv_cache_hit_rate")), counted)


def _trtllm_source(url: str, figures: _Figures) -> Json:
    role = "worker"
    for labels in (series["labels"] for series in figures.all_series()):
        if mode := labels.get("disaggregation_mode") or labels.get("dynamo_component"):
            role = _TRTLLM_ROLES.get(mode.lower(), mode.lower())
    prompt = figures.total("trtllm_prompt_tokens")
    return {
        "id": f"{role}|{url}",
        "role": role,
        "prompt_tokens": prompt,
        "generation_tokens": figures.total("trtllm_generation_tokens"),
        "prefix_cache_hit_rate": _trtllm_hit_rate(figures, prompt),
        "gpu_kv_cache_usage_pct": _as_fraction(figures.peak("trtllm_kv_cache_utilization")),
    }


# InferenceX tries the adapters in this order. Each is chosen by the prefixes of its series.
_ADAPTERS: dict[str, tuple[tuple[str, ...], Callable[[_Figures, Json], None]]] = {
    "trtllm": (("trtllm_",), _trtllm),
    "dynamo-vllm": (("dynamo_",), _dynamo),
    "atom": (("atom:", "atom_"), _atom),
    "sglang": (("sglang:",), _sglang),
    "vllm": (("vllm:",), _vllm),
}


def _set_totals(out: Json, prompt: float | None, generation: float | None) -> None:
    totals = {"prompt_total": prompt, "generation_total": generation}
    out["tokens"] |= {name: float(round(n)) for name, n in totals.items() if n is not None}


def _prompt_by_source(
    gpu: float | None, cpu: float | None, computed: float | None, raw: Json
) -> Json:
    hits = {"gpu_cache_hit": gpu, "cpu_or_external_cache_hit": cpu}
    return {**hits, "computed": computed, "raw": raw}


def _or_else(value: float | None, fallback: float | None) -> float | None:
    return fallback if value is None else value


def _as_fraction(gauge: float | None) -> float | None:
    """Return a gauge as a fraction. Some servers publish it as a percentage."""
    return gauge / 100 if gauge is not None and gauge > 1.5 else gauge
