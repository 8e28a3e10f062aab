"""sglang-router, and vllm-router, which has its routes. Their workers tell them apart."""

from dataclasses import replace

from treeplay.servers.dialects.dialect import Get, ListedBackend, Router
from treeplay.servers.dialects.replies import objects, text
from treeplay.servers.dialects.sglang import SGLANG


async def _list_backends(get: Get) -> list[ListedBackend] | None:
    listing = await get("/workers")
    if not isinstance(listing.get("workers"), list):
        return None
    return [
        ListedBackend(
            text(e, "url") or "", text(e, "worker_type"), e.get("is_healthy") is not False
        )
        for e in objects(listing, "workers")
    ]


async def _find_tokenizer(get: Get) -> str | None:
    return text(await get("/get_model_info"), "tokenizer_path")


SGLANG_ROUTER = replace(
    SGLANG,
    kind="sglang-router",
    title="sglang-router",
    owner=None,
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
