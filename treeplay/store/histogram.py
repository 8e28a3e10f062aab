"""Histograms of microseconds, for what is too frequent to keep: chunk gaps and loop lag."""

from collections.abc import Iterable

import numpy as np
from hdrh.histogram import HdrHistogram
from numpy.typing import ArrayLike

_LONGEST_US = 24 * 3600 * 10**6
_PERCENTILES = (50, 90, 99)


class Histogram:
    def __init__(self, encoded: Iterable[str] = ()) -> None:
        """Merges any histograms given; percentiles of several are never averaged."""
        self._counts = HdrHistogram(1, _LONGEST_US, 2)
        for text in filter(None, encoded):
            self._counts.decode_and_add(text)

    def add(self, values_ns: ArrayLike) -> None:
        micros = np.clip(np.asarray(values_ns) / 1000, 1, _LONGEST_US)
        # Recording is slow, so values that would share a bucket are counted together first.
        steps, counts = np.unique(np.rint(np.log(micros) * 128), return_counts=True)
        for value, count in zip(np.exp(steps / 128).tolist(), counts.tolist(), strict=True):
            self._counts.record_value(round(value), count)

    def encode(self) -> str:
        return str(self._counts.encode().decode()) if self._counts.get_total_count() else ""

    def in_ms(self) -> dict[str, float | None]:
        counts = self._counts
        stats = {f"p{p}": counts.get_value_at_percentile(p) for p in _PERCENTILES}
        stats = {"mean": counts.get_mean_value(), **stats, "max": counts.get_max_value()}
        known = counts.get_total_count() > 0
        return {name: value / 1000 if known else None for name, value in stats.items()}
