"""This module computes the summary statistics that a result gives for any quantity."""

import numpy as np

from treeplay.metrics.table import Floats
from treeplay.store.codes import Code, Notice
from treeplay.store.result import Stats

NO_SAMPLES = Notice(Code.NO_SAMPLES, "no request gave a value for this figure")
NONE_FINISHED = Notice(Code.NO_SAMPLES, "no request finished")


def describe(values: Floats, why_none: Notice = NO_SAMPLES) -> Stats:
    """Summarize the values that are not NaN. If there are none, give `why_none` as the reason."""
    values = values[~np.isnan(values)]
    if not len(values):
        return Stats(None, None, None, None, None, None, None, None, 0, *why_none)
    p50, p75, p90, p95, p99 = np.percentile(values, (50, 75, 90, 95, 99)).tolist()
    mean, maximum, std = float(values.mean()), float(values.max()), float(values.std())
    return Stats(mean, p50, p90, p99, p75, p95, maximum, std, len(values))


def ratio(part: float | None, whole: float | None) -> float | None:
    """Divide, or return None if either value is unknown or the divisor is 0."""
    return float(part / whole) if part is not None and whole else None
