"""What calibration asks of a server, and hears from it: over HTTP, or in virtual time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from treeplay.store.sample import Sample
from treeplay.traces.model import Tree


class TracePrompt(NamedTuple):
    tree: Tree
    request: int  # its index in the tree

    @property
    def tokens(self) -> int:
        return self.tree.requests[self.request].input_tokens


@dataclass(frozen=True)
class HeldRequest:
    """Prompts of one slot and edition share their context. A tail is shared only with its like."""

    slot: int  # decides its text, and its rank: the slot modulo the ranks
    context: int
    output_tokens: int = 1
    edition: int = 0
    tail: tuple[int, int] = (0, 0)  # its number, and its tokens
    is_watched: bool = True  # each chunk is to carry a count
    is_sticky: bool = False  # it needs the rank of its slot's last request, even behind a router
    of_trace: TracePrompt | None = None  # sent in place of made-up text, behind a fresh marker


@dataclass
class HeldReply:
    sent_ns: int
    first_ns: int | None = None  # of output
    last_ns: int | None = None
    times_ns: list[int] = field(default_factory=list)  # of the chunks with text
    weights: list[int] = field(default_factory=list)  # their tokens if counted, or else characters
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    verify_steps: int | None = None
    failure: str | None = None
    is_cut_off: bool = False  # by the time limit


class Asker(Protocol):
    is_pinning: bool  # whether requests name their rank

    def now_ns(self) -> int: ...

    def cpu_ns(self) -> int:
        """Of the client."""

    async def ask(self, requests: Sequence[HeldRequest], limit_s: float) -> list[HeldReply]:
        """Send them all at once."""

    async def counters(self) -> Sample | None: ...
