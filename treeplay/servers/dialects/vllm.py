"""Read vLLM's settings and counters."""

import math
import re
from typing import Any

from treeplay.servers.dialects.dialect import Counters, Dialect, GetJson, Profiling, Rule
from treeplay.servers.dialects.replies import flatten, listed_model, positive_int, text
from treeplay.servers.scraping.prometheus import read_series
from treeplay.store.manifest import ServerFacts

_CACHE, _DRAFTS = "vllm:cache_config_info", "vllm:spec_decode_num_drafts_total"
_RUNNING = "vllm:num_requests_running"
_RULES = (
    Rule("prompt_tokens", "vllm:prompt_tokens_total", is_exported=True),
    Rule("output_tokens", "vllm:generation_tokens_total", is_exported=True),
    Rule("requests", "vllm:request_success_total"),
    Rule("verify_steps", _DRAFTS, is_exported=True),
    Rule("accepted_tokens", "vllm:spec_decode_num_accepted_tokens_total", is_exported=True),
    # Unlike the count of drafts, this includes the steps in which a request had no draft.
    Rule("request_steps", "vllm:inter_token_latency_seconds_count"),
    Rule("first_tokens", "vllm:time_to_first_token_seconds_count"),
    Rule("looked_up_tokens", "vllm:prefix_cache_queries_total", is_exported=True),
    Rule("cached.device", "vllm:prefix_cache_hits_total", is_exported=True),
    Rule("cached.external", "vllm:external_prefix_cache_hits_total", is_exported=True),
    Rule(
        "external",
        "vllm:prompt_tokens_cached_by_source_total",
        "source",
        ("host", "disk", "p2p"),
        tier_label="source",
    ),
    Rule("running", _RUNNING, is_exported=True),
    Rule("queued", "vllm:num_requests_waiting", is_exported=True),
    Rule("kv_usage", "vllm:kv_cache_usage_perc", is_exported=True),
    Rule("decode_steps", "vllm:iteration_tokens_total_count"),
    Rule("decode_tokens", "vllm:generation_tokens_total"),
    Rule("prefill_tokens", "vllm:prompt_tokens_by_source_total", "source", ("local_compute",)),
    Rule("prefill_cached_tokens", "vllm:prompt_tokens_cached_total"),
    Rule("timed_prefill_s", "vllm:request_prefill_time_seconds_sum"),
    Rule("timed_prefill_tokens", "vllm:request_prefill_kv_computed_tokens_sum"),
    Rule("prefills_timed", "vllm:request_prefill_time_seconds_count"),
    Rule("request_steps_timed", "vllm:inter_token_latency_seconds_count"),
    Rule("request_steps_s", "vllm:inter_token_latency_seconds_sum"),
    Rule("retractions", "vllm:num_preemptions_total"),
    Rule("queue_s", "vllm:request_queue_time_seconds_sum"),
    Rule("dequeued", "vllm:request_queue_time_seconds_count"),
    Rule("process", "vllm:prompt_tokens_created"),
)
_BOUNDARY_SERIES = (
    "vllm:cpu_kv_cache_usage_perc",
    "vllm:external_prefix_cache_queries_total",
    "vllm:gpu_cache_usage_perc",
)
# The fields of these sections are flags of `vllm serve`, so they go by their bare names.
_BARE_SECTION = re.compile(r"^(model|parallel|scheduler|load)_config\.")
# These are private fields, state that differs at every launch, and copies of other sections.
_NOT_A_SETTING = re.compile(
    r"(.*\.)?(_.*|instance_id|engine_id|\w+_ip|master_addr|data_parallel_(rank\w*|index))"
    r"|compilation_config\.(\w*cache_dir|\w*compilation_time|traced_files|static_.*)"
    r"|compilation_config\.(enabled|disabled)_custom_ops.*"
    r"|speculative_config\.(target|draft)_(model|parallel)_config.*"
)
_GPU_FACTORS = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size")


