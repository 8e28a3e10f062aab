"""This module decides which agent sent each request of a trace that mixes several in one list.

It follows AgentX's rules, which use shared prefixes and overlap in time:

1. A request continues the chain whose last prompt is a prefix of its own, if that last request has
   ended and used the same model. Otherwise it starts a fork, which is a new chain.
2. A fork from a prompt that nothing else continues is a compaction, and rejoins that chain. It
   stays separate if it starts over an hour later and shares less than half of the prompt.
3. An opening request that shares no prefix, such as one for a title, goes to the main chain.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from treeplay.traces import blocks
from treeplay.traces.blocks import IdRanges
from treeplay.traces.model import Request

EPSILON_S = 1e-6
# A request is compared with at most this many of the most recently used chains, which keeps the
# cost proportional to the length of the trace.
MAX_RELATED_CHAINS = 2048
_PREAMBLE_OUTPUT_TOKENS = 64
_LONG_GAP_S = 3600
_MORE_THAN_ANY_INDEX = 2**32
_FORK_CHECK_COST = 16  # the cost of checking one fork, relative to sorting one number


class RecordedCall(Struct, eq=False):
    """A recorded call is a request plus the recorded details that a tree does not keep."""

    request: Request
    ids: IdRanges  # the ids as the trace lists them, which may include a partial last block
    model: str | None = None
    index: int = -1  # the request's index in `Tree.requests`

    @property
    def start_s(self) -> float:
        return self.request.recorded_s

    @property
    def end_s(self) -> float:
        return self.request.recorded_s + self.request.api_time_s


Chain = list[RecordedCall]


def detect_chains(calls: list[RecordedCall]) -> list[Chain]:
    """Split calls, sorted by time and index, into one chain for each agent.

    The first chain is the main one, and it contains `calls[0]`.
    """
    chains, forks = _extend_or_fork(calls_after_preamble(calls))
    _splice_compactions(calls, chains, forks)
    others = [chain for chain in chains[1:] if chain]
    taken = {call for chain in others for call in chain}
    return [[call for call in calls if call not in taken], *others]


def calls_after_preamble(calls: list[RecordedCall]) -> list[RecordedCall]:
    """Return the calls whose ids can tell agents apart. The first one starts the main chain."""
    skip = 1 if _is_preamble(calls[0], calls[1:]) else 0
    return [call for call in calls[skip:] if call.ids]


def _is_preamble(first: RecordedCall, rest: list[RecordedCall]) -> bool:
    """Return whether the first call is a side request, such as one for a title."""
    if not first.ids or any(blocks.common_prefix(first.ids, call.ids) for call in rest):
        return False
    if first.request.output_tokens <= _PREAMBLE_OUTPUT_TOKENS:
        return True
    first_ids = sorted(set(blocks.to_ids(first.ids)))
    return all(
        bisect_left(first_ids, start) == bisect_left(first_ids, start + count)
        for call in rest
        for start, count in call.ids
    )


def _may_follow(last: RecordedCall, call: RecordedCall) -> bool:
    return last.model == call.model and last.end_s <= call.start_s + EPSILON_S


class _ChainEnds:
    """This indexes the last calls of recent chains whose prompts begin with the same id."""

    def __init__(self) -> None:
        self._prompts = SortedPrompts()
        self._chains: dict[int, Chain] = {}  # by their rank in a tie, least recently used first

    def extend(self, call: RecordedCall) -> bool:
        """Append the call to a chain that it continues, and return whether there was one.

        The chain whose last prompt is the longest prefix of the call's wins. The oldest wins a tie.
        """
        for rank in self._prompts.prefixes(call.ids):
            if _may_follow(self._chains[rank][-1], call):
                chain = self._take(rank)
                chain.append(call)
                self.add(chain)
                return True
        return False

    def nearest(self, call: RecordedCall) -> RecordedCall | None:
        """Return the chain end that shares the longest prefix with the call.

        A tie goes to the longest prompt, and then to the oldest chain.
        """
        for _, positions in self._prompts.by_shared_prefix(call.ids):
            return self._chains[min(self._prompts.ranks_at(positions))][-1]
        return None

    def add(self, chain: Chain) -> None:
        if len(self._chains) == MAX_RELATED_CHAINS:
            self._take(next(iter(self._chains)))
        # The longest prompt comes first, and then the oldest chain. The rank orders as the pair
        # (-prompt_blocks, first_index) would, but an int is quicker to hash and to compare.
        prompt_blocks, first_index = chain[-1].request.recorded_blocks, chain[0].index
        rank = -prompt_blocks * _MORE_THAN_ANY_INDEX + first_index
        self._chains[rank] = chain
        self._prompts.add(chain[-1].ids, rank)

    def _take(self, rank: int) -> Chain:
        chain = self._chains.pop(rank)
        self._prompts.remove(chain[-1].ids, rank)
        return chain


def _extend_or_fork(calls: Chain) -> tuple[list[Chain], dict[RecordedCall, list[Chain]]]:
    """Apply rule 1. Return the chains, oldest first, and the chains that forked from each call."""
    chains: list[Chain] = []
    forks: dict[RecordedCall, list[Chain]] = defaultdict(list)
    by_first_id: dict[int, _ChainEnds] = defaultdict(_ChainEnds)
    for call in calls:
        chain_ends = by_first_id[call.ids[0][0]]
        if not chain_ends.extend(call):
            chains.append([call])
            if source := chain_ends.nearest(call):
                forks[source].append(chains[-1])
            chain_ends.add(chains[-1])
    return chains, forks


class _ForkCandidates:
    """This holds the forks that might continue one chain, keyed by their first call's index."""

    def __init__(self) -> None:
        self._prompts = SortedPrompts()
        self._forks: dict[int, Chain] = {}
        self._indexes: list[int] = []  # ascending

    def add(self, fork: Chain) -> None:
        self._prompts.add(fork[0].ids, fork[0].index)
        self._forks[fork[0].index] = fork
        insort(self._indexes, fork[0].index)

    def take_best(self, source: RecordedCall) -> Chain | None:
        """Remove and return the fork that continues `source`, if there is one.

        Of the eligible forks, the one that shares the most blocks wins. The earliest wins a tie.
        """
        while self._indexes and self._indexes[0] < source.index:
            self._take(self._indexes[0])
        for shared, positions in self._prompts.by_shared_prefix(source.ids):
            # If many forks match, scanning all forks finds one sooner than sorting the matches.
            if len(positions) ** 2 > _FORK_CHECK_COST * len(self._indexes):
                indexes = self._indexes
            else:
                indexes = sorted(self._prompts.ranks_at(positions))
            for index in indexes:
                first = self._forks[index][0]
                shares_as_much = blocks.common_prefix(source.ids, first.ids) == shared
                if shares_as_much and _may_continue(source, first):
                    return self._take(index)
        return None

    def _take(self, index: int) -> Chain:
        fork = self._forks.pop(index)
        self._prompts.remove(fork[0].ids, index)
        del self._indexes[bisect_left(self._indexes, index)]
        return fork


