"""Simulate one DP rank, with its queue, its batch and its prefix cache.

A request is admitted only when there is KV space for its whole output, so none is ever retracted.
Listeners are called last, when the rank's state is consistent, so they may submit or abort
requests.
"""

from abc import ABC, abstractmethod
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial

from treeplay.sim.cache import Lease, PrefixCache
from treeplay.sim.request import NS_PER_MS, EngineClock, EngineRequest, EngineTimer
from treeplay.sim.settings import EngineSettings, Speed


@dataclass(slots=True)
class StepSums:
    """These sums over decode steps let a client fit the step time to the batch size."""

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
    def __init__(self, clock: EngineClock, settings: EngineSettings, speed: Speed) -> None:
        self.clock, self.settings, self.speed = clock, settings, speed
        self.cache = PrefixCache(
            settings.max_total_num_tokens,
            settings.host_tokens,
            settings.page_size,
            enabled=not settings.disable_radix_cache,
            writes_back=settings.writes_back,
        )
        self.queue: deque[EngineRequest] = deque()
        self.running: dict[EngineRequest, Lease] = {}
        # This holds the totals of ended requests, by the total's name and by whether they were
        # streamed.
        self.ended: Counter[tuple[str, bool]] = Counter()
        self.prefill_passes = self.decode_passes = 0
        self.computed_tokens = self.device_hit_tokens = self.host_hit_tokens = 0
        self.admitted = self.queued_ns = self.prefill_ns = 0
        self.step_sums = StepSums()
        self.latest_hit_rate = 0.0
        self._ended_decode_tokens = 0
        self.steps_per_chunk = max(1, round(settings.stream_interval / speed.accept_length))
        self._is_out_of_kv = False  # the head of the queue does not fit until a request ends

    @property
    def load(self) -> int:
        return len(self.queue) + len(self.running)

    @property
    def waiting(self) -> int:
        return len(self.queue)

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
            self._is_out_of_kv = False
            req.finish_reason = "abort"
        self._reschedule(self.clock.now_ns())

    @abstractmethod
    def catch_up(self) -> None:
        """Count the steps that have passed since the last event."""

    @abstractmethod
    def _reschedule(self, now_ns: int) -> None:
        """Plan the next work, after the queue or the batch has changed."""

    @abstractmethod
    def _stop(self, req: EngineRequest) -> None:
        """Do no more work on a running request."""

    def _admit_next(self) -> EngineRequest | None:
        is_full = self._is_out_of_kv or len(self.running) >= self.settings.max_running_requests
        if is_full or not self.queue:
            return None
        lease = self.cache.admit(self.queue[0].prompt, self.queue[0].output_tokens)
        if lease is None:
            self._is_out_of_kv = True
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
        self._is_out_of_kv = False
        self._ended_decode_tokens += _decode_tokens(req)
        ended, streaming = self.ended, req.streaming
        ended["requests", streaming] += 1
        ended["prompt", streaming] += req.prompt.tokens
        ended["generated", streaming] += req.generated_tokens
        ended["steps", streaming] += req.steps
        ended["device", streaming] += req.device_hit
        ended["host", streaming] += req.host_hit


class FixedTimingRank(EngineRank):
    """This rank gives every request the timing of --ttft-ms and --step-ms, at any load.

    Each request has timers of its own, as if it were in a batch of one.
    """

    def __init__(self, clock: EngineClock, settings: EngineSettings, speed: Speed) -> None:
        super().__init__(clock, settings, speed)
        self._timers: dict[EngineRequest, EngineTimer] = {}
        self._ttft_ns = round((speed.ttft_ms or 0) * NS_PER_MS)
        self._step_ns = round(speed.step_ms * NS_PER_MS)

    def catch_up(self) -> None:
        """Do nothing, since this rank counts steps as their tokens are sent."""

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
        if remaining_steps := req.total_steps - steps:
            next_steps = (
                min(remaining_steps, self.steps_per_chunk) if self._step_ns else remaining_steps
            )
            self._emit_at(due_ns + next_steps * self._step_ns, req, steps + next_steps)
        else:
            del self._timers[req]
            self._end(req, "length")
            self._reschedule(due_ns)
        req.on_output(req)


def _decode_tokens(req: EngineRequest) -> int:
    return req.generated_tokens - 1 if req.steps else 0
