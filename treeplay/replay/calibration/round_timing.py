"""This module derives the decode step time from the streams of one fixed-batch round, with no IO.

A round sends a batch of cached prompts at once. The batch is full from when the last stream begins
until the first one ends. Over the middle of that interval, the time per token is the slope of the
streams' token counts, so a freeze of the server counts in it.

With speculative decoding a step yields several tokens, so steps need a source of their own:

- "replies": each reply counts its verify steps, as SGLang's do.
- "tokens": the server does not speculate, or the gaps between chunks follow their token counts.
- "chunks": chunks come at even intervals whatever they hold, as vLLM's do. Each is one step.
- None: the streams do not show their steps, and only the time per token is known.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treeplay.replay.calibration.client import CalibrationReply
from treeplay.store.calibration import StepsFrom
from treeplay.store.record import NS_PER_MS

# This share of the interval is left out at each end. Chunks that queued up while the server
# tokenized the prompts arrive in a burst, and the last ones wait while its HTTP front end closes
# the finished requests. The value was chosen from seven runs of SGLang on H200s.
_TRIMMED_SHARE = 0.15
_SAMPLE_POINTS = 32  # the number of times at which the streams' counts are read
_MIN_TOKENS = 8
_MIN_TOKEN_MS = 0.2  # Tokens that arrive faster than this were buffered and released together.
_MIN_CHUNKS_PER_TOKEN = 0.9  # With this many, a stream counts as one chunk for each token.
_MAX_STEADY_SPREAD = 0.25

_Curve = tuple[NDArray[np.float64], NDArray[np.float64]]  # (times, cumulative counts)


@dataclass(frozen=True)
class RoundTiming:
    token_ms: float
    step_ms: float | None
    steps_from: StepsFrom | None
    lead_tokens: float  # the most tokens that any stream had made before the batch was full


def peak_concurrency(replies: Sequence[CalibrationReply]) -> int:
    """Return the largest number of replies that the server was generating at the same time.

    A finished reply's last chunks may arrive after the first chunk of the request that took its
    place in the batch. Its end is trimmed, or the two would count as running together.
    """
    spans = [
        (r.first_ns, r.last_ns - (0 if r.is_cut_off else _TRIMMED_SHARE * (r.last_ns - r.first_ns)))
        for r in replies
        if r.first_ns and r.last_ns
    ]
    if not spans:
        return 0
    starts, ends = np.sort(spans, axis=0).T
    started = np.arange(1, len(starts) + 1)
    ended = np.searchsorted(ends, starts)
    return int((started - ended).max())


def time_round(
    replies: Sequence[CalibrationReply], timed_streams: int, speculative: bool | None
) -> RoundTiming | None:
    """Time the first `timed_streams` replies. Return None if the batch was not full long enough."""
    if not all(reply.first_ns and reply.last_ns and reply.output_tokens for reply in replies):
        return None
    full_ns = max(reply.first_ns or 0 for reply in replies)
    end_ns = min(reply.last_ns or 0 for reply in replies)
    streams = [reply for reply in replies[:timed_streams] if len(reply.times_ns) > 1]
    # Each stream pauses during the last prefill, so timing begins at its next chunk after that.
    begin_ns = max((_first_chunk_from(r.times_ns, full_ns) for r in streams), default=end_ns)
    end_ns = min([end_ns, *(reply.times_ns[-1] for reply in streams)])
    if end_ns <= begin_ns:
        return None
    trim_ns = _TRIMMED_SHARE * (end_ns - begin_ns)
    points_ns = np.linspace(begin_ns + trim_ns, end_ns - trim_ns, _SAMPLE_POINTS)
    tokens = _counts_at(points_ns, map(_token_curve, streams))
    if (tokens[:, -1] - tokens[:, 0]).mean() < _MIN_TOKENS:
        return None
    source = _step_source(streams, speculative)
    token_ms = _ms_per_count(points_ns, tokens)
    if token_ms < _MIN_TOKEN_MS:
        return None
    step_ms = None
    if source == "chunks" or (source == "replies" and all(map(_has_chunk_per_step, streams))):
        step_ms = _ms_per_count(points_ns, _counts_at(points_ns, map(_chunk_curve, streams)))
    elif source == "replies":
        steps_per_token = np.array([_steps_per_token(reply) for reply in streams])
        step_ms = _ms_per_count(points_ns, tokens * steps_per_token[:, None])
    elif source == "tokens":
        step_ms = token_ms
    lead_tokens = _counts_at(np.array([begin_ns]), map(_token_curve, streams)).max()
    return RoundTiming(token_ms, step_ms, source, float(lead_tokens))


def _step_source(streams: Sequence[CalibrationReply], speculative: bool | None) -> StepsFrom | None:
    if all(reply.verify_steps for reply in streams):
        return "replies"
    chunks = sum(len(reply.times_ns) for reply in streams)
    tokens = sum(reply.output_tokens or 0 for reply in streams)
    if speculative is False or chunks >= _MIN_CHUNKS_PER_TOKEN * tokens:
        return "tokens"
    if not all(map(_has_token_counts, streams)):
        return None
    # The first and last gap of each stream are left out, as they need not be like the others.
    gaps_ns = np.concatenate([np.diff(reply.times_ns)[1:-1] for reply in streams], dtype=float)
    chunk_tokens = np.concatenate([reply.weights[2:-1] for reply in streams]).clip(1)
    if len(gaps_ns) < _MIN_TOKENS:
        return None
    spread_per_chunk = _relative_spread(gaps_ns)
    spread_per_token = _relative_spread(gaps_ns / chunk_tokens)
    if spread_per_chunk < min(_MAX_STEADY_SPREAD, spread_per_token / 2):
        return "chunks"
    if not speculative and spread_per_token < _MAX_STEADY_SPREAD:
        return "tokens"
    return None


def _relative_spread(values: NDArray[np.float64]) -> float:
    """Return about one standard deviation as a share of the median, ignoring outliers."""
    low, median, high = np.quantile(values, [0.15, 0.5, 0.85])
    return float((high - low) / 2 / median) if median > 0 else np.inf


def _has_token_counts(reply: CalibrationReply) -> bool:
    """Return whether the chunks' weights are token counts, rather than lengths of text."""
    output_tokens = reply.output_tokens or 0
    return output_tokens / 2 <= sum(reply.weights) <= output_tokens


