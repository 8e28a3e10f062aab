"""The calibrator measures the server's speed roughly, chooses microbenchmarks, and times them.

The microbenchmarks are decode steps at three batch sizes with a short context, at one long context,
and on the trace's own prompts; two or three cold prefills; and one prefill after a cached prefix.
Each pass times every one of them, so a drift in the server's speed shows in the spread of all.

A microbenchmark that cannot be timed gives a warning. The whole calibration fails if no fixed-size
decode step was timed, if the requests of most of them failed, or if the server had other traffic.
"""

import itertools
import math
from collections.abc import Callable, Iterator

from treeplay.replay.calibration.client import CalibrationClient, CalibrationRequest
from treeplay.replay.calibration.prefill_timer import PrefillTimer, ttft_ms
from treeplay.replay.calibration.repeats import MIN_REPEATS
from treeplay.replay.calibration.sizes import SIZE_RATIO, SizeLimits
from treeplay.replay.calibration.step_timer import StepTimer, TimingFailed
from treeplay.store.calibration import Calibration
from treeplay.store.codes import Code, MicrobenchmarkId, Notice
from treeplay.store.manifest import SCHEMA_VERSION
from treeplay.store.record import NS_PER_S

_MAX_PASSES = 12
_FIRST_REQUEST_TIMEOUT_S = 600.0  # A server may compile its kernels on its first request.
_MIN_TIMEOUT_S = 20.0
_MIN_FULL_BATCH_S = 0.25
_SMALL_PREFILL_TOKENS = 1024

# These are shares of the time allowed for the whole calibration.
_FULL_BATCH_SHARE = 1 / 80  # for one round, while its batch is full
_QUICK_PREFILL_SHARE = 1 / 300  # for the tries of a quick prefill in one pass
_MAX_PREFILL_SHARE = 1 / 30  # for the longest single prefill
_PRIMING_SHARE = 1 / 6  # for caching the prompts of one batch

# The trace's own prompts get this share of each pass, because the verdict rests mainly on them.
_TRACE_SHARE = 0.4


