"""This module lists the metrics that a verdict judges, each with its threshold and its measures.

A measure is one way to obtain a metric's values, such as from the calibration or from the server's
counters. A metric lists its measures in order of preference, and uses the first that the runs have.
Measures are cached and compared by identity, so metrics that share one must name the same object.

Decode time per token is the decode step time divided by the acceptance length, so a longer step
that accepts more tokens is not a loss.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from treeplay.metrics import catalogue
from treeplay.store.codes import MicrobenchmarkId
from treeplay.store.comparison import Source, Thresholds
from treeplay.store.result import Result
from treeplay.verdict.bootstrap import StandardError
from treeplay.verdict.measure import calibration, counters, records
from treeplay.verdict.measure.records import as_tok_s
from treeplay.verdict.measure.runs import (
    ComparedRuns,
    Measure,
    Measurements,
    per_run,
    valid_calibration,
)
from treeplay.verdict.model import Group, Measurement, Series, combined_error

LOWER, HIGHER = -1, 1  # the direction in which a metric gets worse
Threshold = Callable[[Thresholds, float], float]  # Its second argument is the baseline's value.


@dataclass(frozen=True)
class Metric:
    name: str
    title: str
    unit: str  # A "share" changes by percentage points, and any other unit by a ratio.
    worse: int
    threshold: Threshold
    measures: Sequence[Measure]
    microbenchmark: MicrobenchmarkId | None = None
    is_primary: bool = False  # A point is unchanged only if all its primary metrics are.
    # The most precise metric of decode speed is primary, and also gets half of alpha.
    is_main_decode_metric: bool = False
    explains_token_time: bool = False  # It is a component of decode time per token.

    def measure_for(self, runs: ComparedRuns, group: Group) -> Measure:
        """Return the first measure that all runs of the group have.

        If there is none, return the one that the latest run and the most other runs have. The
        choice never depends on the measured values.
        """

        def coverage(measure: Measure) -> tuple[bool, int]:
            measurements = runs.measured(measure)
            return bool(measurements[group[-1]]), sum(bool(measurements[index]) for index in group)

        for measure in self.measures:
            if coverage(measure) == (True, len(group)):
                return measure
        return max(self.measures, key=coverage)

    def series(self, runs: ComparedRuns, group: Group) -> Series:
        """Return the metric of all runs, by the measure that suits the group."""
        measurements = runs.measured(self.measure_for(runs, group))
        return Series(measurements, runs.launches, self.unit == "share", self.worse)


def threshold(name: str, times: float = 1.0) -> Threshold:
    """Return a threshold that is a multiple of the named field of `Thresholds`."""
    return lambda thresholds, _: times * float(getattr(thresholds, name))


def latency_threshold(thresholds: Thresholds, base_ms: float) -> float:
    """Return the relative latency threshold, raised if it is below the floor in milliseconds."""
    return max(thresholds.latency, thresholds.latency_ms / base_ms)


def _one_without_speculation(accept_length: Measure) -> Measure:
    """Wrap a measure of acceptance length so that a server that does not speculate gets 1."""

    def does_not_speculate(result: Result) -> bool:
        if result.server.speculative is False:
            return True
        calibrated = valid_calibration(result)
        steps = calibrated.steps if calibrated else []
        has_one_token_steps = bool(steps) and all(step.steps_from == "tokens" for step in steps)
        return has_one_token_steps and not result.accept_length.mean

    one = Measurement(1.0, StandardError(), Source.TOTALS)
    return lambda runs: [
        one if does_not_speculate(result) else measurement
        for measurement, result in zip(runs.measured(accept_length), runs.results, strict=True)
    ]


def _per_token(step_ms: Measure, keeps_scale: bool = False) -> Measure:
    """Return a measure that divides decode step time by the acceptance length.

    With `keeps_scale`, multiply by the first run's acceptance length, so that the value still reads
    as milliseconds per step.
    """

    def measure(runs: ComparedRuns) -> Measurements:
        accept_lengths = ACCEPT_LENGTH.series(runs, range(len(runs.all))).measurements
        scale = 1.0
        if keeps_scale:
            scale = next((accept.value for accept in accept_lengths if accept), 1.0)

        def divided(step: Measurement | None, accept: Measurement | None) -> Measurement | None:
            if not (step and accept) or step.source == Source.CALIBRATED_TOKENS:
                return step if keeps_scale else None
            value = step.value * scale / accept.value
            error = combined_error(step.error, accept.error)
            extra_sd = math.hypot(step.extra_sd, accept.extra_sd)
            return step._replace(value=value, error=error, extra_sd=extra_sd)

        return list(map(divided, runs.measured(step_ms), accept_lengths))

    return measure


def _from_catalogue(
    name: str, worse: int, threshold: Threshold, measures: Sequence[Measure], **role: bool
) -> Metric:
    """Return a metric that takes its title and its unit from the catalogue of a run's metrics."""
    entry = catalogue.METRICS[name]
    return Metric(
        name, entry.title, entry.unit, worse, threshold, measures, microbenchmark=None, **role
    )


