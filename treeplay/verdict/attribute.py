"""This module attributes a change to its cause, by arithmetic on the time of the mean request.

    request = front end + queue + prefill + decode
    prefill = uncached tokens / prefill speed
    decode  = tokens / acceptance length x step time + pauses for other requests' prefills + freezes

Each factor is tested under the same model as the metrics, one-sided at alpha. Its effect is its
relative change times the baseline time that it affects: a 10% longer step adds 10% of the time
spent in decode steps. What the effects do not add up to is unexplained.

A factor is blamed if it moved significantly and past its threshold, and if its effect is at least
a quarter of both the largest effect and the whole change. A factor that was measured under load is
not blamed if one of its confounders may have moved it. A longer queue, for example, is a cause only
if service did not slow down, or if the server runs fewer requests at once.

Sometimes no factor qualifies. That is usual for DP attention without a calibration, and for the
HTTP front end of a server with PD disaggregation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from treeplay.store.codes import MicrobenchmarkId
from treeplay.store.comparison import Cause, Change, Factor, Source, Thresholds
from treeplay.store.result import Result
from treeplay.verdict.constants import ALPHA, MIN_BLAMED_SHARE
from treeplay.verdict.decide import MetricTest
from treeplay.verdict.measure import calibration, counters, records
from treeplay.verdict.measure.runs import (
    ComparedRuns,
    Measure,
    mean_prompt_tokens,
    per_run,
    valid_calibration,
)
from treeplay.verdict.metrics import (
    ACCEPT_LENGTH,
    FREEZE_SHARE,
    FRONT_END_MS_PER_10K,
    HIGHER,
    LARGEST_BATCH,
    METRICS,
    STEP_TIME,
    TOKEN_TIME,
    Metric,
    latency_threshold,
    microbenchmark_measure,
    threshold,
)
from treeplay.verdict.model import Contrast, Group, contrast

_QUEUE = Metric(
    "queueing", "Queueing", "ms", HIGHER, latency_threshold, [per_run(counters.queue_ms)]
)
_IMBALANCE = Metric(
    "imbalance", "Imbalance between ranks", "ratio", HIGHER, threshold("latency"),
    [per_run(counters.imbalance)],
)  # fmt: skip
_FREEZES = "stalls"  # Despite its stored name, this factor does not cover stalled requests.
_DEVICE_HIT = "prefix_hit.device"
_device_hit_rate = partial(records.whole_run_prefix_hit, tier="device")

# These two confounders are not factors themselves.
_BATCH_CAP = "a cap on the batch size"
_SLOWER_DECODING = "slower decoding, for any reason"


class _FactorSpec(NamedTuple):
    title: str
    unit: str
    # The confounders also move this factor under load. If one of them may have moved, only the
    # calibration can show that this factor is a cause.
    confounders: tuple[str, ...] = ()


_PREFILL_FACTORS = ("imbalance", "prefix_hit", _DEVICE_HIT, "prefill_speed")
_FACTORS = {
    "step_time": _FactorSpec("Decode step time at equal load", "ms", ("imbalance", _BATCH_CAP)),
    "accept_length": _FactorSpec("Acceptance length", "tokens"),
    "prefix_hit": _FactorSpec("Prefix hit rate", "share", ("imbalance",)),
    _DEVICE_HIT: _FactorSpec(
        "Prefix hit rate on the device tier", "share", ("imbalance", "prefix_hit")
    ),
    "prefill_speed": _FactorSpec(
        "Prefill speed", "tok/s", ("imbalance", "prefix_hit", _DEVICE_HIT, _BATCH_CAP)
    ),
    "imbalance": _FactorSpec(_IMBALANCE.title, "ratio"),
    "queueing": _FactorSpec(
        _QUEUE.title,
        "ms",
        (*_PREFILL_FACTORS, "step_time", "accept_length", _FREEZES, _SLOWER_DECODING),
    ),
    "front_end": _FactorSpec("Time in the HTTP front end", "ms"),
    _FREEZES: _FactorSpec(
        "Time lost to freezes", "share", (*_PREFILL_FACTORS, "front_end", _BATCH_CAP)
    ),
}


@dataclass
class _Sides:
    """The sides are the two groups of runs whose difference is to be explained."""

    runs: ComparedRuns
    base: Group
    new: Group
    thresholds: Thresholds

    def contrast(self, metric: Metric) -> Contrast | None:
        return contrast(metric.series(self.runs, [*self.base, *self.new]), self.base, self.new)

    def tests(self, metrics: Sequence[Metric]) -> list[MetricTest]:
        """Test each metric of one factor. The first gets half of alpha, and the rest share half."""
        tests = []
        for metric in metrics:
            difference = self.contrast(metric)
            # A time per token mixes two factors: step time and acceptance length.
            if difference and difference.source != Source.CALIBRATED_TOKENS:
                tests.append(MetricTest.of(metric, difference, self.thresholds))
        for index, test in enumerate(tests):
            if len(tests) == 1:
                alpha_share = 1.0
            elif index == 0:
                alpha_share = 0.5
            else:
                alpha_share = 0.5 / (len(tests) - 1)
            test.is_significant = test.contrast.p_value / 2 <= ALPHA * alpha_share
        return tests

    def means(self, values: Sequence[float | None]) -> tuple[float | None, float | None]:
        """Return each side's mean of a value per run, or None for a side that lacks a value."""

        def mean(group: Group) -> float | None:
            known = [value for index in group if (value := values[index]) is not None]
            return float(np.mean(known)) if len(known) == len(group) else None

        return mean(self.base), mean(self.new)


