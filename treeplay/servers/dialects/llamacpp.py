"""Read llama.cpp's server."""

from treeplay.servers.dialects.dialect import Counters, Dialect, GetJson, Rule
from treeplay.servers.dialects.replies import flatten, positive_int, text
from treeplay.store.manifest import ServerFacts

_NOT_SETTINGS = ("media_marker", "is_sleeping", "build_info", "chat_template")
_RULES = (
    Rule("output_tokens", "llamacpp:tokens_predicted_total"),
    Rule("running", "llamacpp:requests_processing"),
    Rule("queued", "llamacpp:requests_deferred"),
    Rule("decode_steps", "llamacpp:n_decode_total"),
    Rule("prefill_tokens", "llamacpp:prompt_tokens_total"),
    Rule("timed_prefill_tokens", "llamacpp:prompt_tokens_total"),
    Rule("timed_prefill_s", "llamacpp:prompt_seconds_total"),
)


async def _describe(facts: ServerFacts, get: GetJson, metrics_page: str) -> bool:
    props = await get("/props")
    if "default_generation_settings" not in props:
        return False
    facts.kind = "llama.cpp"
    facts.version = text(props, "build_info")
    facts.ranks = 1
    facts.flags = flatten({key: props[key] for key in props if key not in _NOT_SETTINGS})
    facts.context_tokens = positive_int(facts.flags, "default_generation_settings.n_ctx")
    return True


LLAMACPP = Dialect(
    kind="llama.cpp",
    title="llama.cpp",
    owners=("llamacpp",),
    describe=_describe,
    counters=Counters(prefix="llamacpp:", rules=_RULES),
    reuses_connections=False,  # it closes the connection after a stream, despite its headers
    tokenize_key="content",
    hit_hint="this build of llama.cpp does not report cached tokens",
)
