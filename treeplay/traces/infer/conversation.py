"""This module builds a session tree from requests whose messages the trace holds in full."""

from collections.abc import Sequence

import orjson
from msgspec import Struct

from treeplay.traces import limits
from treeplay.traces.chat.bodies import LIMIT_NAMES
from treeplay.traces.infer.breaks import find_break
from treeplay.traces.infer.messages import MeasuredPrompt, Message, PromptMeter, tool_pieces
from treeplay.traces.infer.prompts import Piece
from treeplay.traces.model import Agent, Edge, JsonObject, RealText, Request, Skipped, Tree
from treeplay.traces.read.rows import Malformed, Row
from treeplay.traces.transcript import Transcript

DEFAULT_OUTPUT_LIMIT = 1024
# Requests need durations even if the trace has no times, because a run can start a session partway
# through.
ASSUMED_API_TIME_S = 1.0
# The replay sets these request fields itself.
_RESERVED_FIELDS = {"model", "messages", "stream", "stream_options", "n", *LIMIT_NAMES}


class ChatRequest(Struct, frozen=True):
    """A chat request holds the content of one request before it is added to a tree."""

    messages: Sequence[Message]
    fields: JsonObject = {}
    reply_tokens: int | None = None  # the length of the recorded reply
    limit: int | None = None  # the most output tokens that the request allows
    pause_s: float = 0.0  # the pause after the previous reply, in a single-agent conversation

    @property
    def output_tokens(self) -> int:
        if self.reply_tokens is None:
            return self.limit or DEFAULT_OUTPUT_LIMIT
        return min(self.reply_tokens, self.limit or self.reply_tokens)

    def pieces(self) -> list[Piece]:
        message_pieces = (piece for message in self.messages for piece in message.pieces)
        return [*tool_pieces(self.fields.get("tools")), *message_pieces]


def request_fields(values: JsonObject, row: Row) -> JsonObject:
    """Return the request fields that are sent along with the messages."""
    fields = {
        key: value
        for key, value in values.items()
        if value is not None and key not in _RESERVED_FIELDS
    }
    try:
        orjson.dumps(fields)
    except TypeError as error:
        raise Malformed(row.origin, f"a request field cannot be sent ({error})", "fix it") from None
    return fields


