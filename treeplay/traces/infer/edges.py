"""This module adds the edges to a trace with recorded times.

- Think time: a request waits for its agent's previous reply, plus the recorded gap.
- Spawn: a child waits for the reply to its parent's last request before it. If the child began
  while that request ran, its delay counts from when that request was sent.
- Join: a parent's request waits for each child that had ended since the parent's previous request.
  A child that ends after the parent's last request has started runs in the background.
- Barrier: a request waits for the other agents' requests that had ended when it began.

Every edge points to a lower index, so the edges cannot form a cycle.
"""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct

from treeplay.traces.infer.chains import EPSILON_S, Chain, RecordedCall
from treeplay.traces.model import Edge

# Without this limit, two waves of n parallel requests would be joined by n * n edges.
MAX_BARRIERS = 256


class ChildGroup(Struct, frozen=True):
    """A child group is spawned and joined as one: a subagent's chains, or one detected fork."""

    chains: list[Chain]
    start_s: float
    end_s: float


def link_turns(chain: Sequence[RecordedCall]) -> None:
    for previous, call in pairwise(chain):
        call.request.after = (Edge(previous.index, max(0.0, call.start_s - previous.end_s)),)


def link_children(parent: Chain, children: list[ChildGroup]) -> None:
    """Add spawn and join edges. Children with the same spawn and join keep their relative times."""
    indexes = [call.index for call in parent]
    starts_s = [call.start_s for call in parent]
    groups: dict[tuple[int, int], list[ChildGroup]] = defaultdict(list)
    for child in children:
        spawner = bisect_left(indexes, child.chains[0][0].index) - 1
        first_later_call = bisect_left(indexes, max(chain[-1].index for chain in child.chains))
        join = bisect_left(starts_s, child.end_s - EPSILON_S, first_later_call)
        groups[spawner, join].append(child)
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
    """Add barrier edges to calls that are sorted by time.

    An implied edge is left out: if C waits for B, and B waited for A, then C needs no edge to A.
    """
    running: list[tuple[float, int, RecordedCall]] = []
    finished: list[RecordedCall] = []
    for call in calls:
        while running and running[0][0] <= call.start_s:
            finished.append(heapq.heappop(running)[2])
        if finished:
            latest_start_s = max(done.start_s for done in finished)
            finished = [done for done in finished if _finished_at_s(done) > latest_start_s][
                -MAX_BARRIERS:
            ]
            _wait_for(call, [done for done in finished if done.request.agent != call.request.agent])
        heapq.heappush(running, (_finished_at_s(call), call.index, call))


def _finished_at_s(call: RecordedCall) -> float:
    """Return when a call counts as finished.

    This is always after its start, so that calls that start together never wait for each other.
    """
    return max(call.end_s - EPSILON_S, call.start_s + EPSILON_S)


def _wait_for(call: RecordedCall, others: list[RecordedCall]) -> None:
    awaited = {edge.source for edge in call.request.after if not edge.from_send}
    call.request.after += tuple(Edge(other.index) for other in others if other.index not in awaited)