_TPOT_P50 = records.tpot("p50")
_ACCEPT_LENGTHS = [
    _one_without_speculation(records.paired_accept_length),
    _one_without_speculation(records.counted_accept_length),
    _one_without_speculation(calibration.accept_length),
]
_TRACE_TOKEN_TIME = _per_token(calibration.trace_step_ms)
_REPLAY_TOKEN_TIME = _per_token(counters.step_ms)
_FIXED_TOKEN_TIME = _per_token(calibration.fixed_step_ms)

# fmt: off
ACCEPT_LENGTH = _from_catalogue(
    "accept_length", LOWER, threshold("throughput"), _ACCEPT_LENGTHS, explains_token_time=True)
STEP_TIME = Metric(
    "step_time", "Decode step time", "ms", HIGHER, threshold("step"),
    [calibration.trace_step_ms, counters.step_ms, calibration.fixed_step_ms],
    explains_token_time=True)
TOKEN_TIME = Metric(
    "token_time", "Decode time per token", "ms", HIGHER, threshold("step"),
    [_TRACE_TOKEN_TIME, calibration.trace_token_ms, _REPLAY_TOKEN_TIME,
     _FIXED_TOKEN_TIME, calibration.fixed_token_ms])
# These four keep stored names that mislead, such as "stall_share" for freezes. Use the constants.
BAD_REQUEST_SHARE = Metric(
    "failure_rate", "Bad request rate", "share", HIGHER, threshold("failures"),
    [records.bad_request_share], is_primary=True)
FREEZE_SHARE = Metric(
    "stall_share", "Time lost to freezes in the calibration", "share", HIGHER,
    threshold("throughput"), [calibration.freeze_share], is_primary=True)
FRONT_END_MS_PER_10K = Metric(
    "front_end", "Front end time per 10k prompt tokens", "ms", HIGHER, latency_threshold,
    [per_run(calibration.front_end_ms)])
LARGEST_BATCH = Metric(
    "held_batch", "Largest running batch", "requests", LOWER, threshold("latency"),
    [calibration.largest_batch])

