"""One scrape of every source, in one vocabulary for SGLang, vLLM and llama.cpp."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from treeplay.servers.prometheus import Series, read_series


class Rank(msgspec.Struct, array_like=True):
    """One data-parallel rank; None is unknown. Saved as a bare list, so add fields at the end."""

    running: float | None = None
    queued: float | None = None
    kv_usage: float | None = None  # fraction of the pool that running requests hold
    host_used_tokens: float | None = None
    host_total_tokens: float | None = None
    sequence_tokens: float | None = None  # summed over the decode batch
    # The rest are counters.
    decode_steps: float | None = None
    decode_tokens: float | None = None
    prefill_passes: float | None = None
    prefill_tokens: float | None = None  # computed, so without the cached ones
    prefill_cached_tokens: float | None = None
    retractions: float | None = None
    evicted_tokens: float | None = None
    queue_s: float | None = None  # summed over `dequeued` requests
    dequeued: float | None = None
    idle_s: float | None = None
    decode_forward_s: float | None = None  # on the device
    prefill_forward_s: float | None = None
    # Sums over the steps that the scheduler timed: enough to fit step time to batch size.
    timed_steps: float | None = None
    timed_batch: float | None = None
    timed_decode_s: float | None = None
    timed_batch_squared: float | None = None
    timed_batch_by_s: float | None = None
    timed_decode_tokens: float | None = None
    timed_prefill_s: float | None = None
    timed_prefill_tokens: float | None = None


GAUGES = Rank.__struct_fields__[: Rank.__struct_fields__.index("decode_steps")]


class Reading(msgspec.Struct, omit_defaults=True):
    """What one server said."""

    kind: str  # "sglang", "vllm" or "llama.cpp"
    totals: dict[str, float]  # counters of the whole server; `cached.TIER` for each cache tier
    ranks: dict[str, Rank]
    role: str | None = None  # "prefill" or "decode" under disaggregation
    process: float | None = None  # a number that no other start of a server shares
    raw: list[Series] = []  # in marked samples: the series as the server names them


class Sample(msgspec.Struct, omit_defaults=True):
    """A line of server.jsonl."""

    t_ns: int
    sources: dict[str, Reading]
    mark: str | None = None  # "start" or "end" of the measured load
    failed: dict[str, str] = {}  # source: why it was not read


class _Rule(NamedTuple):
    field: str
    series: str
    label: str = ""
    values: tuple[str, ...] = ("",)  # the label must start with one of these


_RULES = (
    _Rule("prompt_tokens", "sglang:prompt_tokens_total"),
    _Rule("output_tokens", "sglang:generation_tokens_total"),
    _Rule("requests", "sglang:num_requests_total"),
    _Rule("verify_steps", "sglang:spec_verify_calls_total"),
    _Rule("cached", "sglang:cached_tokens_total"),
    _Rule("running", "sglang:num_running_reqs"),
    _Rule("queued", "sglang:num_queue_reqs"),
    _Rule("kv_usage", "sglang:token_usage"),
    _Rule("host_used_tokens", "sglang:hicache_host_used_tokens"),
    _Rule("host_total_tokens", "sglang:hicache_host_total_tokens"),
    _Rule("sequence_tokens", "sglang:decode_sum_seq_lens"),
    _Rule("decode_steps", "sglang:cuda_graph_passes_total", "mode", ("decode",)),
    _Rule("prefill_passes", "sglang:cuda_graph_passes_total", "mode", ("prefill",)),
    _Rule("decode_tokens", "sglang:realtime_tokens_total", "mode", ("decode",)),
    _Rule("prefill_tokens", "sglang:realtime_tokens_total", "mode", ("prefill_compute",)),
    _Rule("prefill_cached_tokens", "sglang:realtime_tokens_total", "mode", ("prefill_cache",)),
    _Rule("retractions", "sglang:num_retracted_requests_total"),
    _Rule("evicted_tokens", "sglang:evicted_tokens_total"),
    _Rule("queue_s", "sglang:queue_time_seconds_sum"),
    _Rule("dequeued", "sglang:queue_time_seconds_count"),
    _Rule("idle_s", "sglang:scheduler_idle_seconds_total"),
    _Rule(
        "decode_forward_s",
        "sglang:forward_execution_seconds_total",
        "category",
        ("decode", "target_verify", "eagle_draft", "frozen_kv_draft"),
    ),
    _Rule(
        "prefill_forward_s",
        "sglang:forward_execution_seconds_total",
        "category",
        ("extend", "split_prefill"),
    ),
    _Rule("process", "sglang:startup_time_seconds", "phase", ("scheduler_e2e",)),
    _Rule("prompt_tokens", "vllm:prompt_tokens_total"),
    _Rule("output_tokens", "vllm:generation_tokens_total"),
    _Rule("requests", "vllm:request_success_total"),
    _Rule("verify_steps", "vllm:spec_decode_num_drafts_total"),
    _Rule("accepted_tokens", "vllm:spec_decode_num_accepted_tokens_total"),
    _Rule("looked_up_tokens", "vllm:prefix_cache_queries_total"),
    _Rule("cached.device", "vllm:prefix_cache_hits_total"),
    _Rule("cached.external", "vllm:external_prefix_cache_hits_total"),
    _Rule("running", "vllm:num_requests_running"),
    _Rule("queued", "vllm:num_requests_waiting"),
    _Rule("kv_usage", "vllm:kv_cache_usage_perc"),
    _Rule("decode_steps", "vllm:iteration_tokens_total_count"),
    _Rule("decode_tokens", "vllm:generation_tokens_total"),
    _Rule("prefill_tokens", "vllm:prompt_tokens_by_source_total", "source", ("local_compute",)),
    _Rule("prefill_cached_tokens", "vllm:prompt_tokens_cached_total"),
    _Rule("retractions", "vllm:num_preemptions_total"),
    _Rule("queue_s", "vllm:request_queue_time_seconds_sum"),
    _Rule("dequeued", "vllm:request_queue_time_seconds_count"),
    _Rule("process", "vllm:prompt_tokens_created"),
    _Rule("output_tokens", "llamacpp:tokens_predicted_total"),
    _Rule("running", "llamacpp:requests_processing"),
    _Rule("queued", "llamacpp:requests_deferred"),
    _Rule("decode_steps", "llamacpp:n_decode_total"),
    _Rule("prefill_tokens", "llamacpp:prompt_tokens_total"),
    _Rule("timed_prefill_tokens", "llamacpp:prompt_tokens_total"),
    _Rule("timed_prefill_s", "llamacpp:prompt_seconds_total"),
)
_RULES_OF = {rule.series: [r for r in _RULES if r.series == rule.series] for rule in _RULES}
_NAMES = frozenset(_RULES_OF)
# InferenceX's scripts read these too.
_MARKED_NAMES = _NAMES | {
    "sglang:cache_hit_rate",
    "sglang:max_total_num_tokens",
    "sglang:spec_accept_length",
    "vllm:cpu_kv_cache_usage_perc",
    "vllm:external_prefix_cache_queries_total",
    "vllm:gpu_cache_usage_perc",
}
_RANK_FIELDS = frozenset(Rank.__struct_fields__)
ROLES = ("prefill", "decode")


class _Load(msgspec.Struct):
    """One rank in SGLang's /v1/loads. Older releases do not time their steps."""

    num_running_reqs: int
    num_waiting_reqs: int
    dp_rank: int | None = None
    token_usage: float | None = None
    total_prefill_busy_us: int | None = None
    total_prefill_uncached_tokens: int | None = None
    decode_moments: tuple[float, float, float, float, float, float] | None = None


