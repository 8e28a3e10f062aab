"""Measures of what the client saw: from the paired requests, or else from `result.json` alone."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from treeplay.metrics import cache
from treeplay.metrics.table import Floats, Table
from treeplay.store.comparison import Source
from treeplay.store.record import NS_PER_S
from treeplay.store.result import Result, Stats
from treeplay.verdict import bootstrap
from treeplay.verdict.bootstrap import Clusters, Error, Statistic
from treeplay.verdict.constants import FEWEST_CLUSTERS, STRAY_EVENTS
from treeplay.verdict.measure.runs import (
    Measure,
    Measurements,
    Runs,
    host_ms,
    host_share_of_decoding,
    host_share_of_step,
    mean_prompt_tokens,
)
from treeplay.verdict.model import Measurement

Column = Callable[[Table], Floats]
HostShare = Callable[[Result, float], float]  # of a run, and of its value


def host_share_of_ttft(result: Result, ttft_ms: float) -> float:
    return min(host_ms(result, mean_prompt_tokens(result)) / ttft_ms, 1)


def host_share_of_tpot(result: Result, _: float) -> float:
    step_ms = (result.tpot_ms.p50 or math.inf) * (result.accept_length.mean or 1)
    return min(host_share_of_decoding(result) + host_share_of_step(step_ms), 1)


def host_share_of_e2e(result: Result, e2e_ms: float) -> float:
    return min(host_share_of_ttft(result, e2e_ms) + host_share_of_tpot(result, e2e_ms), 1)


def latency(
    column: Column, of_result: Callable[[Result], Stats], statistic: str, host_share: HostShare
) -> tuple[Measure, Measure]:
    """Return the two measures of a latency's "mean", "p50" or "p90"."""

    def of_values(values: Floats) -> Statistic:
        if statistic == "mean":
            return bootstrap.ratio(values, np.ones(len(values)))
        return bootstrap.quantile(values, int(statistic[1:]) / 100)

    def of_whole_run(result: Result) -> Measurement | None:
        stats = of_result(result)
        if not ((value := getattr(stats, statistic)) and stats.mean and stats.count > 1):
            return None
        error = Error((stats.std or 0) / stats.mean / math.sqrt(stats.count), stats.count - 1)
        return Measurement(value, error, Source.TOTALS, host_share(result, value))

    return partial(_paired, of_values, [column], host_share), for_each(of_whole_run)


def for_each(measure: Callable[[Result], Measurement | None]) -> Measure:
    return lambda runs: [measure(result) for result in runs.results]


def inverse(measure: Measure) -> Measure:
    """Turn milliseconds for a token into tokens a second."""
    return lambda runs: [m and m._replace(value=1000 / m.value) for m in runs.measured(measure)]


def token_weighted_tpot_ms(runs: Runs) -> Measurements:
    def of_values(tpot_ms: Floats, tokens: Floats) -> Statistic:
        return bootstrap.ratio(tpot_ms * tokens, tokens)

    return _paired(of_values, [Table.tpot_ms, _decoded_tokens], host_share_of_tpot, runs)


def paired_accept_length(runs: Runs) -> Measurements:
    def verify_steps(table: Table) -> Floats:
        return np.where(table["verify_steps"] > 0, table["verify_steps"], np.nan)

    found = _paired(bootstrap.ratio, [_decoded_tokens, verify_steps], lambda *_: 0.0, runs)
    return [
        None if result.server.speculation_was_warm else each
        for each, result in zip(found, runs.results, strict=True)
    ]


def counted_accept_length(result: Result) -> Measurement | None:
    """The tokens that a step accepts are about geometric, so their mean has about this error."""
    if not ((mean := result.accept_length.mean) and result.tokens.output):
        return None
    error = Error(math.sqrt(max(mean - 1, 0) / result.tokens.output))
    return Measurement(mean, error, Source.COUNTERS)


