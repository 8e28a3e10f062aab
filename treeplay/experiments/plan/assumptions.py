"""Put into words what a plan assumes, and what its model leaves out."""

import math
from collections.abc import Collection

from treeplay.experiments.plan.inputs import UNLIMITED_TOKENS, PlanInputs
from treeplay.option import flag_of, options_of
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.values import count_of

_EXAMPLE_PROMPT_TOKENS = 16_384


def speed_basis(inputs: PlanInputs, user_given: Collection[str], fitted_to: str | None) -> str:
    """Say where the model's speeds came from, and which of them are only defaults."""
    if not inputs.has_speeds:
        return (
            "No tok/s, TTFT or TPOT is predicted, as the model's speeds are only defaults. "
            "Give --like a run or a calibration of your server, or --step-ms and --prefill-tok-s."
        )
    sources = []
    if fitted_to:
        sources.append(f"fitted to {fitted_to}")
    if flags := [flag_of(name) for name in options_of(Speed) if name in user_given]:
        sources.append(f"set by {', '.join(flags)}")
    text = f"The model's speeds are {' and '.join(sources)}."

    speed = inputs.speed
    relevant = {
        "step_ms_per_request": speed.step_ms_per_request,
        "accept_length": speed.accept_length,
    }
    if inputs.server.has_host_tier:
        relevant["host_load_tok_s"] = speed.host_load_tok_s
    defaults = [
        f"{flag_of(name)} {value:,.10g}"
        for name, value in relevant.items()
        if name not in inputs.given
    ]
    return f"{text} These are only defaults: {', '.join(defaults)}." if defaults else text


def omissions(engine: EngineSettings, speed: Speed) -> list[str]:
    lines = [
        "Sliding-window and Mamba pools, which lose hits sooner; a storage tier; disaggregation."
    ]
    if speed.step_ms_per_mtok or speed.step_ms_per_longest_mtok or speed.prefill_halves_at:
        lines.append("Retraction, and cache-aware scheduling and routing.")
    else:
        lines.append(
            "Retraction, cache-aware scheduling and routing, and the effect of context length on "
            "speed."
        )
    lines.append("Hits on the chat template, and on tokens that the model generated.")
    if engine.writes_back:
        lines.append("The time that an eviction waits for its copy to the host.")
    return lines


def assumptions(
    settings: Settings, engine: EngineSettings, speed: Speed, template_tokens: int
) -> list[str]:
    lines = [
        f"The load is a treeplay run at that concurrency: {_window_text(settings)}.",
        _ranks_text(settings, engine),
        _cache_text(engine),
        f"The chat template takes room for {template_tokens} tokens a message.",
        _speed_text(engine, speed),
    ]
    if engine.context_length < UNLIMITED_TOKENS:
        effect = "requests are refused" if settings.max_context == 0 else "traces are left out"
        lines.append(f"The context limit is {engine.context_length:,} tokens, and longer {effect}.")
    return lines


def _window_text(settings: Settings) -> str:
    if settings.duration:
        cap = f" or {count_of(settings.requests, 'request')}" if settings.requests else ""
        return f"primed mid-session, then {settings.duration:g} s{cap}"
    return count_of(settings.requests, "request") if settings.requests else "each trace once"


def _ranks_text(settings: Settings, engine: EngineSettings) -> str:
    if engine.dp_size == 1:
        return "One rank serves it."
    routing = "Each request goes to the rank with the fewest requests."
    if settings.routing_header:
        routing = "Each agent stays on one rank, chosen by a hash of its routing key."
    attention = ", with DP attention" if engine.enable_dp_attention else ""
    return f"There are {engine.dp_size} DP ranks{attention}. {routing}"


def _cache_text(engine: EngineSettings) -> str:
    if engine.disable_radix_cache:
        return "There is no prefix cache."
    policy = "write-through, so it also holds what is on the device"
    if engine.writes_back:
        policy = "write-back, so it holds only what the device has evicted"
    return (
        f"The cache is an LRU radix tree with a page size of {engine.page_size}. "
        f"The host tier is {policy}."
    )


def _speed_text(engine: EngineSettings, speed: Speed) -> str:
    ms_per_mtok = speed.step_ms_per_mtok + speed.step_ms_per_longest_mtok
    if not (ms_per_mtok or speed.prefill_halves_at or speed.prefill_pass_ms):
        return (
            f"A rank prefills {speed.prefill_tok_s:,.0f} tok/s; a step takes {speed.step_ms:g} ms "
            f"and yields {speed.accept_length:g} tokens. Speed changes the hit rate, so give "
            "your server's."
        )
    # With these terms, --prefill-tok-s and --step-ms say little alone, so an example is shown.
    tokens = _EXAMPLE_PROMPT_TOKENS
    passes = math.ceil(tokens / engine.chunked_prefill_size)
    pass_ms = speed.prefill_pass_ms or speed.step_ms
    effective_tokens = tokens * (1 + tokens / 2 / (speed.prefill_halves_at or math.inf))
    prefill_ms = passes * pass_ms + 1000 * effective_tokens / speed.prefill_tok_s
    prefill_ms = max(prefill_ms, passes * speed.prefill_launch_ms)
    step_ms = speed.step_ms + speed.step_ms_per_request + ms_per_mtok * tokens / 1e6
    return (
        f"A cold prompt of {tokens:,} tokens takes {prefill_ms:,.0f} ms to prefill. Alone, it "
        f"then takes {step_ms:,.1f} ms a step, at an acceptance length of "
        f"{speed.accept_length:.3g}."
    )
