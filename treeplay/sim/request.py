"""Define a request inside the engine, and the clock that the engine runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from treeplay.sim.cache import TokenizedPrompt

NS_PER_US = 1000
NS_PER_MS = 1_000_000
NS_PER_S = 1_000_000_000


class EngineTimer(Protocol):
    def cancel(self) -> object: ...


class EngineClock(Protocol):
    def now_ns(self) -> int: ...

    def call_at(self, when_ns: int, callback: Callable[[], None], /) -> EngineTimer: ...


@dataclass(slots=True, eq=False)
class EngineRequest:
    prompt: TokenizedPrompt
    output_tokens: int
    on_output: Callable[["EngineRequest"], None]
    rank: int
    arrived_ns: int
    streaming: bool
    total_steps: int  # the decode steps of its output; prefill makes the first token
    routing_key: str | None = None
    # These fields hold the progress, and are up to date whenever `on_output` is called.
    device_hit: int = 0
    host_hit: int = 0
    computed_tokens: int = 0  # the prompt tokens that are done, including cache hits
    generated_tokens: int = 0
    steps: int = 0
    finish_reason: str | None = None  # "length" or "abort"

    @property
    def cached_tokens(self) -> int:
        return self.device_hit + self.host_hit

    def advance_to(self, steps: int) -> None:
        """Set the request's progress to what it is after this many decode steps."""
        if steps >= self.total_steps:
            self.steps, self.generated_tokens = self.total_steps, self.output_tokens
        else:
            self.steps = steps
            self.generated_tokens = 1 + (self.output_tokens - 1) * steps // self.total_steps
