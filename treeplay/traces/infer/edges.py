"""What each request waits for. Every edge points to a lower index, so none can close a cycle."""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct

from treeplay.traces.infer.chains import EPSILON_S, Chain, RecordedCall
from treeplay.traces.model import Edge

# Two waves of n parallel requests would otherwise be joined by n * n edges.
MOST_BARRIERS = 256


class Child(Struct, frozen=True):
    """Chains that are spawned and joined together: a subagent entry's, or one detected fork."""

    chains: list[Chain]
    start_s: float
    end_s: float


def link_turns(chain: Sequence[RecordedCall]) -> None:
    for previous, call in pairwise(chain):
        call.request.after = (Edge(previous.index, max(0.0, call.start_s - previous.end_s)),)


def link_children(parent: Chain, children: list[Child]) -> None:
    """Spawn and join. Children with the same spawner and join keep their offsets to each other."""
    indexes = [call.index for call in parent]
    starts_s = [call.start_s for call in parent]
    groups: dict[tuple[int, int], list[Child]] = defaultdict(list)
    for child in children:
        spawner = bisect_left(indexes, child.chains[0][0].index) - 1
        later = bisect_left(indexes, max(chain[-1].index for chain in child.chains))
        groups[spawner, bisect_left(starts_s, child.end_s - EPSILON_S, later)].append(child)
    for (spawner, join), group in groups.items():
        source = parent[spawner]
        start_s = min(child.start_s for child in group)
        from_send = start_s < source.end_s - EPSILON_S
        chains = [chain for child in group for chain in child.chains]
        for first, *_ in chains:
            delay_s = max(0.0, first.start_s - (source.start_s if from_send else start_s))
            first.request.after = (Edge(source.index, delay_s, from_send), *first.request.after)
        if join < len(parent):
            _wait_for(parent[join], [chain[-1] for chain in chains])


def link_barriers(calls: list[RecordedCall]) -> None:
    """Each call waits for what other agents had finished when it began. Calls are in time order.

    A finished call is left out once a later one, which itself waits for it, has finished too.
    """
    running: list[tuple[float, int, RecordedCall]] = []
    finished: list[RecordedCall] = []
    for call in calls:
        while running and running[0][0] <= call.start_s:
            finished.append(heapq.heappop(running)[2])
        if finished:
            latest_s = max(done.start_s for done in finished)
            finished = [done for done in finished if _over_at(done) > latest_s][-MOST_BARRIERS:]
            _wait_for(call, [done for done in finished if done.request.agent != call.request.agent])
        heapq.heappush(running, (_over_at(call), call.index, call))


def _over_at(call: RecordedCall) -> float:
    """Calls that start together are not ordered, even if they took no time."""
    return max(call.end_s - EPSILON_S, call.start_s + EPSILON_S)


def _wait_for(call: RecordedCall, others: list[RecordedCall]) -> None:
    awaited = {edge.source for edge in call.request.after if not edge.from_send}
    call.request.after += tuple(Edge(other.index) for other in others if other.index not in awaited)