def attribute(
    runs: ComparedRuns, base: Group, new: Group, thresholds: Thresholds, direction: int
) -> Cause:
    """Return the change in every factor, and which factors are to blame.

    `direction` is 1 to explain a loss, -1 to explain a gain, and 0 to blame nothing.
    """
    sides = _Sides(runs, base, new, thresholds)
    tests = {name: sides.tests(metrics) for name, metrics in _metrics_by_factor(sides).items()}
    e2e = sides.contrast(METRICS["e2e_mean_ms"])
    ttft = sides.contrast(METRICS["ttft_mean_ms"])
    causes = _causes(sides, tests, direction) if direction else {}
    shown = {name: causes.get(name) or _test_to_show(tests[name]) for name in tests}
    effects_ms = _effects_ms(sides, shown, e2e, ttft) if e2e and ttft else {}
    blamed = _blame(causes, effects_ms, e2e, direction)
    if e2e and ttft:
        _fit_effects_to_change(effects_ms, blamed, e2e)
    factors = [_factor_row(name, test, effects_ms.get(name), e2e) for name, test in shown.items()]
    cause = Cause(blamed=blamed, factors=factors)
    if e2e and ttft:
        cause.stages = _stages(sides, e2e, ttft)
        cause.request_time = e2e.change
        cause.unexplained = e2e.change - sum(effects_ms.values()) / e2e.base
        if _interval_excludes_zero(e2e):
            cause.unexplained_share = cause.unexplained / e2e.change
    return cause