def _splice_compactions(
    calls: Chain, chains: list[Chain], forks: dict[RecordedCall, list[Chain]]
) -> None:
    """Apply rule 2: append to each chain the fork that continues it with an edited context."""
    ending_at = {chain[-1]: chain for chain in chains}
    inherited_candidates: dict[RecordedCall, _ForkCandidates] = {}
    for source in calls:
        if source not in ending_at:
            continue
        candidates = inherited_candidates.pop(source, None) or _ForkCandidates()
        for fork in forks.get(source, ()):
            candidates.add(fork)
        if chosen := candidates.take_best(source):
            chain = ending_at[chosen[-1]] = ending_at.pop(source)
            chain += chosen
            chosen.clear()
            inherited_candidates[chain[-1]] = candidates


def _may_continue(source: RecordedCall, first: RecordedCall) -> bool:
    if not _may_follow(source, first):
        return False
    return (
        first.start_s - source.end_s <= _LONG_GAP_S
        or 2 * blocks.common_prefix(source.ids, first.ids) >= source.request.recorded_blocks
    )


class SortedPrompts:
    """This keeps lists of block ids sorted, so that those with a common prefix are adjacent.

    The caller gives each prompt a unique number, its rank, and queries identify prompts by rank.
    """

    def __init__(self) -> None:
        self._keys: list[tuple[IdRanges, int]] = []
        # The ranks have their own list, so that a range of them is one slice.
        self._ranks: list[int] = []

    def add(self, ids: IdRanges, rank: int) -> None:
        position = bisect_left(self._keys, (ids, rank))
        self._keys.insert(position, (ids, rank))
        self._ranks.insert(position, rank)

    def remove(self, ids: IdRanges, rank: int) -> None:
        position = bisect_left(self._keys, (ids, rank))
        del self._keys[position], self._ranks[position]

    def prefixes(self, ids: IdRanges) -> Iterator[int]:
        """Yield the ranks of the prompts that `ids` begins with, longest first and then by rank."""
        while ids:
            start, stop = self._position(ids), self._position(_just_after(ids))
            yield from self._ranks[start:stop]
            ids = blocks.head(ids, self._shared_blocks(start - 1, ids))

    def by_shared_prefix(self, ids: IdRanges) -> Iterator[tuple[int, range]]:
        """Yield each length of prefix that some prompt shares with `ids`, longest first.

        With each length come the positions of all prompts that share at least that many blocks.
        """
        start = stop = self._position(ids)
        while shared := max(self._shared_blocks(start - 1, ids), self._shared_blocks(stop, ids)):
            prefix = blocks.head(ids, shared)
            start, stop = self._position(prefix), self._position(_after_extensions(prefix))
            yield shared, range(start, stop)

    def ranks_at(self, positions: range) -> list[int]:
        return self._ranks[positions.start : positions.stop]

    def _position(self, ids: IdRanges) -> int:
        return bisect_left(self._keys, (ids,))

    def _shared_blocks(self, position: int, ids: IdRanges) -> int:
        exists = 0 <= position < len(self._keys)
        return blocks.common_prefix(self._keys[position][0], ids) if exists else 0


def _just_after(ids: IdRanges) -> IdRanges:
    """Return a key that sorts after `ids`, and before every prompt that extends it."""
    return (*ids, (-1, 0))


def _after_extensions(prefix: IdRanges) -> IdRanges:
    """Return a key that sorts just after every prompt that begins with `prefix`."""
    *leading_ranges, (first, _) = prefix
    return (*leading_ranges, (first + 1, 0))
