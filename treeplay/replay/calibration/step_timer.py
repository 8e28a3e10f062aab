"""A step timer runs one decode microbenchmark, at a fixed batch size and context length.

It first caches the prompts, and finds an output length that keeps the batch full for long enough.
Each repeat is then one fixed-batch round. If the server times its own steps, its counters show
whether the HTTP front end fell behind, whether the DP ranks got unequal shares, and whether other
traffic joined the batch.
"""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from treeplay.replay.calibration.client import (
    CalibrationClient,
    CalibrationReply,
    CalibrationRequest,
)
from treeplay.replay.calibration.repeats import MIN_REPEATS, median_of, rounded, spread_of
from treeplay.replay.calibration.round_timing import RoundTiming, peak_concurrency, time_round
from treeplay.replay.calibration.sizes import SizeLimits
from treeplay.store.calibration import StepMicrobenchmark
from treeplay.store.codes import MicrobenchmarkId
from treeplay.store.record import NS_PER_MS
from treeplay.store.sample import Sample
from treeplay.values import count_of

_MIN_OUTPUT_TOKENS = 64
_MAX_OUTPUT_TOKENS = 2048
_OUTPUT_MULTIPLE = 32
_OUTPUT_LENGTH_TRIES = 3
# Streams may begin this far apart, so shorter replies can fail to overlap without any batch limit.
_MAX_START_SKEW_NS = 250 * NS_PER_MS
_LEAD_MARGIN = 1.25
# Only this many streams are timed, as a count in every chunk costs SGLang's front end a tenth more.
_TIMED_STREAMS = 16
# The front end is the limit if the client sees steps this many times as long as the server does.
_FRONT_END_LAG_RATIO = 1.25
# A batch that the server counts as this many times the expected size is a confounder.
_EXCESS_BATCH_RATIO = 1.25
_BUSY_CLIENT_CPU = 0.8  # a share of one core

Confounder = Literal["busy client", "uneven ranks", "other traffic"]


class TimingFailed(Exception):
    """A microbenchmark cannot be timed. `batch_limit` is set if the server ran a smaller batch."""

    def __init__(self, reason: str, batch_limit: int | None = None) -> None:
        super().__init__(reason)
        self.batch_limit = batch_limit


