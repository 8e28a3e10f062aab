"""Change a shape as the flags of `treeplay synth` ask."""

import math

from msgspec import Struct
from msgspec.structs import replace

from treeplay.traces.synth.shape import MEDIAN, AgentShape, Quantiles, Shape, mean_count


class Adjustments(Struct, frozen=True):
    """Named as the flags. Most are medians; None leaves the shape as it is."""

    max_context: int | None = None
    turns: int | None = None
    subagents: float | None = None
    subagent_turns: int | None = None
    first_prompt: int | None = None
    growth: int | None = None
    osl: int | None = None
    think_time: float | None = None
    max_think_time: float | None = None
    api_time: float | None = None


def adjusted(shape: Shape, wanted: Adjustments) -> Shape:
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
