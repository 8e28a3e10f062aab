"""Read SGLang's settings, counters and load reports."""

from typing import Any

import msgspec

from treeplay.servers.dialects.dialect import Counters, Dialect, FrontEnd, GetJson, Profiling, Rule
from treeplay.servers.dialects.replies import flatten, objects, positive_int, text
from treeplay.store.manifest import ServerFacts
from treeplay.store.sample import RankReading, Reading, round_for_storage

# These keys of /server_info hold state. `internal_states` repeats the flags beside values that
# change.
_NOT_SETTINGS = ("internal_states", "startup_time", "status", "last_gen_throughput", "version")
_ADMIN_KEY_REMEDY = (
    "give the value of its --admin-api-key as --api-key (SGLang's own --api-key must then be the "
    "same, or unset)"
)
FORCED_ACCEPT_LENGTH = "SGLANG_SIMULATE_ACC_LEN"
_MIN_PRECISE_POOL_GIB = 0.05  # the pool's size is rounded to 0.001 GiB, which is 1% of this

_PASSES, _TOKENS = "sglang:cuda_graph_passes_total", "sglang:realtime_tokens_total"
_FORWARD = "sglang:forward_execution_seconds_total"
_DECODE_CATEGORIES = ("decode", "target_verify", "eagle_draft", "frozen_kv_draft")
_RULES = (
    Rule("prompt_tokens", "sglang:prompt_tokens_total", is_exported=True),
    Rule("output_tokens", "sglang:generation_tokens_total", is_exported=True),
    Rule("requests", "sglang:num_requests_total", is_exported=True),
    Rule("verify_steps", "sglang:spec_verify_calls_total", is_exported=True),
    Rule("cached", "sglang:cached_tokens_total", tier_label="cache_source", is_exported=True),
    Rule("running", "sglang:num_running_reqs", is_exported=True),
    Rule("queued", "sglang:num_queue_reqs", is_exported=True),
    # With PD disaggregation, requests also wait for the other side, and for KV space on it.
    Rule("queued", "sglang:num_prefill_bootstrap_queue_reqs"),
    Rule("queued", "sglang:num_decode_prealloc_queue_reqs"),
    Rule("queued", "sglang:num_decode_transfer_queue_reqs"),
    Rule("kv_usage", "sglang:token_usage", is_exported=True),
    Rule("host_used_tokens", "sglang:hicache_host_used_tokens", is_exported=True),
    Rule("host_total_tokens", "sglang:hicache_host_total_tokens", is_exported=True),
    # SGLang updates this every 40 steps, and keeps the last value while it is idle.
    Rule("sequence_tokens", "sglang:decode_sum_seq_lens"),
    Rule("decode_steps", _PASSES, "mode", ("decode",)),
    Rule("prefill_passes", _PASSES, "mode", ("prefill",)),
    Rule("decode_tokens", _TOKENS, "mode", ("decode",)),
    Rule("prefill_tokens", _TOKENS, "mode", ("prefill_compute",), is_exported=True),
    Rule("prefill_cached_tokens", _TOKENS, "mode", ("prefill_cache",)),
    Rule("retractions", "sglang:num_retracted_requests_total"),
    Rule("evicted_tokens", "sglang:evicted_tokens_total", is_summed_over_shards=True),
    Rule("queue_s", "sglang:queue_time_seconds_sum"),
    Rule("dequeued", "sglang:queue_time_seconds_count"),
    Rule("idle_s", "sglang:scheduler_idle_seconds_total"),  # updated about once a second
    Rule("decode_forward_s", _FORWARD, "category", _DECODE_CATEGORIES),
    Rule("prefill_forward_s", _FORWARD, "category", ("extend", "split_prefill")),
    Rule("cpu_s", "sglang:process_cpu_seconds_total", tier_label="component"),
    Rule("process", "sglang:startup_time_seconds", "phase", ("scheduler_e2e",)),
)
_BOUNDARY_SERIES = (
    "sglang:cache_hit_rate",
    "sglang:max_total_num_tokens",
    "sglang:spec_accept_length",
)


class _RankLoad(msgspec.Struct):
    """This is one DP rank's entry in /v1/loads. Older releases do not time their steps."""

    num_running_reqs: int
    num_waiting_reqs: int
    dp_rank: int | None = None
    token_usage: float | None = None
    total_prefill_busy_us: int | None = None
    total_prefill_uncached_tokens: int | None = None
    decode_moments: tuple[float, float, float, float, float, float] | None = None


class _RankLoads(msgspec.Struct):
    loads: list[_RankLoad]


async def _describe(facts: ServerFacts, get: GetJson, metrics_page: str) -> bool:
    if facts.kind not in ("sglang", "unknown"):
        return False
    info = await get("/server_info") or await get("/get_server_info")
    if is_sglang := any(key in info for key in ("version", "model_path", "tp_size", "simulated")):
        add_server_info(facts, info)
    return is_sglang


