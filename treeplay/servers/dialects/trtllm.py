"""Read TensorRT-LLM's trtllm-serve."""

from treeplay.servers.dialects.dialect import Counters, Dialect, GetJson, Rule
from treeplay.servers.dialects.replies import flatten, positive_int, text
from treeplay.servers.scraping.prometheus import read_series
from treeplay.store.manifest import ServerFacts

_RULES = (
    Rule("prompt_tokens", "trtllm_prompt_tokens_total"),
    Rule("output_tokens", "trtllm_generation_tokens_total"),
    Rule("requests", "trtllm_request_success_total"),
    Rule("cached.total", "trtllm_prompt_cached_tokens_total"),
    # Each verify step drafts exactly one token at position 0.
    Rule("verify_steps", "trtllm_spec_decode_drafted_tokens_total", "token_position", ("0",)),
    Rule("accepted_tokens", "trtllm_spec_decode_accepted_tokens_total"),
    Rule("running", "trtllm_num_requests_running"),
    Rule("queued", "trtllm_num_requests_waiting"),
    Rule("kv_usage", "trtllm_kv_cache_utilization"),
    Rule("queue_s", "trtllm_request_queue_time_seconds_sum"),
    Rule("dequeued", "trtllm_request_queue_time_seconds_count"),
)
_CONFIGS = {
    f"trtllm_{name}_config_info": name for name in ("model", "parallel", "speculative", "kv_cache")
}
_METRICS_OPTIONS = "set return_perf_metrics and enable_iter_perf_stats in its --config file"


async def _describe(facts: ServerFacts, get: GetJson, metrics_page: str) -> bool:
    if facts.kind != "trtllm" and "\ntrtllm_" not in metrics_page:
        return False
    facts.kind = "trtllm"
    facts.version = text(await get("/version"), "version")
    configs = {}
    for name, labels, _ in read_series(metrics_page, frozenset(_CONFIGS)):
        configs[_CONFIGS[name]] = {key: value for key, value in labels.items() if key != "pid"}
    flags = facts.flags = flatten(configs)
    facts.context_tokens = facts.context_tokens or positive_int(flags, "model.max_model_len")
    facts.gpus = positive_int(flags, "parallel.gpu_count")
    facts.speculative = "speculative" in configs if configs else None
    # N-gram drafts come from one pool for all requests, unless is_public_pool is turned off.
    facts.speculation_remembers = flags.get("speculative.spec_method") in ("NGram", "AUTO")
    return True


TRTLLM = Dialect(
    kind="trtllm",
    title="TensorRT-LLM",
    owners=("tensorrt_llm",),
    describe=_describe,
    # The route /metrics is a queue of JSON records, which each scrape would empty.
    counters=Counters(
        prefix="trtllm_",
        rules=_RULES,
        route="/prometheus/metrics",
        rank_label="dp_rank",
        appear_on_first_use=True,
    ),
    rejected_fields={"max_completion_tokens": "TensorRT-LLM accepts it only without max_tokens"},
    decode_counts_transfers=True,
    hit_hint=_METRICS_OPTIONS,
    speculation_flag="speculative_config in its --config file",
    speculation_hint=_METRICS_OPTIONS,
)
