"""One line of `server.jsonl`: a scrape of every source, in one vocabulary for all servers."""

from typing import NamedTuple

import msgspec

ROLES = ("prefill", "decode")


class RawSeries(NamedTuple):
    name: str
    labels: dict[str, str]  # shared between readings: do not change it
    value: float


class RankReading(msgspec.Struct, array_like=True):
    """One data-parallel rank; None is unknown. Saved as a bare list, so add fields at the end."""

    running: float | None = None
    queued: float | None = None
    kv_usage: float | None = None  # fraction of the pool that running requests hold
    host_used_tokens: float | None = None
    host_total_tokens: float | None = None
    sequence_tokens: float | None = None  # summed over the decode batch
    # The rest are counters.
    decode_steps: float | None = None
    decode_tokens: float | None = None
    prefill_passes: float | None = None
    prefill_tokens: float | None = None  # computed, so without the cached ones
    prefill_cached_tokens: float | None = None
    retractions: float | None = None
    evicted_tokens: float | None = None
    queue_s: float | None = None  # summed over `dequeued` requests
    dequeued: float | None = None
    idle_s: float | None = None
    decode_forward_s: float | None = None  # on the device
    prefill_forward_s: float | None = None
    # Sums over the steps that the scheduler timed: enough to fit step time to batch size.
    timed_steps: float | None = None
    timed_batch: float | None = None
    timed_decode_s: float | None = None
    timed_batch_squared: float | None = None
    timed_batch_by_s: float | None = None
    timed_decode_tokens: float | None = None
    timed_prefill_s: float | None = None
    timed_prefill_tokens: float | None = None
    # vLLM times its steps for each request in them, and a request's prefill from start to end.
    request_steps_timed: float | None = None
    request_steps_s: float | None = None
    prefills_timed: float | None = None


GAUGES = RankReading.__struct_fields__[: RankReading.__struct_fields__.index("decode_steps")]
SERIES_COLUMNS = frozenset((*RankReading.__struct_fields__, "seconds", "host_usage"))


class Reading(msgspec.Struct, omit_defaults=True):
    """What one server said."""

    kind: str  # the name of its dialect
    totals: dict[str, float]  # counters of the whole server; `cached.TIER` for each cache tier
    ranks: dict[str, RankReading]
    role: str | None = None  # "prefill" or "decode" under disaggregation
    process: float | None = None  # a number that no other start of a server shares
    raw: list[RawSeries] = []  # in marked samples: the series as the server names them
    is_hybrid: bool = False  # it has a sliding-window or Mamba pool


class Sample(msgspec.Struct, omit_defaults=True):
    """A line of server.jsonl."""

    t_ns: int
    sources: dict[str, Reading]
    mark: str | None = None  # "start" or "end" of the measured load
    failed: dict[str, str] = {}  # source: why it was not read


def brief(value: float) -> float:
    """The value with few digits, since an hour on 8 ranks saves 750,000 of them."""
    return int(value) if value % 1 == 0 and abs(value) < 2**53 else round(value, 4)
