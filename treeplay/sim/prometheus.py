"""Publish the engine's counters and gauges as SGLang's /metrics and /v1/loads do."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from treeplay.sim.disaggregation import DecodeRank
from treeplay.sim.engine import Engine
from treeplay.sim.rank import EngineRank
from treeplay.sim.request import NS_PER_S

# A line holds a name without its "sglang:" prefix, the labels as text, and a value.
MetricLine = tuple[str, str, float]

_QUEUE_TIME = "queue_time_seconds"


def render(engine: Engine) -> str:
    families: dict[str, list[str]] = {}
    for name, labels, value in metric_lines(engine):
        family = name
        kind = "counter" if name.endswith("_total") else "gauge"
        if name.startswith(_QUEUE_TIME):
            family, kind = _QUEUE_TIME, "summary"  # SGLang's histogram, without the buckets
        if family not in families:
            families[family] = [f"# TYPE sglang:{family} {kind}\n"]
        families[family].append(f"sglang:{name}{{{labels}}} {float(value)}\n")
    return "".join(line for lines in families.values() for line in lines)


def metric_lines(engine: Engine) -> list[MetricLine]:
    model = engine.settings.served_model_name
    model = model.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    server_labels = f'engine_type="{engine.role}",model_name="{model}"'
    lines = list(_request_counters(engine, server_labels))
    lines.append(
        ("startup_time_seconds", f'{server_labels},phase="scheduler_e2e"', engine.startup_s)
    )
    if engine.http_process:
        cpu_s = engine.http_process.cpu_ns / NS_PER_S
        lines.append(("process_cpu_seconds_total", 'component="tokenizer"', cpu_s))
    for index, rank in enumerate(engine.ranks):
        rank.catch_up()
        dp_rank = f'dp_rank="{index}",' if len(engine.ranks) > 1 else ""
        labels = f'{dp_rank}{server_labels},moe_ep_rank="0",pp_rank="0",tp_rank="0"'
        lines += _pass_counters(rank, labels)
        lines += _cache_counters(rank, index)
        lines += [(name, labels, value) for name, value in _rank_gauges(rank).items()]
    # As in SGLang, a counter is absent until it first moves.
    return [
        (name, labels, value)
        for name, labels, value in lines
        if value or not name.endswith("_total")
    ]


def loads(engine: Engine) -> list[dict[str, Any]]:
    return [_rank_load(rank, index) for index, rank in enumerate(engine.ranks)]


def _rank_load(rank: EngineRank, index: int) -> dict[str, Any]:
    rank.catch_up()
    cache, sums = rank.cache, rank.step_sums
    step_us, batch_by_us = sums.ns / 1000, sums.batch_by_ns / 1000
    moments = sums.steps, sums.batch, step_us, sums.batch_squared, batch_by_us, rank.decode_tokens
    return {
        "dp_rank": index,
        "num_running_reqs": rank.load - rank.waiting,
        "num_waiting_reqs": rank.waiting,
        "num_used_tokens": cache.used_tokens,
        "max_total_num_tokens": cache.device_tokens,
        "max_running_requests": rank.settings.max_running_requests,
        "token_usage": round(cache.used_tokens / cache.device_tokens, 4),
        "cache_hit_rate": round(rank.latest_hit_rate, 4),
        "total_prefill_uncached_tokens": rank.computed_tokens,
        "total_prefill_busy_us": rank.prefill_ns // 1000,
        "decode_moments": [float(value) for value in moments] if sums.steps else None,
    }


def _request_counters(engine: Engine, server_labels: str) -> Iterator[MetricLine]:
    """Yield the counters that move only when a request ends, and that have no rank label."""
    ended: Counter[tuple[str, bool]] = Counter()
    for rank in engine.ranks:
        ended.update(rank.ended)
    for streaming in (False, True):
        labels = f'{server_labels},is_streaming="{str(streaming).lower()}"'
        yield "prompt_tokens_total", labels, ended["prompt", streaming]
        yield "generation_tokens_total", labels, ended["generated", streaming]
        yield "num_requests_total", labels, ended["requests", streaming]
    for tier in ("device", "host"):
        labels = f'cache_source="{tier}",{server_labels}'
        yield "cached_tokens_total", labels, ended[tier, False] + ended[tier, True]
    if engine.speed.draft_tokens:
        yield "spec_verify_calls_total", server_labels, ended["steps", False] + ended["steps", True]


def _pass_counters(rank: EngineRank, labels: str) -> Iterator[MetricLine]:
    for name, mode, value in (
        ("cuda_graph_passes_total", "prefill_none", rank.prefill_passes),
        ("cuda_graph_passes_total", "decode_cuda_graph", rank.decode_passes),
        ("realtime_tokens_total", "prefill_compute", rank.computed_tokens),
        ("realtime_tokens_total", "prefill_cache", rank.device_hit_tokens + rank.host_hit_tokens),
        ("realtime_tokens_total", "decode", rank.decode_tokens),
        ("prefill_effective_tokens_total", "input", rank.computed_tokens),
        ("prefill_effective_tokens_total", "device_hit", rank.device_hit_tokens),
        ("prefill_effective_tokens_total", "host_hit", rank.host_hit_tokens),
    ):
        yield name, f'{labels},mode="{mode}"', value
    yield f"{_QUEUE_TIME}_sum", labels, rank.queued_ns / NS_PER_S
    yield f"{_QUEUE_TIME}_count", labels, rank.admitted


def _cache_counters(rank: EngineRank, index: int) -> Iterator[MetricLine]:
    labels = f'cache_type="UnifiedRadixCache",dp_rank="{index}",pp_rank="0",tp_rank="0"'
    yield "evicted_tokens_total", labels, rank.cache.evicted_tokens
    if rank.cache.host_tokens:
        yield "hicache_backup_tokens_total", f'{labels},pool="kv"', rank.cache.inserted_tokens
        yield "load_back_tokens_total", f'{labels},pool="kv"', rank.cache.loaded_tokens


def _rank_gauges(rank: EngineRank) -> dict[str, float]:
    cache = rank.cache
    decoding = [req for req in rank.running if req.generated_tokens]
    speculating = rank.speed.draft_tokens and rank.decode_passes
    gauges = {
        "num_running_reqs": len(decoding),
        "num_queue_reqs": len(rank.queue),
        "decode_sum_seq_lens": sum(req.prompt.tokens + req.generated_tokens for req in decoding),
        "max_total_num_tokens": cache.device_tokens,
        "num_used_tokens": cache.used_tokens,
        "token_usage": cache.used_tokens / cache.device_tokens,
        "kv_used_tokens": cache.used_tokens,
        "kv_evictable_tokens": cache.evictable_tokens,
        "kv_available_tokens": cache.device_tokens - cache.used_tokens - cache.evictable_tokens,
        "cache_hit_rate": rank.latest_hit_rate,
        "spec_accept_length": rank.speed.accept_length if speculating else 0,
        "page_size": cache.page_size,
        "context_len": rank.settings.context_length,
    }
    if isinstance(rank, DecodeRank):
        gauges["num_queue_reqs"] = 0
        gauges["num_decode_prealloc_queue_reqs"] = len(rank.queue)
        gauges["num_decode_transfer_queue_reqs"] = rank.waiting - len(rank.queue)
    if cache.host_tokens:
        gauges["hicache_host_total_tokens"] = cache.host_tokens
        gauges["hicache_host_used_tokens"] = min(cache.host_demand_tokens, cache.host_tokens)
    return gauges
