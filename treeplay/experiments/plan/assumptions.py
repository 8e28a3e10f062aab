"""What a plan assumes and leaves out."""

import math

from treeplay.option import Given, flag_of, options_of
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed

WINDOW_S, WINDOW_REQUESTS = 600.0, 4000
UNLIMITED_TOKENS = 10**14
AS_SGLANG = {"dp_size": 1, "page_size": 1}  # its defaults, and not the simulator's
DEFAULTS: Given = {
    **AS_SGLANG,
    "conc": [8, 32, 128],
    "hicache_ratio": [0.0, 2.0],
    "template_tokens": 5,
    "affinity": True,
}
_SHOWN_PROMPT_TOKENS = 16_384
_NEEDED_SPEEDS = ("step_ms", "prefill_tok_s")
_GUESSED_SPEEDS = ("step_ms_per_request", "accept_length", "host_load_tok_s")


def has_speeds(chosen: Given) -> bool:
    """If not, the model's speeds are of no server, and so would be any that it predicted."""
    return all(name in chosen for name in _NEEDED_SPEEDS)


def speed_basis(given: Given, taken: Given, fitted_to: str | None) -> str:
    chosen = taken | given
    if not has_speeds(chosen):
        return (
            "No tok/s, TTFT or TPOT is predicted, as the model's speeds are only defaults. "
            "Give --like a run or a calibration of your server, or --step-ms and --prefill-tok-s."
        )
    flags = [flag_of(name) for name in options_of(Speed) if name in given]
    sources = [f"fitted to {fitted_to}"] if fitted_to else []
    sources += [f"set by {', '.join(flags)}"] if flags else []
    tried = DEFAULTS | chosen
    hosts = tried.get("host_tokens") or tried.get("hicache_size") or tried["hicache_ratio"]
    guessed = [
        f"{flag_of(name)} {getattr(Speed(), name):,.10g}"
        for name in _GUESSED_SPEEDS
        if name not in chosen and (name != "host_load_tok_s" or any(hosts))
    ]
    defaults = f" These are only defaults: {', '.join(guessed)}." if guessed else ""
    return f"The model's speeds are {' and '.join(sources)}.{defaults}"


def omissions(engine: EngineSettings, speed: Speed) -> list[str]:
    slopes = speed.step_ms_per_mtok, speed.step_ms_per_longest_mtok, speed.prefill_halves_at
    return [
        "Sliding-window and Mamba pools, which lose hits sooner; a storage tier; disaggregation.",
        "Retraction, and cache-aware scheduling and routing."
        if any(slopes)
        else "Retraction, cache-aware scheduling and routing, and the effect of context length on "
        "speed.",
        "Hits on the chat template, and on tokens that the model generated.",
        *(
            ["The time that an eviction waits for its copy to the host."]
            if engine.writes_back
            else []
        ),
    ]


def assumptions(
    settings: Settings, engine: EngineSettings, speed: Speed, template_tokens: int
) -> list[str]:
    window = "each trace once"
    if settings.duration:
        cap = f" or {settings.requests:,} requests" if settings.requests else ""
        window = f"primed mid-session, then {settings.duration:g} s{cap}"
    elif settings.requests:
        window = f"{settings.requests:,} requests"
    routing = (
        "each agent keeps to a rank, chosen by a hash of its routing key"
        if settings.routing_header
        else "each request goes to the rank with the fewest"
    )
    routing += ", and they step together" if engine.enable_dp_attention else ""
    fate = "requests are refused" if settings.max_context == 0 else "traces are left out"
    context = f"The context limit is {engine.context_length:,} tokens, and longer {fate}."
    host = (
        "write-back, so it holds only what the device has evicted"
        if engine.writes_back
        else "write-through, so it also holds what is on the device"
    )
    return [
        f"The load is a treeplay run at that concurrency: {window}.",
        "One rank serves it." if engine.dp_size == 1 else f"Of {engine.dp_size} ranks, {routing}.",
        "There is no prefix cache."
        if engine.disable_radix_cache
        else f"The cache is an LRU radix tree with a page size of {engine.page_size}. "
        f"The host tier is {host}.",
        f"The chat template takes room for {template_tokens} tokens a message.",
        _speeds(engine, speed),
        *([context] if engine.context_length < UNLIMITED_TOKENS else []),
    ]


def _speeds(engine: EngineSettings, speed: Speed) -> str:
    slope_ms = speed.step_ms_per_mtok + speed.step_ms_per_longest_mtok
    if not (slope_ms or speed.prefill_halves_at or speed.prefill_pass_ms):
        return (
            f"A rank prefills {speed.prefill_tok_s:,.0f} tok/s; a step takes {speed.step_ms:g} ms "
            f"and yields {speed.accept_length:g} tokens. Speed moves the collapse, so give your "
            "server's."
        )
    # With these terms, --prefill-tok-s and --step-ms say little by themselves.
    tokens = _SHOWN_PROMPT_TOKENS
    passes = math.ceil(tokens / engine.chunked_prefill_size)
    work = tokens * (1 + tokens / 2 / (speed.prefill_halves_at or math.inf))
    prefill_ms = (
        passes * (speed.prefill_pass_ms or speed.step_ms) + 1000 * work / speed.prefill_tok_s
    )
    prefill_ms = max(prefill_ms, passes * speed.prefill_launch_ms)
    step_ms = speed.step_ms + speed.step_ms_per_request + slope_ms * tokens / 1e6
    return (
        f"A cold prompt of {tokens:,} tokens takes {prefill_ms:,.0f} ms to prefill. Alone, it "
        f"then takes {step_ms:,.1f} ms a step, at an acceptance length of "
        f"{speed.accept_length:.3g}."
    )
