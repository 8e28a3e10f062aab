"""This module loads a run's records as NumPy columns in one pass. Unknown values are NaN.

Only requests sent inside the window are measured, but all that were in flight during it are checked
for stalls and against the SLO. A failed request counts in no latency or throughput.
"""

from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from treeplay.metrics.output_count import OutputCount
from treeplay.servers.dialects import dialect_of
from treeplay.store.folder import RunFolder
from treeplay.store.record import NS_PER_MS, NS_PER_S, Record, request_id_prefix
from treeplay.store.result import FailureGroup
from treeplay.store.state import save_interval_s
from treeplay.wire.reply import TIMEOUT

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

OK, FAILED, CANCELLED = range(3)
PRIMER, WARMUP, MEASURE = range(3)

_CODES = {
    "outcome": {"ok": OK, "failed": FAILED, "cancelled": CANCELLED},
    "phase": {"primer": PRIMER, "warmup": WARMUP, "measure": MEASURE},
}
_Time = Literal["due_ns", "lane_wait_ns", "sent_ns", "first_token_ns", "last_token_ns", "ended_ns"]
_OutputTime = Literal["first_output_ns", "last_output_ns", "timed_from_ns"]
_Flag = Literal["real_text", "output_forced", "output_raised"]
_Index = Literal["play", "lane", "request", "agent", "url"]
_Size = Literal["chunks", "text_chars", "asked_prompt_tokens", "asked_output_tokens"]
_Discrepancy = Literal["tokens_apart", "unexplained_tokens", "surplus_tokens"]
_Prefix = Literal[
    "ideal_tokens", "ready_tokens", "own_tokens", "recorded_hit_blocks", "recorded_blocks"
]
_MaybeUnknown = Literal[
    "prompt_tokens", "output_tokens", "cached_tokens", "verify_steps", "timed_tokens"
]
_Derived = Literal["outcome", "phase", "timed_out", "ended_itself"]
ColumnName = Literal[
    _Time, _OutputTime, _Flag, _Index, _Size, _Discrepancy, _Prefix, _MaybeUnknown, _Derived
]
_TYPES: dict[str, Any] = (
    dict.fromkeys(get_args(Literal[_Time, _OutputTime, _MaybeUnknown]), np.float64)
    | dict.fromkeys(get_args(_Flag), np.bool_)
    | dict.fromkeys(get_args(Literal[_Index, _Size, _Discrepancy, _Prefix]), np.int32)
)
# A reply of at least 16 tokens was buffered if, after a wait of over 0.1 s, it arrived within 1% of
# that wait and within 5 ms, or 0.25 ms per chunk if that is longer.
_BURST_TOKENS = 16
_BURST_SHARE = 0.01
_BURST_MS = 5
_BURST_CHUNK_MS = 0.25
_MIN_COLD_PROMPT_TOKENS = 32
_TRANSFERRED_SHARE = 0.75


