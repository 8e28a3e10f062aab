"""This module measures runs by what the client saw.

A paired measure uses the records of the requests that all runs measured, and resamples them by
session tree and by span of time. A whole-run measure needs only `result.json`, and is the fallback
for runs without records.

A run whose replies stopped sooner has another mix of prefill and decode. Its speeds may differ for
that alone, by about as much as the lengths do, so each speed is less certain by that gap.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from treeplay.metrics.figures.prefix_hit import hit_rate
from treeplay.metrics.table import Floats, Table
from treeplay.store.codes import Code
from treeplay.store.comparison import Source
from treeplay.store.record import NS_PER_S
from treeplay.store.result import Result, Stats
from treeplay.verdict import bootstrap
from treeplay.verdict.bootstrap import Clusters, StandardError, Statistic
from treeplay.verdict.constants import MIN_SAMPLES, RARE_EVENT_SD
from treeplay.verdict.measure.runs import (
    ComparedRuns,
    Measure,
    Measurements,
    host_ms,
    host_share_of_decoding,
    host_share_of_step,
    mean_prompt_tokens,
    per_run,
)
from treeplay.verdict.model import Measurement

Column = Callable[[Table], Floats]
HostShare = Callable[[Result, float], float]  # Its second argument is the measured value.


def host_share_of_ttft(result: Result, ttft_ms: float) -> float:
    return min(host_ms(result, mean_prompt_tokens(result)) / ttft_ms, 1)


def host_share_of_tpot(result: Result, _: float) -> float:
    step_ms = (result.tpot_ms.p50 or math.inf) * (result.accept_length.mean or 1)
    return min(host_share_of_decoding(result) + host_share_of_step(step_ms), 1)


def host_share_of_e2e(result: Result, e2e_ms: float) -> float:
    return min(host_share_of_ttft(result, e2e_ms) + host_share_of_tpot(result, e2e_ms), 1)


class LatencyMeasures(NamedTuple):
    paired: Measure  # over the requests that all runs share
    whole_run: Measure  # from each run's own result


def _latency_measures(
    column: Column, stats_of: Callable[[Result], Stats], host_share: HostShare, statistic: str
) -> LatencyMeasures:
    """Return the measures of a latency's "mean", "p50" or "p90"."""

    def make_statistic(values: Floats) -> Statistic:
        if statistic == "mean":
            return bootstrap.ratio(values, np.ones(len(values)))
        return bootstrap.quantile(values, int(statistic.removeprefix("p")) / 100)

    def measure_whole_run(result: Result) -> Measurement | None:
        stats = stats_of(result)
        value = getattr(stats, statistic)
        if not (value and stats.mean and stats.count > 1):
            return None
        relative_error = (stats.std or 0) / stats.mean / math.sqrt(stats.count)
        error = StandardError(relative_error, stats.count - 1)
        return Measurement(value, error, Source.TOTALS, host_share(result, value))

    paired = partial(_measure_paired, make_statistic, [column], host_share)
    whole_run = per_run(measure_whole_run)
    return LatencyMeasures(
        lambda runs: _allow_for_lengths(runs, paired(runs)),
        lambda runs: _allow_for_lengths(runs, whole_run(runs)),
    )


def ttft(statistic: str) -> LatencyMeasures:
    return _latency_measures(Table.ttft_ms, lambda r: r.ttft_ms, host_share_of_ttft, statistic)


def tpot(statistic: str) -> LatencyMeasures:
    return _latency_measures(Table.tpot_ms, lambda r: r.tpot_ms, host_share_of_tpot, statistic)


def e2e(statistic: str) -> LatencyMeasures:
    return _latency_measures(Table.e2e_ms, lambda r: r.e2e_ms, host_share_of_e2e, statistic)


def as_tok_s(ms_per_token: Measure) -> Measure:
    """Turn a measure in milliseconds per token into one in tokens per second."""
    return lambda runs: [
        ms._replace(value=1000 / ms.value) if ms else None for ms in runs.measured(ms_per_token)
    ]


