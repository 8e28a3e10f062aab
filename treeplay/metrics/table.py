"""A run's records as columns, read in one pass. Unknown values are NaN."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from treeplay.store.folder import RunFolder
from treeplay.store.record import NS_PER_MS, NS_PER_S, Record
from treeplay.store.result import FailureGroup
from treeplay.store.state import refresh_s

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

OK, FAILED, CANCELLED = range(3)
PRIMER, WARMUP, MEASURE = range(3)

_CODES = {
    "outcome": {"ok": OK, "failed": FAILED, "cancelled": CANCELLED},
    "phase": {"primer": PRIMER, "warmup": WARMUP, "measure": MEASURE},
}
_Time = Literal["due_ns", "lane_wait_ns", "sent_ns", "first_token_ns", "last_token_ns", "ended_ns"]
_Flag = Literal["real_text", "output_forced", "output_raised"]
_Index = Literal["play", "lane", "request", "agent"]
_Size = Literal["chunks", "text_chars", "asked_prompt_tokens", "asked_output_tokens"]
_Shared = Literal[
    "ideal_tokens", "ready_tokens", "own_tokens", "recorded_hit_blocks", "recorded_blocks"
]
_MaybeUnknown = Literal["prompt_tokens", "output_tokens", "cached_tokens", "verify_steps"]
ColumnName = Literal[_Time, _Flag, _Index, _Size, _Shared, _MaybeUnknown, "outcome", "phase"]
_TYPES: dict[str, Any] = (
    dict.fromkeys(get_args(Literal[_Time, _MaybeUnknown]), np.float64)
    | dict.fromkeys(get_args(_Flag), np.bool_)
    | dict.fromkeys(get_args(Literal[_Index, _Size, _Shared]), np.int32)
)
_FEWEST_CHARS_A_TOKEN, _USUAL_CHARS_A_TOKEN, _MOST_CHARS_A_TOKEN = 2.5, 4, 10


class Table:
    """`table["sent_ns"]` is a column. Rows are in the order of the file, and of all phases."""

    def __init__(self, folder: RunFolder) -> None:
        window, now_ns = folder.state.window, folder.state.now_ns
        self.start_ns = now_ns if window.start_ns is None else window.start_ns
        is_open = window.end_ns is None or now_ns < window.end_ns
        self._was_killed = folder.state.status == "running" and is_open
        # A killed run's last word from each stream is older than its last state.
        heard_ns = now_ns - round(refresh_s(folder.manifest.settings.conc) * NS_PER_S)
        end_ns = heard_ns if self._was_killed else window.end_ns or now_ns
        self.end_ns = max(end_ns, self.start_ns)
        self.seconds = (self.end_ns - self.start_ns) / NS_PER_S

        self.cached_by_tier: Counter[str] = Counter()  # of measured requests
        self.failures: dict[tuple[bool, str], FailureGroup] = {}  # by (is measured, cause)
        # Second k of the window is (k, k + 1]; warm-up has negative seconds.
        self.first_second = -(self.start_ns // NS_PER_S) - 1
        last_ns = max(self.end_ns, now_ns)
        self.tokens_by_second = np.zeros(self.second_of(last_ns) - self.first_second + 1)
        self.window_tokens = 0.0
        self.estimated_window_tokens = 0.0
        self._uncounted: list[Record] = []

        parts: dict[str, list[NDArray[Any]]] = {name: [] for name in (*_TYPES, *_CODES)}
        for batch in folder.records():
            for name, column in _columns_of(batch):
                parts[name].append(column)
            self._note(batch)
        self._columns = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
        self._estimate_uncounted()

        self.measured: Mask = self["phase"] == MEASURE
        self.ok: Mask = self.measured & (self["outcome"] == OK)
        self.failed: Mask = self.measured & (self["outcome"] == FAILED)
        self.cancelled: Mask = self.measured & (self["outcome"] == CANCELLED)

    def __getitem__(self, name: ColumnName) -> NDArray[Any]:
        return self._columns[name]

    def second_of(self, at_ns: Any) -> Any:
        return (at_ns - self.start_ns - 1) // NS_PER_S

    @property
    def still_waiting(self) -> Mask:
        mask: Mask = self.cancelled & np.isnan(self["first_token_ns"])
        return mask

    @property
    def answered(self) -> Mask:
        """The measured requests whose hit is known, if the server reports hits at all.

        A reply that says nothing of its cache is a miss. Cancelled ones count if any of them told.
        """
        cancelled_tell = not np.isnan(self["cached_tokens"][self.cancelled]).all()
        told = self.ok | (self.cancelled & cancelled_tell)
        rows: Mask = told & ~np.isnan(self["prompt_tokens"])
        return rows

    def ttft_ms(self) -> Floats:
        """With the wait so far of those still waiting, so that overload cannot improve the tail."""
        first_ns = np.where(self.still_waiting, self["ended_ns"], self["first_token_ns"])
        return self._where(self.ok | self.cancelled, (first_ns - self["sent_ns"]) / NS_PER_MS)

    def tpot_ms(self) -> Floats:
        span_ms = (self["last_token_ns"] - self["first_token_ns"]) / NS_PER_MS
        tokens = self["output_tokens"]
        is_timed = (self.ok | self.cancelled) & (tokens > 1) & (span_ms > 0)
        return self._where(is_timed, span_ms / np.maximum(tokens - 1, 1))

    def e2e_ms(self) -> Floats:
        return self._where(self.ok, (self["last_token_ns"] - self["sent_ns"]) / NS_PER_MS)

    def delay_ms(self) -> Floats:
        """From when a request was due until it was sent."""
        late_ns = np.maximum(self["sent_ns"] - self["due_ns"], 0)
        return self._where(self.measured, late_ns / NS_PER_MS)

    @staticmethod
    def _where(mask: Mask, values: Floats) -> Floats:
        return np.where(mask, values, np.nan)

    def _note(self, batch: list[Record]) -> None:
        counted = []
        for record in batch:
            if record.outcome == "failed":
                self._note_failure(record)
                continue
            if record.cached_by_tier and record.phase == "measure":
                for tier, tokens in record.cached_by_tier.items():
                    self.cached_by_tier[tier] += tokens
            if record.output_tokens is None:
                self._uncounted.append(record)
            else:
                counted.append(record)
        self._spread(counted, [record.output_tokens or 0 for record in counted])

    def _note_failure(self, record: Record) -> None:
        cause, at_s = record.cause or "unknown", (record.ended_ns - self.start_ns) / NS_PER_S
        first = FailureGroup(cause, 0, at_s, record.message or "")
        self.failures.setdefault((record.phase == "measure", cause), first).count += 1

    def _spread(self, records: list[Record], tokens: list[int] | list[float]) -> float:
        """Share each request's tokens among its arrivals. Returns those inside the window."""
        lists = [r.arrivals or [(r.ended_ns, 1)] for r in records]
        sizes = np.fromiter(map(len, lists), np.int64, len(lists))
        flat = np.fromiter(chain.from_iterable(chain.from_iterable(lists)), np.int64)
        at_ns, weights = flat[::2], np.maximum(flat[1::2], 1e-9)
        owner = np.repeat(np.arange(len(records)), sizes)
        shares = weights * (np.asarray(tokens) / np.bincount(owner, weights, len(records)))[owner]
        bins = len(self.tokens_by_second)
        places = np.clip(self.second_of(at_ns) - self.first_second, 0, bins - 1)
        self.tokens_by_second += np.bincount(places, shares, bins)
        part: NDArray[Any] = at_ns <= self.end_ns
        if self._was_killed:  # its arrivals were not cut at an end that nobody foresaw
            began_ns = np.array([r.first_token_ns or r.ended_ns for r in records], np.int64)[owner]
            from_ns = np.maximum(self.start_ns + self.second_of(at_ns) * NS_PER_S, began_ns - 1)
            part = np.clip((self.end_ns - from_ns) / np.maximum(at_ns - from_ns, 1), 0, 1)
        inside = float((shares * part)[at_ns > self.start_ns].sum())
        self.window_tokens = round(self.window_tokens + inside, 6)
        return inside

    def _estimate_uncounted(self) -> None:
        """Where the server gave no count, go by the replies for which it did."""
        known = (self["output_tokens"] > 1) & (self["chunks"] > 0)
        tokens, chunks, chars = (
            float(self[name][known].sum()) for name in ("output_tokens", "chunks", "text_chars")
        )

        def estimate(record: Record) -> float:
            asked, is_whole = record.asked_output_tokens, record.finish_reason == "length"
            if is_whole and record.text_chars >= _FEWEST_CHARS_A_TOKEN * asked:
                return asked
            if chars and tokens > chunks * 1.01:
                return min(record.text_chars * tokens / chars, asked)
            if not chars and record.text_chars > _MOST_CHARS_A_TOKEN * record.chunks:
                return min(record.text_chars / _USUAL_CHARS_A_TOKEN, asked)
            return record.chunks

        estimates = [estimate(record) for record in self._uncounted]
        self.estimated_window_tokens = self._spread(self._uncounted, estimates)
        self._uncounted = []


def _columns_of(batch: list[Record]) -> Iterator[tuple[str, NDArray[Any]]]:
    for name, kind in _TYPES.items():
        yield name, np.fromiter(map(attrgetter(name), batch), kind, len(batch))
    for name, codes in _CODES.items():
        words = map(attrgetter(name), batch)
        yield name, np.fromiter(map(codes.__getitem__, words), np.int8, len(batch))