class Table:
    """A table has a row for each request of any phase, in the order of `requests.jsonl`.

    `table["sent_ns"]` is a column, named as in `Record`. So `first_token_ns` and `last_token_ns`
    time the text, and `first_output_ns` and `last_output_ns` time the tokens.

    The latency methods return a column too, with NaN for a request that does not count. They cover
    the measured requests, unless `among` selects others.
    """

    def __init__(self, folder: RunFolder) -> None:
        window = folder.state.window
        now_ns = folder.state.now_ns
        self.start_ns = now_ns if window.start_ns is None else window.start_ns
        is_open = window.end_ns is None or now_ns < window.end_ns
        was_killed = folder.state.status == "running" and is_open
        # A killed run's streams were last reported up to one interval before its last saved state.
        reported_ns = now_ns - round(save_interval_s(folder.manifest.settings.conc) * NS_PER_S)
        end_ns = reported_ns if was_killed else window.end_ns or now_ns
        self.end_ns = max(end_ns, self.start_ns)
        self.seconds = (self.end_ns - self.start_ns) / NS_PER_S

        self.cached_by_tier: Counter[str] = Counter()  # tokens, over the measured requests
        self.failures: dict[tuple[bool, str], FailureGroup] = {}  # by (is measured, cause)
        self.output = OutputCount(self.start_ns, self.end_ns, max(self.end_ns, now_ns), was_killed)
        # A comparison sets this if the other run is from a release that timed only text.
        self.is_timed_by_text = False
        self._is_salt_fresh = False

        batches: dict[str, list[NDArray[Any]]] = {name: [] for name in get_args(ColumnName)}
        for batch in folder.records():
            for name, column in _columns_of(batch):
                batches[name].append(column)
            self._add_batch(batch)
            if batch and not self._is_salt_fresh:
                self._is_salt_fresh = _is_run_id(folder.manifest.settings.cache_salt, batch[0])
        self._columns = {name: np.concatenate(batches.pop(name)) for name in list(batches)}
        known = (self["output_tokens"] > 1) & (self["chunks"] > 0)
        sizes = (self[name][known].sum() for name in ("output_tokens", "chunks", "text_chars"))
        self.output.estimate_uncounted(*map(float, sizes))

        self.measured: Mask = self["phase"] == MEASURE
        self.measured_ok: Mask = self.measured & (self["outcome"] == OK)
        self.measured_failed: Mask = self.measured & (self["outcome"] == FAILED)
        self.measured_cancelled: Mask = self.measured & (self["outcome"] == CANCELLED)
        self.in_window: Mask = self.measured | (self["ended_ns"] > self.start_ns)
        server = folder.manifest.server
        dialect_counts_transfers = dialect_of(server.kind).replies_count_transfers(server)
        self.replies_count_transfers = dialect_counts_transfers or self._are_cold_prompts_cached()
        if self.replies_count_transfers:
            self["cached_tokens"][:] = np.nan
            self.cached_by_tier.clear()

    def __getitem__(self, name: ColumnName) -> NDArray[Any]:
        return self._columns[name]

    @property
    def still_waiting(self) -> Mask:
        mask: Mask = self.measured_cancelled & np.isnan(self["first_token_ns"])
        return mask

    @property
    def counts_toward_hit_rate(self) -> Mask:
        """Return the measured requests that count toward the hit rate.

        A reply with no count of cached tokens is a miss. Cancelled requests count only if at least
        one of them has such a count.
        """
        eligible = self.measured_ok
        if not np.isnan(self["cached_tokens"][self.measured_cancelled]).all():
            eligible = self.measured_ok | self.measured_cancelled
        rows: Mask = eligible & ~np.isnan(self["prompt_tokens"])
        return rows

    @property
    def has_token_times(self) -> bool:
        """Return whether tokens were timed. Older releases timed only chunks of text."""
        return not np.isnan(self["last_output_ns"]).all()

    @property
    def buffered(self) -> Mask:
        """Return the replies that came in one burst after a wait, as through a buffering proxy."""
        waited_ns = self["first_token_ns"] - self["sent_ns"]
        last_ns = np.fmax(self["last_token_ns"], self["last_output_ns"])
        streamed_ns = last_ns - np.fmin(self["first_token_ns"], self["timed_from_ns"])
        max_burst_ns = np.fmax(self["chunks"] * _BURST_CHUNK_MS, _BURST_MS) * NS_PER_MS
        is_burst = streamed_ns < np.minimum(_BURST_SHARE * waited_ns, max_burst_ns)
        rows: Mask = self.long_enough_to_show_buffering & is_burst & (waited_ns > NS_PER_S / 10)
        return rows

    @property
    def long_enough_to_show_buffering(self) -> Mask:
        rows: Mask = self.measured_ok & (self["output_tokens"] >= _BURST_TOKENS)
        return rows

    @property
    def untimed(self) -> Mask:
        """Return the replies whose streams do not show when their tokens were generated."""
        needs_timing = ~np.isnan(self["last_output_ns"]) & (self["output_tokens"] > 1)
        rows: Mask = (
            self.measured_ok & needs_timing & (np.isnan(self["timed_tokens"]) | self.buffered)
        )
        return rows

    def ttft_ms(self, among: Mask | None = None) -> Floats:
        """Return the time to the first text.

        A request that is still waiting counts with its wait so far, so that overload cannot improve
        the tail.
        """
        is_waiting = (self["outcome"] == CANCELLED) & np.isnan(self["first_token_ns"])
        first_ns = np.where(is_waiting, self["ended_ns"], self["first_token_ns"])
        return self._where(self._not_failed(among), (first_ns - self["sent_ns"]) / NS_PER_MS)

    def first_output_ms(self) -> Floats:
        """Return the time to the first token, or all NaN if most replies do not show it."""
        is_waiting = self.still_waiting & np.isnan(self["last_output_ns"])
        first_ns = np.where(is_waiting, self["ended_ns"], self["first_output_ns"])
        times_ms = self._where(self._not_failed(), (first_ns - self["sent_ns"]) / NS_PER_MS)
        is_known = ~np.isnan(times_ms[self.measured_ok])
        if 2 * is_known.sum() < len(is_known):
            return np.full_like(times_ms, np.nan)
        return times_ms

    def tpot_ms(self, among: Mask | None = None) -> Floats:
        """Return TPOT, or all NaN if most replies are untimed, as the rest may be atypical."""
        by_text = self.text_tpot_ms(among)
        if self.is_timed_by_text:
            return by_text
        span_ms = (self["last_output_ns"] - self["timed_from_ns"]) / NS_PER_MS
        tokens = self["timed_tokens"]
        untimed = self.untimed
        is_timed = self._not_failed(among) & (tokens > 0) & (span_ms > 0) & ~untimed
        if untimed.sum() > (self.measured_ok & (self["output_tokens"] > 1)).sum() / 2:
            is_timed[:] = False
        by_tokens = self._where(is_timed, span_ms / np.maximum(tokens, 1))
        return np.where(np.isnan(self["last_output_ns"]), by_text, by_tokens)

    def text_tpot_ms(self, among: Mask | None = None) -> Floats:
        span_ms = (self["last_token_ns"] - self["first_token_ns"]) / NS_PER_MS
        tokens = self["output_tokens"] - self["tokens_apart"]
        is_timed = self._not_failed(among) & (tokens > 1) & (span_ms > 0)
        return self._where(is_timed, span_ms / np.maximum(tokens - 1, 1))

    def e2e_ms(self, among: Mask | None = None) -> Floats:
        if self.is_timed_by_text:
            return self.text_e2e_ms()
        last_ns = np.fmax(self["last_token_ns"], self["last_output_ns"])
        rows = self._not_failed(among) & (self["outcome"] == OK)
        return self._where(rows, (last_ns - self["sent_ns"]) / NS_PER_MS)

    def text_e2e_ms(self) -> Floats:
        return self._where(self.measured_ok, (self["last_token_ns"] - self["sent_ns"]) / NS_PER_MS)

    def delay_ms(self, among: Mask | None = None) -> Floats:
        """Return the time from when each request was due until it was sent."""
        late_ns = np.maximum(self["sent_ns"] - self["due_ns"], 0)
        return self._where(self.measured if among is None else among, late_ns / NS_PER_MS)

    def _not_failed(self, among: Mask | None = None) -> Mask:
        rows: Mask = (self.measured if among is None else among) & (self["outcome"] != FAILED)
        return rows

    def _are_cold_prompts_cached(self) -> bool:
        """Return whether the server reports most never-sent prompts as cached.

        No cache can hold a new prompt, so such a server is counting KV transfers from prefill.
        """
        if not self._is_salt_fresh:
            return False
        asked, cached = self["asked_prompt_tokens"], self["cached_tokens"]
        is_cold = (
            (self["ideal_tokens"] == 0) & (asked >= _MIN_COLD_PROMPT_TOKENS) & ~self["real_text"]
        )
        is_cold &= self["outcome"] == OK
        template = np.maximum(self["prompt_tokens"] - asked, 0)
        is_cached = (cached - template >= _TRANSFERRED_SHARE * asked)[is_cold]
        return bool(is_cached.sum() > len(is_cached) / 2)

    @staticmethod
    def _where(mask: Mask, values: Floats) -> Floats:
        return np.where(mask, values, np.nan)

    def _add_batch(self, batch: list[Record]) -> None:
        for record in batch:
            if record.outcome == "failed":
                self._add_failure(record)
            elif record.cached_by_tier and record.phase == "measure":
                for tier, tokens in record.cached_by_tier.items():
                    self.cached_by_tier[tier] += tokens
        self.output.add([record for record in batch if record.outcome != "failed"])

    def _add_failure(self, record: Record) -> None:
        cause = record.cause or "unknown"
        at_s = (record.ended_ns - self.start_ns) / NS_PER_S
        first = FailureGroup(cause, 0, at_s, record.message or "")
        self.failures.setdefault((record.phase == "measure", cause), first).count += 1


def _is_run_id(cache_salt: str | None, record: Record) -> bool:
    """Return whether the salt is the id of the record's run, as it is without --cache-salt."""
    return cache_salt is not None and record.request_id.startswith(request_id_prefix(cache_salt))


def _columns_of(batch: list[Record]) -> Iterator[tuple[str, NDArray[Any]]]:
    for name, kind in _TYPES.items():
        yield name, np.fromiter(map(attrgetter(name), batch), kind, len(batch))
    for name, codes in _CODES.items():
        values = map(attrgetter(name), batch)
        yield name, np.fromiter(map(codes.__getitem__, values), np.int8, len(batch))
    yield "timed_out", np.array([record.cause == TIMEOUT for record in batch], np.bool_)
    ended_itself = [record.finish_reason not in (None, "length") for record in batch]
    yield "ended_itself", np.array(ended_itself, np.bool_)
