"""The statistics that a result gives of any quantity."""

import numpy as np

from treeplay.metrics.table import Floats
from treeplay.store.result import Stats


def describe(values: Floats, why_none: str = "no request gave one") -> Stats:
    """NaN stands for no value."""
    values = values[~np.isnan(values)]
    if not len(values):
        return Stats(None, None, None, None, None, None, None, None, count=0, reason=why_none)
    p50, p75, p90, p95, p99 = np.percentile(values, (50, 75, 90, 95, 99)).tolist()
    mean, most, std = float(values.mean()), float(values.max()), float(values.std())
    return Stats(mean, p50, p90, p99, p75, p95, most, std, len(values))


def ratio(part: float | None, whole: float | None) -> float | None:
    return float(part / whole) if part is not None and whole else None
