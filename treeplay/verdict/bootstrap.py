"""This module estimates standard errors with the cluster bootstrap.

Requests of one session tree are correlated, and so are requests that were sent at about the same
time. Rows are therefore never resampled one by one: each cluster of rows gets a random weight
(Rubin's Bayesian bootstrap). A cluster gets the same weights in every run, so the variation that
comes from the shared workload cancels in the differences between runs.

scipy's bootstrap cannot replace this one, because it resamples single rows.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treeplay.metrics.table import Floats
from treeplay.verdict.constants import MIN_SAMPLES, REPLICATES, TIME_SPANS

Clusters = NDArray[np.int64]  # the cluster of each row, numbered from 0


class StandardError(NamedTuple):
    """A standard error, or a standard deviation, comes with its degrees of freedom."""

    size: float = 0.0
    degrees: float = math.inf


class Statistic(NamedTuple):
    """A statistic is a function of the sums of some columns, which makes it cheap to resample.

    The first column holds the amount of data in each row.
    """

    columns: Sequence[Floats]
    from_sums: Callable[[Floats], Floats]  # Its argument is indexed [column, replicate].
    quantile_gap: float = 0.0  # how far a quantile moves, on a log scale, when one row crosses it

    def value(self) -> float:
        sums = np.array([[column.sum()] for column in self.columns])
        with np.errstate(all="ignore"):
            return float(self.from_sums(sums)[0])


def ratio(numerators: Floats, denominators: Floats) -> Statistic:
    """Return the ratio of the two columns' sums as a statistic."""
    return Statistic([denominators, numerators], lambda sums: sums[1] / sums[0])


def quantile(values: Floats, level: float) -> Statistic:
    """Return a quantile as a statistic, by Woodruff's method.

    The method resamples the share of rows below the quantile, and looks that share up in the data.
    """
    ordered = np.sort(values)
    is_below = (values <= np.quantile(ordered, level)).astype(np.float64)

    def from_sums(sums: Floats) -> Floats:
        levels = level + is_below.mean() - sums[1] / sums[0]
        return np.asarray(np.interp(levels, np.linspace(0, 1, len(ordered)), ordered))

    one_row_either_way = np.clip(level + np.array([-1, 1]) / len(ordered), 0, 1)
    low, high = np.quantile(ordered, one_row_either_way)
    gap = math.log(high / low) / 2 if low > 0 else 0.0
    return Statistic([np.ones(len(values)), is_below], from_sums, gap)


def time_spans(times: Floats) -> Clusters:
    """Cluster the rows into spans of time that hold equal numbers of rows."""
    ranks: Clusters = np.argsort(np.argsort(times, kind="stable"))
    return ranks * TIME_SPANS // max(len(times), TIME_SPANS)


def unpaired_error(
    statistic: Statistic, clusters: Clusters, is_share: bool = False
) -> StandardError | None:
    """Return the standard error of one run by itself, or None if it has a single cluster."""
    replicates, effective_clusters = _resample(statistic, clusters, is_share)
    return _standard_error(replicates, effective_clusters)


def paired_errors(
    statistics: Sequence[Statistic], clusterings: Sequence[Sequence[Clusters]]
) -> list[StandardError | None]:
    """Return each run's standard error on a log scale, without the variation that all runs share.

    `clusterings` lists ways to cluster the rows, and each way holds the clusters of every run. A
    run gets the largest error that any way gives. A way with too few clusters is skipped, unless it
    is the last.
    """
    run_count = len(statistics)
    errors_by_run: list[list[StandardError]] = [[] for _ in statistics]
    for number, clusters_by_run in enumerate(clusterings, 1):
        cluster_count = max(int(clusters.max()) for clusters in clusters_by_run) + 1
        resampled = [
            _resample(statistic, clusters, is_share=False, cluster_count=cluster_count)
            for statistic, clusters in zip(statistics, clusters_by_run, strict=True)
        ]
        effective_clusters = min(count for _, count in resampled)
        if effective_clusters < MIN_SAMPLES and number < len(clusterings):
            continue
        replicates = np.array([values for values, _ in resampled])
        bessel_correction = math.sqrt(run_count / max(run_count - 1, 1))
        deviations = (replicates - replicates.mean(axis=0)) * bessel_correction
        for errors, run_deviations in zip(errors_by_run, deviations, strict=True):
            if error := _standard_error(run_deviations, effective_clusters):
                errors.append(error)
    return [max(errors, default=None) for errors in errors_by_run]


def median_error(repeats: Floats) -> StandardError:
    """Return the standard error of the median of independent repeats, on a log scale."""
    picks = np.random.default_rng(0).integers(len(repeats), size=(REPLICATES, len(repeats)))
    medians = np.median(np.log(repeats)[picks], axis=1)
    return StandardError(float(medians.std()), len(repeats) - 1)


def _resample(
    statistic: Statistic, clusters: Clusters, is_share: bool, cluster_count: int = 0
) -> tuple[Floats, float]:
    """Return the statistic's replicates, and Kish's effective number of clusters.

    The effective number is small if a few large clusters hold most of the data.
    """
    sums = np.array([np.bincount(clusters, column, cluster_count) for column in statistic.columns])
    with np.errstate(all="ignore"):
        replicates = statistic.from_sums(sums @ _weights(sums.shape[1]))
        effective_clusters = float(sums[0].sum() ** 2 / (sums[0] ** 2).sum())
    if not is_share:
        replicates = np.log(np.maximum(replicates, 1e-12))
    return replicates, effective_clusters


@lru_cache(maxsize=16)
def _weights(cluster_count: int) -> Floats:
    return np.random.default_rng(0).exponential(size=(cluster_count, REPLICATES))


def _standard_error(replicates: Floats, effective_clusters: float) -> StandardError | None:
    if not effective_clusters >= 2:  # This form also catches NaN.
        return None
    # With few clusters, exponential weights understate the variance by this factor.
    variance_factor = (effective_clusters + 1) / (effective_clusters - 1)
    size = float(replicates.std()) * math.sqrt(variance_factor)
    return StandardError(size, effective_clusters - 1)
