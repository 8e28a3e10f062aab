"""A change between two groups of starts, and how sure it is after any number of looks.

Each start is one sample. Student's t holds a risk whatever the server's noise is, but needs many
starts. So a second way counts too, while the starts scatter about as much as was expected: the
change must be sure by the expected noise, and nearly so by the noise that was seen.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from treeplay.metrics.verdict.estimate import MANY_DEGREES, Estimate, t_quantile

TimedLevels = Sequence[tuple[int, float]]  # of a group: each start's place in time, and its figure

_AS_EXPECTED = 2.0  # times the expected scatter
_NEARLY = 8.0  # times the risk
_INTERVAL_SHARE = 0.1  # of an interval's risk, for each look
_DEGREES_FOR_DRIFT = 3
# Of the risk, by the starts on each side. Most is kept for the look at which a change of twice the
# threshold first shows. All later looks share the rest.
_LOOK_SHARES = {2: 0.05, 3: 0.1, 4: 0.15, 5: 0.5}

_quantile = lru_cache(4096)(t_quantile)


def share_of_look(pairs: int) -> float:
    rest = 1 - sum(_LOOK_SHARES.values())
    return _LOOK_SHARES.get(pairs) or rest * max(_LOOK_SHARES) / max(pairs * (pairs - 1), 1)


@dataclass(kw_only=True)
class OverStarts(Estimate):
    scatter: float  # the standard deviation of a start, as seen
    degrees: int  # behind that
    least: float  # scatter that the runs' own noise allows
    expected: float
    scale: float  # from the deviation of a start to the error of the change
    look_share: float = 1.0

    def margin(self, alpha: float) -> float | None:
        return self._bound(alpha / 2 * _INTERVAL_SHARE)

    def is_sure(self, alpha: float) -> bool:
        bound = self._bound(alpha * self.look_share)
        return bound is not None and abs(self.delta) > bound

    def _bound(self, risk: float) -> float | None:
        """One-sided."""
        if self.degrees < 1:
            return None
        bound = _quantile(2 * risk, self.degrees) * max(self.scatter, self.least)
        if self.scatter < _AS_EXPECTED * self.expected:
            nearly = _quantile(2 * min(_NEARLY * risk, 0.25), self.degrees) * self.scatter
            bound = min(bound, max(_quantile(2 * risk, MANY_DEGREES) * self.expected, nearly))
        return self.scale * bound


def contrast(groups: Sequence[TimedLevels]) -> tuple[float, float, int, float]:
    """The second group less the first; then the scatter, its degrees, and the scale of the error.

    Further groups only add to what is known of the scatter, and of a drift in time.
    """
    groups = [*groups[:2], *filter(None, groups[2:])]
    places, figures = np.array([start for group in groups for start in group], np.float64).T
    design = np.repeat(np.eye(len(groups)), [len(group) for group in groups], axis=0)
    if len(figures) - len(groups) - 1 >= _DEGREES_FOR_DRIFT:
        design = np.column_stack([design, places - places.mean()])
    weights, degrees = np.linalg.pinv(design), len(figures) - design.shape[1]
    fitted = weights @ figures
    scatter = math.sqrt(((figures - design @ fitted) ** 2).sum() / max(degrees, 1))
    scale = float(np.linalg.norm(weights[1] - weights[0]))
    return round(float(fitted[1] - fitted[0]), 12), round(scatter, 12), degrees, scale