def _metrics_by_factor(sides: _Sides) -> dict[str, list[Metric]]:
    """Return the metrics that measure each factor of this server, the most direct first."""
    runs = sides.runs
    latest = runs.results[sides.new[-1]]
    keys = list(calibration.microbenchmarks_of(latest))
    front_end_limited = [key for key in keys if calibration.is_front_end_limited(runs, key)]
    fixed_steps = [
        key
        for key in keys
        if key.kind == "step" and not key.is_of_trace and key not in front_end_limited
    ]
    prefills = sorted((key for key in keys if key.kind == "prefill"), key=lambda key: -key.new)
    speed, hit, front_end = METRICS["prefill_speed"], METRICS["prefix_hit"], FRONT_END_MS_PER_10K

    def in_microbenchmark(metric: Metric, key: MicrobenchmarkId, measure: Measure) -> Metric:
        return replace(metric, measures=[measure], microbenchmark=key)

    factors = {}
    factors["step_time"] = [
        *(replace(STEP_TIME, measures=[measure]) for measure in STEP_TIME.measures),
        *(in_microbenchmark(STEP_TIME, key, microbenchmark_measure(key)) for key in fixed_steps),
    ]
    factors["accept_length"] = [replace(ACCEPT_LENGTH, threshold=threshold("step"))]
    # Prefill work grows with the uncached tokens, so a small fall in a high hit rate counts.
    factors["prefix_hit"] = [
        replace(hit, threshold=lambda thresholds, base: thresholds.prefill * (1 - base))
    ]
    if any(map(_has_host_tier_hits, runs.results)):
        factors[_DEVICE_HIT] = [replace(hit, measures=[_device_hit_rate])]
    factors["prefill_speed"] = [
        *(in_microbenchmark(speed, key, _prefill_speed_measure(key)) for key in prefills),
        replace(speed, measures=[counters.priming_prefill_tok_s]),
        replace(speed, measures=[counters.window_prefill_tok_s]),
    ]
    if (latest.server.ranks or 1) > 1:
        factors["imbalance"] = [_IMBALANCE]
    factors["queueing"] = [_QUEUE, LARGEST_BATCH]
    factors["front_end"] = []
    # With PD disaggregation, the TTFT of a cached prompt also includes the KV cache transfer.
    if not counters.is_disaggregated(latest):
        factors["front_end"].append(replace(front_end, threshold=threshold("latency")))
    for key in front_end_limited:
        factors["front_end"].append(in_microbenchmark(front_end, key, microbenchmark_measure(key)))
    factors[_FREEZES] = [FREEZE_SHARE, METRICS["silent_share"]]
    return factors


def _has_host_tier_hits(result: Result) -> bool:
    by_tier = result.prefix_hit.by_tier or {}
    return any(rate for tier, rate in by_tier.items() if tier != "device")


@cache
def _prefill_speed_measure(key: MicrobenchmarkId) -> Measure:
    return partial(calibration.microbenchmark_tok_s, key)


def _causes(
    sides: _Sides, tests: dict[str, list[MetricTest]], direction: int
) -> dict[str, MetricTest]:
    """Return the factors that moved in this direction and are not a symptom of another factor."""

    def may_have_moved(test: MetricTest) -> bool:
        is_in_direction = direction * test.contrast.harm > 0
        return test.is_past_threshold and is_in_direction and _interval_excludes_zero(test.contrast)

    suspects = {name for name in tests if any(map(may_have_moved, tests[name]))}
    has_queued = "queueing" in suspects and "imbalance" not in suspects
    user_tok_s = sides.contrast(METRICS["user_tok_s_mean"])
    if has_queued and _runs_smaller_batches(sides, direction):
        suspects.add(_BATCH_CAP)
    elif user_tok_s and direction * user_tok_s.harm > sides.thresholds.throughput:
        suspects.add(_SLOWER_DECODING)

    def is_confounded(name: str, test: MetricTest) -> bool:
        if test.contrast.source.is_calibrated or (name == "queueing" and _BATCH_CAP in suspects):
            return False
        return bool(suspects.intersection(_FACTORS[name].confounders))

    causes = {}
    for name in tests:
        for test in tests[name]:
            if test.is_significant and may_have_moved(test) and not is_confounded(name, test):
                causes[name] = test
                break
    return causes


def _runs_smaller_batches(sides: _Sides, direction: int) -> bool:
    """Return whether the worse side runs fewer requests at once, which means that it has a cap.

    A server that is merely slower runs as many requests at once, or more. PD disaggregation is the
    exception: slow prefill workers also leave the decode workers with fewer requests.
    """
    results = sides.runs.results
    if all(valid_calibration(results[index]) for index in (*sides.base, *sides.new)):
        batch = sides.contrast(LARGEST_BATCH)
        return bool(batch and direction * batch.harm > sides.thresholds.latency)
    peaks = [
        None if counters.is_disaggregated(result) else result.server_metrics.peak.get("running")
        for result in results
    ]
    before, after = sides.means(peaks)
    if not (before and after):
        return False
    return direction * math.log(before / after) > sides.thresholds.latency


def _test_to_show(tests: list[MetricTest]) -> MetricTest | None:
    """Return the first test that shows a change, or else the most direct one."""
    for test in tests:
        if test.verdict in ("regressed", "improved"):
            return test
    return tests[0] if tests else None


