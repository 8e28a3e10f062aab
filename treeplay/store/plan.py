"""This module defines `plan.json`: the predicted hit rate and speed by cache size and load."""

from typing import Any

from msgspec import Struct

from treeplay.store.codes import Code

# A plan marks the smallest cache that loses no more than this fraction of an unlimited one's hits.
COLLAPSE_LOSS = 0.05
BYTES_PER_GB = 10**9
PREFIX_HIT_FIGURE = "prefix hit"  # the name of the only `CheckedFigure` that is a fraction


class PredictedHit(Struct):
    rate: float | None  # the predicted prefix hit rate
    ideal: float | None  # the hit rate that an unlimited cache would give the same requests


class TierShares(Struct):
    device: float  # the fraction of prompt tokens found in GPU memory
    host: float  # the fraction of prompt tokens found in the host tier


class Latency(Struct):
    mean: float | None
    p50: float | None
    p90: float | None


class PredictedSpeed(Struct):
    """These figures are simulated. They have the same definitions as in a run's result."""

    output_tok_s: float | None
    ttft_ms: Latency
    tpot_ms: Latency
    mean_batch: float | None  # the mean decode batch size per DP rank
    mean_prompt_tokens: float | None  # the mean prompt length


class CurvePoint(PredictedHit):
    """This is the prediction for one cache size."""

    device_tokens: int  # the KV pool size per DP rank
    host_tokens: int  # the host tier size per DP rank
    by_tier: TierShares | None
    requests: int  # the number of requests simulated
    traces_left_out: int  # traces that were too long for the KV pool or the context
    speed: PredictedSpeed | None = None  # null if the simulation has only default speeds
    device_gb: float | None = None  # the KV pool size per GPU, if the bytes per token are known
    host_gb: float | None = None  # the host tier size per GPU, if the bytes per token are known
    # the part of `traces_left_out` that a larger KV pool would have served
    traces_too_long_for_pool: int = 0


class Curve(Struct):
    """A curve predicts the hit rate against the cache size, for one concurrency and host tier."""

    conc: int  # concurrent sessions
    host: str  # the host tier, in words
    unlimited: PredictedHit  # the hit rate with an unlimited cache
    # the KV pool size below which over 5% of an unlimited cache's hits are lost, to within 10%
    collapse_tokens: int | None
    collapse: str  # `collapse_tokens`, in words
    points: list[CurvePoint]  # the sizes that all curves share
    unlimited_speed: PredictedSpeed | None = None  # the speed with an unlimited cache
    # further sizes, simulated near `collapse_tokens` and where the hit rate changes steeply
    extra_points: list[CurvePoint] = []

    @property
    def all_points(self) -> list[CurvePoint]:
        """Return every size that was simulated, smallest first."""
        return sorted([*self.points, *self.extra_points], key=lambda point: point.device_tokens)


class CheckedFigure(Struct):
    name: str
    measured: float  # the value in the real run
    simulated: float  # the value in a simulation of that run
    # true if the two agree: within 3 points for the hit rate, 30% for TTFT and 10% otherwise
    is_close: bool


class ReferenceSummary(Struct):
    """This is what the plan took from the run given to --like."""

    run: str  # the run's folder
    server: dict[str, Any]  # the server options taken from the run, by name
    load: dict[str, Any]  # the load options taken from the run, by name
    speeds: dict[str, Any]  # the speed options taken from the run, by name
    # the run's figures beside those of its simulation; empty if it cannot be replayed
    check: list[CheckedFigure]


class Plan(Struct):
    schema_version: int  # the version of the file format
    trace: str
    settings: dict[str, Any]  # the options for the load, the simulated engine and its speeds
    curves: list[Curve]
    assumptions: list[str]  # what the prediction assumes
    omissions: list[str]  # what the simulation does not model
    warnings: list[str]
    warning_codes: list[Code]  # the code of each entry of `warnings`
    simulated: bool = True  # always true
    speed_basis: str = ""  # where the simulation's speeds came from, in words
    like: ReferenceSummary | None = None  # null without --like
    kv_bytes_per_token: int | None = None  # KV cache bytes per token on one GPU


def format_token_count(tokens: int) -> str:
    """Format a token count in the form that the flags accept, such as `256k` or `1.5M`."""
    if tokens >= 10**6 and tokens % 1000 == 0:
        return f"{tokens / 10**6:g}M"
    return f"{tokens // 1000}k" if tokens and tokens % 1000 == 0 else str(tokens)