def token_weighted_tpot_ms(runs: ComparedRuns) -> Measurements:
    def make_statistic(tpot_ms: Floats, tokens: Floats) -> Statistic:
        return bootstrap.ratio(tpot_ms * tokens, tokens)

    columns: list[Column] = [Table.tpot_ms, _decoded_tokens]
    measurements = _measure_paired(make_statistic, columns, host_share_of_tpot, runs)
    return _allow_for_lengths(runs, measurements)


def paired_accept_length(runs: ComparedRuns) -> Measurements:
    def verify_steps(table: Table) -> Floats:
        return np.where(table["verify_steps"] > 0, table["verify_steps"], np.nan)

    columns: list[Column] = [_decoded_tokens, verify_steps]
    measurements = _measure_paired(bootstrap.ratio, columns, lambda *_: 0.0, runs)
    return [
        None if result.server.speculation_was_warm else measurement
        for measurement, result in zip(measurements, runs.results, strict=True)
    ]


def counted_accept_length(runs: ComparedRuns) -> Measurements:
    """Return the acceptance length of each whole run.

    Its standard error assumes that the tokens accepted in a step are geometrically distributed. The
    end of a reply wastes up to one step, so it reads lower in a run with shorter replies.
    """

    def measure_run(result: Result, replies_per_token_sd: float) -> Measurement | None:
        mean = result.accept_length.mean
        if not (mean and result.tokens.output):
            return None
        error = StandardError(math.sqrt(max(mean - 1, 0) / result.tokens.output))
        return Measurement(mean, error, Source.COUNTERS, extra_sd=mean * replies_per_token_sd)

    return list(map(measure_run, runs.results, runs.reply_length_sds(lambda tokens: 1 / tokens)))


def paired_output_tok_s(runs: ComparedRuns) -> Measurements:
    """Return the output tok/s, resampled by lane. A lane plays the same sessions in all runs."""
    tables = {
        index: paired.table
        for index, paired in runs.paired.items()
        if runs.results[index].output_tok_s
    }
    lanes = [table["lane"].astype(np.int64) for table in tables.values()]
    measurements: Measurements = [None] * len(runs.results)
    if not lanes or len(np.unique(lanes[0])) < MIN_SAMPLES:
        return measurements
    totals = [Statistic([_tokens_in_window(t)], lambda sums: sums[0]) for t in tables.values()]
    for index, error in zip(tables, bootstrap.paired_errors(totals, [lanes]), strict=True):
        if error:
            measurements[index] = _output_tok_s(runs.results[index], error, Source.RECORDS)
    return _allow_for_lengths(runs, measurements)


def whole_run_output_tok_s(runs: ComparedRuns) -> Measurements:
    """Return the output tok/s, resampled by span of time."""
    return _allow_for_lengths(runs, list(map(_whole_run_output_tok_s, runs.results)))


def _whole_run_output_tok_s(result: Result) -> Measurement | None:
    t_s, tok_s = np.array([result.series.t_s, result.series.output_tok_s], np.float64)
    rows = (t_s > 0) & np.isfinite(tok_s)
    if not (result.output_tok_s and rows.any()):
        return None
    mean = bootstrap.ratio(tok_s[rows], np.ones(rows.sum()))
    error = bootstrap.unpaired_error(mean, bootstrap.time_spans(t_s[rows]))
    return _output_tok_s(result, error, Source.TOTALS) if error else None


def bad_request_count(result: Result, with_stalled: bool = True) -> int:
    """Count the requests that failed, stalled or were cut short.

    A reply is not bad for ending by itself on an API where its length cannot be forced.
    """
    stalled = result.stalled.count if result.stalled and with_stalled else 0
    return result.requests.failed + stalled + bad_short_replies(result)