def _effects_ms(
    sides: _Sides, tests: dict[str, MetricTest | None], e2e: Contrast, ttft: Contrast
) -> dict[str, float]:
    """Return the time that each factor adds to the mean request, if the factor has a formula."""
    token_time = sides.contrast(TOKEN_TIME)
    user_tok_s = sides.contrast(METRICS["user_tok_s_mean"])
    queue = sides.contrast(_QUEUE)
    front_end = sides.contrast(FRONT_END_MS_PER_10K)

    # Split the baseline's mean request into the terms of the formulas.
    decode_ms = max(e2e.base - ttft.base, 0)
    stepping_ms = decode_ms
    if token_time and user_tok_s:
        stepping_ms *= min(token_time.base * user_tok_s.base / 1000, 1)
    prompt_10k_tokens = mean_prompt_tokens(sides.runs.results[sides.base[-1]]) / 10_000
    queue_ms = queue.base if queue else 0
    front_end_ms = front_end.base * prompt_10k_tokens if front_end else 0
    # The time in which decoding paused for the prefills of other requests counts as prefill.
    prefill_ms = max(ttft.base - (queue_ms + front_end_ms), 0) + decode_ms - stepping_ms

    def added_ms(name: str, test: MetricTest) -> float | None:
        factor = test.contrast
        slowdown = math.expm1(factor.harm)
        if name in ("step_time", "accept_length"):
            return stepping_ms * slowdown
        if name == "front_end" and test.metric.microbenchmark:
            return stepping_ms * slowdown  # The front end limits how fast tokens are streamed.
        if name == "front_end":
            return prompt_10k_tokens * (factor.new - factor.base)
        if name == "prefill_speed":
            return prefill_ms * slowdown
        if name == "prefix_hit" and factor.base < 1:
            return prefill_ms * factor.harm / (1 - factor.base)
        if name == _FREEZES:
            return e2e.base * factor.harm
        if name == "queueing" and test.metric is _QUEUE:
            return factor.new - factor.base
        return None

    effects_ms = {}
    for name, test in tests.items():
        if test and (effect_ms := added_ms(name, test)) is not None:
            effects_ms[name] = effect_ms
    front_end_test = tests["front_end"]
    if front_end_test and front_end_test.verdict in ("regressed", "improved"):
        # The front end has a queue of its own, so it also gets the unexplained change in TTFT.
        others = ("queueing", "prefill_speed", "prefix_hit")
        rest_ms = ttft.new - ttft.base - sum(effects_ms.get(name, 0) for name in others)
        is_loss = front_end_test.contrast.harm > 0
        more_extreme = max if is_loss else min
        effects_ms["front_end"] = more_extreme(effects_ms["front_end"], rest_ms)
    return effects_ms


def _blame(
    causes: dict[str, MetricTest],
    effects_ms: dict[str, float],
    e2e: Contrast | None,
    direction: int,
) -> list[str]:
    """Return the causes that explain a large enough share of the change, the largest first."""
    if not e2e:  # Without a replay, nothing shows which cause matters more to a request.
        return sorted(causes, key=lambda name: causes[name].contrast.p_value)
    change_ms = e2e.new - e2e.base
    sizes_ms = {name: direction * effects_ms.get(name, change_ms) for name in causes}
    if "queueing" not in causes:  # The queue is then a symptom, which the causes need not explain.
        change_ms -= effects_ms.get("queueing", 0)
    reference_ms = max([0, *sizes_ms.values()])
    if e2e.p_value < ALPHA:
        reference_ms = max(reference_ms, direction * change_ms)
    blamed = [name for name in sizes_ms if sizes_ms[name] > MIN_BLAMED_SHARE * reference_ms]
    return sorted(blamed, key=lambda name: -sizes_ms[name])