class _Loads(msgspec.Struct):
    loads: list[_Load]


def read_sample(
    pages: Mapping[str, str],
    roles: Mapping[str, str | None],
    t_ns: int,
    mark: str | None = None,
    loads: Mapping[str, str] | None = None,
) -> Sample:
    """`pages` has the text of each source's /metrics, and `loads` that of its /v1/loads."""
    sources: dict[str, Reading] = {}
    failed = {}
    for source, page in pages.items():
        by_worker = defaultdict(list)
        for series in read_series(page, _MARKED_NAMES if mark else _NAMES):
            # A router's /engine_metrics holds the series of all its workers.
            worker = series.labels.get("worker_addr")
            by_worker[_without_credentials(worker) if worker else source].append(series)
        if not by_worker and "sglang:" in page:
            sources[source] = Reading("sglang", {}, {}, roles.get(source))  # Nothing counted yet.
        elif not by_worker:
            failed[source] = "no counters of SGLang, vLLM or llama.cpp"
        for worker, found in by_worker.items():
            sources[worker] = _read(found, roles.get(worker), keep_raw=mark is not None)
    for source, text in (loads or {}).items():
        if source not in failed and (ranks := _read_loads(text)):
            reading = sources.setdefault(source, Reading("sglang", {}, {}, roles.get(source)))
            for load in ranks:
                _add_load(reading.ranks.setdefault(str(load.dp_rank or 0), Rank()), load)
    return Sample(t_ns, sources, mark, failed)