def bad_short_replies(result: Result) -> int:
    tokens = result.tokens
    is_unforced = Code.LENGTH_NOT_FORCED in result.warning_codes
    return tokens.cut_replies if is_unforced else tokens.short_replies


def bad_request_share(runs: ComparedRuns) -> Measurements:
    """Return the share of bad requests, with the binomial error of the runs' pooled share."""
    # The first release did not count stalled replies.
    with_stalled = all(result.stalled for result in runs.results if result.requests.total)
    bad_counts = [bad_request_count(result, with_stalled) for result in runs.results]
    totals = [result.requests.total for result in runs.results]
    pooled_share = min(sum(bad_counts) / max(sum(totals), 1), 1)

    def measure_run(bad: int, total: int) -> Measurement | None:
        if not total:
            return None
        error = StandardError(math.sqrt(pooled_share * (1 - pooled_share) / total))
        extra_sd = RARE_EVENT_SD / total
        return Measurement(min(bad / total, 1), error, Source.TOTALS, extra_sd=extra_sd)

    return list(map(measure_run, bad_counts, totals))


def paired_prefix_hit(runs: ComparedRuns) -> Measurements:
    """Return the prefix hit rate of the paired requests.

    The workload fixes the ideal hit rate, so only the shortfall from it has a sampling error.
    """

    def cached_tokens(table: Table) -> Floats:
        is_known = table.counts_toward_hit_rate & (hit_rate(table, table.measured) is not None)
        return np.where(is_known, np.nan_to_num(table["cached_tokens"]), np.nan)

    columns: list[Column] = [
        cached_tokens,
        lambda table: table["prompt_tokens"],
        lambda table: table["ideal_tokens"],
    ]
    values_by_run, clusterings = _paired_values(runs, columns)
    measurements: Measurements = [None] * len(runs.results)
    for index, (cached, prompts, ideal) in values_by_run.items():
        shortfall = bootstrap.ratio(ideal - cached, prompts)
        errors = [
            bootstrap.unpaired_error(shortfall, clusters, is_share=True) for clusters in clusterings
        ]
        if error := max(filter(None, errors), default=None):
            rate = float(cached.sum() / prompts.sum())
            extra_sd = RARE_EVENT_SD / len(prompts)
            measurements[index] = Measurement(rate, error, Source.USAGE, extra_sd=extra_sd)
    return measurements


def whole_run_prefix_hit(runs: ComparedRuns, tier: str | None = None) -> Measurements:
    """Return the prefix hit rate of each whole run, or of one cache tier in it.

    Runs reach different requests, so each rate is shifted to the runs' mean ideal hit rate.
    """
    ideal_rates = [result.prefix_hit.ideal for result in runs.results if result.prefix_hit.ideal]

    def measure_run(result: Result) -> Measurement | None:
        hit = result.prefix_hit
        rate = (hit.by_tier or {}).get(tier) if tier else hit.rate
        if rate is None or not result.requests.total:
            return None
        if hit.ideal:
            rate += float(np.mean(ideal_rates)) - hit.ideal
        rate = float(min(max(rate, 0), 1))
        extra_sd = RARE_EVENT_SD / result.requests.total
        return Measurement(rate, StandardError(), Source.TOTALS, extra_sd=extra_sd)

    return list(map(measure_run, runs.results))


def silent_share(runs: ComparedRuns) -> Measurements:
    """Return the share of the window's seconds in which a reply was under way and no token came."""

    def measure_table(table: Table) -> Measurement | None:
        seconds_ns = table.start_ns + NS_PER_S * np.arange(int(table.seconds), dtype=np.float64)
        if len(seconds_ns) < 2:
            return None
        first_ns, last_ns = table["first_token_ns"], table["last_token_ns"]
        has_tokens = np.isfinite(first_ns)
        replies_begun = np.searchsorted(np.sort(first_ns[has_tokens]), seconds_ns)
        replies_ended = np.searchsorted(np.sort(last_ns[has_tokens]), seconds_ns, "right")
        tokens = table.output.by_window_second[: len(seconds_ns)]
        is_silent = (replies_begun > replies_ended) & (tokens == 0)
        share = bootstrap.ratio(is_silent.astype(np.float64), np.ones(len(seconds_ns)))
        error = bootstrap.unpaired_error(share, bootstrap.time_spans(seconds_ns), is_share=True)
        if not error:
            return None
        extra_sd = RARE_EVENT_SD / len(seconds_ns)
        return Measurement(share.value(), error, Source.RECORDS, extra_sd=extra_sd)

    return [measure_table(table) if table else None for table in runs.tables]