class TreeBuilder:
    """A tree builder adds requests with real text to a tree, and measures their prompts."""

    def __init__(self, trace_id: str, origin: str, meter: PromptMeter) -> None:
        # Equal text shares a prefix in any session, so the block ids are global.
        self.tree = Tree(
            trace_id, origin, meter.block_size, [], [], global_ids=True, sharing="text"
        )
        self._meter = meter
        self._prompts: list[MeasuredPrompt] = []
        self._transcripts: list[Transcript[bytes]] = []
        self._ranges = self._pieces = 0
        self._last_turns: dict[int, ChatRequest] = {}

    def add_agent(self, name: str, parent: int | None = None) -> int:
        self.tree.agents.append(Agent(name, parent))
        return len(self.tree.agents) - 1

    def add(self, agent: int, turn: ChatRequest, after: Sequence[Edge], extends: int | None) -> int:
        """Add a request and return its index.

        If `extends` is given, the request's messages begin with those of the request at that index.
        """
        before = None if extends is None else self._prompts[extends]
        blocks_seen_before = self._meter.blocks_seen
        prompt = self._meter.prompt(turn.messages, turn.fields.get("tools"), before)
        # The first new message may be the reply to the request that this one extends.
        reply = turn.messages[before.messages : before.messages + 1] if before else []
        has_reply = any(message.role == "assistant" for message in reply)
        blocks = prompt.tokens // self._meter.block_size
        if isinstance(turn.messages, Transcript):
            self._check_size(before, prompt)
        self._transcripts.append(self._transcript(agent, turn, extends))
        text = RealText(
            transcript=self._transcripts[-1],
            fields=turn.fields,
            reply_at=before.messages if before and has_reply else None,
            needs_live_reply=has_reply and not reply[0].recorded,
            forces_output=turn.reply_tokens is not None or turn.fields.get("ignore_eos") is True,
        )
        request = Request(
            agent=agent,
            recorded_s=due_s(self.tree, after),
            input_tokens=max(prompt.tokens, 1),
            output_tokens=turn.output_tokens,
            api_time_s=ASSUMED_API_TIME_S,
            blocks=prompt.blocks,
            after=tuple(after),
            text=text,
            recorded_hit_blocks=blocks - (self._meter.blocks_seen - blocks_seen_before),
            recorded_blocks=blocks,
            is_input_estimated=True,
            is_output_estimated=True,
        )
        previous_turn = self._last_turns.get(agent)
        self._last_turns[agent] = turn
        finds_breaks = self._meter.options.finds_breaks
        if previous_turn and finds_breaks and not _only_grew(turn, before, prompt):
            request.prefix_break = find_break(previous_turn.pieces(), turn.pieces())
        self._prompts.append(prompt)
        self.tree.requests.append(request)
        return len(self._prompts) - 1

    def _transcript(self, agent: int, turn: ChatRequest, extends: int | None) -> Transcript[bytes]:
        # A log repeats every prompt in full, and may write an earlier message differently, so its
        # messages cannot be shared with the earlier request.
        if extends is None or not isinstance(turn.messages, Transcript):
            return Transcript(message.json for message in turn.messages)
        history = self._transcripts[extends]
        if self.tree.requests[extends].agent != agent:
            history = history.fork()
        return history.plus(message.json for message in turn.messages[len(history) :])

    def _check_size(self, before: MeasuredPrompt | None, prompt: MeasuredPrompt) -> None:
        """Enforce the limits, as a small file of only new messages can describe huge prompts."""
        reused = before if before and before.tools == prompt.tools else MeasuredPrompt()
        self._pieces += prompt.messages - reused.messages
        self._pieces += (prompt.tokens - reused.tokens) // self._meter.block_size
        self._ranges += len(prompt.blocks)
        if self._pieces > limits.MEASURED_PIECES:
            what = f"over {limits.MEASURED_PIECES:,} messages and blocks to measure in one trace"
            raise limits.exceeded(self.tree.origin, what, "split it, or change its tools less")
        if self._ranges > limits.MESSAGES:
            what = (
                f"over {limits.MESSAGES:,} ranges of consecutive blocks in the prompts of one trace"
            )
            raise limits.exceeded(self.tree.origin, what, "split the trace")


def _only_grew(turn: ChatRequest, before: MeasuredPrompt | None, prompt: MeasuredPrompt) -> bool:
    """Return whether the prompt extends `before` and has the same tools."""
    if before is None or before.tools != prompt.tools:
        return False
    # In a log that repeats every prompt, equal tools may still list their keys in another order.
    return isinstance(turn.messages, Transcript) or before.tools is prompt.tools


def due_s(tree: Tree, after: Sequence[Edge]) -> float:
    """Return when a request with these edges starts if every reply takes its recorded time."""
    start_s = 0.0
    for edge in after:
        source = tree.requests[edge.source]
        reply_s = 0 if edge.from_send else source.api_time_s
        start_s = max(start_s, source.recorded_s + reply_s + edge.delay_s)
    return start_s


def single_agent_tree(
    trace_id: str, origin: str, meter: PromptMeter, turns: Sequence[ChatRequest]
) -> Tree | Skipped:
    """Return a tree with one agent, in which each turn extends the one before it."""
    if not turns:
        return Skipped(origin, "empty", "the conversation has no user message to send")
    builder = TreeBuilder(trace_id, origin, meter)
    agent = builder.add_agent("root")
    previous: int | None = None
    for turn in turns:
        edges = [] if previous is None else [Edge(previous, turn.pause_s)]
        previous = builder.add(agent, turn, edges, extends=previous)
    return builder.tree


def transcript_turns(messages: Sequence[Message], fields: JsonObject) -> list[ChatRequest]:
    """Return the requests that would have produced a finished conversation.

    There is one before each reply, and one for a last message that has no reply.
    """
    turns = []
    history: Transcript[Message] = Transcript()
    for end, message in enumerate(messages, start=1):
        reply = messages[end] if end < len(messages) else None
        expects_reply = message.role not in ("assistant", "system", "developer")
        if expects_reply and (reply is None or reply.role == "assistant"):
            history = history.plus(messages[len(history) : end])
            turns.append(ChatRequest(history, fields, reply.tokens if reply else None))
    return turns
