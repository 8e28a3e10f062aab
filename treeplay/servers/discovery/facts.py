"""Read the facts that any server gives, and combine the facts of several servers."""

from collections.abc import Iterable
from typing import Any, TypeVar

from treeplay.servers.dialects import DIALECTS
from treeplay.servers.dialects.replies import listed_model, objects, positive_int, text
from treeplay.store.codes import Code, Notice
from treeplay.store.manifest import ServerFacts

_T = TypeVar("_T")
# These flags always differ between the backends of one deployment.
_PER_INSTANCE_FLAGS = (
    "host",
    "port",
    "random_seed",
    "launch_command",
    "base_gpu_id",
    "dist_init_addr",
)


def facts_from_models(listing: dict[str, Any], model: str | None = None) -> ServerFacts:
    """Return what a reply of /v1/models says about this model, or else about its first one."""
    names = (text(entry, "id") for entry in objects(listing, "data"))
    described = listed_model(listing, model)
    kinds = {owner: dialect.kind for dialect in DIALECTS for owner in dialect.owners}
    return ServerFacts(
        kind=kinds.get(text(described, "owned_by") or "", "unknown"),
        model=text(described, "id"),
        models=list(dict.fromkeys(filter(None, names))),
        context_tokens=positive_int(described, "max_model_len"),
    )


def combine_facts(backends: list[ServerFacts], roles: list[str | None]) -> ServerFacts:
    """Return the facts of several servers that share the load, as those of one deployment."""
    facts = ServerFacts(
        kind=_first(b.kind for b in backends if b.kind != "unknown") or "unknown",
        simulated=any(b.simulated for b in backends),
        version=", ".join(sorted({b.version for b in backends if b.version})) or None,
        model=_first(b.model for b in backends),
        models=list(dict.fromkeys(model for b in backends for model in b.models)),
        tokenizer=_first(b.tokenizer for b in backends),
        context_tokens=min(filter(None, (b.context_tokens for b in backends)), default=None),
        page_size=_first(b.page_size for b in backends),
        ranks=_total(b.ranks for b in backends),
        gpus=_total(b.gpus for b in backends),
        speculation_remembers=any(b.speculation_remembers for b in backends),
        speculative=max(
            (b.speculative for b in backends if b.speculative is not None), default=None
        ),
    )
    token_sizes = {b.kv_bytes_per_token for b in backends}
    facts.kv_bytes_per_token = token_sizes.pop() if len(token_sizes) == 1 else None
    facts.is_split = any(b.is_split for b in backends) or any(roles)
    # Prefixes are looked up on the prefill side, so a decode worker's KV pool gives no hits.
    pools = [(b.kv_pool_tokens, role == "decode") for b, role in zip(backends, roles, strict=True)]
    facts.kv_pool_tokens = _total(tokens for tokens, is_decode in pools if not is_decode)
    facts.decode_pool_tokens = _total(tokens for tokens, is_decode in pools if is_decode)
    prefill_ranks = [b.ranks for b, role in zip(backends, roles, strict=True) if role == "prefill"]
    facts.prefill_ranks = _total(prefill_ranks) or _total(b.prefill_ranks for b in backends)
    _combine_flags(facts, backends, roles)
    return facts


def _combine_flags(
    facts: ServerFacts, backends: list[ServerFacts], roles: list[str | None]
) -> None:
    """Add the backends' flags to `facts`. A flag on which they differ becomes a list of values."""
    described = [(b, role) for b, role in zip(backends, roles, strict=True) if b.flags]
    for role in dict.fromkeys(role for _, role in described):
        role_flags = [b.flags for b, backend_role in described if backend_role == role]
        # With PD disaggregation, only the decode side's flags keep their plain names.
        prefix = "prefill." if role == "prefill" and set(roles) != {"prefill"} else ""
        differing = []
        for name in dict.fromkeys(name for flags in role_flags for name in flags):
            values = {str(flags.get(name)): flags.get(name) for flags in role_flags}
            facts.flags[prefix + name] = role_flags[0].get(name)
            if len(values) > 1 and name not in _PER_INSTANCE_FLAGS and not name.endswith("_port"):
                facts.flags[prefix + name] = [values[key] for key in sorted(values)]
                differing.append(prefix + name)
        if differing:
            facts.add_notes(
                Notice(Code.WORKERS_DIFFER, f"the workers differ in {', '.join(differing)}")
            )


def _first(values: Iterable[_T | None]) -> _T | None:
    return next((value for value in values if value), None)


def _total(values: Iterable[int | None]) -> int | None:
    """Return the sum, or None if any value is unknown, since a partial sum would be wrong."""
    counts = list(values)
    return sum(count or 0 for count in counts) if counts and all(counts) else None
