"""Simulate SGLang's HTTP front end, which handles prompts and output in order of arrival.

The rank works on a copy of each request. The original shows only the progress that the front end
has already passed on to the client.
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

_PROGRESS_FIELDS = ("device_hit", "host_hit", "generated_tokens", "steps", "finish_reason")


class HttpProcess:
    def __init__(self, clock: EngineClock, speed: Speed) -> None:
        self.cpu_ns = 0
        # By rank, the prompts that are not yet passed on.
        self.pending_prompts: Counter[int] = Counter()
        self._clock, self._speed = clock, speed
        self._free_ns = 0
        self._threads_free_ns = [0] * speed.tokenizer_threads  # a heap of when each thread is free
        self._work: deque[tuple[int, Callable[[], None]]] = deque()
        self._rank_copies: dict[EngineRequest, EngineRequest] = {}
        self._queued_tokens: dict[EngineRequest, int] = {}

    @classmethod
    def create_if_needed(cls, clock: EngineClock, speed: Speed) -> Self | None:
        """Return a front end, or None if the speeds give it neither a cost nor a delay."""
        uses_cpu = speed.front_us_per_prompt_token or speed.front_us_per_token
        return cls(clock, speed) if uses_cpu or speed.front_delay_ms else None

    def submit(self, req: EngineRequest, rank: EngineRank) -> None:
        self.pending_prompts[req.rank] += 1
        if delay_ns := round(self._speed.front_delay_ms * NS_PER_MS):
            self._clock.call_at(self._clock.now_ns() + delay_ns, partial(self._tokenize, req, rank))
        else:
            self._tokenize(req, rank)

    def _tokenize(self, req: EngineRequest, rank: EngineRank) -> None:
        cost_us = req.prompt.tokens * self._speed.front_us_per_prompt_token
        if not self._threads_free_ns:
            return self._queue_work(cost_us, partial(self._submit_to_rank, req, rank))
        cost_ns = round(cost_us * NS_PER_US)
        done_ns = max(self._threads_free_ns[0], self._clock.now_ns()) + cost_ns
        heapq.heapreplace(self._threads_free_ns, done_ns)
        self.cpu_ns += cost_ns
        self._clock.call_at(done_ns, partial(self._submit_to_rank, req, rank))

    def abort(self, req: EngineRequest, rank: EngineRank) -> None:
        req.finish_reason = "abort"
        self._queued_tokens.pop(req, None)
        if (rank_copy := self._rank_copies.pop(req, None)) and rank_copy.finish_reason is None:
            rank.abort(rank_copy)

    def catch_up(self) -> None:
        """Show the ranks' progress between chunks, if passing on output costs nothing."""
        if self._speed.front_us_per_token:
            return
        for req, rank_copy in self._rank_copies.items():
            if req.generated_tokens:
                req.generated_tokens, req.steps = rank_copy.generated_tokens, rank_copy.steps

    def _submit_to_rank(self, req: EngineRequest, rank: EngineRank) -> None:
        self.pending_prompts[req.rank] -= 1
        if req.finish_reason is None:
            listener = partial(self._take_output, req)
            self._rank_copies[req] = replace(
                req, on_output=listener, arrived_ns=self._clock.now_ns()
            )
            rank.submit(self._rank_copies[req])

    def _take_output(self, req: EngineRequest, rank_copy: EngineRequest) -> None:
        tokens = rank_copy.generated_tokens - self._queued_tokens.get(req, 0)
        self._queued_tokens[req] = rank_copy.generated_tokens
        progress = [getattr(rank_copy, name) for name in _PROGRESS_FIELDS]
        self._queue_work(
            tokens * self._speed.front_us_per_token, partial(self._deliver, req, progress)
        )

    def _deliver(self, req: EngineRequest, progress: list[object]) -> None:
        if req.finish_reason is None:
            for name, value in zip(_PROGRESS_FIELDS, progress, strict=True):
                setattr(req, name, value)
            if req.finish_reason:
                del self._rank_copies[req], self._queued_tokens[req]
            req.on_output(req)

    def _queue_work(self, cost_us: float, callback: Callable[[], None]) -> None:
        cost_ns = round(cost_us * NS_PER_US)
        self._free_ns = max(self._free_ns, self._clock.now_ns()) + cost_ns
        self._work.append((cost_ns, callback))
        self._clock.call_at(self._free_ns, self._finish_one)

    def _finish_one(self) -> None:
        """Finish the oldest piece of work, since a real clock's timers may fire out of order."""
        cost_ns, callback = self._work.popleft()
        self.cpu_ns += cost_ns
        callback()
