"""The figures of a cell's repeats, of which some may be missing."""

import statistics

from treeplay.store.calibration import Repeats

FEWEST_REPEATS = 3


def median_of(repeats: Repeats) -> float | None:
    known = [each for each in repeats if each is not None]
    return round(statistics.median(known), 4) if known else None


def spread_of(repeats: Repeats) -> float:
    known = [each for each in repeats if each is not None]
    return round(statistics.stdev(known) / statistics.mean(known), 5) if known[1:] else 0.0


def rounded(repeats: Repeats) -> Repeats:
    return [each and round(each, 4) for each in repeats]
