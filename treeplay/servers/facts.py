"""What a server says about itself, read from its replies. Any field may be absent or odd."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from treeplay.servers.prometheus import read_series

_T = TypeVar("_T")
_MAX_FLAG_DEPTH = 8
# State rather than settings. `internal_states` repeats the flags beside values that move.
_SGLANG_STATE = ("internal_states", "startup_time", "status", "last_gen_throughput", "version")
_LLAMA_STATE = ("media_marker", "is_sleeping", "build_info", "chat_template")
_VLLM_CACHE, _VLLM_DRAFTS = "vllm:cache_config_info", "vllm:spec_decode_num_drafts_total"
# What two workers of one deployment never share.
_OWN_FLAGS = ("host", "port", "random_seed", "launch_command", "base_gpu_id", "dist_init_addr")


class ServerFacts(msgspec.Struct, kw_only=True):
    kind: str = "unknown"  # or "sglang", "sglang-router", "vllm", "llama.cpp"
    simulated: bool = False
    version: str | None = None
    model: str | None = None
    models: list[str] = []
    tokenizer: str | None = None
    context_tokens: int | None = None  # the longest prompt plus output, KV pool included
    page_size: int | None = None
    ranks: int | None = None  # data-parallel, over all workers
    gpus: int | None = None
    kv_pool_tokens: int | None = None  # over all ranks
    speculative: bool | None = None
    flags: dict[str, Any] = {}
    workers: list[str] = []
    metrics_sources: list[dict[str, str | None]] = []  # each with "url" and "role"
    notes: list[str] = []


def objects(data: dict[str, Any], key: str) -> list[dict[str, Any]]:
    items = data.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def text(data: dict[str, Any], key: str) -> str | None:
    value = data.get(key)
    return value if isinstance(value, str) and value else None


def _count(data: dict[str, Any], key: str) -> int | None:
    value = str(data.get(key))
    return int(value) or None if value.isdecimal() and len(value) < 16 else None


def from_models(listing: dict[str, Any]) -> ServerFacts:
    """From /v1/models."""
    entries = [entry for entry in objects(listing, "data") if text(entry, "id")]
    first = entries[0] if entries else {}
    kinds = {"sglang": "sglang", "vllm": "vllm", "llamacpp": "llama.cpp"}
    kind = kinds.get(text(first, "owned_by") or "", "unknown")
    return ServerFacts(
        kind=kind,
        model=text(first, "id"),
        models=list(dict.fromkeys(entry["id"] for entry in entries)),
        tokenizer=text(first, "root") if kind == "vllm" else None,
        context_tokens=_count(first, "max_model_len"),
    )


def add_sglang(facts: ServerFacts, info: dict[str, Any]) -> None:
    """From /server_info."""
    facts.kind = "sglang"
    facts.simulated = info.get("simulated") is True
    facts.version = text(info, "version")
    model_path = None if info.get("simulated") else text(info, "model_path")
    facts.tokenizer = text(info, "tokenizer_path") or model_path
    facts.page_size = _count(info, "page_size")
    facts.flags = _flatten({key: info[key] for key in info if key not in _SGLANG_STATE})
    if "speculative_algorithm" in info:
        facts.speculative = bool(info["speculative_algorithm"])
    replicas, attention_ranks = _count(info, "dp_size") or 1, _count(info, "attn_dp_size") or 1
    facts.ranks = replicas * attention_ranks
    if (tp_size := _count(info, "tp_size")) and info.get("device") != "cpu":
        # In older releases dp_size counts the attention ranks, which share the TP group's GPUs.
        shares_gpus = info.get("enable_dp_attention") and attention_ranks == 1
        facts.gpus = tp_size * (_count(info, "pp_size") or 1) * (1 if shares_gpus else replicas)
    pool, longest_prompt = _count(info, "max_total_num_tokens"), _count(info, "max_req_input_len")
    facts.kv_pool_tokens = pool and pool * facts.ranks
    # The scheduler clips the output where prompt plus output passes max_req_input_len + 4.
    limit = longest_prompt + 4 if longest_prompt else pool
    facts.context_tokens = _least([facts.context_tokens, _count(info, "context_length"), limit])


def add_vllm(facts: ServerFacts, version: dict[str, Any], info: dict[str, Any], page: str) -> None:
    """From /version, /server_info (in development mode) and /metrics."""
    facts.version = text(version, "version")
    series = list(read_series(page, frozenset((_VLLM_CACHE, _VLLM_DRAFTS))))
    caches = [labels for name, labels, _ in series if name == _VLLM_CACHE]
    flags = {"vllm_config": info["vllm_config"]} if "vllm_config" in info else {}
    if caches:
        flags["cache_config"] = {key: caches[0][key] for key in caches[0] if key != "engine"}
        facts.speculative = any(name == _VLLM_DRAFTS for name, _, _ in series)
        facts.page_size = _count(caches[0], "block_size")
    facts.flags = _flatten(flags)


def add_llama(facts: ServerFacts, props: dict[str, Any]) -> None:
    """From /props."""
    facts.kind = "llama.cpp"
    facts.version = text(props, "build_info")
    facts.flags = _flatten({key: props[key] for key in props if key not in _LLAMA_STATE})
    facts.context_tokens = _count(facts.flags, "default_generation_settings.n_ctx")
    facts.ranks = 1


def combine(workers: list[ServerFacts], roles: list[str | None]) -> ServerFacts:
    """The facts of several servers that share the load."""
    described = [(w, role) for w, role in zip(workers, roles, strict=True) if w.flags]
    facts = ServerFacts(
        kind=_first(w.kind for w in workers if w.kind != "unknown") or "unknown",
        simulated=any(w.simulated for w in workers),
        version=", ".join(sorted({w.version for w in workers if w.version})) or None,
        model=_first(w.model for w in workers),
        models=list(dict.fromkeys(model for w in workers for model in w.models)),
        tokenizer=_first(w.tokenizer for w in workers),
        context_tokens=_least(w.context_tokens for w in workers),
        page_size=_first(w.page_size for w in workers),
        ranks=_total(w.ranks for w in workers),
        gpus=_total(w.gpus for w in workers),
        kv_pool_tokens=_total(w.kv_pool_tokens for w in workers),
        speculative=max(
            (w.speculative for w in workers if w.speculative is not None), default=None
        ),
    )
    for role in dict.fromkeys(role for _, role in described):
        alike = [w.flags for w, its_role in described if its_role == role]
        # Only one side of a disaggregated pair can have the plain names.
        prefix = "prefill." if role == "prefill" and set(roles) != {"prefill"} else ""
        differing = []
        for name in dict.fromkeys(name for flags in alike for name in flags):
            values = {str(flags.get(name)): flags.get(name) for flags in alike}
            facts.flags[prefix + name] = alike[0].get(name)
            if len(values) > 1 and name not in _OWN_FLAGS and not name.endswith("_port"):
                facts.flags[prefix + name] = [values[key] for key in sorted(values)]
                differing.append(prefix + name)
        if differing:
            facts.notes.append(f"the workers differ in {', '.join(differing)}")
    return facts


def _flatten(data: dict[str, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    flat = {}
    for key, value in data.items():
        if isinstance(value, dict) and value and depth < _MAX_FLAG_DEPTH:
            flat.update(_flatten(value, f"{prefix}{key}.", depth + 1))
        else:
            flat[prefix + key] = _pruned(value, depth)
    return flat


def _pruned(value: Any, depth: int) -> Any:
    """Nesting without end would break whatever walks the flags later."""
    if not isinstance(value, dict | list):
        return value
    if depth > _MAX_FLAG_DEPTH:
        return "..."
    if isinstance(value, list):
        return [_pruned(item, depth + 1) for item in value]
    return {key: _pruned(item, depth + 1) for key, item in value.items()}


def _first(values: Iterable[_T | None]) -> _T | None:
    return next((value for value in values if value), None)


def _least(values: Iterable[int | None]) -> int | None:
    return min((value for value in values if value), default=None)


def _total(values: Iterable[int | None]) -> int | None:
    counts = list(values)
    return sum(count or 0 for count in counts) if counts and all(counts) else None
