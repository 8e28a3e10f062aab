"""Runs one forward pass at a time, prefill before decode, as SGLang does.

A stepper drives one rank, or under DP attention all of them. A pass then lasts as long as its
slowest rank takes, and a rank that decodes while another prefills times one long step.

Decode steps with nothing to report between them form a span, which takes a single timer.
Listeners are called last, when every rank's state is whole, so they may submit or abort.
"""

import math
import random
from typing import TYPE_CHECKING

from treeplay.sim.request import EngineClock, EngineRequest, EngineTimer

if TYPE_CHECKING:
    from treeplay.sim.batch import BatchedRank


class Stepper:
    def __init__(self, clock: EngineClock, jitter: float, seed: str) -> None:
        self.ranks: list[BatchedRank] = []
        self._clock, self._jitter, self._random = clock, jitter, random.Random(seed)
        self._timer: EngineTimer | None = None
        self._due_ns = 0  # the next pass starts here, not at `now`, so late timers do not add up
        self._prefilling: list[BatchedRank] = []
        self._decoding: list[BatchedRank] = []
        self._steps = 0
        self._span_steps = 0  # not yet counted; they end at `_due_ns`
        self._pass_ns = 1

    def count_past_steps(self) -> None:
        left = max(1, -((self._clock.now_ns() - self._due_ns) // self._pass_ns))
        if left < self._span_steps:
            self._count_steps(self._span_steps - left)

    def reschedule(self, now_ns: int) -> None:
        """A queue or a batch has changed."""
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
        self._timer, self._prefilling, self._decoding = None, [], []
        slowest_ns = 0.0
        for rank in self.ranks:
            if (prefill := rank.plan_prefill()) is not None:
                self._prefilling.append(rank)
                slowest_ns = max(slowest_ns, prefill.takes_ns)
                self._due_ns = max(self._due_ns, prefill.not_before_ns)
            elif rank.is_decoding:
                self._decoding.append(rank)
                slowest_ns = max(slowest_ns, rank.step_ns())
        if not self._prefilling and not self._decoding:
            return
        passes = 1 if self._prefilling else self._steps_to_report()
        self._span_steps = passes if self._decoding else 0
        if self._jitter:  # the mean of several passes, each of which varies on its own
            slowest_ns *= self._random.gauss(1, self._jitter / math.sqrt(passes))
        self._pass_ns = max(1, round(slowest_ns))
        self._due_ns += passes * self._pass_ns
        self._timer = self._clock.call_at(self._due_ns, self._end_pass)

    def _steps_to_report(self) -> int:
        per_chunk = self.ranks[0].steps_per_chunk
        to_first_end = min(rank.steps_to_first_end for rank in self._decoding)
        return min(per_chunk - self._steps % per_chunk, to_first_end)

    def _end_pass(self) -> None:
        heard: list[EngineRequest] = []
        self._count_steps(self._span_steps)
        for rank in self._prefilling:
            heard += rank.end_prefill(self._pass_ns)
        for rank in self._decoding:
            heard += rank.end_steps(is_chunk_due=self._steps % rank.steps_per_chunk == 0)
        self._start_pass()
        for req in heard:
            if req.finish_reason != "abort":  # an earlier listener may have aborted it
                req.on_output(req)