async def _identify(get: GetJson) -> object:
    return (await get("/server_info")).get("startup_time")


def add_server_info(facts: ServerFacts, info: dict[str, Any]) -> None:
    """Add what a reply of /server_info says to the facts."""
    facts.kind = "sglang"
    facts.simulated = info.get("simulated") is True
    facts.version = text(info, "version")
    model_path = None if info.get("simulated") else text(info, "model_path")
    facts.tokenizer = text(info, "tokenizer_path") or model_path
    facts.page_size = positive_int(info, "page_size")
    facts.flags = flatten({key: info[key] for key in info if key not in _NOT_SETTINGS})
    for state in objects(info, "internal_states"):
        # The variables are listed only with SGLANG_EXPOSE_OWN_ENV_VARS=1.
        if length := text(state.get("env_vars") or {}, FORCED_ACCEPT_LENGTH):
            facts.flags[FORCED_ACCEPT_LENGTH] = length
    if "speculative_algorithm" in info:
        facts.speculative = bool(info["speculative_algorithm"])
        facts.speculation_remembers = str(info["speculative_algorithm"]).upper() == "NGRAM"

    replicas = positive_int(info, "dp_size") or 1
    attention_ranks = positive_int(info, "attn_dp_size") or 1
    facts.ranks = replicas * attention_ranks
    if (tp_size := positive_int(info, "tp_size")) and info.get("device") != "cpu":
        # In older releases dp_size counts the attention ranks, which share the TP group's GPUs.
        shares_gpus = info.get("enable_dp_attention") and attention_ranks == 1
        gpus_per_replica = tp_size * (positive_int(info, "pp_size") or 1)
        facts.gpus = gpus_per_replica if shares_gpus else gpus_per_replica * replicas

    pool_tokens = positive_int(info, "max_total_num_tokens")
    facts.kv_pool_tokens = pool_tokens * facts.ranks if pool_tokens else None
    limits = (
        facts.context_tokens,
        positive_int(info, "context_length"),
        _max_request_tokens(info, pool_tokens),
    )
    facts.context_tokens = min(filter(None, limits), default=None)
    facts.kv_bytes_per_token = _kv_bytes_per_token(info)


def _max_request_tokens(info: dict[str, Any], pool_tokens: int | None) -> int | None:
    """Return the most tokens of prompt and output that the scheduler serves without clipping."""
    limit = positive_int(info, "max_req_len")
    prompt_limit = positive_int(info, "max_req_input_len")
    if limit is None:  # before release 1.0
        return prompt_limit + 4 if prompt_limit else pool_tokens
    # Tokens that are reserved for drafts count against the limit, but only the prompt limit shows
    # them.
    limits = [limit, prompt_limit + 6] if prompt_limit else [limit]
    if (
        pool_tokens and limit <= pool_tokens
    ):  # a higher limit is that of several shards' pools together
        # The prompt is rounded up to a page, and one more page stays free.
        limits.append(pool_tokens - 2 * (positive_int(info, "page_size") or 1))
    return min(limits)


def _kv_bytes_per_token(info: dict[str, Any]) -> int | None:
    """Return the KV cache bytes of one token on one GPU, as --hicache-size is per GPU too."""
    for state in objects(info, "internal_states")[:1]:
        usage = state.get("memory_usage")
        # With a sliding-window pool, the bytes are of two pools with different token counts.
        if isinstance(usage, dict) and not usage.get("token_capacity_swa"):
            gib, tokens = usage.get("kvcache"), positive_int(usage, "token_capacity")
            if tokens and isinstance(gib, int | float) and _MIN_PRECISE_POOL_GIB <= gib < 2**20:
                return round(gib * 2**30 / tokens) or None
    return None


def _add_loads(reading: Reading, reply: str) -> None:
    try:
        loads = msgspec.json.decode(reply, type=_RankLoads).loads
    except (msgspec.DecodeError, RecursionError):
        return
    for load in loads:
        rank = reading.ranks.setdefault(str(load.dp_rank or 0), RankReading())
        rank.running, rank.queued = load.num_running_reqs, load.num_waiting_reqs
        if load.token_usage is not None:
            # Only the gauge includes a Mamba pool, but it goes stale while the rank is idle.
            gauge = rank.kv_usage if reading.is_hybrid and rank.running else None
            rank.kv_usage = max(round_for_storage(load.token_usage), gauge or 0)
        if load.total_prefill_busy_us is None:
            continue
        rank.timed_prefill_s = round_for_storage(load.total_prefill_busy_us / 1e6)
        rank.timed_prefill_tokens = load.total_prefill_uncached_tokens
        # These sums are published every 15 steps, so divide them by each other and not by time.
        steps, batch, step_us, batch_squared, batch_by_us, tokens = load.decode_moments or (0,) * 6
        rank.timed_steps = round_for_storage(steps)
        rank.timed_batch = round_for_storage(batch)
        rank.timed_decode_s = round_for_storage(step_us / 1e6)
        rank.timed_batch_squared = round_for_storage(batch_squared)
        rank.timed_batch_by_s = round_for_storage(batch_by_us / 1e6)
        rank.timed_decode_tokens = round_for_storage(tokens)