def _output_tok_s(result: Result, error: StandardError, source: Source) -> Measurement:
    host_share = host_share_of_e2e(result, result.e2e_ms.mean or math.inf)
    return Measurement(result.output_tok_s or 0, error, source, host_share)


def _decoded_tokens(table: Table) -> Floats:
    """Return each request's output tokens after the first, which comes from the prefill."""
    return np.asarray(table["output_tokens"] - 1)


def _tokens_in_window(table: Table) -> Floats:
    """Estimate each request's output tokens inside the window, assuming that they came evenly."""
    first_ns, last_ns = table["first_token_ns"], table["last_token_ns"]
    inside_ns = np.diff(np.clip([first_ns, last_ns], table.start_ns, table.end_ns), axis=0)[0]
    tokens = np.where(np.isnan(table["output_tokens"]), table["chunks"], table["output_tokens"])
    return np.asarray(np.nan_to_num(tokens * inside_ns / np.maximum(last_ns - first_ns, 1)))


def _measure_paired(
    make_statistic: Callable[..., Statistic],
    columns: list[Column],
    host_share: HostShare,
    runs: ComparedRuns,
) -> Measurements:
    """Return a statistic of some columns of the paired requests, with its paired error."""
    values_by_run, clusterings = _paired_values(runs, columns)
    measurements: Measurements = [None] * len(runs.results)
    if not values_by_run:
        return measurements
    statistics = [make_statistic(*values) for values in values_by_run.values()]
    same_in_every_run = [[clusters] * len(statistics) for clusters in clusterings]
    errors = bootstrap.paired_errors(statistics, same_in_every_run)
    for index, statistic, error in zip(values_by_run, statistics, errors, strict=True):
        value = statistic.value()
        if error and value > 0:
            measurements[index] = Measurement(
                value,
                error,
                Source.RECORDS,
                host_share=host_share(runs.results[index], value),
                extra_sd=RARE_EVENT_SD * statistic.quantile_gap,
            )
    return measurements


def _allow_for_lengths(runs: ComparedRuns, measurements: Measurements) -> Measurements:
    return [
        found._replace(extra_sd=math.hypot(found.extra_sd, length_sd)) if found else None
        for found, length_sd in zip(measurements, runs.reply_length_sds(math.log), strict=True)
    ]


def _paired_values(
    runs: ComparedRuns, columns: list[Column]
) -> tuple[dict[int, Floats], list[Clusters]]:
    """Return each run's values, indexed [column, request], and two ways to cluster the requests.

    A run that has none of the values is left out. A request is left out unless every remaining run
    has its values. The requests are clustered by session tree, and by span of time.
    """
    values_by_run = {}
    for index, (table, rows) in runs.paired.items():
        values = np.array([column(table)[rows] for column in columns], np.float64)
        if np.isfinite(values).all(axis=0).any():
            values_by_run[index] = values
    if not values_by_run:
        return {}, []
    is_known = np.isfinite(list(values_by_run.values())).all(axis=(0, 1))
    if not is_known.any():
        return {}, []
    table, rows = runs.paired[next(iter(values_by_run))]
    _, trees = np.unique(table["play"][rows][is_known], return_inverse=True)
    spans = bootstrap.time_spans(table["sent_ns"][rows][is_known])
    return {index: values[:, is_known] for index, values in values_by_run.items()}, [trees, spans]
