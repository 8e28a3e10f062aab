"""Which agent sent each request, judged as AgentX does: by shared prefixes and overlap in time."""

from bisect import bisect_left, insort
from collections import defaultdict

from msgspec import Struct

from treeplay.traces import blocks
from treeplay.traces.blocks import Runs
from treeplay.traces.infer.sorted_prompts import SortedPrompts
from treeplay.traces.model import Request

EPSILON_S = 1e-6
# A request is compared with this many, the latest used, so that cost stays in line with the trace.
MOST_RELATED_CHAINS = 2048
_PREAMBLE_OUTPUT_TOKENS = 64
_LONG_GAP_S = 3600
_MORE_THAN_ANY_INDEX = 2**32
_COST_OF_A_LOOK = 16  # at one fork, against sorting one number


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


class _Tails:
    """The last calls of the latest chains whose prompts open with one id."""

    def __init__(self) -> None:
        self._prompts = SortedPrompts()
        self._chains: dict[int, Chain] = {}  # by rank, and the one longest unused first

    def extend(self, call: RecordedCall) -> bool:
        """The oldest of the chains whose last prompt is the longest prefix of the call's."""
        for rank in self._prompts.prefixes(call.ids):
            if _may_follow(self._chains[rank][-1], call):
                chain = self._take(rank)
                chain.append(call)
                self.add(chain)
                return True
        return False

    def nearest(self, call: RecordedCall) -> RecordedCall | None:
        """Of those that share most with the call, the longest, and then the oldest chain's."""
        for _, places in self._prompts.sharing(call.ids):
            return self._chains[min(self._prompts.ranks_at(places))][-1]
        return None

    def add(self, chain: Chain) -> None:
        if len(self._chains) == MOST_RELATED_CHAINS:
            self._take(next(iter(self._chains)))
        rank = chain[0].index - chain[-1].request.recorded_blocks * _MORE_THAN_ANY_INDEX
        self._chains[rank] = chain
        self._prompts.add(chain[-1].ids, rank)

    def _take(self, rank: int) -> Chain:
        chain = self._chains.pop(rank)
        self._prompts.remove(chain[-1].ids, rank)
        return chain


def _extend_or_fork(calls: Chain) -> tuple[list[Chain], dict[RecordedCall, list[Chain]]]:
    """The chains, oldest first, and for each call the chains that forked from it."""
    chains: list[Chain] = []
    forks: dict[RecordedCall, list[Chain]] = defaultdict(list)
    by_first_id: dict[int, _Tails] = defaultdict(_Tails)
    for call in calls:
        tails = by_first_id[call.ids[0][0]]
        if not tails.extend(call):
            chains.append([call])
            if source := tails.nearest(call):
                forks[source].append(chains[-1])
            tails.add(chains[-1])
    return chains, forks


class _Heirs:
    """The forks that might continue one chain. Each goes by the index of its first call."""

    def __init__(self) -> None:
        self._prompts = SortedPrompts()
        self._forks: dict[int, Chain] = {}
        self._indexes: list[int] = []  # rising

    def add(self, fork: Chain) -> None:
        self._prompts.add(fork[0].ids, fork[0].index)
        self._forks[fork[0].index] = fork
        insort(self._indexes, fork[0].index)

    def take_best(self, source: RecordedCall) -> Chain | None:
        """Of those that may continue it, the earliest of those that share most."""
        while self._indexes and self._indexes[0] < source.index:
            self._take(self._indexes[0])
        for shared, places in self._prompts.sharing(source.ids):
            # Among many, one is met sooner by going through all than by sorting them.
            is_common = len(places) ** 2 > _COST_OF_A_LOOK * len(self._indexes)
            for index in self._indexes if is_common else sorted(self._prompts.ranks_at(places)):
                first = self._forks[index][0]
                is_as_near = blocks.common_prefix(source.ids, first.ids) == shared
                if is_as_near and _may_continue(source, first):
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
    """A fork from a prompt that nothing extends is the same agent, with its context edited."""
    ending_at = {chain[-1]: chain for chain in chains}
    passed_on: dict[RecordedCall, _Heirs] = {}
    for source in calls:
        if source not in ending_at:
            continue
        heirs = passed_on.pop(source, None) or _Heirs()
        for fork in forks.get(source, ()):
            heirs.add(fork)
        if chosen := heirs.take_best(source):
            chain = ending_at[chosen[-1]] = ending_at.pop(source)
            chain += chosen
            chosen.clear()
            passed_on[chain[-1]] = heirs


def _may_continue(source: RecordedCall, first: RecordedCall) -> bool:
    if not _may_follow(source, first):
        return False
    return (
        first.start_s - source.end_s <= _LONG_GAP_S
        or 2 * blocks.common_prefix(source.ids, first.ids) >= source.request.recorded_blocks
    )
