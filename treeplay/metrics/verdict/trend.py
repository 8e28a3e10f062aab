"""Find the shifts and slow drifts in a series, by least squares.

Both are slopes: flat, then a straight rise, then flat again. A shift rises within one night.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from treeplay.metrics.table import Floats
from treeplay.metrics.verdict.estimate import t_quantile

_DRIFT_NIGHTS = (3, 4, 6, 8, 11, 15, 20, 30, 45, 70, 100)
_MOST_SLOPES = 6
_LEAST_DEGREES = 4  # taken at its word, the scatter of so few nights would hide anything
_DRIFT_EVIDENCE = 6  # variances of the noise, by which a drift must fit better than a shift
_LEAST_SQUARE = 1e-6  # below it, rounding would pass for a new shape


@dataclass
class Slope:
    first: int  # the first night off the old level
    last: int  # the first night at the new one
    size: float = 0.0

    def shape(self, nights: int) -> Floats:
        risen = (np.arange(nights) - self.first + 1.0) / (self.last - self.first + 1)
        return np.clip(risen, 0, 1)


def fit_trend(values: Floats, alpha: float, least: float = 0.0) -> tuple[list[Slope], Floats]:
    """The slopes that noise does not explain, and the fitted levels.

    Of several slopes, none is smaller than `least`.
    """
    nights = len(values)
    candidates = _candidates(nights)
    slopes: list[Slope] = []
    chosen, levels = slopes, np.full(nights, values.mean())
    squares = ((values - levels) ** 2).sum()
    # Go on past a count that fails: a second shift passes for noise, and hides the first.
    for count in range(1, min(max(nights // 4, 2), _MOST_SLOPES, nights - 1) + 1):
        slopes = [*slopes, _best_slope(values, slopes, candidates)]
        for _ in range(2 * count):
            slopes = [*slopes[1:], _best_slope(values, slopes[1:], candidates)]
        design = _design(slopes, nights)
        sizes = np.linalg.lstsq(design, values, rcond=None)[0]
        before, squares = squares, ((values - design @ sizes) ** 2).sum()
        variance = squares / max(nights - 1 - count, 1) + 1e-18
        # Each slope is the best of many that were tried.
        needed = t_quantile(alpha / nights, max(nights - 2 * count, _LEAST_DEGREES))
        is_plain = count == 1 or np.abs(sizes[1:]).min() > least
        if before - squares > needed**2 * variance and is_plain:
            chosen = [replace(r, size=float(s)) for r, s in zip(slopes, sizes[1:], strict=True)]
            levels = design @ sizes
    return sorted(chosen, key=lambda slope: slope.first), levels


def _design(slopes: list[Slope], nights: int) -> Floats:
    return np.column_stack([np.ones(nights), *(slope.shape(nights) for slope in slopes)])


def _candidates(nights: int) -> NDArray[np.int64]:
    """The first nights of all slopes worth trying, and their last nights."""
    shifts = [(first, first) for first in range(1, nights)]
    drifts = [
        (first, first + length - 1)
        for first in range(1, nights - 2)
        for length in sorted({*_DRIFT_NIGHTS, nights - first})
        if first + length <= nights
    ]
    return np.array(shifts + drifts, np.int64).T


def _best_slope(values: Floats, others: list[Slope], candidates: NDArray[np.int64]) -> Slope:
    """No candidate's shape is built, as that would cost the square of the nights."""
    nights, (first, last) = len(values), candidates
    length = last - first + 1
    basis = np.linalg.qr(_design(others, nights))[0]
    left = values - basis @ (basis.T @ values)
    # A slope is the mean of the shifts at its nights. A shift's product with a column is the sum
    # of the column from there on, so a slope's follows from the sums of those sums.
    columns = np.vstack([np.column_stack([left, basis]), np.zeros(basis.shape[1] + 1)])
    sums = columns[::-1].cumsum(axis=0).cumsum(axis=0)[::-1]
    products = (sums[first] - sums[last + 1]) / length[:, None]
    own_square = (length + 1) * (2 * length + 1) / (6 * length) + nights - 1 - last
    new_square = own_square - (products[:, 1:] ** 2).sum(axis=1)  # of what the others lack
    squares = left @ left - products[:, 0] ** 2 / np.maximum(new_square, _LEAST_SQUARE)
    squares[length > 1] *= 1 + _DRIFT_EVIDENCE / max(nights - len(others) - 2, 1)
    best = squares.argmin()
    return Slope(int(first[best]), int(last[best]))
