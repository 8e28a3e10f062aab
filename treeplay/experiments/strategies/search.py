"""The highest concurrency that meets `--slo`, by halving the range on a log scale."""

import math
from typing import Any

from treeplay.metrics.collection import Point

_CLOSE_ENOUGH = 1.05  # finer than this, the noise between runs decides
_MET_BEFORE_TRYING_TOP = 3


def next_conc(low: int, high: int, met: dict[int, bool]) -> int | None:
    """None once the answer is known."""
    good, bad = _bracket(met)
    if bad is None and good is not None and len(met) >= _MET_BEFORE_TRYING_TOP:
        return high if good < high else None
    first, last = max((good or 0) + 1, low), min((bad or high + 1) - 1, high)
    if first > last or (good and bad and bad <= good * _CLOSE_ENOUGH):
        return None
    return round(math.sqrt(first * last))


def verdicts(points: list[Point]) -> dict[int, bool]:
    """An invalid run misses. One that was interrupted or never began says nothing."""
    return {
        point.conc: bool(point.result["valid"] and (point.result.get("slo") or {}).get("met"))
        for point in points
        if point.conc and point.result and point.result["status"] != "interrupted"
    }


def search_summary(low: int, high: int, points: list[Point]) -> dict[str, Any]:
    met = verdicts(points)
    good, bad = _bracket(met)
    is_finished = next_conc(low, high, met) is None
    if good is None:
        text = f"no concurrency tried meets the SLO{f', down to {bad}' if bad else ''}"
    elif bad is None:
        text = f"conc {good}, the highest tried, meets the SLO"
    else:
        text = f"conc {good} meets the SLO, and {bad} does not"
    text += "" if is_finished else "; the search is not finished"
    return {"conc": good, "missed_at": bad, "finished": is_finished, "text": text}


def _bracket(met: dict[int, bool]) -> tuple[int | None, int | None]:
    bad = min((conc for conc in met if not met[conc]), default=None)
    return max((conc for conc in met if met[conc] and conc < (bad or math.inf)), default=None), bad
