"""Change a shape as the flags of `treeplay synth` ask."""

import math
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from treeplay.option import Group
from treeplay.traces.synth.shape import MEDIAN, AgentShape, Quantiles, SessionShape, mean_count
from treeplay.values import count, duration, number, positive

_option, _size = partial(Group("shape").option, None), positive(count)


@dataclass(frozen=True, kw_only=True)
class Adjustments:
    """None leaves the shape as it is."""

    max_context: int | None = _option(_size, "N", "scale prompts so that every request fits")
    turns: int | None = _option(_size, "N", "median requests of the root agent")
    subagents: float | None = _option(number, "X", "mean subagents per session")
    subagent_turns: int | None = _option(_size, "N", "median requests of a subagent")
    first_prompt: int | None = _option(_size, "N", "median tokens of an agent's first prompt")
    growth: int | None = _option(_size, "N", "median tokens that a request adds")
    osl: int | None = _option(_size, "N", "median output tokens")
    think_time: float | None = _option(duration, "S", "median pause between requests")
    max_think_time: float | None = _option(duration, "S", "longest pause")
    api_time: float | None = _option(duration, "S", "median recorded time of a request")


def adjusted(shape: SessionShape, wanted: Adjustments) -> SessionShape:
    # Every prompt length shrinks alike, so that a small context sees the same cycle of growth.
    shrink = 1.0
    if wanted.max_context:
        shrink = min(1.0, 0.8 * wanted.max_context / shape.compact_at_tokens[MEDIAN])
    shape = replace(
        shape,
        root=_adjusted_agent(shape.root, shrink, wanted.turns, wanted),
        subagent=_adjusted_agent(shape.subagent, shrink, wanted.subagent_turns, wanted),
        compact_at_tokens=_times(shape.compact_at_tokens, shrink),
    )
    if wanted.subagents is None:
        return shape
    return replace(shape, subagents_per_request=wanted.subagents / mean_count(shape.root.requests))


def _adjusted_agent(
    agent: AgentShape, shrink: float, turns: int | None, wanted: Adjustments
) -> AgentShape:
    system, first = _times(agent.system_tokens, shrink), _times(agent.first_tokens, shrink)
    if wanted.first_prompt:  # the system prompt is a part of the first, and keeps its share
        system = _times(system, wanted.first_prompt / max(1, first[MEDIAN]))
    longest_s = math.inf if wanted.max_think_time is None else wanted.max_think_time
    return AgentShape(
        requests=_around(agent.requests, turns),
        system_tokens=system,
        first_tokens=_around(first, wanted.first_prompt),
        growth_tokens=_around(_times(agent.growth_tokens, shrink), wanted.growth),
        output_tokens=_around(agent.output_tokens, wanted.osl),
        api_time_s=_around(agent.api_time_s, wanted.api_time),
        think_s=tuple(min(s, longest_s) for s in _around(agent.think_s, wanted.think_time)),
    )


def _times(quantiles: Quantiles, factor: float) -> Quantiles:
    return tuple(value * factor for value in quantiles)


def _around(quantiles: Quantiles, median: float | None) -> Quantiles:
    """The same spread about another median."""
    if median is None:
        return quantiles
    if not quantiles[MEDIAN]:
        return (median,) * len(quantiles)
    return _times(quantiles, median / quantiles[MEDIAN])
