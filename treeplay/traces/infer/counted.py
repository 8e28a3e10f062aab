"""Which blocks prompts share, where a log has only their lengths and their cache reads.

A cache read is a lower bound: it is 0 when the cache has expired, though the history goes on.
"""

from collections import defaultdict

from treeplay.traces import blocks
from treeplay.traces.blocks import Runs
from treeplay.traces.infer.logged import LoggedRequest
from treeplay.traces.infer.prompts import BlockIds
from treeplay.traces.model import PrefixBreak

_LONGEST_HEAD_TOKENS = 2**20


class CountedSharing:
    """A head is what all agents of one kind open with: their tools and their system prompt."""

    def __init__(self, ids: BlockIds) -> None:
        self._ids = ids
        self._head_ids: dict[str, Runs] = defaultdict(lambda: ids.prompt(_LONGEST_HEAD_TOKENS))
        self._head_tokens: dict[str, int] = {}  # of each kind, as a cache last read it

    def derive(self, session: list[LoggedRequest]) -> dict[LoggedRequest, int]:
        """Sets the blocks of those that have none. Returns the head of each, in tokens."""
        heads: dict[LoggedRequest, int] = {}
        for logged in reversed(session):  # a sibling that came first found the cache cold
            if not logged.follows and (read := _head_read(logged)):
                self._head_tokens[logged.kind] = read
        for logged in session:
            if logged.blocks is not None:
                continue
            earlier = logged.follows
            if earlier and earlier.blocks is not None:
                heads[logged] = head = heads.get(earlier, 0)
                self._go_on(logged, earlier, head)
            else:
                logged.tokens = logged.tokens or max(logged.added_tokens or 0, 1)
                heads[logged] = head = self._head(logged)
                logged.blocks = self._ids.prompt(logged.tokens, self._opening(logged, head), head)
        return heads

    def _go_on(self, logged: LoggedRequest, earlier: LoggedRequest, head: int) -> None:
        if not logged.tokens:
            kept = head if logged.is_compacted else earlier.tokens
            logged.tokens = max(kept + (logged.added_tokens or 0), 1)
        shared = earlier.tokens
        if logged.is_compacted or logged.tokens < earlier.tokens:
            shared = logged.usage.cached or head
        logged.blocks = self._ids.prompt(logged.tokens, earlier.blocks or (), shared)

    def _head(self, first: LoggedRequest) -> int:
        if first.added_tokens is None:  # with no text, only a cache read shows that there is one
            return min(first.usage.cached or 0, first.tokens)
        unlogged = 0 if first.is_resumed else max(first.tokens - first.added_tokens, 0)
        return min(_head_read(first) or self._head_tokens.get(first.kind, unlogged), first.tokens)

    def _opening(self, first: LoggedRequest, head: int) -> Runs:
        return blocks.head(self._head_ids[first.kind], head // self._ids.block_size) if head else ()


def _head_read(first: LoggedRequest) -> int:
    return 0 if first.is_resumed else first.usage.cached or 0


def counted_break(logged: LoggedRequest, previous: LoggedRequest) -> PrefixBreak | None:
    if logged.is_compacted:
        return PrefixBreak("compaction")
    if logged.follows and logged.follows is not previous:
        return PrefixBreak("rewind")
    if logged.follows is None:
        return PrefixBreak("other_conversation")
    return PrefixBreak("prompt_shrank") if logged.tokens < previous.tokens else None