def paired_output_tok_s(runs: Runs) -> Measurements:
    """A lane plays the same sessions in every run, so the lanes are the clusters."""
    tables = {at: table for at, (table, _) in runs.paired.items() if runs.results[at].output_tok_s}
    lanes = [table["lane"].astype(np.int64) for table in tables.values()]
    found: Measurements = [None] * len(runs.results)
    if not lanes or len(np.unique(lanes[0])) < FEWEST_CLUSTERS:
        return found
    totals = [Statistic([_tokens_in_window(t)], lambda sums: sums[0]) for t in tables.values()]
    for at, error in zip(tables, bootstrap.paired_errors(totals, [lanes]), strict=True):
        found[at] = error and _output_tok_s(runs.results[at], error, Source.RECORDS)
    return found


def whole_output_tok_s(result: Result) -> Measurement | None:
    t_s, tok_s = np.array([result.series.t_s, result.series.output_tok_s], np.float64)
    rows = (t_s > 0) & np.isfinite(tok_s)
    if not (result.output_tok_s and rows.any()):
        return None
    mean = bootstrap.ratio(tok_s[rows], np.ones(rows.sum()))
    error = bootstrap.own_error(mean, bootstrap.time_spans(t_s[rows]))
    return error and _output_tok_s(result, error, Source.TOTALS)


def bad_requests(result: Result, with_stalled: bool = True) -> int:
    """Count the requests that failed, stalled or were cut short."""
    stalled = result.stalled.count if result.stalled and with_stalled else 0
    return result.requests.failed + stalled + result.tokens.short_replies


def bad_share(runs: Runs) -> Measurements:
    """Were the runs alike, each would have the binomial error of their pooled share."""
    # The first release did not count stalled replies.
    with_stalled = all(result.stalled for result in runs.results if result.requests.total)
    counts = [(bad_requests(r, with_stalled), r.requests.total) for r in runs.results]
    pooled = min(sum(bad for bad, _ in counts) / max(sum(total for _, total in counts), 1), 1)

    def of_run(bad: int, total: int) -> Measurement:
        error = Error(math.sqrt(pooled * (1 - pooled) / total))
        return Measurement(min(bad / total, 1), error, Source.TOTALS, stray=STRAY_EVENTS / total)

    return [of_run(bad, total) if total else None for bad, total in counts]


def paired_prefix_hit(runs: Runs) -> Measurements:
    """What a run could have hit is the workload's, so only the part that it lost has an error."""

    def cached_tokens(table: Table) -> Floats:
        is_known = table.answered & (cache.hit_rate(table, table.measured) is not None)
        return np.where(is_known, np.nan_to_num(table["cached_tokens"]), np.nan)

    columns: list[Column] = [
        cached_tokens,
        lambda t: t["prompt_tokens"],
        lambda t: t["ideal_tokens"],
    ]
    values, clusterings = _known_in_all(runs, columns)
    found: Measurements = [None] * len(runs.results)
    for at, (cached, prompts, ideal) in values.items():
        lost = bootstrap.ratio(ideal - cached, prompts)
        errors = (bootstrap.own_error(lost, clusters, is_share=True) for clusters in clusterings)
        if error := max(filter(None, errors), default=None):
            hit, stray = cached.sum() / prompts.sum(), STRAY_EVENTS / len(prompts)
            found[at] = Measurement(float(hit), error, Source.USAGE, stray=stray)
    return found


def whole_prefix_hit(runs: Runs, tier: str | None = None) -> Measurements:
    """Runs reach different requests, so each hit is moved to the mean of their ideal hits."""
    ideals = [result.prefix_hit.ideal for result in runs.results if result.prefix_hit.ideal]

    def of_run(result: Result) -> Measurement | None:
        hit = result.prefix_hit
        rate = (hit.by_tier or {}).get(tier) if tier else hit.rate
        if rate is None or not result.requests.total:
            return None
        rate = min(max(rate + (np.mean(ideals) - hit.ideal if hit.ideal else 0), 0), 1)
        stray = STRAY_EVENTS / result.requests.total
        return Measurement(float(rate), Error(), Source.TOTALS, stray=stray)

    return list(map(of_run, runs.results))