def _profile_body(name: str, folder: str) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "profile_id": name,
        "activities": ["CPU", "GPU"],  # The host's side marks the steps.
        "with_stack": False,
        "record_shapes": False,
    }


def _trial_profile_fields(facts: ServerFacts) -> list[dict[str, Any]]:
    """Prefer the activity that only signals Nsight, since even a CPU profile attaches CUPTI."""
    activities = ["CUDA_PROFILER", "CPU"] if facts.flags.get("device") == "cuda" else ["CPU"]
    return [{"activities": [activity]} for activity in activities]


def _why_length_is_unforced(api: str, facts: ServerFacts) -> str | None:
    if api == "messages":
        return (
            "SGLang has no way to force it on /v1/messages, where an aborted reply also looks as "
            "if the model had stopped; use --api chat for the recorded lengths"
        )
    lets_replies_stop = facts.flags and not facts.flags.get("preferred_sampling_params.ignore_eos")
    if api == "responses" and lets_replies_stop:
        return (
            "SGLang ignores ignore_eos on /v1/responses; start it with "
            """--preferred-sampling-params '{"ignore_eos":true}', or use --api chat"""
        )
    return None


SGLANG = Dialect(
    kind="sglang",
    title="SGLang",
    owners=("sglang",),
    describe=_describe,
    identify=_identify,
    counters=Counters(
        prefix="sglang:",
        rules=_RULES,
        boundary_series=_BOUNDARY_SERIES,
        graph_steps=Rule("decode_steps", _PASSES, "mode", ("decode_cuda_graph",)),
        rank_label="dp_rank",
        shard_labels=("tp_rank", "pp_rank"),
        shard_series="sglang:max_total_num_tokens",
        hybrid_series=tuple(
            f"sglang:{pool_tokens}_{name}"
            for pool_tokens, usage in (("swa", "token_usage"), ("mamba", "usage"))
            for name in (usage, "available_tokens", "evictable_tokens")
        ),
        breakdown_label="priority",
        role_label="engine_type",
        appear_on_first_use=True,
        gauges_go_stale=True,  # older releases keep them for 30 s after the last batch
        loads_route="/v1/loads",
        add_loads=_add_loads,
    ),
    front_end_costs=FrontEnd(
        chunk_s=115e-6,
        prompt_token_s=4e-6,
        page_byte_s=0.2e-6,
        cpu_step_s=5.0,
        processes_flags={
            "tokenizer": "tokenizer_worker_num",
            "detokenizer": "detokenizer_worker_num",
        },
        remedy="raise SGLang's --tokenizer-worker-num or --stream-interval",
    ),
    accepts_any_field=True,
    opens_at_first_output=("chat",),  # On Messages, the first event waits for text.
    why_length_is_unforced=_why_length_is_unforced,
    rank_header="X-Data-Parallel-Rank",
    flush_route="/flush_cache",
    flush_remedies=dict.fromkeys(
        (401, 403), f"SGLang needs its admin key for this, so {_ADMIN_KEY_REMEDY}"
    ),
    profiling=Profiling(
        start_body=_profile_body,
        trial_fields=_trial_profile_fields,
        remedies={
            401: f"SGLang needs its admin key to profile, so {_ADMIN_KEY_REMEDY}",
            403: f"start SGLang with --admin-api-key, and {_ADMIN_KEY_REMEDY}",
            404: "a router does not pass this on, so name its workers with --metrics-url",
            500: "if another profile is being recorded, stop it first, or else see SGLang's log",
        },
    ),
    has_cache_salt=True,
    flush_clears_speculation=True,
    storage_flush=("hicache_storage_backend", "/hicache/storage-backend/clear"),
    request_fields={"return_cached_tokens_details": True, "return_spec_tokens_details": True},
    # SGLang warms up with a request of its own, which would otherwise count as part of the load.
    ready_route="/ready",
    role_flag="disaggregation_mode",
    nodes_flag="nnodes",
    queue_limit_flag="max_queued_requests",
    stream_interval_flag="stream_interval",
    cache_off_flag="disable_radix_cache",
    dp_attention_flags=(("enable_dp_attention", False), ("attn_dp_size", 1)),
    hit_hint="start SGLang with --enable-cache-report or --enable-metrics, or give --metrics-url",
    tier_hint="start SGLang with --enable-metrics",
    speculation_hint="start the server with --speculative-algorithm and --enable-metrics, "
    "or give --metrics-url",
    speculation_flag="--speculative-algorithm",
    truncation_flag="--allow-auto-truncate",
)
