"""This module measures runs by their calibrations, whose load is the same on every server.

A calibration consists of decode and prefill microbenchmarks. A `MicrobenchmarkId` is the key of
one, and is the same in every calibration. Two calibrations are compared by the microbenchmarks that
they share.

A microbenchmark's value is the median of its repeats, because a GPU occasionally runs a whole
repeat a few percent faster. The time that slow repeats add is a separate metric, `freeze_share`.

A prefill is judged by its whole TTFT. The difference between a cold and a cached prompt is never
judged, because it grows when the fixed cost of a request falls.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from treeplay.metrics.table import Floats
from treeplay.store.calibration import PrefillMicrobenchmark, Repeats, StepMicrobenchmark
from treeplay.store.codes import MicrobenchmarkId
from treeplay.store.comparison import Source
from treeplay.store.result import Result
from treeplay.verdict import bootstrap
from treeplay.verdict.bootstrap import StandardError
from treeplay.verdict.constants import FREEZE_SD_S, MICROBENCHMARK_SD, SAME_MACHINE
from treeplay.verdict.measure.runs import (
    ComparedRuns,
    Measurements,
    host_ms,
    host_share_of_step,
    valid_calibration,
)
from treeplay.verdict.model import Measurement, combined_error

_Microbenchmark = StepMicrobenchmark | PrefillMicrobenchmark
_StepsByKey = dict[MicrobenchmarkId, StepMicrobenchmark]
_KeyFilter = Callable[[MicrobenchmarkId], bool]


def microbenchmarks_of(result: Result) -> dict[MicrobenchmarkId, _Microbenchmark]:
    """Return the run's microbenchmarks by key, without those that were client-limited."""
    calibration = valid_calibration(result)
    if not calibration:
        return {}
    steps = [step for step in calibration.all_steps if step.limited_by != "client"]
    microbenchmarks: list[_Microbenchmark] = [*steps, *calibration.prefills]
    return {microbenchmark.id: microbenchmark for microbenchmark in microbenchmarks}


def is_front_end_limited(runs: ComparedRuns, key: MicrobenchmarkId) -> bool:
    """Return whether the HTTP front end limited this decode microbenchmark in any of the runs."""
    steps = (microbenchmarks_of(result).get(key) for result in runs.results)
    return any(isinstance(step, StepMicrobenchmark) and step.limited_by for step in steps)


def _pooled_decode_ms(runs: ComparedRuns, *, of_trace: bool, per_step: bool) -> Measurements:
    """Return the decode time per step or per token, pooled over the shared microbenchmarks.

    `of_trace` chooses between the batches of the trace's own prompts and the fixed batches.
    """
    repeats_by_run: list[list[Floats] | None] = []
    for steps in _shared_steps(runs, lambda key: key.is_of_trace == of_trace):
        repeats = [_valid(_repeats_ms(step, per_step)) for step in steps.values()]
        is_complete = repeats and all(len(times_ms) > 1 for times_ms in repeats)
        repeats_by_run.append(repeats if is_complete else None)
    complete = [repeats for repeats in repeats_by_run if repeats]
    if not complete:
        return [None] * len(repeats_by_run)

    # The microbenchmarks are scaled to their geometric mean, so that their repeats can be pooled.
    log_medians = [[np.log(np.median(times_ms)) for times_ms in repeats] for repeats in complete]
    levels = np.mean(log_medians, axis=0)
    scales = np.exp(levels.mean() - levels)
    if not per_step:
        source = Source.CALIBRATED_TOKENS
    elif of_trace:
        source = Source.TRACE_BATCH
    else:
        source = Source.CALIBRATION

    def measure_run(repeats: list[Floats] | None) -> Measurement | None:
        if not repeats:
            return None
        pooled_ms = np.concatenate([ms * scale for ms, scale in zip(repeats, scales, strict=True)])
        return _median(pooled_ms, source, host_share_of_step(float(np.median(pooled_ms))))

    return list(map(measure_run, repeats_by_run))


trace_step_ms = partial(_pooled_decode_ms, of_trace=True, per_step=True)
trace_token_ms = partial(_pooled_decode_ms, of_trace=True, per_step=False)
fixed_step_ms = partial(_pooled_decode_ms, of_trace=False, per_step=True)
fixed_token_ms = partial(_pooled_decode_ms, of_trace=False, per_step=False)