def _fit_effects_to_change(effects_ms: dict[str, float], blamed: list[str], e2e: Contrast) -> None:
    """Adjust the effects of the blamed factors, in place, to the change in the mean request.

    A blamed factor without a formula gets what the others leave unexplained. If the blamed effects
    add up to more than the change, they are scaled down.
    """
    change_ms = e2e.new - e2e.base
    for name in blamed:
        if name not in effects_ms:
            explained_ms = sum(effects_ms.get(other, 0) for other in {*blamed, "queueing"})
            effects_ms[name] = change_ms - explained_ms
    if _interval_excludes_zero(e2e):
        explained_share = sum(effects_ms[name] for name in blamed) / change_ms
        if explained_share > 1:
            for name in blamed:
                effects_ms[name] /= explained_share


def _interval_excludes_zero(difference: Contrast) -> bool:
    return abs(difference.delta) > difference.margin()


def _factor_row(
    name: str, test: MetricTest | None, effect_ms: float | None, e2e: Contrast | None
) -> Factor:
    spec = _FACTORS[name]
    if not test:
        return Factor(name=name, title=spec.title, unit=spec.unit)
    difference, microbenchmark = test.contrast, test.metric.microbenchmark
    factor = Factor(
        name=name,
        title=test.metric.title if test.metric.name == LARGEST_BATCH.name else spec.title,
        unit=test.metric.unit,
        base=difference.base,
        new=difference.new,
        change=difference.change,
        interval=difference.interval(),
        moved=None if test.verdict == "too_noisy" else test.verdict != "unchanged",
        source=microbenchmark.title if microbenchmark else difference.source.text,
        source_code=difference.source,
        cell=microbenchmark,
    )
    if e2e and effect_ms is not None:
        factor.effect = effect_ms / e2e.base
        if _interval_excludes_zero(e2e):
            factor.share = factor.effect / e2e.change
    return factor


class _Stage(NamedTuple):
    """A stage is a part of the mean request's time. It may join parts that were not timed apart."""

    parts: list[str]
    base_ms: float
    new_ms: float
    margin_ms: float  # half the width of the confidence interval of the difference

    def as_row(self) -> Change:
        *first_parts, last_part = self.parts
        title = f"{', '.join(first_parts)} and {last_part}" if first_parts else last_part
        name = "+".join(self.parts).replace(" ", "_")
        row = Change(
            name=name, title=title.capitalize(), unit="ms", base=self.base_ms, new=self.new_ms
        )
        if min(self.base_ms, self.new_ms) > 0:
            row.change = self.new_ms / self.base_ms - 1
            margin = self.margin_ms / self.base_ms
            row.interval = [max(row.change - margin, -1), max(row.change + margin, -1)]
        return row


def _stages(sides: _Sides, e2e: Contrast, ttft: Contrast) -> list[Change]:
    """Split the mean request's time into stages. Those that the server does not time share a row.

    SGLang times its queue, and vLLM times its queue and its prefill.
    """

    def margin_ms(latency: Contrast) -> float:
        return latency.margin() * math.sqrt(latency.base * latency.new)

    timed = []
    if queue := sides.contrast(_QUEUE):
        timed.append(_Stage(["queue"], queue.base, queue.new, margin_ms(queue)))
    before, after = sides.means([counters.request_prefill_ms(r) for r in sides.runs.results])
    if before and after:
        prefill_margin_ms = min(ttft.margin() * before, margin_ms(ttft))
        timed.append(_Stage(["prefill"], before, after, prefill_margin_ms))

    untimed_parts = ["front end", "queue", "prefill"]
    untimed_base_ms, untimed_new_ms = ttft.base, ttft.new
    for stage in timed:
        untimed_parts.remove(stage.parts[0])
        untimed_base_ms -= stage.base_ms
        untimed_new_ms -= stage.new_ms
    untimed_margin_ms = math.hypot(margin_ms(ttft), *(stage.margin_ms for stage in timed))
    untimed = _Stage(untimed_parts, untimed_base_ms, untimed_new_ms, untimed_margin_ms)

    decode_base_ms = e2e.base - ttft.base
    decode_margin = (sides.contrast(METRICS["user_tok_s_mean"]) or e2e).margin()
    decode = _Stage(["decode"], decode_base_ms, e2e.new - ttft.new, decode_margin * decode_base_ms)
    return [stage.as_row() for stage in (untimed, *timed, decode)]
