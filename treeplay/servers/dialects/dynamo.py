"""Read Dynamo's front end. Each worker serves its engine's series on a port of its own."""

from treeplay.servers.dialects.dialect import Counters, Dialect, GetJson, Rule
from treeplay.servers.dialects.replies import flatten, objects, text
from treeplay.servers.scraping.prometheus import read_series
from treeplay.store.manifest import ServerFacts

SESSION_HEADER = "X-Dynamo-Session-ID"
PARENT_SESSION_HEADER = "X-Dynamo-Parent-Session-ID"
SESSION_FIELD = "nvext"

_PREFIX = "dynamo_frontend_"
_RULES = (
    Rule("prompt_tokens", f"{_PREFIX}input_sequence_tokens_sum"),
    Rule("output_tokens", f"{_PREFIX}output_tokens_total"),
    Rule("requests", f"{_PREFIX}output_sequence_tokens_count"),
    Rule("cached.total", f"{_PREFIX}cached_tokens_sum"),
    Rule("replies_with_hits", f"{_PREFIX}cached_tokens_count"),
)
_SETTING_BY_SERIES = {
    f"{_PREFIX}model_{name}": name
    for name in ("context_length", "kv_cache_block_size", "max_num_seqs", "max_num_batched_tokens")
}
_RANK_SERIES = "dynamo_component_router_worker_registered"  # only the KV router publishes this


def session_control(key: str, timeout_s: float, is_last: bool) -> dict[str, object]:
    """Return the request field that binds an agent to a worker, or that closes the binding.

    Dynamo rejects this field from release 1.3 on, and uses `SESSION_HEADER` instead.
    """
    action = {"action": "close"} if is_last else {"action": "bind", "timeout": round(timeout_s)}
    return {SESSION_FIELD: {"session_control": {"session_id": key, **action}}}


async def _describe(facts: ServerFacts, get: GetJson, metrics_page: str) -> bool:
    if facts.kind != "dynamo" and _PREFIX not in metrics_page:
        return False
    workers = [
        instance
        for instance in objects(await get("/health"), "instances")
        if instance.get("endpoint") == "generate"
    ]
    if not workers and _PREFIX not in metrics_page:
        facts.kind = "unknown"  # other servers also give "nvidia" as their model's owner
        return False
    facts.kind = "dynamo"
    series = list(read_series(metrics_page, frozenset((*_SETTING_BY_SERIES, _RANK_SERIES))))
    model_series = [item for item in series if item.labels.get("model", facts.model) == facts.model]
    settings = {
        _SETTING_BY_SERIES[name]: int(value)
        for name, _, value in model_series
        if name in _SETTING_BY_SERIES
    }
    components = [text(worker, "component") or "" for worker in workers]
    facts.flags = flatten(settings | {"workers": {c: components.count(c) for c in components}})
    facts.context_tokens = settings.get("context_length") or facts.context_tokens
    facts.page_size = settings.get("kv_cache_block_size") or None
    ranks = [labels for name, labels, value in series if name == _RANK_SERIES and value]
    facts.ranks = len(ranks) or None
    facts.is_split = any("prefill" in component for component in components)
    if facts.is_split:
        facts.prefill_ranks = sum(rank.get("worker_type") == "prefill" for rank in ranks) or None
    return True


DYNAMO = Dialect(
    kind="dynamo",
    title="Dynamo",
    owners=("nvidia",),
    describe=_describe,
    counters=Counters(
        prefix=_PREFIX,
        rules=_RULES,
        updated_at_request_end=False,
        appear_on_first_use=True,
        is_front_end=True,
    ),
    hit_hint="name each worker's DYN_SYSTEM_PORT with --metrics-url",
    tier_hint="name each worker's DYN_SYSTEM_PORT with --metrics-url",
    speculation_hint="if the workers speculate, name each DYN_SYSTEM_PORT with --metrics-url",
)
