"""Cut a metric's nightly values into levels, between which the decision rule then tests."""

import math
from itertools import groupby, pairwise

import numpy as np

from treeplay.metrics.table import Floats
from treeplay.verdict.bootstrap import Error
from treeplay.verdict.constants import ALPHA, DRIFT_PENALTIES, RULED_OUT
from treeplay.verdict.distributions import chi_squared_quantile, t_quantile
from treeplay.verdict.model import updated


def levels_of(values: Floats, expected: Error, least_sd: float, threshold: float) -> list[range]:
    """Return the nights of each level. Nights between two levels are part of a drift.

    `expected` is the model's standard deviation of one night.
    """
    alpha = ALPHA / len(values)  # a change may be on any night
    sd = updated(expected, _scatter(_usual(values, expected, threshold, alpha)), least_sd)
    scaled = (values - values[0]) / max(sd.size, 1e-6)
    penalty = t_quantile(alpha, sd.degrees) ** 2
    return _with_drifts(scaled, _partition(scaled, penalty), penalty)


def _usual(values: Floats, expected: Error, threshold: float, alpha: float) -> Floats:
    """Return the values of the nights that are like the first ones (Atkinson's forward search).

    The nearest night joins them until it is both far and significantly far. So nights that a fault
    made slow or erratic add nothing to the noise, and cannot excuse themselves.
    """
    first = np.argsort(values[:3], kind="stable")
    usual, sd = [int(first[(len(first) - 1) // 2])], expected
    while others := [night for night in range(len(values)) if night not in usual]:
        distances = np.abs(values[others] - values[usual].mean())
        significant = t_quantile(alpha, sd.degrees) * sd.size * math.sqrt(2)
        if distances.min() > max(significant, RULED_OUT * threshold):
            break
        usual = sorted([*usual, others[distances.argmin()]])
        # The nights that join first are the closest, so their scatter may only widen the search.
        sd = updated(expected, _scatter(values[usual]), least_sd=math.inf)
    return values[usual]


def _scatter(values: Floats) -> Error:
    """The median difference of neighbours shows the scatter whatever the levels are.

    It is worth about a third as many degrees of freedom as a variance.
    """
    steps = np.abs(np.diff(values))
    typical = float(np.median(steps)) if len(steps) else 0.0
    return Error(typical / math.sqrt(2 * chi_squared_quantile(0.5, 1)), len(steps) / 3)


def _partition(values: Floats, penalty: float) -> list[range]:
    """Minimise the squared error plus a penalty for each level (Jackson's optimal partitioning)."""
    sums, squares = (np.append(0, np.cumsum(each)) for each in (values, values**2))
    cost, begins = np.zeros(len(values) + 1), [0]
    for end in range(1, len(values) + 1):
        nights = end - np.arange(end)
        own = squares[end] - squares[:end] - (sums[end] - sums[:end]) ** 2 / nights
        begins.append(int(np.argmin(cost[:end] + own)))
        cost[end] = cost[begins[end]] + own[begins[end]] + penalty
    levels, end = list[range](), len(values)
    while end:
        levels.insert(0, range(begins[end], end))
        end = begins[end]
    return levels


def _with_drifts(values: Floats, levels: list[range], penalty: float) -> list[range]:
    """Replace shifts that all go one way by a straight drift, where that fits better."""
    found = levels[:1]
    for _, shifts in groupby(
        pairwise(levels), lambda pair: values[pair[0]].mean() < values[pair[1]].mean()
    ):
        steps = [found.pop(), *(after for _, after in shifts)]
        cost = sum(values[each].var() * len(each) + penalty for each in steps)
        drift_cost, before, after = _best_drift(values, steps[0], steps[-1])
        found += [before, after] if drift_cost + DRIFT_PENALTIES * penalty < cost else steps
    return found


def _best_drift(values: Floats, first: range, last: range) -> tuple[float, range, range]:
    """Return the least squared error of a line from within one level to within the other."""
    nights = np.arange(first.start, last.stop)
    centred, best = values[nights] - values[nights].mean(), (math.inf, first, last)
    for begin in first:
        ends = np.arange(max(last.start, begin + 2), last.stop)
        if len(ends):
            ramps = np.clip((nights - begin) / (ends[:, None] - begin), 0, 1)
            ramps -= ramps.mean(axis=1, keepdims=True)
            errors = centred @ centred - (ramps @ centred) ** 2 / (ramps**2).sum(axis=1)
            if errors.min() < best[0]:
                end = int(ends[errors.argmin()])
                best = float(errors.min()), range(first.start, begin + 1), range(end, last.stop)
    return best
