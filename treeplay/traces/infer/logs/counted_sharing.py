"""This module derives prefix sharing for logs that have only prompt lengths and cache reads.

The head of a prompt is its tools and its system prompt. The rules are:

1. A prompt that is no shorter than the one it follows begins with all of that one. A low cache read
   does not change this, because the cache may have expired while the history went on.
2. A shorter or compacted prompt keeps as many tokens as its cache read, or else its head.
3. The head is as long as the cache read of an agent's first request. If that read was 0, the head
   is the latest such read by the same kind of agent, or else the prompt minus the logged text.
4. Agents of one kind share their head, even across sessions.
5. A fork begins with its parent's prompt.

In a log without text, a head exists only where a first request has a cache read. Rows with cache
reads and no session therefore all share one prefix. That reproduces the logged hit rate roughly,
but needs far less cache than the logged traffic did.
"""

from collections import defaultdict

from treeplay.traces import blocks
from treeplay.traces.blocks import IdRanges
from treeplay.traces.infer.logs.request import LoggedRequest
from treeplay.traces.infer.prompts import BlockIds
from treeplay.traces.model import PrefixBreak

_LONGEST_HEAD_TOKENS = 2**20


class CountedSharing:
    """This assigns block ids by the rules above, and remembers the head of each kind of agent."""

    def __init__(self, ids: BlockIds) -> None:
        self._ids = ids
        self._head_ids: dict[str, IdRanges] = defaultdict(lambda: ids.prompt(_LONGEST_HEAD_TOKENS))
        self._head_tokens: dict[str, int] = {}  # the latest cache read of each kind's head

    def derive(self, session: list[LoggedRequest]) -> dict[LoggedRequest, int]:
        """Give blocks to the requests that have none, and return their head lengths in tokens."""
        heads: dict[LoggedRequest, int] = {}
        # This pass comes first because the earliest agent of a kind found the cache cold, and only
        # a later one shows how long their head is.
        for logged in reversed(session):
            if not logged.follows and (read_tokens := _head_read(logged)):
                self._head_tokens[logged.kind] = read_tokens
        for logged in session:
            if logged.blocks is not None:
                continue
            earlier = logged.follows
            if earlier and earlier.blocks is not None:
                heads[logged] = head_tokens = heads.get(earlier, 0)
                self._continue(logged, earlier, head_tokens)
            else:
                logged.tokens = logged.tokens or max(logged.added_tokens or 0, 1)
                heads[logged] = head_tokens = self._head_length(logged)
                logged.blocks = self._ids.prompt(
                    logged.tokens, self._head_blocks(logged, head_tokens), head_tokens
                )
        return heads

    def _continue(self, logged: LoggedRequest, earlier: LoggedRequest, head_tokens: int) -> None:
        if not logged.tokens:
            inherited_tokens = head_tokens if logged.is_compacted else earlier.tokens
            logged.tokens = max(inherited_tokens + (logged.added_tokens or 0), 1)
        shared_tokens = earlier.tokens
        if logged.is_compacted or logged.tokens < earlier.tokens:
            shared_tokens = logged.usage.cached or head_tokens
        logged.blocks = self._ids.prompt(logged.tokens, earlier.blocks or (), shared_tokens)

    def _head_length(self, first: LoggedRequest) -> int:
        # Without text, only a cache read shows that there is a head.
        if first.added_tokens is None:
            return min(first.usage.cached or 0, first.tokens)
        unlogged_tokens = 0 if first.is_resumed else max(first.tokens - first.added_tokens, 0)
        head_tokens = _head_read(first) or self._head_tokens.get(first.kind, unlogged_tokens)
        return min(head_tokens, first.tokens)

    def _head_blocks(self, first: LoggedRequest, head_tokens: int) -> IdRanges:
        if not head_tokens:
            return ()
        return blocks.head(self._head_ids[first.kind], head_tokens // self._ids.block_size)


def _head_read(first: LoggedRequest) -> int:
    """Return the head length that an agent's first cache read shows, or 0 if it shows none."""
    if first.is_resumed:  # The cache read then covers the earlier history too.
        return 0
    return first.usage.cached or 0


def counted_break(logged: LoggedRequest, previous: LoggedRequest) -> PrefixBreak | None:
    """Return the prefix break that the counts show since the agent's previous request, if any."""
    if logged.is_compacted:
        return PrefixBreak("compaction")
    if logged.follows and logged.follows is not previous:
        return PrefixBreak("rewind")
    if logged.follows is None:
        return PrefixBreak("other_conversation")
    return PrefixBreak("prompt_shrank") if logged.tokens < previous.tokens else None
