"""`plan.json`: the predicted prefix hit, by cache size and concurrency."""

from typing import Any

from msgspec import Struct

COLLAPSE_LOSS = 0.05  # of an unlimited cache's hits


class PredictedHit(Struct):
    rate: float | None
    ideal: float | None


class TierShares(Struct):
    device: float
    host: float


class CurvePoint(PredictedHit):
    device_tokens: int  # on each rank
    host_tokens: int
    by_tier: TierShares | None
    requests: int
    traces_left_out: int  # as too long for the device


class Curve(Struct):
    conc: int
    host: str  # the host tier, in words
    unlimited: PredictedHit
    collapse_tokens: int | None  # below this size, 5% of an unlimited cache's hits are lost
    collapse: str  # the same, in words
    points: list[CurvePoint]


class Plan(Struct):
    schema_version: int
    trace: str
    settings: dict[str, Any]  # of the load, the engine and its speed
    curves: list[Curve]
    assumptions: list[str]
    omissions: list[str]
    warnings: list[str]


def short(tokens: int) -> str:
    """A size as the flags take it."""
    if tokens >= 10**6 and tokens % 1000 == 0:
        return f"{tokens / 10**6:g}M"
    return f"{tokens // 1000}k" if tokens and tokens % 1000 == 0 else str(tokens)
