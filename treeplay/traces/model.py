"""This module defines the session tree, the model that every trace format is read into.

A trace is one recorded session, and it becomes one `Tree`. A tree has a root agent and any number
of subagents. Each `Agent` sends an ordered chain of `Request`s, and each request is one model call.

An `Edge` makes one request wait for another. Every kind of waiting is an edge, so the scheduler
needs to know nothing about trace formats:

- Think time: a request waits for its agent's previous reply, plus the recorded pause.
- Spawn: a subagent's first request waits for the parent's request that started it.
- Join: a parent's request waits for a subagent's last request.
- Barrier: a request waits for other agents' requests that had ended when it was recorded.

The edges of a tree never form a cycle.

A prompt is described by its length and its block ids. Each id stands for `Tree.block_size` tokens,
and equal ids mean equal text, so the ids say which prompts share a prefix. The tokens after the
last whole block are the tail, which no other prompt shares. If the trace holds the prompt's text,
the request has a `RealText` and that text is sent. Otherwise `text/` generates text for the ids.
"""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from treeplay.errors import InputError
from treeplay.traces.blocks import IdRanges

SYSTEM, USER, ASSISTANT = b"sua"  # the one-byte codes in `Layout.roles`
DEFAULT_BLOCK_SIZE = 64  # tokens per block id

JsonObject = dict[str, Any]  # one decoded object of a trace file
# A tree's prefix sharing comes from the trace's own block ids, from its text, from hashes of its
# text, or from its token counts alone.
Sharing = Literal["ids", "text", "hashes", "counts"]


class Edge(Struct, frozen=True):
    """An edge holds a request back until `delay_s` after the request `source` has ended."""

    source: int  # an index into `Tree.requests`
    delay_s: float = 0.0
    from_send: bool = False  # If true, the delay counts from when `source` is sent.


class Layout(Struct, frozen=True):
    """A layout divides a generated prompt into chat messages.

    The tail belongs to the last message, which is the user's whenever there is a tail. That message
    may start after the last whole block and hold only the tail.
    """

    starts: Sequence[int] = (0,)  # the first block of each message, ascending from 0
    roles: bytes = b"u"  # SYSTEM, USER or ASSISTANT for each message


class RealText(Struct, frozen=True):
    """Real text is a prompt that the trace holds in full. It is sent unchanged."""

    # Each message is one encoded JSON object. The requests of an agent share this storage.
    transcript: Sequence[bytes]
    fields: JsonObject = {}  # other request fields, such as `tools`
    # This is the index of the message that holds the reply to the agent's previous request.
    reply_at: int | None = None
    # If true, the trace lacks that reply's text, so the model's live reply is always put there.
    needs_live_reply: bool = False
    # If false, the trace gives no output length, and `Request.output_tokens` is only a limit.
    forces_output: bool = True

    @property
    def messages(self) -> tuple[bytes, ...]:
        """Return a copy of the transcript. Each call copies it again."""
        return tuple(self.transcript)


class PrefixBreak(Struct, frozen=True):
    """A prefix break says why a prompt does not begin with its agent's previous prompt."""

    cause: str  # such as "compaction" or "tools_changed"
    place: str = ""  # where the previous prompt first differs, such as "message 1 (system)"
    # These quote the old and the new text at that place. Only `inspect --show-text` prints them.
    was: str | None = None
    now: str | None = None


class Request(Struct):
    """A request is one model call."""

    agent: int  # an index into `Tree.agents`
    recorded_s: float  # when the request started, counted from the start of the trace
    input_tokens: int
    output_tokens: int  # This is the recorded length, so it may be 0.
    api_time_s: float = 0.0  # how long the recorded request took
    blocks: IdRanges = ()  # the ids of the prompt's whole blocks
    layout: Layout = Layout()
    # The first edge comes from the agent's previous request or, for a subagent's first request,
    # from the request that spawned it. The other edges are joins and barriers. A request with no
    # edge is due `recorded_s` after the tree's first request.
    after: tuple[Edge, ...] = ()
    text: RealText | None = None  # If this is None, the prompt is generated.
    # The ratio of these two is AgentX's theoretical prefix hit rate.
    recorded_hit_blocks: int = 0  # how many leading ids appeared earlier in the recording
    recorded_blocks: int = 0  # how many ids the trace lists for this request
    cached_tokens: int | None = None  # the prefix cache hit that the logged server reported
    is_input_estimated: bool = False
    is_output_estimated: bool = False
    prefix_break: PrefixBreak | None = None  # Only `inspect` fills this in.
    # A log may give both the text and a token count. `input_tokens` and `blocks` then follow the
    # count, and this field keeps the tokens and blocks that were estimated from the text.
    text_tokens_and_blocks: tuple[int, IdRanges] | None = None

    @property
    def sent_tokens_and_blocks(self) -> tuple[int, IdRanges]:
        """Return the tokens and blocks of the prompt that a run sends.

        A run sends the text, so an estimate from the text overrides another server's count.
        """
        return self.text_tokens_and_blocks or (self.input_tokens, self.blocks)


class Agent(Struct, frozen=True):
    """An agent sends its requests one after another. Agent 0 is the root of its tree."""

    name: str
    parent: int | None = None  # an index into `Tree.agents`, or None for the root


class Tree(Struct):
    """A tree holds one session: its root agent, all subagents, and their requests."""

    trace_id: str
    origin: str  # "file:line", for error messages
    block_size: int  # tokens per block id
    agents: list[Agent]
    # This list is never empty. Each agent's requests appear in the order of sending.
    requests: list[Request]
    global_ids: bool = False  # If true, a block id means the same in every trace of the trace set.
    arrival_s: float | None = None  # when the session began, if the trace set records that
    sharing: Sharing = "ids"
    # If true, some trees of the trace set have real text and others do not.
    is_in_mixed_set: bool = False

    @property
    def peak_context(self) -> int:
        """Return the context length in tokens that the tree's longest request needs."""
        return max(
            request.input_tokens + max(request.output_tokens, 1) for request in self.requests
        )


NOTE = "note"  # A `Skipped` with this reason leaves nothing out. It only reports an assumption.


class NoValidTrace(InputError):
    """No trace could be read. The message sums up the skipped rows, so they need no listing."""


class Skipped(Struct, frozen=True):
    """This reports a trace, or a part of one, that is not replayed.

    A reader never drops anything without yielding one of these.
    """

    origin: str
    reason: str  # "too_long", "malformed", NOTE, or another short word
    message: str
    remedy: str = ""  # Problems whose messages differ are of one kind if they share this.

    @classmethod
    def with_remedy(cls, origin: str, reason: str, problem: str, remedy: str) -> "Skipped":
        return cls(origin, reason, f"{problem}; {remedy}", remedy)
