"""Build a session tree from requests that spell out their messages."""

from collections.abc import Sequence

import orjson
from msgspec import Struct

from treeplay.traces import limits
from treeplay.traces.chat.bodies import LIMIT_NAMES
from treeplay.traces.infer.breaks import find_break
from treeplay.traces.infer.messages import MeasuredPrompt, Message, Meter, tool_pieces
from treeplay.traces.infer.prompts import Piece
from treeplay.traces.model import Agent, Edge, JsonObject, RealText, Request, Skipped, Tree
from treeplay.traces.read.rows import Malformed, Row
from treeplay.traces.transcript import Transcript

DEFAULT_OUTPUT_LIMIT = 1024
# Where a trace has no clock, requests still need times: a run starts part of the way through them.
ASSUMED_API_TIME_S = 1.0
# The replay sets these itself.
_RESERVED = {"model", "messages", "stream", "stream_options", "n", *LIMIT_NAMES}


class ChatRequest(Struct, frozen=True):
    """One request, before it has a place in a tree."""

    messages: Sequence[Message]
    fields: JsonObject = {}
    reply_tokens: int | None = None  # the length of the recorded reply
    limit: int | None = None
    pause_s: float = 0.0  # after the reply before it, in a conversation of one agent

    @property
    def output_tokens(self) -> int:
        if self.reply_tokens is None:
            return self.limit or DEFAULT_OUTPUT_LIMIT
        return min(self.reply_tokens, self.limit or self.reply_tokens)

    def pieces(self) -> list[Piece]:
        said = (piece for message in self.messages for piece in message.pieces)
        return [*tool_pieces(self.fields.get("tools")), *said]


def request_fields(values: JsonObject, row: Row) -> JsonObject:
    """The fields that go out beside the messages."""
    kept = {key: held for key, held in values.items() if held is not None and key not in _RESERVED}
    try:
        orjson.dumps(kept)
    except TypeError as error:
        raise Malformed(row.origin, f"a request field cannot be sent ({error}); fix it") from None
    return kept


class TreeBuilder:
    def __init__(self, trace_id: str, origin: str, meter: Meter) -> None:
        # Equal text is equal on the wire in any session, so block ids hold across the corpus.
        self.tree = Tree(trace_id, origin, meter.block_size, [], [], True, sharing="text")
        self._meter = meter
        self._prompts: list[MeasuredPrompt] = []
        self._transcripts: list[Transcript[bytes]] = []
        self._runs = self._pieces = 0
        self._last_turns: dict[int, ChatRequest] = {}

    def add_agent(self, name: str, parent: int | None = None) -> int:
        self.tree.agents.append(Agent(name, parent))
        return len(self.tree.agents) - 1

    def add(self, agent: int, turn: ChatRequest, after: Sequence[Edge], extends: int | None) -> int:
        """Add a request whose messages begin with those of request `extends`; return its index."""
        before = None if extends is None else self._prompts[extends]
        seen = self._meter.blocks_seen
        prompt = self._meter.prompt(turn.messages, turn.fields.get("tools"), before)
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
            recorded_hit_blocks=blocks - (self._meter.blocks_seen - seen),
            recorded_blocks=blocks,
            is_input_estimated=True,
            is_output_estimated=True,
        )
        last, self._last_turns[agent] = self._last_turns.get(agent), turn
        if last and self._meter.options.finds_breaks:
            # Equal tools may still differ in the order of their keys, which a log spells out.
            is_spelled_out = not isinstance(turn.messages, Transcript)
            has_same_tools = before and (before.tools is prompt.tools or not is_spelled_out)
            only_grew = before and has_same_tools and before.tools == prompt.tools
            request.prefix_break = None if only_grew else find_break(last.pieces(), turn.pieces())
        self._prompts.append(prompt)
        self.tree.requests.append(request)
        return len(self._prompts) - 1

    def _transcript(self, agent: int, turn: ChatRequest, extends: int | None) -> Transcript[bytes]:
        # A log spells out every prompt, and may write an earlier message in another way.
        if extends is None or not isinstance(turn.messages, Transcript):
            return Transcript(message.json for message in turn.messages)
        past = self._transcripts[extends]
        past = past if self.tree.requests[extends].agent == agent else past.fork()
        return past.plus(message.json for message in turn.messages[len(past) :])

    def _check_size(self, before: MeasuredPrompt | None, prompt: MeasuredPrompt) -> None:
        """Where a file gives only what each turn adds, a small one can describe a great deal."""
        kept = before if before and before.tools == prompt.tools else MeasuredPrompt()
        self._pieces += prompt.messages - kept.messages
        self._pieces += (prompt.tokens - kept.tokens) // self._meter.block_size
        self._runs += len(prompt.blocks)
        if self._pieces > limits.MEASURED_PIECES:
            what = f"over {limits.MEASURED_PIECES:,} messages and blocks to measure in one trace"
            raise limits.exceeded(self.tree.origin, what, "split it, or change its tools less")
        if self._runs > limits.MESSAGES:
            what = f"over {limits.MESSAGES:,} stretches of messages in the prompts of one trace"
            raise limits.exceeded(self.tree.origin, what, "split the trace")


def due_s(tree: Tree, after: Sequence[Edge]) -> float:
    """When a request with these edges starts, if every reply takes its recorded time."""
    due = 0.0
    for edge in after:
        source = tree.requests[edge.source]
        due = max(
            due, source.recorded_s + (0 if edge.from_send else source.api_time_s) + edge.delay_s
        )
    return due


def chain(trace_id: str, origin: str, meter: Meter, turns: Sequence[ChatRequest]) -> Tree | Skipped:
    """One agent. Each turn extends the one before it."""
    if not turns:
        return Skipped(origin, "empty", "the conversation has no user message to send")
    builder = TreeBuilder(trace_id, origin, meter)
    agent, last = builder.add_agent("root"), None
    for turn in turns:
        last = builder.add(agent, turn, [] if last is None else [Edge(last, turn.pause_s)], last)
    return builder.tree


def transcript_turns(messages: Sequence[Message], sent_with: JsonObject) -> list[ChatRequest]:
    """The requests that would have made a finished conversation: one before each reply."""
    turns = []
    past: Transcript[Message] = Transcript()
    for end, message in enumerate(messages, start=1):
        reply = messages[end] if end < len(messages) else None
        asks = message.role not in ("assistant", "system", "developer")
        if asks and (reply is None or reply.role == "assistant"):
            past = past.plus(messages[len(past) : end])
            turns.append(ChatRequest(past, sent_with, reply.tokens if reply else None))
    return turns
