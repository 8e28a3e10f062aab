"""This module counts a run's output tokens by the second in which they were generated.

A chunk may hold several tokens, so each request's count comes from the server's usage. It is
divided among the request's chunk buckets by their weights. If many of its tokens had no text, it is
spread evenly from the first output to the last instead.

A request with no usage, such as one cancelled behind a router, is estimated:

1. If it ended at its limit and has enough text, it has that many tokens.
2. If other replies had several tokens per chunk, it has their tokens per character.
3. If no reply had usage and its chunks are long, it has one token per four characters.
4. Otherwise it has one token per chunk.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from treeplay.replay.send.chunk_buckets import next_edge_ns
from treeplay.store.record import NS_PER_S, Record
from treeplay.store.state import Window

_MIN_CHARS_PER_TOKEN = 2.5
_USUAL_CHARS_PER_TOKEN = 4
_MAX_CHARS_PER_TOKEN = 10
_MAX_TEXTLESS_TIME_SHARE = 0.05  # of the time from a reply's first output to its last


class OutputCount:
    def __init__(self, start_ns: int, end_ns: int, last_ns: int, was_killed: bool) -> None:
        self._start_ns, self._end_ns = start_ns, end_ns
        self._was_killed = was_killed
        # Second k of the window is (k, k + 1]. Warm-up has negative seconds.
        self.first_second = -(start_ns // NS_PER_S) - 1
        self.by_second = np.zeros(self._second_of(last_ns) - self.first_second + 1)
        # The next four totals count only tokens inside the window.
        self.tokens = 0.0
        self.estimated = 0.0
        self.estimated_in_successes = 0.0
        self.tokens_missed_by_text_timing = (
            0.0  # tokens that a count by chunks of text alone would miss
        )
        self.all_estimated_reach_limit = True
        self._uncounted: list[Record] = []

    @property
    def by_window_second(self) -> NDArray[np.float64]:
        """Return `by_second` without the seconds before the window."""
        seconds_before_window = -self.first_second
        return self.by_second[seconds_before_window:]

    def add(self, records: list[Record]) -> None:
        """Count the records that have usage, and keep the others for `estimate_uncounted`."""
        ordinary: list[Record] = []
        textless: list[Record] = []
        for record in records:
            if record.output_tokens is None:
                self._uncounted.append(record)
            elif _has_textless_tokens(record):
                textless.append(record)
            else:
                ordinary.append(record)
        self._add(ordinary, [record.output_tokens or 0 for record in ordinary])
        if textless:
            evened = [replace(record, arrivals=self._even_buckets(record)) for record in textless]
            in_window = self._add(evened, [record.output_tokens or 0 for record in textless])
            completion_tokens = [(r.output_tokens or 0) - r.tokens_apart for r in textless]
            _, in_window_by_text = self._spread(textless, completion_tokens)
            self.tokens_missed_by_text_timing += in_window - in_window_by_text

    def estimate_uncounted(self, tokens: float, chunks: float, chars: float) -> None:
        """Estimate the records without usage, given these totals of the replies that had it."""

        def estimate(record: Record) -> float:
            asked = record.asked_output_tokens
            reached_limit = record.finish_reason == "length"
            if reached_limit and record.text_chars >= _MIN_CHARS_PER_TOKEN * asked:
                return asked
            if chars and tokens > chunks * 1.01:
                return min(record.text_chars * tokens / chars, asked)
            if not chars and record.text_chars > _MAX_CHARS_PER_TOKEN * record.chunks:
                return min(record.text_chars / _USUAL_CHARS_PER_TOKEN, asked)
            return record.chunks

        succeeded = [record for record in self._uncounted if record.outcome == "ok"]
        cancelled = [record for record in self._uncounted if record.outcome != "ok"]
        self.all_estimated_reach_limit = all(
            record.finish_reason == "length" for record in succeeded
        )
        self.estimated_in_successes = self._add(succeeded, list(map(estimate, succeeded)))
        estimated_in_cancelled = self._add(cancelled, list(map(estimate, cancelled)))
        self.estimated = self.estimated_in_successes + estimated_in_cancelled
        self._uncounted = []

    def _second_of(self, at_ns: Any) -> Any:
        return (at_ns - self._start_ns - 1) // NS_PER_S

    def _even_buckets(self, record: Record) -> list[tuple[int, int]]:
        """Return chunk buckets at a constant rate from the record's first output to its last."""
        at_ns = record.first_output_ns or record.sent_ns
        last_ns = record.last_output_ns or record.ended_ns
        buckets = []
        window = Window(self._start_ns, self._end_ns)
        while at_ns < last_ns:
            edge_ns = min(next_edge_ns(window, at_ns + 1), last_ns)
            buckets.append((edge_ns, edge_ns - at_ns))
            at_ns = edge_ns
        return buckets

    def _add(self, records: list[Record], tokens: Sequence[float]) -> float:
        """Add the records' tokens, and return how many of them are inside the window."""
        by_second, inside = self._spread(records, tokens)
        self.by_second += by_second
        self.tokens = round(self.tokens + inside, 6)
        return inside

    def _spread(self, records: list[Record], tokens: Sequence[float]) -> tuple[NDArray[Any], float]:
        """Divide tokens among chunk buckets. Return the totals by second and inside the window."""
        buckets = [r.arrivals or [(r.ended_ns, 1)] for r in records]
        sizes = np.fromiter(map(len, buckets), np.int64, len(buckets))
        flat = np.fromiter(chain.from_iterable(chain.from_iterable(buckets)), np.int64)
        at_ns = flat[::2]
        weights = np.maximum(flat[1::2], 1e-9)
        record_index = np.repeat(np.arange(len(records)), sizes)
        tokens_per_weight = np.asarray(tokens) / np.bincount(record_index, weights, len(records))
        arrival_tokens = weights * tokens_per_weight[record_index]
        bins = len(self.by_second)
        bin_index = np.clip(self._second_of(at_ns) - self.first_second, 0, bins - 1)
        share_before_end: NDArray[Any] = at_ns <= self._end_ns
        if self._was_killed:
            # Arrivals were not split at a killed run's unforeseen end, so prorate those across it.
            first_ns = np.array([r.first_token_ns or r.ended_ns for r in records], np.int64)
            began_ns = first_ns[record_index]
            from_ns = np.maximum(self._start_ns + self._second_of(at_ns) * NS_PER_S, began_ns - 1)
            span_ns = np.maximum(at_ns - from_ns, 1)
            share_before_end = np.clip((self._end_ns - from_ns) / span_ns, 0, 1)
        inside = float((arrival_tokens * share_before_end)[at_ns > self._start_ns].sum())
        return np.bincount(bin_index, arrival_tokens, bins), inside


def _has_textless_tokens(record: Record) -> bool:
    """Return whether so many tokens had no text that the chunks misrepresent their timing."""
    if (last_ns := record.last_output_ns) is None:
        return False
    if record.text_chars < (record.output_tokens or 0) or record.tokens_apart:
        return True
    first_ns = record.first_output_ns or record.sent_ns
    text_ns = (record.last_token_ns or 0) - (record.first_token_ns or 0)
    return text_ns < (1 - _MAX_TEXTLESS_TIME_SHARE) * (last_ns - first_ns)
