"""This module defines a line of `server.jsonl`, which is one scrape of every metrics source.

Every kind of server's series are mapped to the same names here.
"""

from typing import NamedTuple

import msgspec

ROLES = ("prefill", "decode")


class RawSeries(NamedTuple):
    name: str
    labels: dict[str, str]  # Several readings share this dict, so it must not be changed.
    value: float


class RankReading(msgspec.Struct, array_like=True):
    """This holds the gauges and then the counters of one DP rank. None means unknown.

    It is stored as a bare list, so new fields must go at the end.
    """

    running: float | None = None
    queued: float | None = None
    kv_usage: float | None = None  # the fraction of the KV pool that running requests hold
    host_used_tokens: float | None = None
    host_total_tokens: float | None = None
    sequence_tokens: float | None = None  # the total length of the decode batch's sequences
    decode_steps: float | None = None  # the first counter; all later fields are counters too
    decode_tokens: float | None = None
    prefill_passes: float | None = None
    prefill_tokens: float | None = None  # computed tokens, which excludes cached ones
    prefill_cached_tokens: float | None = None
    retractions: float | None = None
    evicted_tokens: float | None = None
    queue_s: float | None = None  # the total time that the `dequeued` requests waited
    dequeued: float | None = None
    idle_s: float | None = None
    decode_forward_s: float | None = None  # GPU time in decode, including drafting
    prefill_forward_s: float | None = None  # GPU time in prefill
    # The `timed_` fields are sums over the steps that the scheduler timed. They are enough to fit
    # step time to batch size.
    timed_steps: float | None = None
    timed_batch: float | None = None  # the sum of the batch sizes
    timed_decode_s: float | None = None
    timed_batch_squared: float | None = None
    timed_batch_by_s: float | None = None  # the sum of batch size times step time
    timed_decode_tokens: float | None = None
    timed_prefill_s: float | None = None
    timed_prefill_tokens: float | None = None
    # vLLM times a decode step once for each request in it, and times each request's whole prefill.
    request_steps_timed: float | None = None
    request_steps_s: float | None = None
    prefills_timed: float | None = None


GAUGES = RankReading.__struct_fields__[: RankReading.__struct_fields__.index("decode_steps")]
SERIES_COLUMNS = frozenset((*RankReading.__struct_fields__, "seconds", "host_usage"))


class Reading(msgspec.Struct, omit_defaults=True):
    """This is one scrape of one server."""

    kind: str  # the name of the server's dialect
    totals: dict[str, float]  # server-wide counters, with `cached.TIER` for each cache tier
    ranks: dict[str, RankReading]
    role: str | None = None  # "prefill" or "decode" under PD disaggregation
    process: float | None = None  # a number that is unique to this server launch
    # the series under the server's own names; only in samples with a `mark`
    raw: list[RawSeries] = []
    is_hybrid: bool = False  # true if the server has a sliding-window or Mamba pool


class Sample(msgspec.Struct, omit_defaults=True):
    """This is one line of `server.jsonl`."""

    t_ns: int
    sources: dict[str, Reading]
    mark: str | None = None  # "start" or "end" of the measured load
    failed: dict[str, str] = {}  # why each unread source could not be read


def round_for_storage(value: float) -> float:
    """Shorten a value to few digits, because an hour on 8 ranks stores 750,000 values."""
    return int(value) if value % 1 == 0 and abs(value) < 2**53 else round(value, 4)
