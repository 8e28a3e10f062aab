"""A rank that batches: what its next pass holds, and how long that would take it."""

import heapq
import itertools
from typing import NamedTuple

from treeplay.sim.rank import EngineRank
from treeplay.sim.request import NS_PER_MS, NS_PER_S, NS_PER_US, EngineClock, EngineRequest
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.sim.stepper import Stepper


class PrefillPass(NamedTuple):
    takes_ns: float
    not_before_ns: int


class BatchedRank(EngineRank):
    def __init__(
        self, clock: EngineClock, settings: EngineSettings, speed: Speed, stepper: Stepper
    ) -> None:
        super().__init__(clock, settings, speed)
        self._stepper = stepper
        stepper.ranks.append(self)
        self._chunks: dict[EngineRequest, int] = {}  # the tokens of the prefill pass under way
        self._half_prefilled: EngineRequest | None = None
        self._decoding: dict[EngineRequest, int] = {}  # `decode_passes` when each joined
        self._last_steps: list[tuple[int, int, EngineRequest]] = []  # a heap of when each ends
        self._tiebreak = itertools.count()

    @property
    def is_decoding(self) -> bool:
        return bool(self._decoding)

    @property
    def steps_to_first_end(self) -> int:
        return self._last_steps[0][0] - self.decode_passes

    def catch_up(self) -> None:
        self._stepper.count_past_steps()
        for req, joined in self._decoding.items():
            req.advance_to(self.decode_passes - joined)

    def plan_prefill(self) -> PrefillPass | None:
        if not (self.queue or self._half_prefilled):
            return None
        room, loaded_before = self.settings.chunked_prefill_size, self.cache.loaded_tokens
        hits_before = self.device_hit_tokens + self.host_hit_tokens
        while room and (req := self._half_prefilled or self._admit_next()):
            left = req.prompt.tokens - req.computed_tokens
            self._half_prefilled = req if left > room else None
            self._chunks[req] = min(left, room)
            room -= self._chunks[req]
        if not self._chunks:
            return None
        work: float = sum(self._chunks.values())
        if halves_at := self.speed.prefill_halves_at:
            chunks = self._chunks.items()
            work += sum(n * (req.computed_tokens + n / 2) for req, n in chunks) / halves_at
        seconds = work / self.speed.prefill_tok_s
        seconds += (self.cache.loaded_tokens - loaded_before) / self.speed.host_load_tok_s
        arrived_ns = max(req.arrived_ns for req in self._chunks)
        base_ms = self.speed.prefill_pass_ms or self.speed.step_ms
        takes_ns = base_ms * NS_PER_MS + seconds * NS_PER_S
        takes_ns = max(takes_ns, self.speed.prefill_launch_ms * NS_PER_MS)
        hit_tokens = self.device_hit_tokens + self.host_hit_tokens - hits_before
        takes_ns += hit_tokens * self.speed.prefill_us_per_hit_token * NS_PER_US
        return PrefillPass(takes_ns, arrived_ns)

    def end_prefill(self, took_ns: int) -> list[EngineRequest]:
        """Gives those that have their first token."""
        self.prefill_passes += 1
        self.prefill_ns += took_ns
        chunks, self._chunks = self._chunks, {}
        for req, tokens in chunks.items():
            self._compute(req, tokens)
        prefilled = [req for req in chunks if req is not self._half_prefilled]
        for req in prefilled:
            req.advance_to(0)
            if req.total_steps:
                self._join(req)
            else:
                self._end(req, "length")
        return prefilled

    def step_ns(self) -> float:
        speed = self.speed
        step_ms = speed.step_ms + speed.step_ms_per_request * len(self._decoding)
        if speed.step_ms_per_mtok or speed.step_ms_per_longest_mtok:
            contexts = [
                req.prompt.tokens + (self.decode_passes - joined) * speed.accept_length
                for req, joined in self._decoding.items()
            ]
            step_ms += speed.step_ms_per_mtok * sum(contexts) / 1e6
            step_ms += speed.step_ms_per_longest_mtok * max(contexts) / 1e6
        return step_ms * NS_PER_MS

    def count_steps(self, steps: int, step_ns: int) -> None:
        self.decode_passes += steps
        self.step_sums.add(steps, len(self._decoding), step_ns)

    def end_steps(self, is_chunk_due: bool) -> list[EngineRequest]:
        """Gives those that have output to report."""
        heard = []
        while self._last_steps and self._last_steps[0][0] <= self.decode_passes:
            req = heapq.heappop(self._last_steps)[2]
            if self._decoding.pop(req, None) is not None:  # else it was aborted
                req.advance_to(req.total_steps)
                self._end(req, "length")
                heard.append(req)
        if is_chunk_due:
            self.catch_up()
            heard += self._decoding
        return heard

    def _join(self, req: EngineRequest) -> None:
        self._decoding[req] = self.decode_passes
        last_step = self.decode_passes + req.total_steps
        heapq.heappush(self._last_steps, (last_step, next(self._tiebreak), req))

    def _stop(self, req: EngineRequest) -> None:
        self.catch_up()
        self._decoding.pop(req, None)
        if not self._decoding:
            self._last_steps.clear()  # no step will come to pop the aborted, and free their prompts
        self._chunks.pop(req, None)
        if req is self._half_prefilled:
            self._half_prefilled = None

    def _reschedule(self, now_ns: int) -> None:
        self._stepper.reschedule(now_ns)
