"""A metric's value on each night."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from treeplay.metrics.catalogue import Measure, Metric
from treeplay.metrics.run import Run
from treeplay.metrics.table import Floats
from treeplay.metrics.verdict.estimate import Estimate
from treeplay.metrics.verdict.pair import Pair, Side


def nightly_values(metric: Metric, nights: Sequence[Sequence[Run]]) -> Floats:
    """NaN where it is unknown. A figure at equal load is taken against the latest run."""
    values = np.array([_mean([metric.of(run.result) for run in runs]) for runs in nights])
    latest = next((runs[-1] for runs in reversed(nights) if runs), None)
    if not np.isnan(values).all() or not latest:
        return values
    last = Side(latest, with_records=False)
    for measure in metric.instruments:
        if own := measure(Pair(last, last)):
            level = partial(_level, measure, last, own)
            values = np.array([_mean(list(map(level, runs))) for runs in nights])
        if np.isfinite(values).sum() > 1:
            break
    return values


def _level(measure: Measure, last: Side, own: Estimate, run: Run) -> float | None:
    found = measure(Pair(Side(run, with_records=False), last))
    if not found or found.source != own.source:
        return None
    return found.base if found.is_share else own.base * found.base / found.new


def _mean(values: Sequence[float | None]) -> float:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else np.nan