class StepTimer:
    def __init__(
        self,
        client: CalibrationClient,
        limits: SizeLimits,
        requests: Sequence[CalibrationRequest],
        speculative: bool | None,
    ) -> None:
        contexts = [request.context for request in requests]
        self.batch = len(requests)
        self.context = round(statistics.mean(contexts))
        self.key = MicrobenchmarkId.of_step(
            self.batch, self.context, bool(requests[0].trace_prompt)
        )
        self.last_failure: str | None = None
        self._requests = requests
        self._client = client
        self._speculative = speculative
        self._timed_streams = max(_TIMED_STREAMS, limits.ranks)
        free_tokens = limits.context_tokens - max(contexts)
        self._max_output_tokens = max(min(_MAX_OUTPUT_TOKENS, free_tokens // 2), 1)
        self._output_tokens = min(_MIN_OUTPUT_TOKENS, self._max_output_tokens)
        self._rounds: list[RoundTiming | None] = []
        self._server_steps_ms: list[float] = []
        self._confounded_rounds: Counter[Confounder] = Counter()

    async def prepare(self, full_batch_s: float, timeout_s: float) -> None:
        """Choose an output length that keeps the batch full for `full_batch_s`.

        Raise TimingFailed if there is none.
        """
        # With their prompts cached, the requests of later rounds begin to decode almost together.
        await self._send_round(1, timeout_s)
        previous_peak = 0
        for tries_left in reversed(range(_OUTPUT_LENGTH_TRIES)):
            replies = await self._send_round(self._output_tokens, timeout_s)
            if failure := _first_failure(replies):
                self.last_failure = failure
                raise TimingFailed(failure)
            if timing := time_round(replies, self._timed_streams, self._speculative):
                needed = _LEAD_MARGIN * timing.lead_tokens + 1000 * full_batch_s / timing.token_ms
                tokens = math.ceil(needed / _OUTPUT_MULTIPLE) * _OUTPUT_MULTIPLE
                self._set_output_tokens(max(tokens, _MIN_OUTPUT_TOKENS))
                return
            peak = peak_concurrency(replies)
            is_cut_off = any(reply.is_cut_off for reply in replies)
            is_long = any(_streaming_ns(reply) > _MAX_START_SKEW_NS for reply in replies)
            is_peak_confirmed = peak == previous_peak and (is_long or not tries_left)
            if 0 < peak < self.batch and (is_peak_confirmed or is_cut_off):
                raise TimingFailed(f"the server ran only {count_of(peak, 'request')} at once", peak)
            if is_cut_off:
                raise TimingFailed(f"a round took more than {timeout_s:g} s")
            if any(0 < (reply.output_tokens or 0) < self._output_tokens / 2 for reply in replies):
                raise TimingFailed("replies end early, as the server does not honour ignore_eos")
            if not all(reply.output_tokens for reply in replies):
                raise TimingFailed("the replies have no token counts")
            previous_peak = peak
            self._set_output_tokens(4 * self._output_tokens)
        raise TimingFailed("the streams did not overlap in time; is a proxy buffering them?")

    async def time_once(self, timeout_s: float) -> None:
        client = self._client
        counters_before = await client.counters()
        began_ns = client.now_ns()
        cpu_before_ns = client.cpu_ns()
        replies = await self._send_round(self._output_tokens, timeout_s)
        cpu_ns = client.cpu_ns() - cpu_before_ns
        if cpu_ns > _BUSY_CLIENT_CPU * (client.now_ns() - began_ns):
            self._confounded_rounds["busy client"] += 1
        self.last_failure = _first_failure(replies) or self.last_failure
        timing = None
        if not any(reply.failure or reply.is_cut_off for reply in replies):
            timing = time_round(replies, self._timed_streams, self._speculative)
            if not timing:
                self._set_output_tokens(2 * self._output_tokens)
        self._rounds.append(timing)
        if counters_before and (counters_after := await client.counters()):
            self._note_counters(counters_before, counters_after)

    def result(self) -> StepMicrobenchmark | None:
        """Summarize the rounds, or return None if too few of them could be timed."""
        timings = [timing for timing in self._rounds if timing]
        if len(timings) < MIN_REPEATS:
            return None
        source = statistics.mode(timing.steps_from for timing in timings)
        token_repeats_ms = [timing.token_ms if timing else None for timing in self._rounds]
        step_repeats_ms = [
            timing.step_ms if timing and timing.steps_from == source else None
            for timing in self._rounds
        ]
        token_ms = median_of(token_repeats_ms) or 0.0
        step_ms = median_of(step_repeats_ms)
        server_step_ms = median_of([*self._server_steps_ms])
        return StepMicrobenchmark(
            batch=self.batch,
            context=self.context,
            is_of_trace=self.key.is_of_trace,
            output_tokens=self._output_tokens,
            step_ms=step_ms,
            token_ms=token_ms,
            accept_length=round(step_ms / token_ms, 4) if step_ms else step_ms,
            steps_from=source,
            spread=spread_of(step_repeats_ms if step_ms else token_repeats_ms),
            server_step_ms=server_step_ms,
            limited_by=self._limited_by(step_ms, server_step_ms),
            token_repeats_ms=rounded(token_repeats_ms),
            step_repeats_ms=rounded(step_repeats_ms),
        )

    def most_rounds_had(self, confounder: Confounder) -> bool:
        return 2 * self._confounded_rounds[confounder] > len(self._rounds)

    def _set_output_tokens(self, tokens: int) -> None:
        self._output_tokens = min(tokens, self._max_output_tokens)

    def _limited_by(
        self, step_ms: float | None, server_step_ms: float | None
    ) -> Literal["front end", "client"] | None:
        if self.most_rounds_had("busy client"):
            return "client"
        if step_ms and server_step_ms and step_ms > _FRONT_END_LAG_RATIO * server_step_ms:
            return "front end"
        return None

    async def _send_round(self, output_tokens: int, timeout_s: float) -> list[CalibrationReply]:
        requests = [
            replace(
                request,
                output_tokens=output_tokens,
                wants_running_usage=request.slot < self._timed_streams,
            )
            for request in self._requests
        ]
        return await self._client.send_batch(requests, timeout_s)

    def _note_counters(self, before: Sample, after: Sample) -> None:
        """Record the server's own step time for a round, and any confounder that it shows."""
        # Each rank reports its steps, the sum of their batch sizes, and the sum of batch x time.
        steps = _increase_by_rank("timed_steps", before, after)
        batch_sums = _increase_by_rank("timed_batch", before, after)
        if sum(batch_sums) <= 0 or min(batch_sums + steps) < 0:
            return
        weighted_s = sum(_increase_by_rank("timed_batch_by_s", before, after))
        self._server_steps_ms.append(1000 * weighted_s / sum(batch_sums))
        fills_every_rank = self.batch >= len(batch_sums)
        if fills_every_rank and max(batch_sums) > _EXCESS_BATCH_RATIO * statistics.mean(batch_sums):
            self._confounded_rounds["uneven ranks"] += 1
        if sum(batch_sums) > _EXCESS_BATCH_RATIO * self.batch * max(steps):
            self._confounded_rounds["other traffic"] += 1


def _first_failure(replies: Sequence[CalibrationReply]) -> str | None:
    return next((reply.failure for reply in replies if reply.failure), None)


def _streaming_ns(reply: CalibrationReply) -> int:
    return (reply.last_ns or 0) - (reply.first_ns or 0)


def _increase_by_rank(counter: str, before: Sample, after: Sample) -> list[float]:
    """Return how much a counter rose on each decoding rank that both scrapes contain."""
    increases = []
    for source, reading in after.sources.items():
        if reading.role == "prefill" or source not in before.sources:
            continue
        for name, rank in reading.ranks.items():
            earlier = before.sources[source].ranks.get(name)
            if earlier:
                increases.append((getattr(rank, counter) or 0) - (getattr(earlier, counter) or 0))
    return increases
