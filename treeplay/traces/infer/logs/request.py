"""This module defines the logged request, which every kind of log is read into before linking."""

from msgspec import Struct

from treeplay.traces.blocks import IdRanges
from treeplay.traces.chat.senders import Sender
from treeplay.traces.chat.usage import TokenCounts
from treeplay.traces.infer.conversation import ChatRequest
from treeplay.traces.infer.prompts import Piece, PromptPath
from treeplay.traces.model import JsonObject, Skipped


class LoggedRequest(Struct, eq=False, kw_only=True):
    """A logged request holds what a log says about one model call, and what linking adds."""

    origin: str
    is_timed: bool = False  # A request without a time starts together with the previous row.
    start_s: float = 0.0
    api_time_s: float = 0.0
    pause_s: float = 0.0  # the minimum time after the agent's previous reply
    usage: TokenCounts = TokenCounts()
    # output tokens estimated from the text, for a log with no count
    estimated_output_tokens: int = 0
    sender: Sender = Sender()
    kind: str = ""  # the model, plus anything else that determines the system prompt

    # A log may hold the prompt as text, as pieces, or as block ids.
    turn: ChatRequest | None = None
    prompt: PromptPath | None = None
    reply: tuple[Piece, ...] = ()
    blocks: IdRanges | None = None

    # An agent's own log holds these instead. It also records every spawn and join.
    is_from_agent_log: bool = False
    follows: "LoggedRequest | None" = None  # the request whose history this one continues
    is_compacted: bool = False  # The history was compacted since `follows`.
    is_resumed: bool = False  # It continues a history whose requests are not in this tree.
    added_tokens: int | None = None  # tokens added since `follows`, estimated from the text
    added: list[JsonObject] = []  # messages added since `follows`, kept only for --send-text
    spawner: "LoggedRequest | None" = None
    awaits: list[str] = []  # the agents whose results this prompt contains

    # Linking fills in these.
    tokens: int = 0  # the prompt's logged token count, or else an estimate
    rank: int = 0  # the request's position in order of time
    source: "LoggedRequest | None" = None  # the agent's previous request, or else its spawner
    extends: bool = False  # The messages begin with those of `source`.
    continues: bool = False  # `source` belongs to the same agent.
    has_successor: bool = False  # A later request of the same agent has this one as its source.

    @property
    def end_s(self) -> float:
        return self.start_s + self.api_time_s

    @property
    def output_tokens(self) -> int:
        return self.estimated_output_tokens if self.usage.output is None else self.usage.output


class LogHeader(Struct, frozen=True):
    """A log header holds what the first lines of an agent's own log say."""

    start_s: float
    keys: list[str]  # Files that share a key belong together.
    # If this log repeats another session, this is its id. That session's own log is preferred.
    repeats_session: str | None = None


def absent_log(origin: str, remedy: str = "copy its folder too") -> Skipped:
    """Report a subagent whose own log is missing."""
    return Skipped(origin, "no_log", f"a subagent's own log is absent; {remedy}")


def damaged_line(origin: str) -> Skipped:
    """Report a damaged line of an agent's own log. Its values are private, so none is quoted."""
    return Skipped(
        origin, "damaged", "a field does not have the form that the agent writes; restore the line"
    )