def _without_credentials(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", re.sub(r"@\d+$", "", url))


def _read(found: list[Series], role: str | None, keep_raw: bool) -> Reading:
    totals: dict[str, float] = {}
    ranks: dict[str, Rank] = {}
    for (field, rank), value in _by_field_and_rank(found).items():
        if field in _RANK_FIELDS:
            setattr(ranks.setdefault(rank, Rank()), field, _short(value))
        else:
            totals[field] = totals.get(field, 0) + value
    process = totals.pop("process", None)
    if process is not None and process == round(process, 3):
        process = None  # Too round to be one server's own.
    engine_types = (series.labels.get("engine_type") for series in found)
    return Reading(
        kind=found[0].name.partition(":")[0].replace("llamacpp", "llama.cpp"),
        totals={name: _short(value) for name, value in totals.items()},
        ranks=ranks,
        role=role or next((name for name in engine_types if name in ROLES), None),
        process=process,
        raw=[_without_worker(series) for series in found] if keep_raw else [],
    )


def _without_worker(series: Series) -> Series:
    labels = {name: value for name, value in series.labels.items() if name != "worker_addr"}
    return series._replace(labels=labels)


def _by_field_and_rank(found: list[Series]) -> dict[tuple[str, str], float]:
    by_shard: dict[tuple[str, str, object], float] = defaultdict(float)
    for name, labels, value in found:
        rank = labels.get("dp_rank") or labels.get("engine") or "0"
        shard = labels.get("tp_rank"), labels.get("pp_rank")
        for field, _, label, values in _RULES_OF.get(name, ()):
            if not labels.get(label, "").startswith(values):
                continue
            if field in GAUGES and labels.get("priority"):
                continue  # A share of the series without a priority.
            if field == "cached":
                field = f"cached.{labels.get('cache_source', 'total')}"
            by_shard[field, rank, shard] += value
    # The tensor- and pipeline-parallel shards of a rank each report the whole rank's figure.
    by_rank: dict[tuple[str, str], float] = {}
    for (field, rank, _), value in by_shard.items():
        by_rank[field, rank] = max(value, by_rank.get((field, rank), value))
    return by_rank


def _read_loads(text: str) -> list[_Load]:
    try:
        return msgspec.json.decode(text, type=_Loads).loads
    except (msgspec.DecodeError, RecursionError):
        return []


def _add_load(rank: Rank, load: _Load) -> None:
    # Fresher than the gauges, which wait for a log interval.
    rank.running, rank.queued = load.num_running_reqs, load.num_waiting_reqs
    if load.token_usage is not None:
        rank.kv_usage = _short(load.token_usage)
    if load.total_prefill_busy_us is None:
        return
    rank.timed_prefill_s = _short(load.total_prefill_busy_us / 1e6)
    rank.timed_prefill_tokens = load.total_prefill_uncached_tokens
    steps, batch, step_us, batch_squared, batch_by_us, tokens = load.decode_moments or (0,) * 6
    rank.timed_steps = _short(steps)
    rank.timed_batch = _short(batch)
    rank.timed_decode_s = _short(step_us / 1e6)
    rank.timed_batch_squared = _short(batch_squared)
    rank.timed_batch_by_s = _short(batch_by_us / 1e6)
    rank.timed_decode_tokens = _short(tokens)


def _short(value: float) -> float:
    """The value with few digits, since an hour on 8 ranks saves 750,000 of them."""
    return int(value) if value % 1 == 0 and abs(value) < 2**53 else round(value, 4)
