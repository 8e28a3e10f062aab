"""This module computes the totals and distributions that `treeplay inspect` reports."""

from array import array
from collections.abc import Sequence
from typing import Generic, TypeVar

from msgspec import Struct, field
from msgspec.structs import astuple

from treeplay.traces.inspection.accuracy import Estimates, LoggedHit
from treeplay.traces.inspection.break_costs import BreakCost, add_breaks
from treeplay.traces.inspection.drawing import draw_tree
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.topology import Topology
from treeplay.traces.trace_set import TraceSet

PerQuantity = TypeVar("PerQuantity")


class Quantities(Struct, Generic[PerQuantity]):
    """This holds one value, such as a list of samples, for each quantity that is surveyed."""

    session_requests: PerQuantity
    session_subagents: PerQuantity
    depth: PerQuantity
    fan_out: PerQuantity
    session_s: PerQuantity
    peak_context_tokens: PerQuantity
    input_tokens: PerQuantity
    output_tokens: PerQuantity
    think_s: PerQuantity


class QuantitySpread(Struct):
    min: float
    p10: float
    p50: float
    p90: float
    p99: float
    max: float
    mean: float


class IdealHit(Struct):
    """The ideal hit rate is the share of all blocks that lie in a prefix seen before."""

    rate: float | None = None
    hit_blocks: int = 0
    blocks: int = 0


class Survey(Struct, kw_only=True):
    """A survey is what `treeplay inspect --json` prints. Its field names are the JSON keys."""

    format: str | None = None
    sessions: int = 0
    requests: int = 0
    subagents: int = 0
    background_subagents: int = 0
    subagent_requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    tokens_estimated: bool = False
    estimated: Estimates = field(default_factory=Estimates)
    ideal_hit: IdealHit
    logged_hit: LoggedHit | None = None
    prefix_breaks: list[BreakCost] = []  # sorted by lost tokens, largest first
    distributions: Quantities[QuantitySpread | None]
    problems: list[Skipped]
    tree: str | None = None  # a text drawing of one tree


def survey(
    trace_set: TraceSet, draw_id: str | None, problems: list[Skipped], shows_text: bool = False
) -> Survey:
    """Read the whole trace set and summarize it.

    The tree named `draw_id` is drawn, or by default the first tree with a subagent, or else the
    first tree. Problems are appended to `problems` as they are found, so the caller has them even
    if the reading fails.
    """
    samples = Quantities(*(array("d") for _ in Quantities.__struct_fields__))
    ideal_hit = IdealHit()
    logged_hit = LoggedHit()
    tree_to_draw: Tree | None = None
    result = Survey(ideal_hit=ideal_hit, distributions=_spreads(samples), problems=problems)
    breaks: dict[str, BreakCost] = {}
    for item in trace_set.trees():
        if isinstance(item, Skipped):
            problems.append(item)
            continue
        _add_tree(item, result, samples)
        logged_hit.add(item)
        add_breaks(item, breaks, shows_text)
        if draw_id:
            if item.trace_id == draw_id:
                tree_to_draw = item
        elif tree_to_draw is None or (len(tree_to_draw.agents) == 1 and len(item.agents) > 1):
            tree_to_draw = item
    ideal_hit.rate = ideal_hit.hit_blocks / ideal_hit.blocks if ideal_hit.blocks else None
    result.logged_hit = logged_hit if logged_hit.requests else None
    result.format = trace_set.format
    result.distributions = _spreads(samples)
    result.tokens_estimated = bool(result.estimated.prompts or result.estimated.replies)
    result.prefix_breaks = sorted(breaks.values(), key=lambda cost: -cost.lost_tokens)
    result.tree = draw_tree(tree_to_draw) if tree_to_draw else None
    return result


def _add_tree(tree: Tree, result: Survey, samples: "Quantities[array[float]]") -> None:
    topology = Topology(tree)
    requests = tree.requests
    subagents = len(tree.agents) - 1
    result.sessions += 1
    result.requests += len(requests)
    result.subagents += subagents
    result.background_subagents += subagents - len(topology.joins)
    result.subagent_requests += len(requests) - len(topology.chains[0])
    result.estimated.add(tree)
    samples.session_requests.append(len(requests))
    samples.session_subagents.append(subagents)
    samples.depth.append(max(topology.depths))
    samples.fan_out.extend(map(len, topology.spawned.values()))
    samples.session_s.append(max(r.recorded_s + r.api_time_s for r in requests))
    samples.peak_context_tokens.append(tree.peak_context)
    for request in requests:
        result.input_tokens += request.input_tokens
        result.output_tokens += request.output_tokens
        result.ideal_hit.hit_blocks += request.recorded_hit_blocks
        result.ideal_hit.blocks += request.recorded_blocks
        samples.input_tokens.append(request.input_tokens)
        samples.output_tokens.append(request.output_tokens)
    for chain in topology.chains:
        samples.think_s.extend(requests[index].after[0].delay_s for index in chain[1:])


def _spreads(samples: "Quantities[array[float]]") -> Quantities[QuantitySpread | None]:
    return Quantities(*(_spread_of(values) if values else None for values in astuple(samples)))


def _spread_of(values: Sequence[float]) -> QuantitySpread:
    import numpy as np

    minimum, p10, p50, p90, p99, maximum = np.percentile(values, [0, 10, 50, 90, 99, 100]).tolist()
    return QuantitySpread(minimum, p10, p50, p90, p99, maximum, sum(values) / len(values))
