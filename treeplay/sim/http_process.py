"""SGLang's one HTTP and tokenizer process, which handles prompts and output in the order they come.

The rank works on a twin of each request. The request itself shows only what has been passed on.
"""

import heapq
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self

from treeplay.sim.rank import EngineRank
from treeplay.sim.request import NS_PER_MS, NS_PER_US, EngineClock, EngineRequest
from treeplay.sim.settings import Speed

_PROGRESS = ("device_hit", "host_hit", "generated_tokens", "steps", "finish_reason")


class HttpProcess:
    def __init__(self, clock: EngineClock, speed: Speed) -> None:
        self.cpu_ns = 0
        self.coming: Counter[int] = Counter()  # by rank, the prompts that it has yet to hand over
        self._clock, self._speed = clock, speed
        self._free_ns = 0
        self._threads_free_ns = [0] * speed.tokenizer_threads  # a heap
        self._work: deque[tuple[int, Callable[[], None]]] = deque()
        self._twins: dict[EngineRequest, EngineRequest] = {}
        self._queued_tokens: dict[EngineRequest, int] = {}

    @classmethod
    def if_costly(cls, clock: EngineClock, speed: Speed) -> Self | None:
        is_costly = speed.front_us_per_prompt_token or speed.front_us_per_token
        return cls(clock, speed) if is_costly or speed.front_delay_ms else None

    def pass_on(self, req: EngineRequest, rank: EngineRank) -> None:
        self.coming[req.rank] += 1
        if delay_ns := round(self._speed.front_delay_ms * NS_PER_MS):
            self._clock.call_at(self._clock.now_ns() + delay_ns, partial(self._read, req, rank))
        else:
            self._read(req, rank)

    def _read(self, req: EngineRequest, rank: EngineRank) -> None:
        cost_us = req.prompt.tokens * self._speed.front_us_per_prompt_token
        if not self._threads_free_ns:
            return self._spend(cost_us, partial(self._hand_over, req, rank))
        cost_ns = round(cost_us * NS_PER_US)
        done_ns = max(self._threads_free_ns[0], self._clock.now_ns()) + cost_ns
        heapq.heapreplace(self._threads_free_ns, done_ns)
        self.cpu_ns += cost_ns
        self._clock.call_at(done_ns, partial(self._hand_over, req, rank))

    def abort(self, req: EngineRequest, rank: EngineRank) -> None:
        req.finish_reason = "abort"
        self._queued_tokens.pop(req, None)
        if (twin := self._twins.pop(req, None)) and twin.finish_reason is None:
            rank.abort(twin)

    def catch_up(self) -> None:
        """Where output costs nothing to pass on, show what the ranks have made between chunks."""
        for req, twin in () if self._speed.front_us_per_token else self._twins.items():
            if req.generated_tokens:
                req.generated_tokens, req.steps = twin.generated_tokens, twin.steps

    def _hand_over(self, req: EngineRequest, rank: EngineRank) -> None:
        self.coming[req.rank] -= 1
        if req.finish_reason is None:
            listener = partial(self._take_output, req)
            self._twins[req] = replace(req, on_output=listener, arrived_ns=self._clock.now_ns())
            rank.submit(self._twins[req])

    def _take_output(self, req: EngineRequest, twin: EngineRequest) -> None:
        tokens = twin.generated_tokens - self._queued_tokens.get(req, 0)
        self._queued_tokens[req] = twin.generated_tokens
        progress = [getattr(twin, name) for name in _PROGRESS]
        self._spend(tokens * self._speed.front_us_per_token, partial(self._deliver, req, progress))

    def _deliver(self, req: EngineRequest, progress: list[object]) -> None:
        if req.finish_reason is None:
            for name, value in zip(_PROGRESS, progress, strict=True):
                setattr(req, name, value)
            if req.finish_reason:
                del self._twins[req], self._queued_tokens[req]
            req.on_output(req)

    def _spend(self, cost_us: float, then: Callable[[], None]) -> None:
        cost_ns = round(cost_us * NS_PER_US)
        self._free_ns = max(self._free_ns, self._clock.now_ns()) + cost_ns
        self._work.append((cost_ns, then))
        self._clock.call_at(self._free_ns, self._finish_one)

    def _finish_one(self) -> None:
        """Always the oldest, since a real clock's timers may come out of order."""
        cost_ns, then = self._work.popleft()
        self.cpu_ns += cost_ns
        then()
