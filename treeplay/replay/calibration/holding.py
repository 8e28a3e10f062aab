"""From the streams of one round to the pace of their steps while the batch was whole. No IO."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treeplay.replay.calibration.asking import HeldReply
from treeplay.store.calibration import StepsFrom
from treeplay.store.record import NS_PER_MS

# Left out at each end of the hold. Chunks that queued up while the server tokenized the prompts
# arrive in a rush, and the last ones wait while its HTTP process closes the finished requests.
_TRIMMED_SHARE = 0.15  # chosen from seven runs of SGLang on H200s
_MOMENTS = 32  # at which the streams' counts are read
_FEWEST_TOKENS = 8
_QUICKEST_TOKEN_MS = 0.2  # quicker ones were held back, and let go together
_NEARLY_ALL = 0.9
_EVEN_GAPS = 0.25

_Progression = tuple[NDArray[np.float64], NDArray[np.float64]]  # times, and the count by then


@dataclass(frozen=True)
class Hold:
    token_ms: float
    step_ms: float | None
    steps_from: StepsFrom | None
    lead_tokens: float  # the most that a stream had made before the batch was whole


def most_at_once(replies: Sequence[HeldReply]) -> int:
    spans = np.array([(r.first_ns, r.last_ns) for r in replies if r.first_ns and r.last_ns])
    if not len(spans):
        return 0
    starts, ends = np.sort(spans, axis=0).T
    return int((np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts)).max())


def time_hold(replies: Sequence[HeldReply], watched: int, speculative: bool | None) -> Hold | None:
    """None if the batch was not whole for long enough. The first `watched` streams are timed."""
    if not all(r.first_ns and r.last_ns and r.output_tokens for r in replies):
        return None
    whole_ns = max(r.first_ns or 0 for r in replies)
    end_ns = min(r.last_ns or 0 for r in replies)
    streams = [reply for reply in replies[:watched] if len(reply.times_ns) > 1]
    # A chunk that straddles the last prefill holds its stall, so begin after it.
    begin_ns = max((_first_after(r.times_ns, whole_ns) for r in streams), default=end_ns)
    end_ns = min([end_ns, *(reply.times_ns[-1] for reply in streams)])
    if end_ns <= begin_ns:
        return None
    trim_ns = _TRIMMED_SHARE * (end_ns - begin_ns)
    edges = np.linspace(begin_ns + trim_ns, end_ns - trim_ns, _MOMENTS)
    tokens = _counts_at(edges, map(_tokens_line, streams))
    if (tokens[:, -1] - tokens[:, 0]).mean() < _FEWEST_TOKENS:
        return None
    source = _steps_from(streams, speculative)
    token_ms = step_ms = _ms_each(edges, tokens)
    if token_ms < _QUICKEST_TOKEN_MS:
        return None
    if source == "chunks" or (source == "replies" and all(map(_has_a_chunk_a_step, streams))):
        step_ms = _ms_each(edges, _counts_at(edges, map(_chunks_line, streams)))
    elif source == "replies":
        shares = [(r.verify_steps or 0) / max((r.output_tokens or 0) - 1, 1) for r in streams]
        step_ms = _ms_each(edges, tokens * np.array(shares)[:, None])
    lead = _counts_at(np.array([begin_ns]), map(_tokens_line, streams)).max()
    return Hold(token_ms, step_ms if source else None, source, float(lead))


def _steps_from(streams: Sequence[HeldReply], speculative: bool | None) -> StepsFrom | None:
    if all(reply.verify_steps for reply in streams):
        return "replies"
    chunks = sum(len(reply.times_ns) for reply in streams)
    if speculative is False or chunks >= _NEARLY_ALL * sum(r.output_tokens or 0 for r in streams):
        return "tokens"
    if not all(map(_has_counts, streams)):
        return None
    # The first and the last chunk of a stream need not be like the others.
    gaps = np.concatenate([np.diff(reply.times_ns)[1:-1] for reply in streams], dtype=float)
    sizes = np.concatenate([reply.weights[2:-1] for reply in streams]).clip(1)
    if len(gaps) < _FEWEST_TOKENS:
        return None
    if _unevenness(gaps) < min(_EVEN_GAPS, _unevenness(gaps / sizes) / 2):
        return "chunks"  # they come at a steady pace, whatever they hold
    return "tokens" if not speculative and _unevenness(gaps / sizes) < _EVEN_GAPS else None


def _unevenness(values: NDArray[np.float64]) -> float:
    low, middle, high = np.quantile(values, [0.15, 0.5, 0.85])
    return float((high - low) / 2 / middle) if middle > 0 else np.inf


def _has_counts(reply: HeldReply) -> bool:
    return (reply.output_tokens or 0) / 2 <= sum(reply.weights) <= (reply.output_tokens or 0)


def _has_a_chunk_a_step(reply: HeldReply) -> bool:
    return len(reply.times_ns) == (reply.verify_steps or 0) + 1


def _chunks_line(reply: HeldReply) -> _Progression:
    return np.array(reply.times_ns, np.float64), np.arange(1.0, len(reply.times_ns) + 1)


def _tokens_line(reply: HeldReply) -> _Progression:
    times_ns, chunks = _chunks_line(reply)
    if _has_counts(reply):
        return times_ns, np.cumsum(reply.weights, dtype=np.float64)
    return times_ns, np.linspace(1, reply.output_tokens or 1, len(chunks))


def _counts_at(edges: NDArray[np.float64], lines: Iterable[_Progression]) -> NDArray[np.float64]:
    """`[stream, edge]`."""
    return np.array([np.interp(edges, *_by_read(*line)) for line in lines])


def _by_read(times_ns: NDArray[np.float64], counts: NDArray[np.float64]) -> _Progression:
    """Chunks that were read together share a time, but were made since the read before."""
    is_last = np.append(np.diff(times_ns) > 0, True)
    return times_ns[is_last], counts[is_last]


def _ms_each(edges: NDArray[np.float64], counts: NDArray[np.float64]) -> float:
    """Return the mean pace, in which a freeze counts, as the slope of a line through the counts."""
    return float(1 / np.polyfit((edges - edges[0]) / NS_PER_MS, counts.mean(axis=0), 1)[0])


def _first_after(times_ns: Sequence[int], from_ns: int) -> int:
    return next((at_ns for at_ns in times_ns if at_ns >= from_ns), times_ns[-1])
