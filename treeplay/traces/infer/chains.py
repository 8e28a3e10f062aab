"""Which agent sent each request, judged as AgentX does: by shared prefixes and overlap in time."""

from bisect import bisect_left
from collections import defaultdict

from msgspec import Struct

from treeplay.traces import blocks
from treeplay.traces.blocks import Runs
from treeplay.traces.model import Request

EPSILON_S = 1e-6
# A request is compared with this many, the latest used, so that cost stays in line with the trace.
MOST_RELATED_CHAINS = 2048
_PREAMBLE_OUTPUT_TOKENS = 64
_LONG_GAP_S = 3600


class RecordedCall(Struct, eq=False):
    """A request, with what the recording says of it that a tree does not keep."""

    request: Request
    ids: Runs  # as listed, so a partial last block may be among them
    model: str | None = None
    index: int = -1  # in Tree.requests

    @property
    def start_s(self) -> float:
        return self.request.recorded_s

    @property
    def end_s(self) -> float:
        return self.request.recorded_s + self.request.api_time_s


Chain = list[RecordedCall]


def detect_chains(calls: list[RecordedCall]) -> list[Chain]:
    """Split calls that are in order of time and index. The main chain, first, holds calls[0]."""
    chains, forks = _extend_or_fork(evidence(calls))
    _splice_compactions(calls, chains, forks)
    others = [chain for chain in chains[1:] if chain]
    taken = {call for chain in others for call in chain}
    return [[call for call in calls if call not in taken], *others]


def evidence(calls: list[RecordedCall]) -> list[RecordedCall]:
    """The calls whose ids tell agents apart. The first of them founds the main chain."""
    skip = 1 if _is_preamble(calls[0], calls[1:]) else 0
    return [call for call in calls[skip:] if call.ids]


def _is_preamble(first: RecordedCall, rest: list[RecordedCall]) -> bool:
    """Such as a request for a title, which must not pass for the main agent."""
    if not first.ids or any(blocks.common_prefix(first.ids, call.ids) for call in rest):
        return False
    if first.request.output_tokens <= _PREAMBLE_OUTPUT_TOKENS:
        return True
    own = sorted(set(blocks.to_ids(first.ids)))
    return all(
        bisect_left(own, start) == bisect_left(own, start + count)
        for call in rest
        for start, count in call.ids
    )


def _may_follow(last: RecordedCall, call: RecordedCall) -> bool:
    return last.model == call.model and last.end_s <= call.start_s + EPSILON_S


def _extend_or_fork(calls: Chain) -> tuple[list[Chain], dict[RecordedCall, list[Chain]]]:
    """The chains, oldest first, and for each call the chains that forked from it."""
    chains: list[Chain] = []
    forks: dict[RecordedCall, list[Chain]] = defaultdict(list)
    by_first_id: dict[int, list[Chain]] = defaultdict(list)
    for call in calls:
        related = by_first_id[call.ids[0][0]]
        extended, extended_size = None, 0
        source, source_rank = None, (0, 0)
        for chain in related:
            last = chain[-1]
            shared, size = blocks.common_prefix(last.ids, call.ids), last.request.recorded_blocks
            if shared == size > extended_size and _may_follow(last, call):
                extended, extended_size = chain, size
            if (shared, size) > source_rank:
                source, source_rank = last, (shared, size)
        if extended is not None:
            extended.append(call)
            continue
        if len(related) == MOST_RELATED_CHAINS:
            related.remove(min(related, key=lambda chain: chain[-1].index))
        chains.append([call])
        related.append(chains[-1])
        if source is not None:
            forks[source].append(chains[-1])
    return chains, forks


def _splice_compactions(
    calls: Chain, chains: list[Chain], forks: dict[RecordedCall, list[Chain]]
) -> None:
    """A fork from a prompt that nothing extends is the same agent, with its context edited."""
    ending_at = {chain[-1]: chain for chain in chains}
    for source in calls:
        if source not in ending_at or source not in forks:
            continue
        rivals = forks.pop(source)
        candidates = [fork for fork in rivals if _may_continue(source, fork[0])]
        if not candidates:
            continue
        chosen = max(
            candidates,
            key=lambda fork: (blocks.common_prefix(source.ids, fork[0].ids), -fork[0].index),
        )
        chain = ending_at[chosen[-1]] = ending_at.pop(source)
        chain += chosen
        chosen.clear()
        forks[chain[-1]] += filter(None, rivals)


def _may_continue(source: RecordedCall, first: RecordedCall) -> bool:
    if first.index < source.index or not _may_follow(source, first):
        return False
    return (
        first.start_s - source.end_s <= _LONG_GAP_S
        or 2 * blocks.common_prefix(source.ids, first.ids) >= source.request.recorded_blocks
    )
