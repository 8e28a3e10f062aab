"""Standard errors by the cluster bootstrap.

Requests of one session tree are alike, and so are requests of one moment. So rows are never
resampled singly: each cluster of rows gets a random weight (Rubin's Bayesian bootstrap). A cluster
has the same weights in every run, so what the runs' workloads share cancels in their differences.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treeplay.metrics.table import Floats
from treeplay.verdict.constants import FEWEST_CLUSTERS, REPLICATES, TIME_SPANS

Clusters = NDArray[np.int64]  # each row's cluster, numbered from 0


class Error(NamedTuple):
    """A standard error, and its degrees of freedom."""

    size: float = 0.0
    degrees: float = math.inf


class Statistic(NamedTuple):
    """A function of the sums of some columns. The first column is how much data a row holds."""

    columns: Sequence[Floats]
    of_sums: Callable[[Floats], Floats]  # takes sums[column, replicate]
    gap: float = 0.0  # how far a quantile moves, on a log scale, when one row crosses it

    def value(self) -> float:
        with np.errstate(all="ignore"):
            return float(self.of_sums(np.array([[each.sum()] for each in self.columns]))[0])


def ratio(part: Floats, whole: Floats) -> Statistic:
    return Statistic([whole, part], lambda sums: sums[1] / sums[0])


def quantile(values: Floats, share: float) -> Statistic:
    """Resample the share of rows below the quantile, and look that share up (Woodruff's method)."""
    ordered = np.sort(values)
    below = (values <= np.quantile(ordered, share)).astype(np.float64)

    def of_sums(sums: Floats) -> Floats:
        shares = share + below.mean() - sums[1] / sums[0]
        return np.asarray(np.interp(shares, np.linspace(0, 1, len(ordered)), ordered))

    low, high = np.quantile(ordered, np.clip(share + np.array([-1, 1]) / len(ordered), 0, 1))
    gap = math.log(high / low) / 2 if low > 0 else 0.0
    return Statistic([np.ones(len(values)), below], of_sums, gap)


def time_spans(times: Floats) -> Clusters:
    """Cut the rows into stretches of time that hold equally many."""
    ranks: Clusters = np.argsort(np.argsort(times, kind="stable"))
    return ranks * TIME_SPANS // max(len(times), TIME_SPANS)


def own_error(statistic: Statistic, clusters: Clusters, is_share: bool = False) -> Error | None:
    """Return the error of one run by itself, or None if it has a single cluster."""
    replicates, count = _replicates(statistic, clusters, is_share)
    return _error(replicates, count)


def paired_errors(
    statistics: Sequence[Statistic], clusterings: Sequence[Sequence[Clusters]]
) -> list[Error | None]:
    """Return each run's error apart from what all runs share, on a log scale.

    `clusterings` holds, for each way to cluster, every run's clusters. The largest error counts.
    The last way is used however few clusters it has.
    """
    found: list[list[Error]] = [[] for _ in statistics]
    for way, clusters in enumerate(clusterings, 1):
        size = max(int(each.max()) for each in clusters) + 1
        drawn = [_replicates(*run, False, size) for run in zip(statistics, clusters, strict=True)]
        count = min(count for _, count in drawn)
        if count < FEWEST_CLUSTERS and way < len(clusterings):
            continue
        replicates = np.array([each for each, _ in drawn])
        own = (replicates - replicates.mean(axis=0)) * math.sqrt(
            len(drawn) / max(len(drawn) - 1, 1)
        )
        for errors, deviations in zip(found, own, strict=True):
            errors += filter(None, [_error(deviations, count)])
    return [max(errors, default=None) for errors in found]


def median_error(repeats: Floats) -> Error:
    """Return the error of the median of independent repeats, on a log scale."""
    picks = np.random.default_rng(0).integers(len(repeats), size=(REPLICATES, len(repeats)))
    return Error(float(np.median(np.log(repeats)[picks], axis=1).std()), len(repeats) - 1)


def _replicates(
    statistic: Statistic, clusters: Clusters, is_share: bool, size: int = 0
) -> tuple[Floats, float]:
    """Also return Kish's effective number of clusters, in which a few large ones count as few."""
    sums = np.array([np.bincount(clusters, column, size) for column in statistic.columns])
    with np.errstate(all="ignore"):
        values = statistic.of_sums(sums @ _weights(sums.shape[1]))
        count = float(sums[0].sum() ** 2 / (sums[0] ** 2).sum())
    return values if is_share else np.log(np.maximum(values, 1e-12)), count


@lru_cache(maxsize=16)
def _weights(clusters: int) -> Floats:
    return np.random.default_rng(0).exponential(size=(clusters, REPLICATES))


def _error(replicates: Floats, count: float) -> Error | None:
    if not count >= 2:
        return None
    # With few clusters, these weights understate the variance by this factor.
    return Error(float(replicates.std()) * math.sqrt((count + 1) / (count - 1)), count - 1)
