"""Which combination to try next, when there may be no time for all: a guess from its neighbours.

It is a Gaussian process over the places of the values, fitted to the ranks of those tried. The
guess only sets the order. Nothing is dropped by it.
"""

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np

from treeplay.experiments.serving import Combination
from treeplay.metrics.table import Floats

_REACH = 0.5  # of a name's range of numbers
_UNLIKE = 0.3  # how alike two values are that are no numbers
_NOISE = 0.1
_CURIOSITY = 1.0


def prospects(combinations: Sequence[Combination], merits: Mapping[int, float]) -> Floats:
    """For each combination: the higher, the sooner it should be tried."""
    places = [_places([each[name] for each in combinations]) for name in combinations[0]]
    if not merits or not places:  # the middle tells most about the rest
        return -sum((abs(at - 0.5) for at, _ in places), np.zeros(len(combinations)))
    tried, figures = list(merits), np.array([*merits.values()])
    ranks = np.sign(figures[:, None] - figures).mean(axis=1) * 3**0.5
    by_name = np.array([_likeness(at, at[tried], is_number) for at, is_number in places])
    likeness = (by_name.mean(axis=0) + by_name.prod(axis=0)) / 2
    weights = np.linalg.solve(likeness[tried] + _NOISE * np.eye(len(tried)), likeness.T)
    doubt = np.sqrt(np.maximum(1 - (likeness * weights.T).sum(axis=1), 0))
    return np.asarray(ranks @ weights + _CURIOSITY * doubt)


def _places(values: list[str]) -> tuple[Floats, bool]:
    """From 0 to 1, and whether the order means anything."""
    order, is_number = list(dict.fromkeys(values)), False
    with contextlib.suppress(ValueError):
        order, is_number = sorted(order, key=lambda value: _amount(value or "0")), True
    at = {value: place / max(len(order) - 1, 1) for place, value in enumerate(order)}
    return np.array([at[value] for value in values]), is_number


def _amount(text: str) -> float:
    scale = {"k": 1e3, "m": 1e6, "g": 1e9}.get(text[-1].lower())
    return float(text[:-1]) * scale if scale else float(text)


def _likeness(each: Floats, tried: Floats, is_number: bool) -> Floats:
    apart = each[:, None] - tried
    if is_number:
        return np.asarray(np.exp(-((apart / _REACH) ** 2) / 2))
    return np.where(apart == 0, 1, _UNLIKE)
