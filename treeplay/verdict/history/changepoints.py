"""This module cuts a metric's nightly values into levels. The decision rule then tests each change.

The cut minimises the squared error plus a penalty for each level. A change between two levels is a
shift, or a drift if a straight line fits it better. The first night of a drift may be off by a
night or two.

The noise is estimated only from nights that resemble the first ones, so that slow or erratic nights
cannot hide in the noise that they cause. The price is that a server that varies by several percent
raises false alarms in its first weeks.
"""

import math
from itertools import groupby, pairwise

import numpy as np

from treeplay.metrics.table import Floats
from treeplay.verdict.bootstrap import StandardError
from treeplay.verdict.constants import ALPHA, DRIFT_PENALTIES, RULED_OUT_THRESHOLDS
from treeplay.verdict.distributions import chi_squared_quantile, t_quantile
from treeplay.verdict.model import updated_sd


def find_levels(
    values: Floats, prior_sd: StandardError, min_sd: float, threshold: float
) -> list[range]:
    """Return the nights of each level. Nights that lie between two levels belong to a drift.

    `prior_sd` is the model's standard deviation of one night.
    """
    alpha = ALPHA / len(values)  # A change may fall on any night.
    typical = _typical_values(values, prior_sd, threshold, alpha)
    sd = updated_sd(prior_sd, _robust_sd(typical), min_sd)
    standardized = (values - values[0]) / max(sd.size, 1e-6)
    penalty = t_quantile(alpha, sd.degrees) ** 2
    return _merge_drifts(standardized, _partition(standardized, penalty), penalty)


def _typical_values(
    values: Floats, prior_sd: StandardError, threshold: float, alpha: float
) -> Floats:
    """Return the values of the nights that resemble the first ones (Atkinson's forward search).

    The search starts at the median of the first three nights. It keeps adding the night with the
    nearest value, until that night differs both significantly and by more than twice the threshold.
    """
    first_nights = np.argsort(values[:3], kind="stable")
    typical = [int(first_nights[(len(first_nights) - 1) // 2])]
    sd = prior_sd
    while others := [night for night in range(len(values)) if night not in typical]:
        distances = np.abs(values[others] - values[typical].mean())
        significant_distance = t_quantile(alpha, sd.degrees) * sd.size * math.sqrt(2)
        if distances.min() > max(significant_distance, RULED_OUT_THRESHOLDS * threshold):
            break
        typical = sorted([*typical, others[distances.argmin()]])
        # The nearest nights join first and understate the noise, so they may only raise the prior.
        sd = updated_sd(prior_sd, _robust_sd(values[typical]), min_sd=math.inf)
    return values[typical]


def _robust_sd(values: Floats) -> StandardError:
    """Estimate the standard deviation from the median difference between neighbouring nights.

    Shifts hardly affect this estimate. It has about a third of a sample variance's degrees of
    freedom.
    """
    steps = np.abs(np.diff(values))
    median_step = float(np.median(steps)) if len(steps) else 0.0
    return StandardError(median_step / math.sqrt(2 * chi_squared_quantile(0.5, 1)), len(steps) / 3)


def _partition(values: Floats, penalty: float) -> list[range]:
    """Minimise the squared error plus a penalty for each level (Jackson's optimal partitioning)."""
    sums = np.append(0, np.cumsum(values))
    squares = np.append(0, np.cumsum(values**2))
    # For the best partition of the first n nights, cost[n] is its cost, and last_start[n] is the
    # night on which its last level starts.
    cost = np.zeros(len(values) + 1)
    last_start = [0]
    for end in range(1, len(values) + 1):
        lengths = end - np.arange(end)
        errors = squares[end] - squares[:end] - (sums[end] - sums[:end]) ** 2 / lengths
        start = int(np.argmin(cost[:end] + errors))
        last_start.append(start)
        cost[end] = cost[start] + errors[start] + penalty
    levels: list[range] = []
    end = len(values)
    while end:
        levels.insert(0, range(last_start[end], end))
        end = last_start[end]
    return levels


def _merge_drifts(values: Floats, levels: list[range], penalty: float) -> list[range]:
    """Replace consecutive shifts in one direction by a linear drift, where that fits better."""

    def is_rise(shift: tuple[range, range]) -> bool:
        before, after = shift
        return bool(values[before].mean() < values[after].mean())

    merged = levels[:1]
    for _, shifts in groupby(pairwise(levels), is_rise):
        staircase = [merged.pop(), *(after for _, after in shifts)]
        staircase_cost = sum(values[level].var() * len(level) + penalty for level in staircase)
        drift_error, before, after = _best_drift(values, staircase[0], staircase[-1])
        if drift_error + DRIFT_PENALTIES * penalty < staircase_cost:
            merged += [before, after]
        else:
            merged += staircase
    return merged


def _best_drift(values: Floats, first: range, last: range) -> tuple[float, range, range]:
    """Fit a linear drift that starts within the `first` level and ends within the `last`.

    Return its squared error, and the levels that remain before and after it.
    """
    nights = np.arange(first.start, last.stop)
    centred = values[nights] - values[nights].mean()
    best = math.inf, first, last
    for start in first:
        ends = np.arange(max(last.start, start + 2), last.stop)
        if not len(ends):
            continue
        ramps = np.clip((nights - start) / (ends[:, None] - start), 0, 1)
        ramps -= ramps.mean(axis=1, keepdims=True)
        errors = centred @ centred - (ramps @ centred) ** 2 / (ramps**2).sum(axis=1)
        if errors.min() < best[0]:
            end = int(ends[errors.argmin()])
            best = float(errors.min()), range(first.start, start + 1), range(end, last.stop)
    return best