METRICS = {metric.name: metric for metric in (
    _from_catalogue("output_tok_s", LOWER, threshold("throughput"),
                    [records.paired_output_tok_s, records.whole_run_output_tok_s]),
    _from_catalogue("user_tok_s", LOWER, threshold("throughput"),
                    [as_tok_s(_TPOT_P50.paired), as_tok_s(_TPOT_P50.whole_run)]),
    _from_catalogue("user_tok_s_mean", LOWER, threshold("throughput"),
                    [as_tok_s(records.token_weighted_tpot_ms),
                     as_tok_s(records.tpot("mean").whole_run)]),
    _from_catalogue("ttft_mean_ms", HIGHER, latency_threshold, records.ttft("mean")),
    _from_catalogue("ttft_p50_ms", HIGHER, latency_threshold, records.ttft("p50")),
    _from_catalogue("ttft_p90_ms", HIGHER, latency_threshold, records.ttft("p90")),
    # TPOT p50 is the reciprocal of tok/s per user, so the two share a threshold and a verdict.
    _from_catalogue("tpot_p50_ms", HIGHER, threshold("throughput"), _TPOT_P50),
    _from_catalogue("tpot_p90_ms", HIGHER, threshold("latency"), records.tpot("p90")),
    _from_catalogue("e2e_mean_ms", HIGHER, latency_threshold, records.e2e("mean"), is_primary=True),
    BAD_REQUEST_SHARE,
    _from_catalogue("prefix_hit", LOWER, threshold("prefix_hit"),
                    [records.paired_prefix_hit, records.whole_run_prefix_hit,
                     per_run(calibration.prefix_hit)], is_primary=True),
    ACCEPT_LENGTH,
    STEP_TIME,
    Metric("prefill_speed", "Prefill speed", "tok/s", LOWER, threshold("prefill"),
           [calibration.prefill_tok_s, counters.priming_prefill_tok_s], is_primary=True),
    TOKEN_TIME,
    Metric("fixed_token_time", "Decode time per token in fixed batches", "ms", HIGHER,
           threshold("step"), [_FIXED_TOKEN_TIME, calibration.fixed_token_ms]),
    Metric("replay_token_time", "Decode time per token in the replay", "ms", HIGHER,
           threshold("step"), [_REPLAY_TOKEN_TIME]),
    FREEZE_SHARE,
    Metric("silent_share", "Share of time with no output", "share", HIGHER,
           threshold("step"), [records.silent_share]),
    FRONT_END_MS_PER_10K,
    LARGEST_BATCH,
)}
# fmt: on


def metrics_to_test(runs: ComparedRuns, base: Group, new: Group) -> list[Metric]:
    """Return the metrics to test between two groups, followed by one for each microbenchmark.

    A metric that would only repeat another is left out, and one is marked as the main metric.
    """
    both = [*base, *new]
    token_time_measure = TOKEN_TIME.measure_for(runs, both)
    accept_lengths = ACCEPT_LENGTH.series(runs, both).measurements
    speculates = any(accept and accept.value != 1 for accept in accept_lengths)
    metrics = {}
    for name, metric in METRICS.items():
        repeats_token_time = metric is not TOKEN_TIME and token_time_measure in metric.measures
        if not repeats_token_time and (speculates or metric is not ACCEPT_LENGTH):
            metrics[name] = metric

    def is_on_both_sides(name: str) -> bool:
        series = METRICS[name].series(runs, both)
        return name in metrics and bool(series.measured_in(base) and series.measured_in(new))

    # The replay shows the size of a slowdown, but only a calibration is precise enough to rule one
    # out. Tok/s per user is the fallback for an uncalibrated server that does not time its steps.
    if token_time_measure is _REPLAY_TOKEN_TIME:
        candidates = ["fixed_token_time", "token_time", "user_tok_s_mean"]
    else:
        candidates = ["token_time", "fixed_token_time", "user_tok_s_mean"]
    main = next(filter(is_on_both_sides, candidates), None)
    if main:
        metrics[main] = replace(metrics[main], is_primary=True, is_main_decode_metric=True)
    if main == "user_tok_s_mean" and speculates:
        # There is no decode time per token to explain, so acceptance length is judged by itself.
        metrics[ACCEPT_LENGTH.name] = replace(ACCEPT_LENGTH, explains_token_time=False)

    microbenchmarks = [
        _microbenchmark_metric(key, calibration.is_front_end_limited(runs, key))
        for key in calibration.microbenchmarks_of(runs.results[both[-1]])
    ]
    return [*metrics.values(), *microbenchmarks]


@cache
def microbenchmark_measure(key: MicrobenchmarkId) -> Measure:
    """Return the same object for the same key, so that the measure is computed only once."""
    return partial(calibration.microbenchmark_ms, key)


@cache
def _microbenchmark_metric(key: MicrobenchmarkId, is_front_end_limited: bool) -> Metric:
    """Return the metric of one microbenchmark.

    A decode step time is given at the first run's acceptance length, so that trading one against
    the other is not a change.
    """
    name = key.metric_name
    measure = microbenchmark_measure(key)
    if key.kind == "prefill":
        return Metric(name, key.title, "ms", HIGHER, latency_threshold, [measure], key)
    step_threshold = threshold("latency") if is_front_end_limited else threshold("step", times=2)
    step_ms = _per_token(measure, keeps_scale=True)
    return Metric(name, key.title, "ms", HIGHER, step_threshold, [step_ms], key)