class Calibrator:
    def __init__(
        self,
        client: CalibrationClient,
        limits: SizeLimits,
        speculative: bool | None,
        allowed_s: float,
        show_step: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._client = client
        self._limits = limits
        self._speculative = speculative
        self._allowed_s = allowed_s
        self._show_step = show_step
        self._timeout_s = max(allowed_s / 2, _MIN_TIMEOUT_S)
        self._full_batch_s = max(allowed_s * _FULL_BATCH_SHARE, _MIN_FULL_BATCH_S)
        self._unique_ids: Iterator[int] = itertools.count(1)
        self._calibration = Calibration(schema_version=SCHEMA_VERSION, ranks=limits.ranks)
        self._problem: str | None = None
        self._began_ns = client.now_ns()
        self._skip_messages: list[str] = []  # one for each microbenchmark that was not timed
        self._step_timers: list[StepTimer] = []
        self._trace_timer: StepTimer | None = None
        self._prefill_timers: list[PrefillTimer] = []

    async def run(self) -> Calibration:
        self._show_step("calibrating: choosing the microbenchmarks")
        try:
            await self._choose_microbenchmarks()
            await self._time_passes()
        except TimingFailed as error:
            self._problem = str(error)
        return self._result()

    @property
    def _elapsed_s(self) -> float:
        return (self._client.now_ns() - self._began_ns) / NS_PER_S

    async def _choose_microbenchmarks(self) -> None:
        limits = self._limits
        await self._send_first_request()
        prefill_lengths, prefill_tok_s = await self._probe_prefill_speed()
        primable_tokens = prefill_tok_s * self._allowed_s * _PRIMING_SHARE  # on one rank
        for batch in limits.batches():
            if self._step_timers and batch * limits.short_context > primable_tokens * limits.ranks:
                key = MicrobenchmarkId.of_step(batch, limits.short_context)
                self._note_skipped(key, "its prompts would take too long to prefill")
            elif not self._calibration.batch_limit:
                await self._add_step_timer(batch, limits.short_context)
        if not self._step_timers:
            raise TimingFailed(self._skip_messages.pop(0))
        batch, long_context = limits.long_context_size(primable_tokens)
        if long_context > limits.short_context:
            await self._add_step_timer(min(batch, self._step_timers[-1].batch), long_context)
        await self._add_trace_timer(primable_tokens)
        self._add_prefill_timers(prefill_lengths, prefill_tok_s, long_context)

    async def _send_first_request(self) -> None:
        """Check that the server answers, and stop naming DP ranks if that makes it fail.

        The request goes to the last rank, in case the server has fewer ranks than it seems to.
        """
        request = CalibrationRequest(self._limits.ranks - 1, self._limits.prefill_lengths()[0])
        [reply] = await self._client.send_batch([request], _FIRST_REQUEST_TIMEOUT_S)
        if reply.failure and self._client.is_pinning:
            self._client.is_pinning = False
            [reply] = await self._client.send_batch([request], _FIRST_REQUEST_TIMEOUT_S)
        if ttft_ms(reply) is None:
            raise TimingFailed(f"a request failed: {reply.failure or 'it got no reply'}")

    async def _probe_prefill_speed(self) -> tuple[list[int], float]:
        """Try longer and longer cold prefills, until the next one would take too long.

        Return the lengths that were reached, and the tok/s of the last.
        """
        lengths: list[int] = []
        tok_s = 0.0
        max_prefill_s = self._allowed_s * _MAX_PREFILL_SHARE
        for tokens in self._limits.prefill_lengths():
            quickest_s = math.inf
            for _ in range(2):  # A length may be slow only the first time that the server sees it.
                request = CalibrationRequest(0, tokens, marker_id=next(self._unique_ids))
                [reply] = await self._client.send_batch([request], self._timeout_s)
                if took_ms := ttft_ms(reply):
                    quickest_s = min(took_ms / 1000, quickest_s)
                if quickest_s * SIZE_RATIO <= max_prefill_s:
                    break
            if lengths and quickest_s == math.inf:
                if reply.failure:
                    self._calibration.failed_cells.append(MicrobenchmarkId.of_prefill(0, tokens))
                break
            lengths.append(tokens)
            tok_s = tokens / quickest_s
            if quickest_s * SIZE_RATIO > max_prefill_s and len(lengths) > 1:
                break
        return lengths, tok_s

    async def _add_step_timer(self, batch: int, context: int) -> None:
        """Add a decode microbenchmark. If the server limits the batch, try one at that limit."""
        requests = [CalibrationRequest(slot, context) for slot in range(batch)]
        timer = StepTimer(self._client, self._limits, requests, self._speculative)
        try:
            await timer.prepare(self._full_batch_s, self._timeout_s)
            self._step_timers.append(timer)
        except TimingFailed as error:
            self._give_up(timer, str(error))
            if error.batch_limit and context == self._limits.short_context:
                self._calibration.batch_limit = error.batch_limit
                smaller_batch = self._limits.balanced_batch(error.batch_limit)
                if all(added.batch < smaller_batch for added in self._step_timers):
                    await self._add_step_timer(smaller_batch, context)

    async def _add_trace_timer(self, primable_tokens: float) -> None:
        max_requests = self._calibration.batch_limit or self._limits.conc
        prompts = self._limits.trace_batch(primable_tokens, max_requests)
        if not prompts:
            if self._limits.trace_prompts:
                self._note_no_trace_batch(max_requests)
            return
        unique_id = next(self._unique_ids)  # These prompts must share no prefix with the others.
        requests = [
            CalibrationRequest(slot, prompt.tokens, marker_id=unique_id, trace_prompt=prompt)
            for slot, prompt in enumerate(prompts)
        ]
        timer = StepTimer(self._client, self._limits, requests, self._speculative)
        try:
            await timer.prepare(self._full_batch_s, self._timeout_s)
            self._trace_timer = timer
        except TimingFailed as error:
            self._give_up(timer, str(error))

    def _note_no_trace_batch(self, max_requests: int) -> None:
        if self._limits.trace_batch(math.inf, max_requests):
            reason = "they would take too long to prefill; raise --calibrate-for"
        else:
            reason = "their median is too long for the KV cache or for one round"
        text = f"the trace's own prompts were not timed: {reason}"
        self._calibration.add_notes(Notice(Code.CELL_NOT_TIMED, text))

    def _add_prefill_timers(self, lengths: list[int], tok_s: float, long_context: int) -> None:
        """Add the prefill microbenchmarks, given what `_probe_prefill_speed` returned."""
        limits = self._limits
        longest = lengths[-1]
        second_longest = lengths[-2] if len(lengths) > 1 else longest
        # The small prefill stays comparable with a server that is too slow for the longest.
        small = _SMALL_PREFILL_TOKENS if longest > _SMALL_PREFILL_TOKENS else second_longest
        after_prefix = min(second_longest, limits.max_prompt_tokens // 2)
        sizes = {(0, small), (0, longest), (long_context, after_prefix)}  # (cached, new) tokens
        # On a fast server, the host's work is much of a short prefill's time and adds noise to it.
        # So an extra long prefill is added, if the trace has such prompts and there is time.
        extra_long = SIZE_RATIO * longest
        affordable_tokens = tok_s * self._allowed_s * _MAX_PREFILL_SHARE
        if extra_long <= min(
            limits.median_prompt_tokens, limits.max_prompt_tokens, affordable_tokens
        ):
            sizes.add((0, extra_long))
        self._prefill_timers = [
            PrefillTimer(self._client, limits.ranks, cached_tokens, new_tokens, self._unique_ids)
            for cached_tokens, new_tokens in sorted(sizes)
        ]

    def _give_up(self, timer: StepTimer, reason: str) -> None:
        self._note_skipped(timer.key, reason)
        if timer.last_failure:
            self._calibration.failed_cells.append(timer.key)

    def _note_skipped(self, key: MicrobenchmarkId, reason: str) -> None:
        unit = "tokens from the trace" if key.is_of_trace else "tokens"
        size = f"{key.batch} x {key.context:,} {unit}"
        self._skip_messages.append(f"a batch of {size} was not timed: {reason}")

    async def _time_passes(self) -> None:
        calibration = self._calibration
        last_pass_s = 0.0
        while calibration.passes < _MAX_PASSES:
            has_time = self._elapsed_s + last_pass_s <= self._allowed_s
            if calibration.passes >= MIN_REPEATS and not has_time:
                break
            began_s = self._elapsed_s
            calibration.passes += 1
            self._show_step(
                f"calibrating: pass {calibration.passes}, "
                f"at {began_s:.0f} s of about {self._allowed_s:g} s"
            )
            for step_timer in self._step_timers:
                await step_timer.time_once(self._timeout_s)
            for prefill_timer in self._prefill_timers:
                target_s = self._allowed_s * _QUICK_PREFILL_SHARE
                await prefill_timer.time_once(target_s, self._timeout_s)
            share_used_s = began_s + (self._elapsed_s - began_s) / (1 - _TRACE_SHARE)
            end_s = min(share_used_s, self._pass_deadline_s(calibration.passes, began_s))
            while self._trace_timer:
                await self._trace_timer.time_once(self._timeout_s)
                if self._elapsed_s >= end_s:
                    break
            last_pass_s = self._elapsed_s - began_s

    def _pass_deadline_s(self, number: int, began_s: float) -> float:
        """Return when this pass must end, so that the minimum number of passes fits in the time."""
        passes_left = max(MIN_REPEATS - number + 1, 1)
        return began_s + (self._allowed_s - began_s) / passes_left

    def _result(self) -> Calibration:
        calibration = self._calibration
        calibration.seconds = round(self._elapsed_s, 3)
        calibration.is_pinned = self._client.is_pinning
        step_timers = list(self._step_timers)
        if self._trace_timer:
            step_timers.append(self._trace_timer)
        self._collect_steps(step_timers)
        problem = self._problem
        failed_steps = [key for key in calibration.failed_cells if key.kind == "step"]
        if len(failed_steps) > len(calibration.steps) > 0:
            problem = problem or f"most batches failed: {self._skip_messages[-1]}"
        self._collect_prefills()
        if any(timer.most_rounds_had("other traffic") for timer in step_timers):
            problem = "the server had other traffic, so the batch size could not be kept fixed"
        if not calibration.steps:
            problem = problem or self._skip_messages.pop()
        calibration.failed = [key.title for key in calibration.failed_cells]
        calibration.add_notes(*(Notice(Code.CELL_NOT_TIMED, text) for text in self._skip_messages))
        if any(timer.most_rounds_had("uneven ranks") for timer in step_timers):
            text = "the server spread a batch unevenly over its DP ranks"
            calibration.add_notes(Notice(Code.UNEVEN_RANKS, text))
        if problem:
            calibration.problem_code = Code.CALIBRATION_FAILED
            calibration.problem = problem
        return calibration

    def _collect_steps(self, timers: list[StepTimer]) -> None:
        for timer in timers:
            result = timer.result()
            if not result:
                reason = timer.last_failure or "the batch did not stay full in most passes"
                self._give_up(timer, reason)
            elif result.is_of_trace:
                self._calibration.trace_step = result
            else:
                self._calibration.steps.append(result)

    def _collect_prefills(self) -> None:
        for timer in self._prefill_timers:
            if result := timer.result():
                self._calibration.prefills.append(result)
            else:
                reason = timer.last_failure or "it got no reply in most passes"
                self._calibration.failed_cells.append(timer.key)
                self._skip_messages.append(f"a {timer.key.title.lower()} was not timed: {reason}")
