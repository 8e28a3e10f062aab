"""A prefill timer runs one prefill microbenchmark: new tokens after an optional cached prefix.

Each prompt is sent twice, and is cached the second time. The difference between the two TTFTs is
the time that the new tokens add, without the network, the tokenizer and the first step. That
difference also grows when the fixed cost falls, so a verdict judges the whole TTFT instead.
"""

import itertools
from collections.abc import Iterator

from treeplay.replay.calibration.client import (
    CalibrationClient,
    CalibrationReply,
    CalibrationRequest,
)
from treeplay.replay.calibration.repeats import MIN_REPEATS, median_of, rounded, spread_of
from treeplay.store.calibration import PrefillMicrobenchmark, Repeats
from treeplay.store.codes import MicrobenchmarkId
from treeplay.store.record import NS_PER_MS

# A GPU computes while the next kernels are launched, so a short prefill hides in the fixed cost.
# Tok/s is given only if the first TTFT is over this many times the second.
_MIN_TTFT_RATIO = 3
_MAX_TRIES_PER_PASS = 5
# The second request counts as cached if it found this share of the new tokens. If the server does
# not report cached tokens, it must take under this share of the first TTFT.
_CACHED_SHARE = 0.5


def ttft_ms(reply: CalibrationReply) -> float | None:
    """Return the TTFT of a one-token reply, or None if it failed or timed out."""
    if reply.last_ns is None or reply.failure or reply.is_cut_off:
        return None
    return (reply.last_ns - reply.sent_ns) / NS_PER_MS


class PrefillTimer:
    def __init__(
        self,
        client: CalibrationClient,
        ranks: int,
        cached_tokens: int,
        new_tokens: int,
        unique_ids: Iterator[int],
    ) -> None:
        self.key = MicrobenchmarkId.of_prefill(cached_tokens, new_tokens)
        self.last_failure: str | None = None
        self._client = client
        self._cached_tokens = cached_tokens
        self._new_tokens = new_tokens
        self._unique_ids = unique_ids
        # A cached prefix is on one rank only. Cold prompts go to each rank in turn.
        self._slots = itertools.cycle(range(1 if cached_tokens else ranks))
        self._first_ttfts_ms: Repeats = []
        self._resent_ttfts_ms: Repeats = []
        self._resent_hit_rates: Repeats = []
        self._first_cached_tokens: Repeats = []

    async def time_once(self, target_s: float, timeout_s: float) -> None:
        """Add one repeat. A quick prefill is tried until `target_s` is spent, for a median."""
        if self._cached_tokens:  # Other microbenchmarks may have evicted the prefix.
            prefix = CalibrationRequest(0, self._cached_tokens, is_sticky=True)
            await self._client.send_batch([prefix], timeout_s)
        first_ttfts_ms: list[float] = []
        resent_ttfts_ms: list[float] = []
        while len(first_ttfts_ms) < _MAX_TRIES_PER_PASS and sum(first_ttfts_ms) < 1000 * target_s:
            request = self._fresh_request()
            [first] = await self._client.send_batch([request], timeout_s)
            [resent] = await self._client.send_batch([request], timeout_s)
            first_ms, resent_ms = ttft_ms(first), ttft_ms(resent)
            if first_ms is None or resent_ms is None:
                self.last_failure = first.failure or resent.failure or self.last_failure
                break
            first_ttfts_ms.append(first_ms)
            resent_ttfts_ms.append(resent_ms)
            if first.cached_tokens is not None:
                self._first_cached_tokens.append(first.cached_tokens)
            if resent.cached_tokens is not None and resent.prompt_tokens:
                self._resent_hit_rates.append(resent.cached_tokens / resent.prompt_tokens)
        self._first_ttfts_ms.append(median_of([*first_ttfts_ms]))
        self._resent_ttfts_ms.append(median_of([*resent_ttfts_ms]))

    def result(self) -> PrefillMicrobenchmark | None:
        """Summarize the repeats, or return None if too few of them could be timed."""
        first_ms, resent_ms = median_of(self._first_ttfts_ms), median_of(self._resent_ttfts_ms)
        timed_repeats = [value for value in self._first_ttfts_ms if value]
        if not first_ms or not resent_ms or len(timed_repeats) < MIN_REPEATS:
            return None
        prefill_ms = tok_s = None
        if first_ms > resent_ms and self._was_cache_used(first_ms, resent_ms):
            prefill_ms = round(first_ms - resent_ms, 4)
        if prefill_ms and first_ms > _MIN_TTFT_RATIO * resent_ms:
            tok_s = round(1000 * self._new_tokens / prefill_ms, 1)
        return PrefillMicrobenchmark(
            cached=self._cached_tokens,
            new=self._new_tokens,
            ttft_ms=first_ms,
            resent_ms=resent_ms,
            hit=median_of(self._resent_hit_rates),
            prefill_ms=prefill_ms,
            tok_s=tok_s,
            spread=spread_of(self._first_ttfts_ms),
            ttft_repeats_ms=rounded(self._first_ttfts_ms),
            resent_repeats_ms=rounded(self._resent_ttfts_ms),
        )

    def _was_cache_used(self, first_ms: float, resent_ms: float) -> bool:
        """Return whether the first request found its prefix, and the second its whole prompt."""
        tolerance_tokens = _CACHED_SHARE * self._new_tokens
        found_tokens = median_of(self._first_cached_tokens)
        if found_tokens is not None and found_tokens < self._cached_tokens - tolerance_tokens:
            return False
        hit_rate = median_of(self._resent_hit_rates)
        if hit_rate is None:
            return resent_ms < _CACHED_SHARE * first_ms
        prompt_tokens = self._cached_tokens + self._new_tokens
        return hit_rate * prompt_tokens > self._cached_tokens + tolerance_tokens

    def _fresh_request(self) -> CalibrationRequest:
        slot = next(self._slots)
        unique_id = next(self._unique_ids)
        if self._cached_tokens:
            tail = unique_id, self._new_tokens
            return CalibrationRequest(slot, self._cached_tokens, tail=tail, is_sticky=True)
        return CalibrationRequest(slot, self._new_tokens, marker_id=unique_id, is_sticky=True)
