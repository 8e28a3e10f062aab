"""Compute the harness's statistics and time slices for every series of the saved pages.

The time slices of all series together can take gigabytes. So a series' `timeslices` is a function,
which is called as the file is written.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treeplay.reports.inferencex.requests import PERCENTILES, Json, basic_stats, harness_stats
from treeplay.reports.inferencex.series.families import SeriesLines, series_of
from treeplay.reports.inferencex.series.saved_pages import SourcePages, Values
from treeplay.store.record import NS_PER_S

_MAX_SLICES = 100_000
_UNITS = {
    **{name: name for name in ("seconds", "bytes", "tokens", "requests", "blocks", "ratio")},
    **{"ms": "milliseconds", "reqs": "requests", "perc": "percent", "percent": "percent"},
}


def page_series(sources: list[SourcePages], origin_ns: int, slice_s: float | None) -> Json:
    """Return the `metrics` object of server_metrics_export.json."""
    start_ns = min(source.times_ns[0] for source in sources)
    end_ns = max(source.times_ns[-1] for source in sources)
    slices = _Slices(start_ns, end_ns, origin_ns, slice_s or 1.0)
    metrics: Json = {}
    for source in sources:
        times_ns = np.array(source.times_ns, float)
        for lines in series_of(source.lines):
            series = _SERIES_CLASSES.get(lines.kind, _GaugeSeries)(source, times_ns, lines, slices)
            figures = series.figures()
            if figures is None:
                continue
            if slice_s and figures["stats"] and figures["stats"].get("count") != 0:
                figures["timeslices"] = partial(_timeslices, series)
            attributes = {"type": lines.kind, "description": lines.description}
            if unit := _UNITS.get(lines.name.replace(":", "_").rpartition("_")[2]):
                attributes["unit"] = unit
            family = metrics.setdefault(lines.name, attributes | {"series": []})
            family["series"].append({"endpoint_url": source.url, "labels": lines.labels, **figures})
    for family in metrics.values():
        # If one series has no statistics, InferenceX would report the sum of the rest as the total.
        if not all(entry["stats"] for entry in family["series"]):
            family["series"] = [entry | {"stats": None} for entry in family["series"]]
    return dict(sorted(metrics.items()))


class _Slices:
    """All series share these time slices, so that a plot can add them up by `start_ns`."""

    def __init__(self, start_ns: int, end_ns: int, origin_ns: int, seconds: float) -> None:
        step_ns = max(round(seconds * NS_PER_S), (end_ns - start_ns) // _MAX_SLICES, 1)
        edges_ns = [*range(start_ns, end_ns, step_ns), end_ns]
        self.edges_ns: Values = np.array(edges_ns, float)
        self.seconds: Values = np.diff(self.edges_ns) / NS_PER_S
        self.is_complete = np.diff(edges_ns) == step_ns
        self.spans: list[Json] = []
        for from_ns, to_ns in pairwise(edges_ns):
            span: Json = {"start_ns": origin_ns + from_ns, "end_ns": origin_ns + to_ns}
            if to_ns - from_ns != step_ns:
                span["is_complete"] = False
            self.spans.append(span)


class _PageSeries:
    def __init__(
        self, source: SourcePages, times_ns: Values, lines: SeriesLines, slices: _Slices
    ) -> None:
        self._source = source
        self._times_ns = times_ns
        self._lines = lines
        self._slices = slices

    def figures(self) -> Json | None:
        """Return the series' statistics, or None if it never had a value.

        `stats` is None if the series' increase is unknown.
        """
        raise NotImplementedError

    def timeslices(self) -> Iterator[Json]:
        raise NotImplementedError

    def _seconds(self) -> float:
        return float(self._times_ns[-1] - self._times_ns[0]) / NS_PER_S

    def _running_total(self, line: int) -> Values:
        """Return a counter's value on each page: 0 before it appears, and its last while absent.

        A server lists a counter only after its first increase.
        """
        values = self._source.values(line)
        is_absent = np.isnan(values)
        if not is_absent.any():
            return values
        latest = np.maximum.accumulate(np.where(is_absent, 0, np.arange(len(values))))
        return np.nan_to_num(values[latest])

    def _only_rises(self, totals: Values) -> bool:
        return self._seconds() > 0 and bool((np.diff(totals) >= 0).all())


class _GaugeSeries(_PageSeries):
    def figures(self) -> Json | None:
        _, values = self._present()
        return {"stats": harness_stats(values, ddof=1)} if len(values) else None

    def timeslices(self) -> Iterator[Json]:
        """Yield the mean and range of each slice that holds a scrape."""
        times_ns, values = self._present()
        if not (spans := self._slices.spans):
            return
        slice_indices = np.searchsorted(self._slices.edges_ns[1:-1], times_ns, "right")
        used, firsts, counts = np.unique(slice_indices, return_index=True, return_counts=True)
        means = np.add.reduceat(values, firsts) / counts
        lows = np.minimum.reduceat(values, firsts)
        highs = np.maximum.reduceat(values, firsts)
        for index, mean, low, high in _rows(used, means, lows, highs):
            yield {**spans[index], "avg": mean, "min": low, "max": high}

    def _present(self) -> tuple[Values, Values]:
        values = self._source.values(self._lines.parts["value"])
        is_present = ~np.isnan(values)
        return self._times_ns[is_present], values[is_present]


class _CounterSeries(_PageSeries):
    def figures(self) -> Json | None:
        if np.isnan(self._source.values(self._lines.parts["value"])).all():
            return None
        totals = self._running_total(self._lines.parts["value"])
        if not self._only_rises(totals):
            return {"stats": None}
        total = float(totals[-1] - totals[0])
        stats = {"total": total, "rate": total / self._seconds()}
        rates = (self._increases(totals) / self._slices.seconds)[self._slices.is_complete]
        if len(rates):
            stats |= {f"rate_{name}": value for name, value in basic_stats(rates, ddof=1).items()}
        return {"stats": stats}

    def timeslices(self) -> Iterator[Json]:
        increases = self._increases(self._running_total(self._lines.parts["value"]))
        rows = _rows(increases, increases / self._slices.seconds)
        for span, (total, rate) in zip(self._slices.spans, rows, strict=True):
            yield {**span, "total": total, "rate": rate}

    def _increases(self, totals: Values) -> Values:
        """Return the counter's increase in each slice, by interpolation.

        Scrapes are about one slice apart, so some slices would otherwise get two and some none.
        """
        return np.diff(np.interp(self._slices.edges_ns, self._times_ns, totals))


class _HistogramSeries(_PageSeries):
    def figures(self) -> Json | None:
        totals = self._running_totals()
        counts, _, *buckets = totals
        # A float cannot count exactly from 2**53 up, so such an increase is unknown.
        if not all(
            self._only_rises(row) and row[-1] - row[0] < 2**53 for row in (counts, *buckets)
        ):
            return {"stats": None}
        count, total, *within = (totals[:, -1] - totals[:, 0]).tolist()
        by_bound = dict(zip(self._lines.buckets, map(int, within), strict=True))
        stats: Json = {"count": int(count)}
        if count:
            stats |= {"count_rate": count / self._seconds(), "sum": total}
            stats |= {"sum_rate": total / self._seconds(), "avg": total / count}
            stats |= _percentile_estimates(by_bound, count)
        return {"stats": stats, "buckets": by_bound}

    def timeslices(self) -> Iterator[Json]:
        pages = np.searchsorted(self._times_ns, self._slices.edges_ns, "right") - 1
        increases = np.diff(self._running_totals()[:, np.maximum(pages, 0)])
        rows = _rows(increases[0].astype(int), increases[1], increases[2:].T.astype(int))
        for span, (count, total, within) in zip(self._slices.spans, rows, strict=True):
            buckets = dict(zip(self._lines.buckets, within, strict=True))
            mean = total / count if count else 0.0
            yield {**span, "count": count, "sum": total, "avg": mean, "buckets": buckets}

    def _running_totals(self) -> Values:
        """Return a row of values for the count, one for the sum, and one for each bucket."""
        lines = self._lines.parts["count"], self._lines.parts["sum"], *self._lines.buckets.values()
        return np.array(list(map(self._running_total, lines)))


_SERIES_CLASSES = {"counter": _CounterSeries, "histogram": _HistogramSeries}


def _timeslices(series: _PageSeries) -> list[Json]:
    return list(series.timeslices())


def _rows(*columns: NDArray[Any]) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.tolist() for column in columns), strict=True)


def _percentile_estimates(buckets: dict[str, int], count: float) -> Json:
    """Estimate percentiles as Prometheus does: linearly in a bucket, and at most the last bound."""
    try:
        points = sorted((float(bound), within) for bound, within in buckets.items())
    except ValueError:
        return {}
    points = [(bound, within) for bound, within in points if math.isfinite(bound)]
    if not points:
        return {}
    steps = list(pairwise([(min(points[0][0], 0), 0), *points]))

    def estimate(rank: float) -> float:
        for (low, below), (high, within) in steps:
            if below < rank <= within:
                return low + (high - low) * (rank - below) / (within - below)
        return points[-1][0]

    return {f"p{p}_estimate": estimate(count * p / 100) for p in PERCENTILES}
