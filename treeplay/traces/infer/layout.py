"""Where the messages of each generated prompt begin, and whose they are.

A trace records no roles. A prompt keeps the messages of an earlier one as far as they share
blocks; of the new blocks, the first stand for the previous reply and the rest are the user's.
"""

from array import array
from bisect import bisect_left

from msgspec import Struct

from treeplay.traces import blocks, limits
from treeplay.traces.model import ASSISTANT, SYSTEM, USER, Layout, Request, Tree


class _Draft(Struct):
    request: Request
    opens_agent: bool
    source: "_Draft | None"  # whose messages are kept
    kept: int  # blocks, like the two below
    size: int
    reply: int
    has_tail: bool


def lay_out(tree: Tree, system_blocks: list[int], packed_forks: bool) -> None:
    """Set every request's layout, given each agent's declared system prompt."""
    messages = 0
    for draft in _drafts(tree, packed_forks):
        draft.request.layout = _layout(draft, system_blocks[draft.request.agent])
        messages += len(draft.request.layout.roles)
        if messages > limits.MESSAGES:
            what = f"over {limits.MESSAGES:,} messages in the prompts of one trace"
            raise limits.exceeded(tree.origin, what, "split the trace")


def _drafts(tree: Tree, packed_forks: bool) -> list[_Draft]:
    drafts = []
    latest: dict[int, _Draft] = {}
    earlier: blocks.PrefixIndex[_Draft] = blocks.PrefixIndex()
    for request in sorted(tree.requests, key=lambda request: request.recorded_s):
        size = blocks.length(request.blocks)
        source = previous = latest.get(request.agent)
        kept = reply = 0
        if previous:
            kept = blocks.common_prefix(previous.request.blocks, request.blocks)
            reply = -(-previous.request.output_tokens // tree.block_size)
        if not packed_forks:
            shared, owner = earlier.match(request.blocks)
            if shared > kept:
                source, kept, reply = owner, shared, max(0, kept + reply - shared)
        has_tail = request.input_tokens > size * tree.block_size
        draft = _Draft(request, not previous, source, kept, size, min(reply, size - kept), has_tail)
        if size and not has_tail:
            _end_on_user(draft)
        earlier.add(request.blocks, draft)
        latest[request.agent] = draft
        drafts.append(draft)
    return drafts


def _end_on_user(draft: _Draft) -> None:
    """Make the last block the user's, from the request that first holds it."""
    last = draft.size - 1
    while draft.source and draft.kept > last:
        draft = draft.source
        if draft.size == last + 1 and not draft.has_tail:
            return  # it has seen to the same block
    draft.reply = min(draft.reply, last - draft.kept)


def _layout(draft: _Draft, system_blocks: int) -> Layout:
    # Arrays, because a long session holds thousands of messages in each of thousands of prompts.
    starts, roles = array("I"), bytearray()
    if draft.source and draft.kept:
        inherited = draft.source.request.layout
        messages = bisect_left(inherited.starts, draft.kept)
        starts.extend(inherited.starts[:messages])
        roles += inherited.roles[:messages]
    at = draft.kept
    system_end = min(system_blocks, draft.size)
    if draft.opens_agent and system_end > at and USER not in roles:
        if not roles:
            starts.append(0)
            roles.append(SYSTEM)
        at = system_end
    elif draft.reply and USER in roles:
        starts.append(at)
        roles.append(ASSISTANT)
        at += draft.reply
    continues_message = draft.opens_agent and roles.endswith(b"u")
    if not roles or ((at < draft.size or draft.has_tail) and not continues_message):
        starts.append(at)
        roles.append(USER)
    return Layout(starts, bytes(roles))
