"""This module builds the server's time series for each DP rank, and reads them back as arrays.

Each interval holds the mean of each gauge and the increase of each counter. Memory is bounded:
whenever there are too many intervals, neighbouring pairs are merged.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import astuple

from treeplay.metrics.table import Floats
from treeplay.store.record import NS_PER_S
from treeplay.store.result import Result, ServerSeries
from treeplay.store.sample import GAUGES, RankReading, Reading

_MAX_INTERVALS = 600
_SUMMED_OVER_RANKS = ("running", "queued")

_RankColumn = tuple[str, str]  # a rank's name and a column's name


@dataclass
class _Interval:
    end_ns: int = 0
    sums: dict[_RankColumn, float] = field(default_factory=lambda: defaultdict(float))
    # Only gauges have a count of readings, so a gauge is averaged and a counter is summed.
    readings: dict[_RankColumn, int] = field(default_factory=lambda: defaultdict(int))

    def value(self, key: _RankColumn) -> float | None:
        if key not in self.sums:
            return None
        value = round(self.sums[key] / self.readings.get(key, 1), 4)
        return int(value) if value % 1 == 0 and value < 2**53 else value


class SeriesBuilder:
    def __init__(self, window_start_ns: int, window_end_ns: int) -> None:
        self.peak: dict[str, float | None] = dict.fromkeys((*GAUGES, "host_usage"))
        self._start_ns, self._end_ns = window_start_ns, window_end_ns
        # Intervals are counted from the window's start, so none mixes warm-up and window.
        self._width_ns = NS_PER_S // 8
        self._intervals: dict[int, _Interval] = defaultdict(_Interval)
        self._previous: dict[_RankColumn, float] = {}
        self._roles: dict[str, str | None] = {}

    def add(self, t_ns: int, readings: dict[str, Reading]) -> None:
        interval = self._intervals[_divide_rounding_up(t_ns - self._start_ns, self._width_ns)]
        interval.end_ns = t_ns
        gauges = defaultdict(list)
        for source, reading in readings.items():
            for number, rank in reading.ranks.items():
                name = f"{source}#{number}"
                self._add_counters(interval, name, rank, (t_ns - self._start_ns) / NS_PER_S)
                self._roles[name] = reading.role
                for column, value in _gauges(rank).items():
                    interval.sums[name, column] += value
                    interval.readings[name, column] += 1
                    gauges[column].append(value)
        if self._start_ns <= t_ns <= self._end_ns:
            for column, values in gauges.items():
                value = sum(values) if column in _SUMMED_OVER_RANKS else max(values)
                self.peak[column] = max(value, self.peak[column] or 0)
        while len(self._intervals) > _MAX_INTERVALS:
            self._widen()

    def series(self) -> ServerSeries:
        intervals = [self._intervals[index] for index in sorted(self._intervals)]
        ranks: dict[str, dict[str, Any]] = {
            name: {"role": role} for name, role in sorted(self._roles.items())
        }
        for name, column in sorted({key for interval in intervals for key in interval.sums}):
            ranks[name][column] = [interval.value((name, column)) for interval in intervals]
        t_s = [round((interval.end_ns - self._start_ns) / NS_PER_S, 3) for interval in intervals]
        return ServerSeries(t_s, ranks)

    def _add_counters(self, interval: _Interval, name: str, rank: RankReading, t_s: float) -> None:
        columns = list(zip(RankReading.__struct_fields__, astuple(rank), strict=True))
        for column, value in [*columns[len(GAUGES) :], ("seconds", t_s)]:
            if value is None:
                continue
            before = self._previous.get((name, column))
            if before is None and name in self._roles and not column.startswith("timed_"):
                before = 0  # A metrics page lists a counter only after its first increase.
            if before is not None and value >= before:
                interval.sums[name, column] += value - before
            self._previous[name, column] = value

    def _widen(self) -> None:
        merged: dict[int, _Interval] = defaultdict(_Interval)
        for index, interval in sorted(self._intervals.items()):
            wider = merged[_divide_rounding_up(index, 2)]
            wider.end_ns = interval.end_ns
            for key, value in interval.sums.items():
                wider.sums[key] += value
            for key, count in interval.readings.items():
                wider.readings[key] += count
        self._intervals = merged
        self._width_ns *= 2


def _gauges(rank: RankReading) -> dict[str, float]:
    gauges = {name: value for name in GAUGES if (value := getattr(rank, name)) is not None}
    if rank.host_used_tokens is not None and rank.host_total_tokens:
        gauges["host_usage"] = rank.host_used_tokens / rank.host_total_tokens
    return gauges


def _divide_rounding_up(value: int, divisor: int) -> int:
    return -(-value // divisor)


def rank_columns(result: Result, *names: str, without: str | None = None) -> Floats:
    """Return the named series as `[column, rank, interval]`, with NaN for unknown values.

    Ranks that lack the first column, or whose role is `without`, are left out.
    """
    series = result.server_metrics.series
    unknown = [None] * len(series.t_s)
    ranks = [rank for rank in series.ranks.values() if names[0] in rank]
    if without:
        ranks = [rank for rank in ranks if rank["role"] != without]
    columns = [[rank.get(name, unknown) for rank in ranks] for name in names]
    return np.array(columns, np.float64).reshape(len(names), len(ranks), len(unknown))


def rank_columns_in_window(
    result: Result, *names: str, without: str | None = None
) -> tuple[Floats, Floats]:
    """Return `rank_columns` for the window only, and the time at which each interval ends."""
    t_s = np.array(result.server_metrics.series.t_s)
    inside = (t_s > 0) & (t_s <= result.window.seconds)
    return rank_columns(result, *names, without=without)[:, :, inside], t_s[inside]
