"""One data-parallel rank: a queue, a batch and a cache.

A request is admitted only when there is room for its whole output, so none is ever retracted.
Listeners are called last, when the rank's state is whole, so they may submit or abort.
"""

import heapq
import itertools
import math
import random
from abc import ABC, abstractmethod
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial

from treeplay.sim.cache import Lease, PrefixCache
from treeplay.sim.request import NS_PER_MS, NS_PER_S, EngineClock, EngineRequest, EngineTimer
from treeplay.sim.settings import EngineSettings, Speed


@dataclass(slots=True)
class StepSums:
    """Sums over decode steps, from which a client can fit step time to batch size."""

    steps: int = 0
    batch: int = 0
    ns: int = 0
    batch_squared: int = 0
    batch_by_ns: int = 0

    def add(self, steps: int, batch: int, step_ns: int) -> None:
        self.steps += steps
        self.batch += steps * batch
        self.ns += steps * step_ns
        self.batch_squared += steps * batch * batch
        self.batch_by_ns += steps * batch * step_ns


class EngineRank(ABC):
    def __init__(
        self, clock: EngineClock, settings: EngineSettings, speed: Speed, index: int
    ) -> None:
        self.clock, self.settings, self.speed = clock, settings, speed
        self.cache = PrefixCache(
            settings.max_total_num_tokens,
            settings.host_tokens,
            settings.page_size,
            enabled=not settings.disable_radix_cache,
        )
        self.queue: deque[EngineRequest] = deque()
        self.running: dict[EngineRequest, Lease] = {}
        self.ended: Counter[tuple[str, bool]] = Counter()  # by what is counted, and streaming
        self.prefill_passes = self.decode_passes = 0
        self.computed_tokens = self.device_hit_tokens = self.host_hit_tokens = 0
        self.admitted = self.queued_ns = self.prefill_ns = 0
        self.step_sums = StepSums()
        self.latest_hit_rate = 0.0
        self._ended_decode_tokens = 0
        self._steps_per_chunk = max(1, round(settings.stream_interval / speed.accept_length))
        self._out_of_room = False  # for the head of the queue, until a request ends
        self._random = random.Random(f"{settings.random_seed}/{index}")

    @property
    def load(self) -> int:
        return len(self.queue) + len(self.running)

    @property
    def decode_tokens(self) -> int:
        return self._ended_decode_tokens + sum(_decode_tokens(req) for req in self.running)

    def submit(self, req: EngineRequest) -> None:
        self.queue.append(req)
        self._reschedule(req.arrived_ns)

    def abort(self, req: EngineRequest) -> None:
        if req in self.running:
            self._stop(req)
            self._end(req, "abort")
        else:
            self.queue.remove(req)
            self._out_of_room = False
            req.finish_reason = "abort"
        self._reschedule(self.clock.now_ns())

    @abstractmethod
    def catch_up(self) -> None:
        """Count the steps that have passed since the last event."""

    @abstractmethod
    def _reschedule(self, now_ns: int) -> None:
        """The queue or the batch has changed."""

    @abstractmethod
    def _stop(self, req: EngineRequest) -> None:
        """Do no more work on a running request."""

    def _admit_next(self) -> EngineRequest | None:
        full = self._out_of_room or len(self.running) >= self.settings.max_running_requests
        if full or not self.queue:
            return None
        lease = self.cache.admit(self.queue[0].prompt, self.queue[0].output_tokens)
        if lease is None:
            self._out_of_room = True
            return None
        req = self.queue.popleft()
        self.running[req] = lease
        self.admitted += 1
        self.queued_ns += self.clock.now_ns() - req.arrived_ns
        req.device_hit, req.host_hit = lease.device_hit, lease.host_hit
        req.computed_tokens = req.cached_tokens
        self.device_hit_tokens += lease.device_hit
        self.host_hit_tokens += lease.host_hit
        self.latest_hit_rate = req.computed_tokens / req.prompt.tokens
        return req

    def _compute(self, req: EngineRequest, tokens: int) -> None:
        req.computed_tokens += tokens
        self.computed_tokens += tokens
        self.cache.store(self.running[req], req.computed_tokens)

    def _end(self, req: EngineRequest, reason: str) -> None:
        req.finish_reason = reason
        self.cache.release(self.running.pop(req), req.generated_tokens)
        self._out_of_room = False
        self._ended_decode_tokens += _decode_tokens(req)
        ended, streaming = self.ended, req.streaming
        ended["requests", streaming] += 1
        ended["prompt", streaming] += req.prompt.tokens
        ended["generated", streaming] += req.generated_tokens
        ended["steps", streaming] += req.steps
        ended["device", streaming] += req.device_hit
        ended["host", streaming] += req.host_hit