async def _describe(facts: ServerFacts, get: GetJson, metrics_page: str) -> bool:
    if facts.kind != "vllm" and "\nvllm:" not in metrics_page:
        return False
    if facts.kind == "vllm":
        facts.tokenizer = text(listed_model(await get("/v1/models"), facts.model), "root")
    facts.kind = "vllm"
    facts.version = text(await get("/version"), "version")
    # The route exists only in development mode.
    facts.flags = _flags((await get("/server_info?config_format=json")).get("vllm_config"))
    facts.speculation_remembers = _remembers_output(facts.flags)
    _add_facts_from_metrics(facts, metrics_page)
    return True


def _flags(config: object) -> dict[str, Any]:
    if not isinstance(config, dict):  # older releases give one string
        return {"vllm_config": config} if isinstance(config, str) else {}
    return {
        _BARE_SECTION.sub("", name): value
        for name, value in flatten(config).items()
        if not _NOT_A_SETTING.fullmatch(name)
    }


def _remembers_output(flags: dict[str, Any]) -> bool:
    """Return whether speculative decoding drafts from the output of earlier requests.

    Suffix decoding keeps finished replies. The ngram method looks only within a request.
    """
    sizes = ("max_cached_requests", "corpus_tokens")
    is_off = any(flags.get(f"speculative_config.suffix_decoding_{size}") == 0 for size in sizes)
    return flags.get("speculative_config.method") == "suffix" and not is_off


def _add_facts_from_metrics(facts: ServerFacts, metrics_page: str) -> None:
    series = list(read_series(metrics_page, frozenset((_CACHE, _DRAFTS, _RUNNING))))
    # The engines are counted on this page, since other servers may hold a deployment's other
    # engines.
    engines = len({labels.get("engine") for _, labels, _ in series})
    if cache := next((labels for name, labels, _ in series if name == _CACHE), None):
        # Every server publishes these, so their names are the same with and without development
        # mode.
        facts.flags |= {f"cache_config.{key}": cache[key] for key in cache if key != "engine"}
        facts.speculative = any(name == _DRAFTS for name, _, _ in series)
        facts.page_size = positive_int(cache, "block_size")
        tokens_per_engine = positive_int(cache, "kv_cache_size_tokens")
        facts.kv_pool_tokens = engines * tokens_per_engine if tokens_per_engine else None
    if _GPU_FACTORS[0] in facts.flags and facts.flags.get("device_config.device") != "cpu":
        factors = (positive_int(facts.flags, name) or 1 for name in _GPU_FACTORS)
        facts.gpus = engines * math.prod(factors) if engines else None


def _profile_body(name: str, _folder: str) -> dict[str, Any]:
    """Override the delay and the limit of the launch, and its costly default of Python stacks."""
    return {
        "profile_prefix": name,
        "delay_iterations": 0,
        "max_iterations": 0,
        "profiler_kwargs": {"with_stack": False},
    }


VLLM = Dialect(
    kind="vllm",
    title="vLLM",
    owners=("vllm", "vllm-frontend-rs"),
    describe=_describe,
    counters=Counters(
        prefix="vllm:",
        rules=_RULES,
        boundary_series=_BOUNDARY_SERIES,
        rank_label="engine",
        updated_at_request_end=False,
    ),
    accepts_any_field=True,
    opens_at_first_output=("chat", "messages"),
    decode_counts_transfers=True,
    rank_header="X-Data-Parallel-Rank",
    # This clears the offload tiers too. vLLM reports success even if its KV connector cannot be
    # reset, as LMCache's in-process one cannot.
    flush_route="/reset_prefix_cache?reset_external=true",
    flush_remedies={404: "start vLLM with VLLM_SERVER_DEV_MODE=1 in its environment"},
    profiling=Profiling(
        start_body=_profile_body,
        folder_flag="profiler_config.torch_profiler_dir",
        remedies={
            404: "start vLLM with --profiler-config.profiler=torch and "
            "--profiler-config.torch_profiler_dir=DIR"
        },
    ),
    has_cache_salt=True,
    stream_interval_flag="stream_interval",
    full_flags_marker="max_num_seqs",
    hit_hint="start vLLM with --enable-prompt-tokens-details, or give --metrics-url",
    tier_hint="start vLLM without --disable-log-stats, or give --metrics-url",
    speculation_hint="start vLLM with --speculative-config and without --disable-log-stats, "
    "or give --metrics-url",
    speculation_flag="--speculative-config",
)
