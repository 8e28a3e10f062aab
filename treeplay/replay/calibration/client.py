"""This module defines how a calibration sends requests, whether over HTTP or in virtual time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from treeplay.store.sample import Sample
from treeplay.traces.model import Tree


class TracePrompt(NamedTuple):
    tree: Tree
    request: int  # the request's index in the tree

    @property
    def tokens(self) -> int:
        return self.tree.requests[self.request].input_tokens


@dataclass(frozen=True)
class CalibrationRequest:
    """A request's prompt is a context followed by an optional tail.

    Two prompts share their context in the prefix cache if they have the same slot and marker_id.
    They share their tail too only if it has the same id.
    """

    slot: int  # the position in the batch, which decides the text and the DP rank
    context: int  # in tokens
    output_tokens: int = 1
    marker_id: int = 0  # A new value makes the prompt miss the cache.
    tail: tuple[int, int] = (0, 0)  # (id, tokens)
    wants_running_usage: bool = True  # whether each chunk should carry a token count
    is_sticky: bool = False  # whether a router must send it where its slot's last request went
    trace_prompt: TracePrompt | None = None  # sent in place of generated text, with a fresh marker


@dataclass
class CalibrationReply:
    sent_ns: int
    first_ns: int | None = None  # when the first output token arrived
    last_ns: int | None = None  # when the last output token arrived
    times_ns: list[int] = field(default_factory=list)  # when each chunk with text arrived
    weights: list[int] = field(default_factory=list)  # each chunk's tokens, or else its characters
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    verify_steps: int | None = None
    failure: str | None = None
    is_cut_off: bool = False  # whether the timeout cancelled it


class CalibrationClient(Protocol):
    is_pinning: bool  # whether each request names the DP rank that must serve it

    def now_ns(self) -> int: ...

    def cpu_ns(self) -> int:
        """Return the CPU time that the client has used."""

    async def send_batch(
        self, requests: Sequence[CalibrationRequest], timeout_s: float
    ) -> list[CalibrationReply]:
        """Send all the requests at once, and return their replies in the same order."""

    async def counters(self) -> Sample | None:
        """Scrape the server's metrics, or return None if it does not time its decode steps."""
