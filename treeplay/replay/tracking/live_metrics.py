"""This module estimates the metrics of the last ten seconds for display. They are never saved."""

from collections import Counter, deque
from dataclasses import dataclass
from statistics import median

from treeplay.replay.schedule.clock import Clock
from treeplay.store.record import NS_PER_MS, NS_PER_S, Record

_RECENT_NS = 10 * NS_PER_S
_RECENT_RECORDS = 2000


@dataclass(frozen=True)
class RecentMetrics:
    output_tok_s: float | None
    ttft_ms: float | None
    prefix_hit: float | None
    accept_length: float | None


class LiveMetrics:
    def __init__(self, clock: Clock, trusts_cached_tokens: bool = True) -> None:
        self.outcomes: Counter[str] = Counter()  # reset when the window opens
        self.last_failure: Record | None = None
        self.primed_tokens = 0
        self._clock = clock
        self._trusts_cached_tokens = trusts_cached_tokens
        self._ok_records: deque[Record] = deque(maxlen=_RECENT_RECORDS)
        self._output_tokens = 0.0
        self._token_history: deque[tuple[int, float]] = deque([(0, 0.0)])  # (time, total by then)
        # The ratio of these two estimates the tokens in a chunk that carries no count.
        self._ok_tokens = 1
        self._ok_chunks = 1

    def on_window_opened(self) -> None:
        self.outcomes.clear()
        self._ok_records.clear()
        self._token_history = deque([(self._clock.now_ns(), self._output_tokens)])

    def on_output(self, record: Record, chunks: int, tokens_before: int | None) -> None:
        """Count the tokens of `chunks` new chunks, from the server's usage if that covers them."""
        if record.output_tokens is not None and (tokens_before or chunks == record.chunks):
            self._output_tokens += record.output_tokens - (tokens_before or 0)
        else:
            self._output_tokens += chunks * self._ok_tokens / self._ok_chunks

    def on_ended(self, record: Record) -> None:
        self.outcomes[record.outcome] += 1
        if record.phase == "primer":
            self.primed_tokens += record.asked_prompt_tokens
        if record.outcome == "ok":
            self._ok_records.append(record)
            self._ok_tokens += record.output_tokens or record.chunks
            self._ok_chunks += record.chunks
        elif record.outcome == "failed":
            self.last_failure = record

    def recent(self) -> RecentMetrics:
        now_ns, history = self._clock.now_ns(), self._token_history
        history.append((now_ns, self._output_tokens))
        while history[0][0] < now_ns - _RECENT_NS:
            history.popleft()
        since_ns, tokens_before = history[0]
        seconds = (now_ns - since_ns) / NS_PER_S
        ended = [record for record in self._ok_records if record.ended_ns > now_ns - _RECENT_NS]
        ttfts_ns = [r.first_token_ns - r.sent_ns for r in ended if r.first_token_ns is not None]
        cached_tokens = [r.cached_tokens for r in ended if r.cached_tokens is not None]
        prompt_tokens = sum(record.prompt_tokens or 0 for record in ended)
        has_hit_rate = self._trusts_cached_tokens and cached_tokens and prompt_tokens
        verify_steps = sum(record.verify_steps or 0 for record in ended)
        accepted_tokens = sum((r.output_tokens or 1) - 1 for r in ended if r.verify_steps)
        return RecentMetrics(
            output_tok_s=(self._output_tokens - tokens_before) / seconds if seconds else None,
            ttft_ms=median(ttfts_ns) / NS_PER_MS if ttfts_ns else None,
            prefix_hit=sum(cached_tokens) / prompt_tokens if has_hit_rate else None,
            accept_length=accepted_tokens / verify_steps if verify_steps else None,
        )
