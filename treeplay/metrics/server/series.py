"""The server's series by rank, in bounded memory: a long run gets wider intervals."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import astuple

from treeplay.store.record import NS_PER_S
from treeplay.store.result import ServerSeries
from treeplay.store.sample import GAUGES, RankReading, Reading

MAX_POINTS = 600
_SUMMED_OVER_RANKS = ("running", "queued")

_RankColumn = tuple[str, str]


@dataclass
class _Interval:
    end_ns: int = 0
    sums: dict[_RankColumn, float] = field(default_factory=lambda: defaultdict(float))
    readings: dict[_RankColumn, int] = field(default_factory=lambda: defaultdict(int))  # of gauges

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
        interval = self._intervals[-((self._start_ns - t_ns) // self._width_ns)]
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
        while len(self._intervals) > MAX_POINTS:
            self._widen()

    def series(self) -> ServerSeries:
        intervals = [self._intervals[index] for index in sorted(self._intervals)]
        ranks: dict[str, dict[str, Any]] = {
            name: {"role": role} for name, role in sorted(self._roles.items())
        }
        for key in sorted({key for interval in intervals for key in interval.sums}):
            ranks[key[0]][key[1]] = [interval.value(key) for interval in intervals]
        t_s = [round((interval.end_ns - self._start_ns) / NS_PER_S, 3) for interval in intervals]
        return ServerSeries(t_s, ranks)

    def _add_counters(self, interval: _Interval, name: str, rank: RankReading, t_s: float) -> None:
        columns = list(zip(RankReading.__struct_fields__, astuple(rank), strict=True))
        for column, value in [*columns[len(GAUGES) :], ("seconds", t_s)]:
            if value is None:
                continue
            before = self._previous.get((name, column))
            if before is None and name in self._roles and not column.startswith("timed_"):
                before = 0  # /metrics lists a counter only after its first increase.
            if before is not None and value >= before:
                interval.sums[name, column] += value - before
            self._previous[name, column] = value

    def _widen(self) -> None:
        merged: dict[int, _Interval] = defaultdict(_Interval)
        for index, interval in sorted(self._intervals.items()):
            wider = merged[-(-index // 2)]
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
