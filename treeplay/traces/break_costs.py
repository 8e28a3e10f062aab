"""What the breaks of the prefix in a corpus cost, by their cause."""

from msgspec import Struct

from treeplay.traces.model import Request, Tree

CAUSES = {
    "system_prompt_changed": "the system prompt changed",
    "tools_reordered": "tools were reordered",
    "tools_changed": "tools changed",
    "reasoning_dropped": "reasoning was dropped",
    "message_edited": "an earlier message was edited",
    "messages_dropped": "earlier messages were dropped",
    "compaction": "compaction",
    "rewind": "the history was rewound",
    "other_conversation": "another conversation began",
    "prompt_shrank": "the prompt shrank",
}


class BreakExample(Struct):
    trace: str
    agent: str
    turn: int  # the agent's request, counted from 1
    place: str  # in the prompt before it; empty where the log has only counts
    lost_tokens: int
    was: str | None = None  # only with --show-text
    now: str | None = None


class BreakCost(Struct):
    cause: str
    example: BreakExample  # the costliest
    requests: int = 0
    prefill_tokens: int = 0  # that an unlimited cache leaves to compute, over those requests
    lost_tokens: int = 0  # of them, what a prompt that only grew would have found in the cache


def add_breaks(tree: Tree, costs: dict[str, BreakCost], shows_text: bool) -> None:
    earlier: dict[int, tuple[int, Request]] = {}  # each agent's turns so far, and its last
    for request in tree.requests:
        turns, previous = earlier.get(request.agent, (0, request))
        earlier[request.agent] = turns + 1, request
        hit = request.recorded_hit_blocks * tree.block_size
        lost = min(previous.input_tokens, request.input_tokens) - hit
        if not (found := request.prefix_break) or lost < tree.block_size:
            continue
        agent = tree.agents[request.agent].name
        example = BreakExample(tree.trace_id, agent, turns + 1, found.place, lost)
        if shows_text:
            example.was, example.now = found.was, found.now
        cost = costs.setdefault(found.cause, BreakCost(found.cause, example))
        cost.example = max(cost.example, example, key=lambda each: each.lost_tokens)
        cost.requests += 1
        cost.prefill_tokens += request.input_tokens - hit
        cost.lost_tokens += lost
