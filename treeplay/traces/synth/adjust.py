"""This module applies the flags of `treeplay synth` to a session shape."""

import math
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from treeplay.option import Group
from treeplay.traces.synth.shape import MEDIAN, AgentShape, Quantiles, SessionShape, mean_count
from treeplay.values import count, duration, number, positive

_option = partial(Group("shape").option, None)
_size = positive(count)


@dataclass(frozen=True, kw_only=True)
class Adjustments:
    """Each field is a flag of `treeplay synth`. None leaves that part of the shape unchanged."""

    max_context: int | None = _option(
        _size, "N", "shrink prompts so that every request fits in a context of this many tokens"
    )
    turns: int | None = _option(_size, "N", "the median number of requests by the root agent")
    subagents: float | None = _option(number, "X", "the mean number of subagents per session")
    subagent_turns: int | None = _option(_size, "N", "the median number of requests by a subagent")
    first_prompt: int | None = _option(
        _size, "N", "the median length of an agent's first prompt, in tokens"
    )
    growth: int | None = _option(
        _size,
        "N",
        "the median number of tokens by which a prompt grows from one request to the next",
    )
    osl: int | None = _option(_size, "N", "the median output length, in tokens")
    think_time: float | None = _option(
        duration, "S", "the median pause between a reply and the agent's next request"
    )
    max_think_time: float | None = _option(
        duration, "S", "the longest pause between a reply and the agent's next request"
    )
    api_time: float | None = _option(
        duration, "S", "the median duration that the trace records for a request"
    )


def adjust_shape(shape: SessionShape, adjustments: Adjustments) -> SessionShape:
    # All prompt lengths shrink by one factor, so that a small context still sees the same cycle of
    # growth and compaction.
    shrink = 1.0
    if adjustments.max_context:
        shrink = min(1.0, 0.8 * adjustments.max_context / shape.compact_at_tokens[MEDIAN])
    shape = replace(
        shape,
        root=_adjusted_agent(shape.root, shrink, adjustments.turns, adjustments),
        subagent=_adjusted_agent(shape.subagent, shrink, adjustments.subagent_turns, adjustments),
        compact_at_tokens=_scaled(shape.compact_at_tokens, shrink),
    )
    if adjustments.subagents is None:
        return shape
    return replace(
        shape, subagents_per_request=adjustments.subagents / mean_count(shape.root.requests)
    )


def _adjusted_agent(
    agent: AgentShape, shrink: float, turns: int | None, adjustments: Adjustments
) -> AgentShape:
    system = _scaled(agent.system_tokens, shrink)
    first = _scaled(agent.first_tokens, shrink)
    if adjustments.first_prompt:  # The system prompt keeps its share of the first prompt.
        system = _scaled(system, adjustments.first_prompt / max(1, first[MEDIAN]))
    longest_s = math.inf if adjustments.max_think_time is None else adjustments.max_think_time
    return AgentShape(
        requests=_with_median(agent.requests, turns),
        system_tokens=system,
        first_tokens=_with_median(first, adjustments.first_prompt),
        growth_tokens=_with_median(_scaled(agent.growth_tokens, shrink), adjustments.growth),
        output_tokens=_with_median(agent.output_tokens, adjustments.osl),
        api_time_s=_with_median(agent.api_time_s, adjustments.api_time),
        think_s=tuple(
            min(pause_s, longest_s)
            for pause_s in _with_median(agent.think_s, adjustments.think_time)
        ),
    )


def _scaled(quantiles: Quantiles, factor: float) -> Quantiles:
    return tuple(value * factor for value in quantiles)


def _with_median(quantiles: Quantiles, median: float | None) -> Quantiles:
    """Rescale the quantiles to the given median, keeping their relative spread."""
    if median is None:
        return quantiles
    if not quantiles[MEDIAN]:
        return (median,) * len(quantiles)
    return _scaled(quantiles, median / quantiles[MEDIAN])
