"""Simulate continuous batching: what each forward pass holds, and how long it takes.

A `BatchedRank` plans its next pass and gives its cost. A `Stepper` runs one pass at a time, first
come first served, and prefill before decode, as SGLang does.

A stepper drives one rank, or all ranks under DP attention. A pass then lasts as long as its slowest
rank takes, so a rank that decodes while another prefills sees one long decode step.

Consecutive decode steps with no output to report between them form a span, which needs only one
timer. Listeners are called last, when every rank's state is consistent, so they may submit or abort
requests.
"""

import heapq
import itertools
import math
import random
from typing import NamedTuple

from treeplay.sim.rank import EngineRank
from treeplay.sim.request import (
    NS_PER_MS,
    NS_PER_S,
    NS_PER_US,
    EngineClock,
    EngineRequest,
    EngineTimer,
)
from treeplay.sim.settings import EngineSettings, Speed


class PrefillPass(NamedTuple):
    duration_ns: float
    not_before_ns: int


class BatchedRank(EngineRank):
    def __init__(
        self, clock: EngineClock, settings: EngineSettings, speed: Speed, stepper: "Stepper"
    ) -> None:
        super().__init__(clock, settings, speed)
        self._stepper = stepper
        stepper.ranks.append(self)
        self._chunks: dict[EngineRequest, int] = {}  # the tokens in the current prefill pass
        self._partly_prefilled: EngineRequest | None = None
        self._decoding: dict[EngineRequest, int] = {}  # `decode_passes` when each request joined
        # This heap orders the decoding requests by the pass at which they end.
        self._end_heap: list[tuple[int, int, EngineRequest]] = []
        self._tiebreak = itertools.count()

    @property
    def is_decoding(self) -> bool:
        return bool(self._decoding)

    @property
    def steps_to_first_end(self) -> int:
        return self._end_heap[0][0] - self.decode_passes

    def catch_up(self) -> None:
        self._stepper.count_past_steps()
        for req, joined_at_pass in self._decoding.items():
            req.advance_to(self.decode_passes - joined_at_pass)

    def plan_prefill(self) -> PrefillPass | None:
        """Admit requests into the next prefill pass and return its cost, or None if it is empty."""
        if not (self.queue or self._partly_prefilled):
            return None
        token_budget = self.settings.chunked_prefill_size
        loaded_before = self.cache.loaded_tokens
        hits_before = self.device_hit_tokens + self.host_hit_tokens
        while token_budget and (req := self._partly_prefilled or self._admit_next()):
            remaining_tokens = req.prompt.tokens - req.computed_tokens
            self._partly_prefilled = req if remaining_tokens > token_budget else None
            self._chunks[req] = min(remaining_tokens, token_budget)
            token_budget -= self._chunks[req]
        if not self._chunks:
            return None
        work_tokens: float = sum(self._chunks.values())
        if halves_at := self.speed.prefill_halves_at:
            # A token costs more the longer its context is. A chunk counts at its mean context.
            chunks = self._chunks.items()
            work_tokens += sum(n * (req.computed_tokens + n / 2) for req, n in chunks) / halves_at
        seconds = work_tokens / self.speed.prefill_tok_s
        seconds += (self.cache.loaded_tokens - loaded_before) / self.speed.host_load_tok_s
        arrived_ns = max(req.arrived_ns for req in self._chunks)
        base_ms = self.speed.prefill_pass_ms or self.speed.step_ms
        duration_ns = base_ms * NS_PER_MS + seconds * NS_PER_S
        duration_ns = max(duration_ns, self.speed.prefill_launch_ms * NS_PER_MS)
        hit_tokens = self.device_hit_tokens + self.host_hit_tokens - hits_before
        duration_ns += hit_tokens * self.speed.prefill_us_per_hit_token * NS_PER_US
        return PrefillPass(duration_ns, arrived_ns)

    def end_prefill(self, duration_ns: int) -> list[EngineRequest]:
        """Finish the prefill pass, and return the requests that got their first token."""
        self.prefill_passes += 1
        self.prefill_ns += duration_ns
        chunks, self._chunks = self._chunks, {}
        for req, tokens in chunks.items():
            self._compute(req, tokens)
        prefilled = [req for req in chunks if req is not self._partly_prefilled]
        for req in prefilled:
            req.advance_to(0)
            if req.total_steps:
                self._join_decode_batch(req)
            else:
                self._end(req, "length")
        return prefilled

    def step_ns(self) -> float:
        """Return the time of one decode step of the current batch."""
        speed = self.speed
        step_ms = speed.step_ms + speed.step_ms_per_request * len(self._decoding)
        if speed.step_ms_per_mtok or speed.step_ms_per_longest_mtok:
            contexts = [
                req.prompt.tokens + (self.decode_passes - joined_at_pass) * speed.accept_length
                for req, joined_at_pass in self._decoding.items()
            ]
            step_ms += speed.step_ms_per_mtok * sum(contexts) / 1e6
            step_ms += speed.step_ms_per_longest_mtok * max(contexts) / 1e6
        return step_ms * NS_PER_MS

    def count_steps(self, steps: int, step_ns: int) -> None:
        self.decode_passes += steps
        self.step_sums.add(steps, len(self._decoding), step_ns)

    def end_steps(self, is_chunk_due: bool) -> list[EngineRequest]:
        """Finish a span of decode steps, and return the requests that have output to report."""
        with_output = []
        while self._end_heap and self._end_heap[0][0] <= self.decode_passes:
            req = heapq.heappop(self._end_heap)[2]
            if self._decoding.pop(req, None) is not None:  # an aborted request is already gone
                req.advance_to(req.total_steps)
                self._end(req, "length")
                with_output.append(req)
        if is_chunk_due:
            self.catch_up()
            with_output += self._decoding
        return with_output

    def _join_decode_batch(self, req: EngineRequest) -> None:
        self._decoding[req] = self.decode_passes
        last_step = self.decode_passes + req.total_steps
        heapq.heappush(self._end_heap, (last_step, next(self._tiebreak), req))

    def _stop(self, req: EngineRequest) -> None:
        self.catch_up()
        self._decoding.pop(req, None)
        if not self._decoding:
            # No further step will pop the aborted requests, which would keep their prompts in
            # memory.
            self._end_heap.clear()
        self._chunks.pop(req, None)
        if req is self._partly_prefilled:
            self._partly_prefilled = None

    def _reschedule(self, now_ns: int) -> None:
        self._stepper.reschedule(now_ns)


