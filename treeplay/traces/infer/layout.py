"""This module divides each generated prompt into messages and gives them roles.

A trace of block ids records no roles. A prompt keeps an earlier prompt's messages as far as the two
share blocks. Its new blocks form an assistant message as long as the previous reply, and then a
user message. A fork or a subagent keeps the messages of the prompt with which it shares the most,
so that a recorded prefix is still shared after the server applies its chat template.
"""

import math
from array import array
from bisect import bisect_left

from msgspec import Struct

from treeplay.traces import blocks, limits
from treeplay.traces.model import ASSISTANT, SYSTEM, USER, Layout, Request, Tree


class _Draft(Struct):
    """A draft holds the sizes from which one request's layout is made."""

    request: Request
    opens_agent: bool  # This is the agent's first request.
    source: "_Draft | None"  # the prompt whose messages are inherited
    inherited_blocks: int
    total_blocks: int
    reply_blocks: int  # the new blocks that stand for the previous reply
    has_tail: bool


def lay_out(tree: Tree, system_blocks: list[int], packed_forks: bool) -> None:
    """Set every request's layout, given the length of each agent's declared system prompt."""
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
    earlier_prompts: blocks.PrefixIndex[_Draft] = blocks.PrefixIndex()
    for request in sorted(tree.requests, key=lambda request: request.recorded_s):
        total_blocks = blocks.length(request.blocks)
        source = previous = latest.get(request.agent)
        inherited_blocks = reply_blocks = 0
        if previous:
            inherited_blocks = blocks.common_prefix(previous.request.blocks, request.blocks)
            reply_blocks = math.ceil(previous.request.output_tokens / tree.block_size)
        if not packed_forks:
            shared, owner = earlier_prompts.match(request.blocks)
            if shared > inherited_blocks:
                reply_blocks = max(0, inherited_blocks + reply_blocks - shared)
                source = owner
                inherited_blocks = shared
        has_tail = request.input_tokens > total_blocks * tree.block_size
        draft = _Draft(
            request,
            not previous,
            source,
            inherited_blocks,
            total_blocks,
            min(reply_blocks, total_blocks - inherited_blocks),
            has_tail,
        )
        if total_blocks and not has_tail:
            _end_on_user(draft)
        earlier_prompts.add(request.blocks, draft)
        latest[request.agent] = draft
        drafts.append(draft)
    return drafts


def _end_on_user(draft: _Draft) -> None:
    """Make the last block part of a user message, in the earliest prompt that contains it."""
    last_block = draft.total_blocks - 1
    while draft.source and draft.inherited_blocks > last_block:
        draft = draft.source
        if draft.total_blocks == last_block + 1 and not draft.has_tail:
            return  # That draft ends on the same block, so it has been adjusted already.
    draft.reply_blocks = min(draft.reply_blocks, last_block - draft.inherited_blocks)


def _layout(draft: _Draft, system_blocks: int) -> Layout:
    # Arrays save memory, as a long session has thousands of messages in each of thousands of
    # prompts.
    starts, roles = array("I"), bytearray()
    if draft.source and draft.inherited_blocks:
        inherited = draft.source.request.layout
        messages = bisect_left(inherited.starts, draft.inherited_blocks)
        starts.extend(inherited.starts[:messages])
        roles += inherited.roles[:messages]
    next_block = draft.inherited_blocks
    system_end = min(system_blocks, draft.total_blocks)
    if draft.opens_agent and system_end > next_block and USER not in roles:
        if not roles:
            starts.append(0)
            roles.append(SYSTEM)
        next_block = system_end
    elif draft.reply_blocks and USER in roles:
        starts.append(next_block)
        roles.append(ASSISTANT)
        next_block += draft.reply_blocks
    continues_message = draft.opens_agent and roles.endswith(b"u")
    if not roles or ((next_block < draft.total_blocks or draft.has_tail) and not continues_message):
        starts.append(next_block)
        roles.append(USER)
    return Layout(starts, bytes(roles))