def _has_chunk_per_step(reply: CalibrationReply) -> bool:
    return len(reply.times_ns) == (reply.verify_steps or 0) + 1


def _steps_per_token(reply: CalibrationReply) -> float:
    """Return the inverse of the acceptance length. The first token comes from the prefill."""
    return (reply.verify_steps or 0) / max((reply.output_tokens or 0) - 1, 1)


def _chunk_curve(reply: CalibrationReply) -> _Curve:
    return np.array(reply.times_ns, np.float64), np.arange(1.0, len(reply.times_ns) + 1)


def _token_curve(reply: CalibrationReply) -> _Curve:
    times_ns, chunks = _chunk_curve(reply)
    if _has_token_counts(reply):
        return times_ns, np.cumsum(reply.weights, dtype=np.float64)
    return times_ns, np.linspace(1, reply.output_tokens or 1, len(chunks))


def _counts_at(points_ns: NDArray[np.float64], curves: Iterable[_Curve]) -> NDArray[np.float64]:
    """Interpolate each curve, and return an array with a row per stream and a column per point."""
    return np.array([np.interp(points_ns, *_one_point_per_read(*curve)) for curve in curves])


def _one_point_per_read(times_ns: NDArray[np.float64], counts: NDArray[np.float64]) -> _Curve:
    """Keep only the last chunk of each socket read.

    Chunks that were read together share a timestamp, but were made at any time since the last read.
    """
    is_last = np.append(np.diff(times_ns) > 0, True)
    return times_ns[is_last], counts[is_last]


def _ms_per_count(points_ns: NDArray[np.float64], counts: NDArray[np.float64]) -> float:
    """Return the mean time per token, chunk or step, from a line fitted to the mean counts."""
    points_ms = (points_ns - points_ns[0]) / NS_PER_MS
    counts_per_ms, _ = np.polyfit(points_ms, counts.mean(axis=0), 1)
    return float(1 / counts_per_ms)


def _first_chunk_from(times_ns: Sequence[int], from_ns: int) -> int:
    return next((at_ns for at_ns in times_ns if at_ns >= from_ns), times_ns[-1])
