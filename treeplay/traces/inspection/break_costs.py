"""This module adds up the prefill that prefix breaks cost in a trace set, by cause.

A break costs what an unlimited cache would have to prefill, compared with what it would prefill if
the prompt had only grown. A loss of less than one block is ignored.
"""

from msgspec import Struct

from treeplay.traces.model import Request, Tree

CAUSE_DESCRIPTIONS = {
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
    turn: int  # the request's number within its agent, counted from 1
    place: str  # where the previous prompt differs; empty if the log has only counts
    lost_tokens: int
    was: str | None = None  # The old and the new text are filled in only with --show-text.
    now: str | None = None


class BreakCost(Struct):
    cause: str
    example: BreakExample  # the break that lost the most tokens
    requests: int = 0
    prefill_tokens: int = 0  # what an unlimited cache must prefill for those requests
    lost_tokens: int = 0  # the part that would have been cached if the prompt had only grown


def add_breaks(tree: Tree, costs: dict[str, BreakCost], shows_text: bool) -> None:
    """Add the tree's prefix breaks to `costs`, which is keyed by cause."""
    # Each agent's request count so far, and its last request.
    progress: dict[int, tuple[int, Request]] = {}
    for request in tree.requests:
        turns, previous = progress.get(request.agent, (0, request))
        progress[request.agent] = turns + 1, request
        hit_tokens = request.recorded_hit_blocks * tree.block_size
        lost_tokens = min(previous.input_tokens, request.input_tokens) - hit_tokens
        prefix_break = request.prefix_break
        if not prefix_break or lost_tokens < tree.block_size:
            continue
        agent = tree.agents[request.agent].name
        example = BreakExample(tree.trace_id, agent, turns + 1, prefix_break.place, lost_tokens)
        if shows_text:
            example.was, example.now = prefix_break.was, prefix_break.now
        cost = costs.setdefault(prefix_break.cause, BreakCost(prefix_break.cause, example))
        if example.lost_tokens > cost.example.lost_tokens:
            cost.example = example
        cost.requests += 1
        cost.prefill_tokens += request.input_tokens - hit_tokens
        cost.lost_tokens += lost_tokens
