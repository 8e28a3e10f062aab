"""Rough figures over the last seconds of a run. They are shown, and never saved."""

from collections import Counter, deque
from dataclasses import dataclass
from statistics import median

from treeplay.replay.schedule.clock import Clock
from treeplay.store.record import NS_PER_MS, NS_PER_S, Record

_RECENT_NS = 10 * NS_PER_S
_RECENT_RECORDS = 2000


@dataclass(frozen=True)
class Recent:
    output_tok_s: float | None
    ttft_ms: float | None
    prefix_hit: float | None
    accept_length: float | None


class LiveFigures:
    def __init__(self, clock: Clock, believes_cached: bool = True) -> None:
        self.outcomes: Counter[str] = Counter()  # of warm-up, and then of the window
        self.last_failure: Record | None = None
        self.primed_tokens = 0
        self._clock, self._believes_cached = clock, believes_cached
        self._ended: deque[Record] = deque(maxlen=_RECENT_RECORDS)
        self._tokens = 0.0
        self._tokens_then: deque[tuple[int, float]] = deque([(0, 0.0)])
        self._ok_tokens = self._ok_chunks = 1

    def note_window_opened(self) -> None:
        self.outcomes.clear()
        self._ended.clear()
        self._tokens_then = deque([(self._clock.now_ns(), self._tokens)])

    def note_output(self, record: Record, chunks: int, counted_before: int | None) -> None:
        if record.output_tokens is not None and (counted_before or chunks == record.chunks):
            self._tokens += record.output_tokens - (counted_before or 0)
        else:
            self._tokens += chunks * self._ok_tokens / self._ok_chunks

    def note_ended(self, record: Record) -> None:
        self.outcomes[record.outcome] += 1
        if record.phase == "primer":
            self.primed_tokens += record.asked_prompt_tokens
        if record.outcome == "ok":
            self._ended.append(record)
            self._ok_tokens += record.output_tokens or record.chunks
            self._ok_chunks += record.chunks
        elif record.outcome == "failed":
            self.last_failure = record

    def recent(self) -> Recent:
        now_ns, then = self._clock.now_ns(), self._tokens_then
        then.append((now_ns, self._tokens))
        while then[0][0] < now_ns - _RECENT_NS:
            then.popleft()
        seconds = (now_ns - then[0][0]) / NS_PER_S
        ended = [record for record in self._ended if record.ended_ns > now_ns - _RECENT_NS]
        ttfts_ns = [r.first_token_ns - r.sent_ns for r in ended if r.first_token_ns is not None]
        cached = [r.cached_tokens for r in ended if r.cached_tokens is not None]
        prompt_tokens = sum(record.prompt_tokens or 0 for record in ended)
        has_hit = self._believes_cached and cached and prompt_tokens
        steps = sum(record.verify_steps or 0 for record in ended)
        accepted = sum((r.output_tokens or 1) - 1 for r in ended if r.verify_steps)
        return Recent(
            output_tok_s=(self._tokens - then[0][1]) / seconds if seconds else None,
            ttft_ms=median(ttfts_ns) / NS_PER_MS if ttfts_ns else None,
            prefix_hit=sum(cached) / prompt_tokens if has_hit else None,
            accept_length=accepted / steps if steps else None,
        )
