"""A shape describes sessions as distributions. It is built in, or fitted to a trace set.

A fitted shape captures neither nested subagents nor prefixes shared between sessions.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from random import Random

from msgspec import Struct
from msgspec.structs import fields

from treeplay.traces.blocks import common_prefix, length
from treeplay.traces.model import SYSTEM, Request, Tree
from treeplay.traces.topology import Topology

# The quantile levels are dense at the top, because a few long pauses and large tool results account
# for much of the mean.
LEVELS = (0.0, 0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99, 0.999, 1.0)
MEDIAN = LEVELS.index(0.5)
# A prompt that is shorter than this fraction of the previous one counts as compacted.
COMPACTED_BELOW = 0.7

Quantiles = tuple[float, ...]  # a value for each of LEVELS


class AgentShape(Struct, frozen=True):
    requests: Quantiles
    # The system prompt survives compaction, and the subagents of a session share one.
    system_tokens: Quantiles
    first_tokens: Quantiles  # the first prompt, including the system prompt
    growth_tokens: Quantiles  # from one prompt to the next
    output_tokens: Quantiles
    api_time_s: Quantiles
    think_s: Quantiles


class SessionShape(Struct, frozen=True):
    root: AgentShape
    subagent: AgentShape
    compact_at_tokens: Quantiles
    compact_to_share: Quantiles  # in percent of the prompt that was compacted
    # This is the share of requests in which everything after the system prompt is replaced without
    # the prompt getting shorter.
    rewrite_share: float
    subagents_per_request: float  # per request of the root agent
    parallel: Quantiles  # the number of subagents that one request spawns
    background_share: float  # the share of spawns that the root agent does not wait for


def draw(quantiles: Quantiles, rng: Random) -> float:
    """Draw a value. The interpolation between quantiles is logarithmic, which suits long tails."""
    level = rng.random()
    above = bisect.bisect_right(LEVELS, level)
    fraction = (level - LEVELS[above - 1]) / (LEVELS[above] - LEVELS[above - 1])
    low, high = math.log1p(quantiles[above - 1]), math.log1p(quantiles[above])
    return math.expm1(low + fraction * (high - low))


def mean_count(quantiles: Quantiles) -> float:
    """Estimate the mean of values that are drawn from these quantiles and rounded."""
    rng = Random(0)
    return sum(round(draw(quantiles, rng)) for _ in range(2000)) / 2000


def _system_tokens(request: Request, block_size: int) -> int:
    starts = request.layout.starts
    return starts[1] * block_size if len(starts) > 1 and request.layout.roles[0] == SYSTEM else 0


def fit_shape(trees: Iterable[Tree]) -> SessionShape:
    """Fit a shape to the trees. What they never do, such as compaction, the shape never does."""
    samples: dict[str, list[float]] = defaultdict(list)
    for tree in trees:
        for name, value in _tree_samples(tree):
            samples[name].append(value)

    def quantiles(name: str, default: float = 0.0) -> Quantiles:
        values = sorted(samples[name]) or [default]
        return tuple(values[round(level * (len(values) - 1))] for level in LEVELS)

    def agent(kind: str) -> AgentShape:
        return AgentShape(*(quantiles(f"{kind}.{field.name}") for field in fields(AgentShape)))

    def share(part: str, whole: str) -> float:
        return sum(samples[part]) / (sum(samples[whole]) or 1)

    return SessionShape(
        root=agent("root"),
        subagent=agent("subagent" if samples["subagent.requests"] else "root"),
        compact_at_tokens=quantiles("compact_at", default=max(samples["peak"], default=1)),
        compact_to_share=quantiles("compact_to", default=25),
        rewrite_share=share("lost_blocks", "held_blocks"),
        subagents_per_request=share("parallel", "root.requests"),
        parallel=quantiles("parallel", default=1),
        background_share=sum(samples["background"]) / (len(samples["background"]) or 1),
    )


def _tree_samples(tree: Tree) -> Iterator[tuple[str, float]]:
    yield "peak", tree.peak_context
    topology = Topology(tree)
    for agent, chain in enumerate(topology.chains):
        requests = [tree.requests[index] for index in chain]
        yield from _agent_samples(requests, "subagent" if agent else "root", tree.block_size)
    for spawner, agents in topology.spawned.items():
        yield "parallel", len(agents)
        chain = topology.chains[tree.requests[spawner].agent]
        following = next((index for index in chain if index > spawner), -1)
        yield "background", all(topology.joins.get(agent) != following for agent in agents)


def _agent_samples(chain: list[Request], kind: str, block_size: int) -> Iterator[tuple[str, float]]:
    system = _system_tokens(chain[0], block_size) or chain[0].recorded_hit_blocks * block_size
    yield f"{kind}.requests", len(chain)
    yield f"{kind}.system_tokens", system
    yield f"{kind}.first_tokens", chain[0].input_tokens
    for request in chain:
        yield f"{kind}.output_tokens", request.output_tokens
        yield f"{kind}.api_time_s", request.api_time_s
    for previous, request in pairwise(chain):
        # The pause before a join is mostly the subagents' run time, so it is not think time.
        if len(request.after) < 2:
            yield f"{kind}.think_s", request.after[0].delay_s
        if request.input_tokens < COMPACTED_BELOW * previous.input_tokens:
            yield "compact_at", previous.input_tokens
            yield "compact_to", 100 * request.input_tokens / previous.input_tokens
        else:
            previous_blocks = length(previous.blocks)
            yield f"{kind}.growth_tokens", max(0, request.input_tokens - previous.input_tokens)
            yield "held_blocks", max(0, previous_blocks - system // block_size)
            yield "lost_blocks", previous_blocks - common_prefix(previous.blocks, request.blocks)


# This shape was fitted to 607 coding-agent sessions of kv-cache-tester (Apache-2.0). Few of those
# have subagents, so their number and length follow the AgentX dataset: one subagent for every 33
# root requests, with 25 requests each. `parallel` and `background_share` are assumptions.
# fmt: off
CODING_AGENTS = SessionShape(
    root=AgentShape(
        requests=(3, 4, 7, 18, 46, 94, 156, 238, 342, 439, 514),
        system_tokens=(4224, 8768, 11904, 12864, 14976, 15488, 15936, 17536, 21184, 22016, 22592),
        first_tokens=(
            6343, 9925, 15459, 18768, 24522, 103209, 260297, 479161, 716145, 845868, 851858
        ),
        growth_tokens=(0, 98, 190, 331, 659, 1553, 3600, 8775, 16389, 72577, 384291),
        output_tokens=(0, 58, 106, 139, 218, 435, 889, 2077, 3591, 8344, 18195),
        api_time_s=(0, 0, 2.6, 3.9, 5.6, 9.6, 17.5, 37, 58, 138, 283),
        think_s=(0, 2.5, 4, 5.6, 9.7, 24, 119, 553, 1660, 6310, 31800),
    ),
    subagent=AgentShape(
        requests=(4, 4, 11, 16, 22, 29, 38, 54, 54, 54, 54),
        system_tokens=(8366, 8366, 8416, 8503, 8684, 8800, 9998, 10075, 10075, 10075, 10075),
        first_tokens=(8868, 8868, 9072, 9540, 10165, 11684, 11748, 13368, 16885, 16885, 16885),
        growth_tokens=(159, 200, 519, 942, 2537, 5928, 12724, 32548, 63315, 120121, 120121),
        output_tokens=(62, 83, 131, 178, 233, 282, 346, 425, 529, 1080, 1080),
        api_time_s=(0.8, 1.2, 2, 2.4, 3.2, 4.4, 8.4, 35, 60, 100, 172),
        think_s=(0.7, 1.3, 2.4, 3.1, 4, 6.8, 29, 64, 75, 133, 133),
    ),
    compact_at_tokens=(
        25187, 46526, 115629, 144656, 151781, 159796, 164928, 173649, 290754, 339011, 339011
    ),
    compact_to_share=(3.4, 7.8, 16, 19, 27, 43, 61, 67, 68, 70, 70),
    rewrite_share=0.0088,
    subagents_per_request=0.03,
    parallel=(1, 1, 1, 1, 2, 3, 4, 5, 6, 8, 8),
    background_share=0.25,
)
# fmt: on
