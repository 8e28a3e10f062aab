"""What a plan assumes and leaves out."""

from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed

WINDOW_S, WINDOW_REQUESTS = 600.0, 4000
AS_SGLANG = {"dp_size": 1, "page_size": 1}  # its defaults, and not the simulator's
OMISSIONS = [
    "Sliding-window and Mamba pools, which lose hits sooner; a storage tier; disaggregation.",
    "Retraction, cache-aware scheduling and routing, and the effect of context length on speed.",
    "Hits on the chat template, and on tokens that the model generated.",
]


def assumptions(
    settings: Settings, engine: EngineSettings, speed: Speed, template_tokens: int
) -> list[str]:
    window = "each trace once"
    if settings.duration:
        cap = f" or {settings.requests:,} requests" if settings.requests else ""
        window = f"primed mid-session, then {settings.duration:g} s{cap}"
    routing = (
        "each agent keeps to a rank, chosen by a hash of its routing key"
        if settings.routing_header
        else "each request goes to the rank with the fewest"
    )
    return [
        f"The load is a treeplay run at that concurrency: {window}.",
        "One rank serves it." if engine.dp_size == 1 else f"Of {engine.dp_size} ranks, {routing}.",
        f"The cache is an LRU radix tree with a page size of {engine.page_size}. The host tier is "
        "write-through, so it also holds what is on the device.",
        f"The chat template takes room for {template_tokens} tokens a message.",
        f"A rank prefills {speed.prefill_tok_s:,.0f} tok/s; a step takes {speed.step_ms:g} ms and "
        f"yields {speed.accept_length:g} tokens. Speed moves the collapse, so give your server's.",
    ]
