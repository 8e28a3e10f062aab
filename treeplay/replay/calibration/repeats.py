"""This module summarizes a microbenchmark's repeats. A repeat that could not be timed is None."""

import statistics

from treeplay.store.calibration import Repeats

MIN_REPEATS = 3


def median_of(repeats: Repeats) -> float | None:
    values = [value for value in repeats if value is not None]
    return round(statistics.median(values), 4) if values else None


def spread_of(repeats: Repeats) -> float:
    """Return the standard deviation as a share of the mean, or 0 for fewer than two values."""
    values = [value for value in repeats if value is not None]
    if len(values) < 2:
        return 0.0
    return round(statistics.stdev(values) / statistics.mean(values), 5)


def rounded(repeats: Repeats) -> Repeats:
    return [None if value is None else round(value, 4) for value in repeats]
