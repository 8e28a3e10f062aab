"""Where the messages of each generated prompt begin, and whose they are.

A trace records no roles. A prompt keeps the messages of an earlier one as far as they share
blocks; of the new blocks, the first stand for the previous reply and the rest are the user's.
"""

from array import array
from bisect import bisect_left

from msgspec import Struct

from treeplay.traces import blocks, limits
from treeplay.traces.model import ASSISTANT, SYSTEM, USER, Layout, Request, Tree


class _Plan(Struct):
    request: Request
    opens_agent: bool
    source: "_Plan | None"  # whose messages are kept
    kept: int  # blocks, like the two below
    size: int
    reply: int
    has_tail: bool


def lay_out(tree: Tree, system_blocks: list[int], packed_forks: bool) -> None:
    """Set every request's layout, given each agent's declared system prompt."""
    messages = 0
    for plan in _plans(tree, packed_forks):
        plan.request.layout = _layout(plan, system_blocks[plan.request.agent])
        messages += len(plan.request.layout.roles)
        if messages > limits.MESSAGES:
            what = f"over {limits.MESSAGES:,} messages in the prompts of one trace"
            raise limits.exceeded(tree.origin, what, "split the trace")


def _plans(tree: Tree, packed_forks: bool) -> list[_Plan]:
    plans = []
    latest: dict[int, _Plan] = {}
    earlier: blocks.PrefixIndex[_Plan] = blocks.PrefixIndex()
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
        plan = _Plan(request, not previous, source, kept, size, min(reply, size - kept), has_tail)
        if size and not has_tail:
            _end_on_user(plan)
        earlier.add(request.blocks, plan)
        latest[request.agent] = plan
        plans.append(plan)
    return plans


def _end_on_user(plan: _Plan) -> None:
    """Make the last block the user's, from the request that first holds it."""
    last = plan.size - 1
    while plan.source and plan.kept > last:
        plan = plan.source
    plan.reply = min(plan.reply, last - plan.kept)


def _layout(plan: _Plan, system_blocks: int) -> Layout:
    # Arrays, because a long session holds thousands of messages in each of thousands of prompts.
    starts, roles = array("I"), bytearray()
    if plan.source and plan.kept:
        inherited = plan.source.request.layout
        messages = bisect_left(inherited.starts, plan.kept)
        starts.extend(inherited.starts[:messages])
        roles += inherited.roles[:messages]
    at = plan.kept
    system_end = min(system_blocks, plan.size)
    if plan.opens_agent and system_end > at and USER not in roles:
        if not roles:
            starts.append(0)
            roles.append(SYSTEM)
        at = system_end
    elif plan.reply and USER in roles:
        starts.append(at)
        roles.append(ASSISTANT)
        at += plan.reply
    continues_message = plan.opens_agent and roles.endswith(b"u")
    if not roles or ((at < plan.size or plan.has_tail) and not continues_message):
        starts.append(at)
        roles.append(USER)
    return Layout(starts, bytes(roles))