def silent_share(runs: Runs) -> Measurements:
    """Return the share of the window's seconds in which a reply was under way and no token came."""

    def of_table(table: Table) -> Measurement | None:
        begin_ns = table.start_ns + NS_PER_S * np.arange(int(table.seconds), dtype=np.float64)
        first_ns, last_ns = table["first_token_ns"], table["last_token_ns"]
        begun = np.searchsorted(np.sort(first_ns[np.isfinite(first_ns)]), begin_ns)
        ended = np.searchsorted(np.sort(last_ns[np.isfinite(first_ns)]), begin_ns, "right")
        if len(begin_ns) < 2:
            return None
        tokens = table.output.by_second[-table.output.first_second :][: len(begin_ns)]
        is_silent = (begun > ended) & (tokens == 0)
        share = bootstrap.ratio(is_silent.astype(np.float64), np.ones(len(begin_ns)))
        error = bootstrap.own_error(share, bootstrap.time_spans(begin_ns), is_share=True)
        stray = STRAY_EVENTS / len(begin_ns)
        return error and Measurement(share.value(), error, Source.RECORDS, stray=stray)

    return [of_table(table) if table else None for table in runs.tables]


def _output_tok_s(result: Result, error: Error, source: Source) -> Measurement:
    host_share = host_share_of_e2e(result, result.e2e_ms.mean or math.inf)
    return Measurement(result.output_tok_s or 0, error, source, host_share)


def _decoded_tokens(table: Table) -> Floats:
    return np.asarray(table["output_tokens"] - 1)


def _tokens_in_window(table: Table) -> Floats:
    """Take each reply to have come at an even pace."""
    first_ns, last_ns = table["first_token_ns"], table["last_token_ns"]
    inside_ns = np.diff(np.clip([first_ns, last_ns], table.start_ns, table.end_ns), axis=0)[0]
    tokens = np.where(np.isnan(table["output_tokens"]), table["chunks"], table["output_tokens"])
    return np.asarray(np.nan_to_num(tokens * inside_ns / np.maximum(last_ns - first_ns, 1)))


def _paired(
    of_values: Callable[..., Statistic], columns: list[Column], host_share: HostShare, runs: Runs
) -> Measurements:
    values, clusterings = _known_in_all(runs, columns)
    found: Measurements = [None] * len(runs.results)
    if not values:
        return found
    statistics = [of_values(*each) for each in values.values()]
    errors = bootstrap.paired_errors(statistics, [[each] * len(values) for each in clusterings])
    for at, statistic, error in zip(values, statistics, errors, strict=True):
        if error and (value := statistic.value()) > 0:
            share = host_share(runs.results[at], value)
            found[at] = Measurement(
                value, error, Source.RECORDS, share, STRAY_EVENTS * statistic.gap
            )
    return found


def _known_in_all(runs: Runs, columns: list[Column]) -> tuple[dict[int, Floats], list[Clusters]]:
    """Return each run's `[column, request]`, and the requests' session trees and spans of time.

    A run that knows none of the values is left out. The requests are those that all others know.
    """
    values = {
        at: np.array([column(table)[rows] for column in columns], np.float64)
        for at, (table, rows) in runs.paired.items()
    }
    values = {at: each for at, each in values.items() if np.isfinite(each).all(axis=0).any()}
    if not values or not (is_known := np.isfinite([*values.values()]).all(axis=(0, 1))).any():
        return {}, []
    table, rows = runs.paired[next(iter(values))]
    trees = np.unique(table["play"][rows][is_known], return_inverse=True)[1]
    spans = bootstrap.time_spans(table["sent_ns"][rows][is_known])
    return {at: each[:, is_known] for at, each in values.items()}, [trees, spans]