def microbenchmark_ms(key: MicrobenchmarkId, runs: ComparedRuns) -> Measurements:
    """Return the time of one microbenchmark.

    For a prefill, that is its whole TTFT. For a decode, it is the step time, or the time per token
    if the steps of some run could not be counted.
    """
    by_run = [microbenchmarks_of(result).get(key) for result in runs.results]
    per_step = all(step.step_ms for step in by_run if isinstance(step, StepMicrobenchmark))
    is_limited = is_front_end_limited(runs, key)
    cached_ttfts_ms = [
        p.resent_ms for p in by_run if isinstance(p, PrefillMicrobenchmark) and p.prefill_ms
    ]

    def measure_run(timed: _Microbenchmark | None, result: Result) -> Measurement | None:
        if not timed:
            return None
        if isinstance(timed, PrefillMicrobenchmark):
            repeats = timed.ttft_repeats_ms
            host_share = min(_variable_host_ms(timed, result, cached_ttfts_ms) / timed.ttft_ms, 1)
            source = Source.CALIBRATION_CELL
        else:
            repeats = _repeats_ms(timed, per_step)
            host_share = 1 if is_limited else host_share_of_step(timed.step_ms or timed.token_ms)
            source = Source.CALIBRATION_CELL if per_step else Source.CALIBRATED_TOKENS
        median = _median(_valid(repeats), source, host_share)
        return median._replace(extra_sd=MICROBENCHMARK_SD) if median else None

    return list(map(measure_run, by_run, runs.results))


def _variable_host_ms(
    prefill: PrefillMicrobenchmark, result: Result, cached_ttfts_ms: list[float]
) -> float:
    """Return the host time in a prefill's TTFT, as far as it may differ between the runs.

    Each prompt is sent a second time, cached, which times the host at the same moment. If those
    times agree better between the runs than the prior expects, the host time is scaled down.
    """
    full_ms = host_ms(result, prefill.cached + prefill.new)
    if not prefill.prefill_ms or len(cached_ttfts_ms) < 2:
        return full_ms
    error_ms = bootstrap.median_error(_valid(prefill.resent_repeats_ms)).size * prefill.resent_ms
    observed_sd_ms = math.hypot(np.std(cached_ttfts_ms, ddof=1), error_ms)
    return min(full_ms, observed_sd_ms / SAME_MACHINE.host)


def freeze_share(runs: ComparedRuns) -> Measurements:
    """Return the share of the decode microbenchmarks' time that slow repeats add to the median."""

    def measure_run(steps: _StepsByKey) -> Measurement | None:
        if not steps:
            return None
        durations_s = []
        for step in steps.values():
            step_count = step.output_tokens / (step.accept_length or 1)
            durations_s.append(_valid(_repeats_ms(step, bool(step.step_ms))) * (step_count / 1000))
        lost_s = np.concatenate([np.maximum(times - np.median(times), 0) for times in durations_s])
        total_s = np.concatenate(durations_s)
        share = bootstrap.ratio(lost_s, total_s)
        error = bootstrap.unpaired_error(share, np.arange(len(lost_s)), is_share=True)
        if not error:
            return None
        extra_sd = FREEZE_SD_S / total_s.sum()
        return Measurement(share.value(), error, Source.CALIBRATION, extra_sd=extra_sd)

    return list(map(measure_run, _shared_steps(runs)))


def accept_length(runs: ComparedRuns) -> Measurements:
    """Return the acceptance length, as the step time divided by the time per token."""

    def measure_run(steps: _StepsByKey, result: Result) -> Measurement | None:
        speculative = [s for s in steps.values() if s.step_ms and s.steps_from != "tokens"]
        if not speculative or result.server.speculation_was_warm:
            return None
        lengths = [_floats(s.step_repeats_ms) / _floats(s.token_repeats_ms) for s in speculative]
        return _median(_valid(np.concatenate(lengths)), Source.CALIBRATION)

    return list(map(measure_run, _shared_steps(runs), runs.results))


def prefill_tok_s(runs: ComparedRuns) -> Measurements:
    """Return the tokens of the longest shared cold prompt, divided by its whole TTFT."""
    cold_keys = [key for key in _shared_keys(runs) if key.kind == "prefill" and not key.context]
    if not cold_keys:
        return [None] * len(runs.results)
    longest = max(cold_keys, key=lambda key: key.new)

    def as_speed(ttft: Measurement) -> Measurement:
        tok_s = 1000 * longest.new / ttft.value
        return ttft._replace(value=tok_s, source=Source.CALIBRATION, extra_sd=0)

    return [as_speed(ttft) if ttft else None for ttft in microbenchmark_ms(longest, runs)]


def microbenchmark_tok_s(key: MicrobenchmarkId, runs: ComparedRuns) -> Measurements:
    """Return the speed of one prefill, without the front end's time, which is a separate factor.

    The fixed cost of a forward pass stays in, because a short prefill overlaps with it.
    """

    def measure_run(ttft: Measurement | None, result: Result) -> Measurement | None:
        if not ttft or _missed_its_prefix(microbenchmarks_of(result)[key]):
            return None
        prefill_ms = ttft.value
        if front_end_ms(result):
            prefill_ms -= host_ms(result, key.context + key.new) - host_ms(result, 0)
        if prefill_ms <= 0:
            return None
        error = StandardError(ttft.error.size * ttft.value / prefill_ms, ttft.error.degrees)
        fixed_host_ms = min(host_ms(result, 0), ttft.host_share * ttft.value)
        host_share = min(fixed_host_ms / prefill_ms, 1)
        return ttft._replace(value=1000 * key.new / prefill_ms, error=error, host_share=host_share)

    return list(map(measure_run, microbenchmark_ms(key, runs), runs.results))


