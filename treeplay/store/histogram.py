"""Histograms of microseconds, for what is too frequent to keep: chunk gaps and loop lag."""

from collections import Counter
from collections.abc import Iterable
from math import exp, log

from hdrh.histogram import HdrHistogram

from treeplay.store.result import HistogramStats

_LONGEST_US = 24 * 3600 * 10**6
_STEPS_AN_E = 128  # each step is 0.8% longer than the one before


def steps_of(values_ns: Iterable[float]) -> list[int]:
    """Recording is slow, so values are first counted by steps about as wide as a bucket."""
    return [round(log(ns / 1000) * _STEPS_AN_E) if ns > 1000 else 0 for ns in values_ns]


class Histogram:
    def __init__(self, encoded: Iterable[str] = ()) -> None:
        """Merges any histograms given; percentiles of several are never averaged."""
        self.steps: Counter[int] = Counter()  # yet to be recorded
        self._counts = HdrHistogram(1, _LONGEST_US, 2)
        for text in filter(None, encoded):
            self._counts.decode_and_add(text)

    def add(self, values_ns: Iterable[float]) -> None:
        self.steps.update(steps_of(values_ns))

    def encode(self) -> str:
        counts = self._recorded()
        return str(counts.encode().decode()) if counts.get_total_count() else ""

    def in_ms(self) -> HistogramStats:
        counts = self._recorded()
        tail = map(counts.get_value_at_percentile, (50, 90, 99))
        stats_us = counts.get_mean_value(), *tail, counts.get_max_value()
        return HistogramStats(*(us / 1000 if counts.get_total_count() else None for us in stats_us))

    def _recorded(self) -> HdrHistogram:
        for step, count in self.steps.items():
            self._counts.record_value(min(round(exp(step / _STEPS_AN_E)), _LONGEST_US), count)
        self.steps.clear()
        return self._counts