class BatchedRank(EngineRank):
    """Runs one forward pass at a time, prefill before decode, as SGLang does.

    Decode steps with nothing to report between them form a span, which takes a single timer.
    """

    def __init__(
        self, clock: EngineClock, settings: EngineSettings, speed: Speed, index: int
    ) -> None:
        super().__init__(clock, settings, speed, index)
        self._timer: EngineTimer | None = None
        self._due_ns = 0  # the next pass starts here, not at `now`, so late timers do not add up
        self._chunks: dict[EngineRequest, int] = {}  # the tokens of the prefill pass under way
        self._half_prefilled: EngineRequest | None = None
        self._decoding: dict[EngineRequest, int] = {}  # `decode_passes` when each joined
        self._last_steps: list[tuple[int, int, EngineRequest]] = []  # a heap of when each ends
        self._tiebreak = itertools.count()
        self._span_steps = 0  # not yet counted; they end at `_due_ns`
        self._step_ns = 1
        self._prefill_pass_ns = 0

    def catch_up(self) -> None:
        self._count_past_steps()
        for req, joined in self._decoding.items():
            req.advance_to(self.decode_passes - joined)

    def _count_past_steps(self) -> None:
        left = max(1, -((self.clock.now_ns() - self._due_ns) // self._step_ns))
        if left < self._span_steps:
            self._count_steps(self._span_steps - left)

    def _count_steps(self, steps: int) -> None:
        self.decode_passes += steps
        self._span_steps -= steps
        self.step_sums.add(steps, len(self._decoding), self._step_ns)

    def _stop(self, req: EngineRequest) -> None:
        self.catch_up()
        self._decoding.pop(req, None)
        if not self._decoding:
            self._last_steps.clear()  # no step will come to pop the aborted, and free their prompts
        self._chunks.pop(req, None)
        if req is self._half_prefilled:
            self._half_prefilled = None

    def _reschedule(self, now_ns: int) -> None:
        if self._timer is None:
            self._due_ns = max(self._due_ns, now_ns)
            self._start_pass()
            return
        self._count_past_steps()
        if self._span_steps > 1:  # end the span with the step that is under way
            self._timer.cancel()
            self._due_ns -= (self._span_steps - 1) * self._step_ns
            self._span_steps = 1
            self._timer = self.clock.call_at(self._due_ns, self._end_span)

    def _start_pass(self) -> None:
        self._timer = None
        if self.queue or self._half_prefilled:
            self._start_prefill()
        if self._decoding and self._timer is None:
            self._start_span()

    def _start_prefill(self) -> None:
        room, loaded_before = self.settings.chunked_prefill_size, self.cache.loaded_tokens
        while room and (req := self._half_prefilled or self._admit_next()):
            left = req.prompt.tokens - req.computed_tokens
            self._half_prefilled = req if left > room else None
            self._chunks[req] = min(left, room)
            self._due_ns = max(self._due_ns, req.arrived_ns)
            room -= self._chunks[req]
        if self._chunks:
            seconds = sum(self._chunks.values()) / self.speed.prefill_tok_s
            seconds += (self.cache.loaded_tokens - loaded_before) / self.speed.host_load_tok_s
            pass_ns = self.speed.step_ms * NS_PER_MS + seconds * NS_PER_S
            self._prefill_pass_ns = self._jittered(pass_ns, 1)
            self._due_ns += self._prefill_pass_ns
            self._timer = self.clock.call_at(self._due_ns, self._end_prefill)

    def _end_prefill(self) -> None:
        self.prefill_passes += 1
        self.prefill_ns += self._prefill_pass_ns
        chunks, self._chunks = self._chunks, {}
        for req, tokens in chunks.items():
            self._compute(req, tokens)
        prefilled = [req for req in chunks if req is not self._half_prefilled]
        for req in prefilled:
            req.advance_to(0)
            if req.total_steps:
                self._decoding[req] = self.decode_passes
                last_step = self.decode_passes + req.total_steps
                heapq.heappush(self._last_steps, (last_step, next(self._tiebreak), req))
            else:
                self._end(req, "length")
        self._start_pass()
        _notify(prefilled)

    def _start_span(self) -> None:
        to_next_chunk = self._steps_per_chunk - self.decode_passes % self._steps_per_chunk
        self._span_steps = min(to_next_chunk, self._last_steps[0][0] - self.decode_passes)
        step_ms = self.speed.step_ms + self.speed.step_ms_per_request * len(self._decoding)
        self._step_ns = self._jittered(step_ms * NS_PER_MS, self._span_steps)
        self._due_ns += self._span_steps * self._step_ns
        self._timer = self.clock.call_at(self._due_ns, self._end_span)

    def _end_span(self) -> None:
        self._count_steps(self._span_steps)
        heard = []
        while self._last_steps and self._last_steps[0][0] <= self.decode_passes:
            req = heapq.heappop(self._last_steps)[2]
            if self._decoding.pop(req, None) is not None:  # else it was aborted
                req.advance_to(req.total_steps)
                self._end(req, "length")
                heard.append(req)
        if self.decode_passes % self._steps_per_chunk == 0:
            self.catch_up()
            heard += self._decoding
        self._start_pass()
        _notify(heard)

    def _jittered(self, pass_ns: float, passes: int) -> int:
        """The mean time of several passes, each of which varies on its own."""
        if self.speed.step_jitter:
            pass_ns *= self._random.gauss(1, self.speed.step_jitter / math.sqrt(passes))
        return max(1, round(pass_ns))


class PacedRank(EngineRank):
    """Gives every request the same known timing, on timers of its own: a batch of one."""

    def __init__(
        self, clock: EngineClock, settings: EngineSettings, speed: Speed, index: int
    ) -> None:
        super().__init__(clock, settings, speed, index)
        self._timers: dict[EngineRequest, EngineTimer] = {}
        self._ttft_ns = round((speed.ttft_ms or 0) * NS_PER_MS)
        self._step_ns = round(speed.step_ms * NS_PER_MS)

    def catch_up(self) -> None:
        """Steps are counted as their tokens are sent."""

    def _stop(self, req: EngineRequest) -> None:
        self._timers.pop(req).cancel()

    def _reschedule(self, now_ns: int) -> None:
        while req := self._admit_next():
            self._emit_at(max(now_ns, req.arrived_ns) + self._ttft_ns, req, 0)

    def _emit_at(self, due_ns: int, req: EngineRequest, steps: int) -> None:
        self._timers[req] = self.clock.call_at(due_ns, partial(self._emit, due_ns, req, steps))

    def _emit(self, due_ns: int, req: EngineRequest, steps: int) -> None:
        if steps == 0:
            self.prefill_passes += 1
            self.prefill_ns += self._ttft_ns
            self._compute(req, req.prompt.tokens - req.computed_tokens)
        self.decode_passes += steps - req.steps
        self.step_sums.add(steps - req.steps, 1, self._step_ns)
        req.advance_to(steps)
        if left := req.total_steps - steps:
            more = min(left, self._steps_per_chunk) if self._step_ns else left
            self._emit_at(due_ns + more * self._step_ns, req, steps + more)
        else:
            del self._timers[req]
            self._end(req, "length")
            self._reschedule(due_ns)
        req.on_output(req)


def _decode_tokens(req: EngineRequest) -> int:
    return req.generated_tokens - 1 if req.steps else 0


def _notify(reqs: list[EngineRequest]) -> None:
    for req in reqs:
        if req.finish_reason != "abort":  # an earlier listener may have aborted it
            req.on_output(req)
