"""vLLM."""

from treeplay.servers.dialects.dialect import Counters, Dialect, Get, Rule
from treeplay.servers.dialects.replies import flatten, objects, text, whole_number
from treeplay.servers.prometheus import read_series
from treeplay.store.manifest import ServerFacts

_CACHE, _DRAFTS = "vllm:cache_config_info", "vllm:spec_decode_num_drafts_total"
_RULES = (
    Rule("prompt_tokens", "vllm:prompt_tokens_total", is_exported=True),
    Rule("output_tokens", "vllm:generation_tokens_total", is_exported=True),
    Rule("requests", "vllm:request_success_total"),
    Rule("verify_steps", _DRAFTS, is_exported=True),
    Rule("accepted_tokens", "vllm:spec_decode_num_accepted_tokens_total", is_exported=True),
    Rule("looked_up_tokens", "vllm:prefix_cache_queries_total", is_exported=True),
    Rule("cached.device", "vllm:prefix_cache_hits_total", is_exported=True),
    Rule("cached.external", "vllm:external_prefix_cache_hits_total", is_exported=True),
    Rule("running", "vllm:num_requests_running", is_exported=True),
    Rule("queued", "vllm:num_requests_waiting", is_exported=True),
    Rule("kv_usage", "vllm:kv_cache_usage_perc", is_exported=True),
    Rule("decode_steps", "vllm:iteration_tokens_total_count"),
    Rule("decode_tokens", "vllm:generation_tokens_total"),
    Rule("prefill_tokens", "vllm:prompt_tokens_by_source_total", "source", ("local_compute",)),
    Rule("prefill_cached_tokens", "vllm:prompt_tokens_cached_total"),
    Rule("retractions", "vllm:num_preemptions_total"),
    Rule("queue_s", "vllm:request_queue_time_seconds_sum"),
    Rule("dequeued", "vllm:request_queue_time_seconds_count"),
    Rule("process", "vllm:prompt_tokens_created"),
)
_MARKED = (
    "vllm:cpu_kv_cache_usage_perc",
    "vllm:external_prefix_cache_queries_total",
    "vllm:gpu_cache_usage_perc",
)


async def _describe(facts: ServerFacts, get: Get, metrics_page: str) -> bool:
    if facts.kind != "vllm" and "\nvllm:" not in metrics_page:
        return False
    if facts.kind == "vllm":
        models = [model for model in objects(await get("/v1/models"), "data") if text(model, "id")]
        facts.tokenizer = text(models[0], "root") if models else None
    facts.kind, facts.version = "vllm", text(await get("/version"), "version")
    info = await get("/server_info")  # only in development mode
    flags = {"vllm_config": info["vllm_config"]} if "vllm_config" in info else {}
    series = list(read_series(metrics_page, frozenset((_CACHE, _DRAFTS))))
    if caches := [labels for name, labels, _ in series if name == _CACHE]:
        flags["cache_config"] = {key: caches[0][key] for key in caches[0] if key != "engine"}
        facts.speculative = any(name == _DRAFTS for name, _, _ in series)
        facts.page_size = whole_number(caches[0], "block_size")
    facts.flags = flatten(flags)
    return True


VLLM = Dialect(
    kind="vllm",
    title="vLLM",
    owner="vllm",
    describe=_describe,
    counters=Counters(
        prefix="vllm:", rules=_RULES, saved_at_marks=_MARKED, rank_label="engine", move_at_end=False
    ),
    takes_any_field=True,
    opens_at_first_output=True,
    decode_counts_transfers=True,
    rank_header="X-Data-Parallel-Rank",
    flush_route="/reset_prefix_cache",
    hit_hint="start vLLM with --enable-prompt-tokens-details, or give --metrics-url",
    tier_hint="start vLLM without --disable-log-stats, or give --metrics-url",
    speculation_hint="start vLLM with --speculative-config and without --disable-log-stats, "
    "or give --metrics-url",
    speculation_flag="--speculative-config",
)
