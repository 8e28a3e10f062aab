"""Read sglang-router, and also smg and vllm-router, which have the same routes."""

from dataclasses import replace
from typing import Any

from treeplay.servers.dialects.dialect import GetJson, ListedBackend, Router, RouterListing
from treeplay.servers.dialects.replies import objects, text
from treeplay.servers.dialects.sglang import SGLANG
from treeplay.wire.openai import RUNNING_USAGE


async def _list_backends(get: GetJson) -> RouterListing | None:
    listing = await get("/workers")
    if not isinstance(listing.get("workers"), list):
        return None
    entries = objects(listing, "workers")
    backends = [
        ListedBackend(
            text(entry, "url") or "",
            text(entry, "worker_type"),
            entry.get("is_healthy") is not False,
        )
        for entry in entries
    ]
    name = _name_of_router(entries[0] if entries else {})
    return RouterListing(name, backends, dropped_fields=[] if name == SMG.kind else [RUNNING_USAGE])


def _name_of_router(worker: dict[str, Any]) -> str:
    """Identify the router by how it describes a worker, since none gives its name or version."""
    if "status" in worker:
        return SMG.kind
    if "connection_mode" in worker and "id" not in worker:
        return "vllm-router"
    return SGLANG_ROUTER.kind


async def _find_tokenizer(get: GetJson) -> str | None:
    return text(await get("/get_model_info"), "tokenizer_path")


SGLANG_ROUTER = replace(
    SGLANG,
    kind="sglang-router",
    title="sglang-router",
    owners=(),
    describe=None,
    counters=None,
    ready_route=None,
    router=Router(
        list_backends=_list_backends,
        find_tokenizer=_find_tokenizer,
        ready_route="/readiness",
        merged_metrics_route="/engine_metrics",
        backend_label="worker_addr",
        backend_kinds=("sglang", "unknown"),
    ),
)
SMG = replace(SGLANG_ROUTER, kind="smg", title="smg", router=None)