class Stepper:
    def __init__(self, clock: EngineClock, jitter: float, seed: str) -> None:
        self.ranks: list[BatchedRank] = []
        self._clock = clock
        self._jitter = jitter
        self._random = random.Random(seed)
        self._timer: EngineTimer | None = None
        # The next pass starts at this time and not at the clock's, so that late timers do not add
        # up.
        self._due_ns = 0
        self._prefilling: list[BatchedRank] = []
        self._decoding: list[BatchedRank] = []
        self._steps = 0
        self._span_steps = 0  # the span's uncounted steps, which end at `_due_ns`
        self._pass_ns = 1

    def count_past_steps(self) -> None:
        """Count the steps of the current span that have ended by now."""
        remaining_steps = max(1, -((self._clock.now_ns() - self._due_ns) // self._pass_ns))
        if remaining_steps < self._span_steps:
            self._count_steps(self._span_steps - remaining_steps)

    def reschedule(self, now_ns: int) -> None:
        """Start a pass or shorten the current span, after a queue or a batch has changed."""
        if self._timer is None:
            self._due_ns = max(self._due_ns, now_ns)
            self._start_pass()
            return
        self.count_past_steps()
        if self._span_steps > 1:  # end the span with the step that is under way
            self._timer.cancel()
            self._due_ns -= (self._span_steps - 1) * self._pass_ns
            self._span_steps = 1
            self._timer = self._clock.call_at(self._due_ns, self._end_pass)

    def _count_steps(self, steps: int) -> None:
        self._steps += steps
        self._span_steps -= steps
        for rank in self._decoding:
            rank.count_steps(steps, self._pass_ns)

    def _start_pass(self) -> None:
        self._timer = None
        self._prefilling, self._decoding = [], []
        slowest_ns = 0.0
        for rank in self.ranks:
            if (prefill := rank.plan_prefill()) is not None:
                self._prefilling.append(rank)
                slowest_ns = max(slowest_ns, prefill.duration_ns)
                self._due_ns = max(self._due_ns, prefill.not_before_ns)
            elif rank.is_decoding:
                self._decoding.append(rank)
                slowest_ns = max(slowest_ns, rank.step_ns())
        if not self._prefilling and not self._decoding:
            return
        passes = 1 if self._prefilling else self._steps_to_next_output()
        self._span_steps = passes if self._decoding else 0
        if self._jitter:  # each pass varies independently, so the mean of a span varies less
            slowest_ns *= self._random.gauss(1, self._jitter / math.sqrt(passes))
        self._pass_ns = max(1, round(slowest_ns))
        self._due_ns += passes * self._pass_ns
        self._timer = self._clock.call_at(self._due_ns, self._end_pass)

    def _steps_to_next_output(self) -> int:
        per_chunk = self.ranks[0].steps_per_chunk
        to_first_end = min(rank.steps_to_first_end for rank in self._decoding)
        return min(per_chunk - self._steps % per_chunk, to_first_end)

    def _end_pass(self) -> None:
        with_output: list[EngineRequest] = []
        self._count_steps(self._span_steps)
        for rank in self._prefilling:
            with_output += rank.end_prefill(self._pass_ns)
        for rank in self._decoding:
            with_output += rank.end_steps(is_chunk_due=self._steps % rank.steps_per_chunk == 0)
        self._start_pass()
        for req in with_output:
            if req.finish_reason != "abort":  # an earlier listener may have aborted it
                req.on_output(req)