def _missed_its_prefix(timed: _Microbenchmark) -> bool:
    """Return whether a prefill recomputed its cached prefix, which makes its speed meaningless."""
    if not isinstance(timed, PrefillMicrobenchmark) or timed.hit is None:
        return False
    return timed.hit * _prompt_tokens(timed) < timed.cached


def front_end_ms(result: Result) -> Measurement | None:
    """Return what 10,000 more tokens add to the TTFT of a cached prompt.

    A cached prompt takes longer only to parse and to tokenize, so this is HTTP front end time.
    """
    prefills = sorted((p for p in _prefills_of(result) if p.prefill_ms), key=_prompt_tokens)
    if not prefills:
        return None
    shortest, longest = prefills[0], prefills[-1]
    added_tokens = _prompt_tokens(longest) - _prompt_tokens(shortest)
    short_ms, long_ms = _valid(shortest.resent_repeats_ms), _valid(longest.resent_repeats_ms)
    if not added_tokens or min(len(short_ms), len(long_ms)) < 2:
        return None
    added_ms = np.median(long_ms) - np.median(short_ms)
    if added_ms <= 0:
        return None
    errors = []
    for repeats_ms in (short_ms, long_ms):
        error = bootstrap.median_error(repeats_ms)
        errors.append(error._replace(size=error.size * (np.median(repeats_ms) / added_ms)))
    value = float(added_ms * 10_000 / added_tokens)
    return Measurement(value, combined_error(*errors), Source.CALIBRATION, host_share=1.0)


def prefix_hit(result: Result) -> Measurement | None:
    """Return the prefix hit rate of the longest prompt that was sent twice."""
    longest = max(_prefills_of(result), key=_prompt_tokens, default=None)
    if not longest or longest.hit is None:
        return None
    # The marker that starts each prompt varies in length, so the last page is not always full.
    extra_sd = (result.server.page_size or 1) / 2 / _prompt_tokens(longest)
    return Measurement(longest.hit, StandardError(), Source.CALIBRATION, extra_sd=extra_sd)


def largest_batch(runs: ComparedRuns) -> Measurements:
    """Return the largest batch that each server ran, if any ran fewer requests than it was sent."""
    calibrations = list(map(valid_calibration, runs.results))
    measurements: Measurements = [None] * len(calibrations)
    if not any(calibration and calibration.batch_limit for calibration in calibrations):
        return measurements
    for index, calibration in enumerate(calibrations):
        if calibration:
            size = calibration.batch_limit or max(step.batch for step in calibration.steps)
            if size:
                measurements[index] = Measurement(size, StandardError(), Source.CALIBRATION)
    return measurements


def _prefills_of(result: Result) -> list[PrefillMicrobenchmark]:
    return [p for p in microbenchmarks_of(result).values() if isinstance(p, PrefillMicrobenchmark)]


def _prompt_tokens(prefill: PrefillMicrobenchmark) -> int:
    return prefill.cached + prefill.new


def _shared_keys(
    runs: ComparedRuns, is_wanted: _KeyFilter = lambda _: True
) -> list[MicrobenchmarkId]:
    """Return the wanted keys of the latest calibration that occur in the most calibrations."""
    by_run = [timed for result in runs.results if (timed := microbenchmarks_of(result))]
    if not by_run:
        return []
    counts = {key: sum(key in timed for timed in by_run) for key in by_run[-1] if is_wanted(key)}
    return [key for key, count in counts.items() if count == max(counts.values())]


def _shared_steps(runs: ComparedRuns, is_wanted: _KeyFilter = lambda _: True) -> list[_StepsByKey]:
    """Return each run's shared decode microbenchmarks, or none for a run that lacks one of them."""

    def is_wanted_step(key: MicrobenchmarkId) -> bool:
        return key.kind == "step" and is_wanted(key) and not is_front_end_limited(runs, key)

    keys = _shared_keys(runs, is_wanted_step)
    steps_by_run = []
    for timed in map(microbenchmarks_of, runs.results):
        steps = {
            key: step for key in keys if isinstance(step := timed.get(key), StepMicrobenchmark)
        }
        steps_by_run.append(steps if len(steps) == len(keys) else {})
    return steps_by_run


def _median(repeats: Floats, source: Source, host_share: float = 0.0) -> Measurement | None:
    if len(repeats) < 2:
        return None
    error = bootstrap.median_error(repeats)
    return Measurement(float(np.median(repeats)), error, source, host_share)


def _repeats_ms(step: StepMicrobenchmark, per_step: bool) -> Repeats:
    return step.step_repeats_ms if per_step else step.token_repeats_ms


def _floats(repeats: Iterable[float | None]) -> Floats:
    """Return the repeats as an array, with NaN for those that failed."""
    return np.array(list(repeats), np.float64)


def _valid(repeats: Iterable[float | None]) -> Floats:
    """Return the repeats as an array, without those that failed."""
    values = _floats(repeats)
    return values[values > 0]
