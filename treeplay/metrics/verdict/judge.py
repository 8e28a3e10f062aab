"""The change in one metric, and the verdict on it."""

import math
from collections.abc import Callable

import numpy as np

from treeplay.metrics.catalogue import JUDGED, Metric
from treeplay.metrics.verdict.estimate import (
    CONFIDENCE,
    SPANS,
    Estimate,
    Figure,
    plain,
    ratio_of,
    resample,
    spans,
    t_quantile,
)
from treeplay.metrics.verdict.pair import Pair
from treeplay.settings import VerdictOptions
from treeplay.store.comparison import JudgedMetric, Thresholds, Verdict
from treeplay.store.result import ClientSeries, Column


def thresholds_of(options: VerdictOptions) -> Thresholds:
    return Thresholds(
        throughput=options.throughput_threshold,
        latency=options.latency_threshold,
        latency_ms=options.latency_floor_ms,
        failures=options.failure_threshold,
        prefix_hit=options.hit_threshold,
    )


def estimate_change(metric: Metric, pair: Pair) -> Estimate | None:
    if metric.by_pairs and pair.count and (estimate := metric.by_pairs(pair)):
        return estimate
    base, new = pair.results
    estimate = plain(metric.of(base), metric.of(new), metric.unit == "share")
    if estimate and metric.over_time:
        before, after = (_over_time(result.series, metric.over_time) for result in pair.results)
        if by_span := resample(before, after):
            estimate.errors = by_span.errors
    return estimate


def _over_time(series: ClientSeries, column: Callable[[ClientSeries], Column]) -> Figure:
    t_s, values = np.array(series.t_s, np.float64), np.array(column(series), np.float64)
    rows = (t_s > 0) & ~np.isnan(values)
    return ratio_of(values[rows], np.ones(rows.sum()), [spans(t_s[rows])])


def judge_change(
    metric: Metric, estimate: Estimate, limits: Thresholds, alpha: float, seconds: float
) -> JudgedMetric:
    """`alpha` is the point's share of the chance of a false alarm."""
    # All metrics of a night move together, so the nightly noise takes no share for each.
    within, nightly = estimate.margin(alpha / len(JUDGED)), estimate.nightly_margin(alpha)
    interval, worse_by = estimate.interval(), metric.worse * estimate.change
    verdict: Verdict = "too_noisy"
    settle_s = None
    if metric.threshold and within is not None and interval:
        threshold = metric.threshold(limits, estimate.base)
        if abs(worse_by) > threshold:
            needed, risk = abs(estimate.delta), alpha / len(JUDGED)
            if needed > max(within, nightly):
                verdict = "regressed" if worse_by > 0 else "improved"
        else:
            # To rule a regression out risks no false alarm, so the plain interval serves.
            needed, risk = max(threshold - worse_by, threshold / 4), 1 - CONFIDENCE
            nightly = estimate.nightly_margin(1 - CONFIDENCE)
            if max(metric.worse * end for end in interval) <= threshold:
                verdict = "unchanged"
        if verdict == "too_noisy" and needed > nightly:
            # The error falls with the root of the length, and a longer run has its fill of spans.
            margin = max(t_quantile(risk, max(df, SPANS - 1)) * se for se, df in estimate.errors)
            settle_s = math.ceil(seconds * max((margin / needed) ** 2, 1.5))
    return JudgedMetric(
        name=metric.name,
        title=metric.title,
        unit=metric.unit,
        base=estimate.base,
        new=estimate.new,
        change=estimate.change,
        interval=interval,
        verdict=verdict if metric.threshold else None,
        settle_s=settle_s,
    )
