"""This module keeps histograms of values too frequent to store: ITL and event loop lag."""

from collections import Counter
from collections.abc import Iterable
from math import exp, log

from hdrh.histogram import HdrHistogram

from treeplay.store.result import HistogramStats

_MAX_US = 24 * 3600 * 10**6
_BUCKETS_PER_E_FOLD = 128  # Each bucket's value is 0.8% above the previous one's.


def log_buckets(values_ns: Iterable[float]) -> list[int]:
    """Return each value's logarithmic bucket.

    Recording into an HdrHistogram is slow, so values are first counted in these buckets, which are
    about as wide as its own.
    """
    return [round(log(ns / 1000) * _BUCKETS_PER_E_FOLD) if ns > 1000 else 0 for ns in values_ns]


class Histogram:
    def __init__(self, encoded: Iterable[str] = ()) -> None:
        """Merge the encoded histograms. Averaging their percentiles instead would be wrong."""
        # counts by bucket, not yet in the HdrHistogram
        self.pending_buckets: Counter[int] = Counter()
        self._counts = HdrHistogram(1, _MAX_US, 2)
        for text in filter(None, encoded):
            self._counts.decode_and_add(text)

    def add(self, values_ns: Iterable[float]) -> None:
        self.pending_buckets.update(log_buckets(values_ns))

    def encode(self) -> str:
        counts = self._flushed()
        return str(counts.encode().decode()) if counts.get_total_count() else ""

    def in_ms(self) -> HistogramStats:
        counts = self._flushed()
        if not counts.get_total_count():
            return HistogramStats(None, None, None, None, None)
        percentiles = map(counts.get_value_at_percentile, (50, 90, 99))
        stats_us = counts.get_mean_value(), *percentiles, counts.get_max_value()
        return HistogramStats(*(us / 1000 for us in stats_us))

    def _flushed(self) -> HdrHistogram:
        for bucket, count in self.pending_buckets.items():
            self._counts.record_value(min(round(exp(bucket / _BUCKETS_PER_E_FOLD)), _MAX_US), count)
        self.pending_buckets.clear()
        return self._counts
