"""A run's output tokens, by the second in which they were made."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from treeplay.replay.send.arrivals import next_edge_ns
from treeplay.store.record import NS_PER_S, Record
from treeplay.store.state import Window

_FEWEST_CHARS_A_TOKEN, _USUAL_CHARS_A_TOKEN, _MOST_CHARS_A_TOKEN = 2.5, 4, 10
_LEAST_TEXTLESS_SHARE = 0.05  # of a reply's time


class OutputCount:
    def __init__(self, start_ns: int, end_ns: int, last_ns: int, was_killed: bool) -> None:
        self._start_ns, self._end_ns, self._was_killed = start_ns, end_ns, was_killed
        # Second k of the window is (k, k + 1]; warm-up has negative seconds.
        self.first_second = -(start_ns // NS_PER_S) - 1
        self.by_second = np.zeros(self._second_of(last_ns) - self.first_second + 1)
        self.tokens = 0.0  # this and the next three are of the window
        self.estimated = 0.0
        self.estimated_of_ended = 0.0  # replies that ended well, and had no usage
        self.beyond_text = 0.0  # that a count by the chunks of text would miss
        self.all_estimated_reach_limit = True
        self._uncounted: list[Record] = []

    def add(self, records: list[Record]) -> None:
        plain: list[Record] = []
        textless: list[Record] = []
        for record in records:
            if record.output_tokens is None:
                self._uncounted.append(record)
            else:
                (textless if _has_textless_tokens(record) else plain).append(record)
        self._add(plain, [record.output_tokens or 0 for record in plain])
        if textless:
            tokens = [record.output_tokens or 0 for record in textless]
            of_answers = [n - r.tokens_apart for n, r in zip(tokens, textless, strict=True)]
            evened = [replace(record, arrivals=self._even(record)) for record in textless]
            self.beyond_text += self._add(evened, tokens) - self._spread(textless, of_answers)[1]

    def estimate_rest(self, tokens: float, chunks: float, chars: float) -> None:
        """Where the server gave no count, go by these sums over the replies for which it did."""

        def estimate(record: Record) -> float:
            asked, is_whole = record.asked_output_tokens, record.finish_reason == "length"
            if is_whole and record.text_chars >= _FEWEST_CHARS_A_TOKEN * asked:
                return asked
            if chars and tokens > chunks * 1.01:
                return min(record.text_chars * tokens / chars, asked)
            if not chars and record.text_chars > _MOST_CHARS_A_TOKEN * record.chunks:
                return min(record.text_chars / _USUAL_CHARS_A_TOKEN, asked)
            return record.chunks

        ended = [record for record in self._uncounted if record.outcome == "ok"]
        cut_off = [record for record in self._uncounted if record.outcome != "ok"]
        self.all_estimated_reach_limit = all(record.finish_reason == "length" for record in ended)
        self.estimated_of_ended = self._add(ended, list(map(estimate, ended)))
        self.estimated = self.estimated_of_ended + self._add(cut_off, list(map(estimate, cut_off)))
        self._uncounted = []

    def _second_of(self, at_ns: Any) -> Any:
        return (at_ns - self._start_ns - 1) // NS_PER_S

    def _even(self, record: Record) -> list[tuple[int, int]]:
        """Arrivals at one pace, from the first output to the last."""
        at_ns = record.first_output_ns or record.sent_ns
        last_ns, arrivals = record.last_output_ns or record.ended_ns, []
        window = Window(self._start_ns, self._end_ns)
        while at_ns < last_ns:
            edge_ns = min(next_edge_ns(window, at_ns + 1), last_ns)
            arrivals.append((edge_ns, edge_ns - at_ns))
            at_ns = edge_ns
        return arrivals

    def _add(self, records: list[Record], tokens: Sequence[float]) -> float:
        """Gives those of the tokens that are inside the window."""
        by_second, inside = self._spread(records, tokens)
        self.by_second += by_second
        self.tokens = round(self.tokens + inside, 6)
        return inside

    def _spread(self, records: list[Record], tokens: Sequence[float]) -> tuple[NDArray[Any], float]:
        """Share each request's tokens among its arrivals: by second, and inside the window."""
        lists = [r.arrivals or [(r.ended_ns, 1)] for r in records]
        sizes = np.fromiter(map(len, lists), np.int64, len(lists))
        flat = np.fromiter(chain.from_iterable(chain.from_iterable(lists)), np.int64)
        at_ns, weights = flat[::2], np.maximum(flat[1::2], 1e-9)
        owner = np.repeat(np.arange(len(records)), sizes)
        shares = weights * (np.asarray(tokens) / np.bincount(owner, weights, len(records)))[owner]
        bins = len(self.by_second)
        places = np.clip(self._second_of(at_ns) - self.first_second, 0, bins - 1)
        part: NDArray[Any] = at_ns <= self._end_ns
        if self._was_killed:  # its arrivals were not cut at an end that nobody foresaw
            began_ns = np.array([r.first_token_ns or r.ended_ns for r in records], np.int64)[owner]
            from_ns = np.maximum(self._start_ns + self._second_of(at_ns) * NS_PER_S, began_ns - 1)
            part = np.clip((self._end_ns - from_ns) / np.maximum(at_ns - from_ns, 1), 0, 1)
        inside = float((shares * part)[at_ns > self._start_ns].sum())
        return np.bincount(places, shares, bins), inside


def _has_textless_tokens(record: Record) -> bool:
    """So many that its chunks of text do not show when its tokens were made."""
    if (last_ns := record.last_output_ns) is None:
        return False
    if record.text_chars < (record.output_tokens or 0) or record.tokens_apart:
        return True
    first_ns = record.first_output_ns or record.sent_ns
    text_ns = (record.last_token_ns or 0) - (record.first_token_ns or 0)
    return text_ns < (1 - _LEAST_TEXTLESS_SHARE) * (last_ns - first_ns)
