"""Fit speeds to a server's own timing counters, such as those of SGLang's /v1/loads.

The counters say how long the passes of each scrape interval took, and the requests say what was in
them. With too few busy intervals, or without the requests, a simpler fit uses the totals alone.
"""

import numpy as np

from treeplay.experiments.plan.fit.costs import (
    Costs,
    TimedRange,
    at_least_min_cost,
    attention_pairs,
    prefill_speed,
    solve,
    token_columns,
)
from treeplay.experiments.plan.fit.from_calibration import step_rows
from treeplay.experiments.plan.fit.served import ServedRequests
from treeplay.metrics.server.series import rank_columns, rank_columns_in_window
from treeplay.metrics.table import Floats
from treeplay.store.result import Result

_MIN_INTERVALS = 10  # Fewer cannot separate four costs.
_MAX_TOKEN_MISMATCH = 0.1  # the share by which requests and counters may differ in tokens


def has_timing_counters(result: Result) -> bool:
    names = ("timed_steps", "timed_batch", "timed_prefill_s", "timed_prefill_tokens")
    return bool(_counters(result, *names).sum(axis=(1, 2)).all())


def timed_range(result: Result, served: ServedRequests | None) -> TimedRange:
    steps, batch = _counters(result, "timed_steps", "timed_batch")
    context = served.prompt.max() if served else 0
    return TimedRange(float((batch / np.maximum(steps, 1)).max()), float(context))


def mean_step_ms(result: Result) -> float:
    steps, decode_s = _counters(result, "timed_steps", "timed_decode_s").sum(axis=(1, 2))
    return float(1000 * decode_s / steps)


def accept_length(result: Result) -> float:
    batch, tokens = _counters(result, "timed_batch", "timed_decode_tokens").sum(axis=(1, 2))
    return max(result.accept_length.mean or float(tokens / batch), 1.0)


def step_costs(result: Result, served: ServedRequests | None, has_dp_attention: bool) -> Costs:
    steps, batch, decode_s, prefill_s = _counters(
        result, "timed_steps", "timed_batch", "timed_decode_s", "timed_prefill_s"
    )
    rows = steps > 0
    if not served or rows.any(axis=0).sum() < _MIN_INTERVALS:
        return _step_costs_by_batch(result)
    divisor = np.maximum(steps, 1)
    batch = batch / divisor
    if (
        has_dp_attention
    ):  # Every rank's step lasts as long as that of the rank with the largest batch.
        batch = np.broadcast_to(batch.max(axis=0), batch.shape)
    mean_context, longest_context = served.contexts(np.array(result.server_metrics.series.t_s))
    zeros = np.zeros(steps.shape)
    # A record does not say which rank served it, so the longest context is known only for one rank.
    is_one_rank = len(steps) == 1
    longest_mtok = zeros + longest_context / 1e6 if is_one_rank else zeros
    # With DP attention, a rank that decodes while another prefills times one long step.
    others_prefill_s = (prefill_s.sum(axis=0) - prefill_s) / divisor if has_dp_attention else zeros
    interval_columns = {
        "step_ms": np.ones(steps.shape),
        "step_ms_per_request": batch,
        "step_ms_per_mtok": batch * mean_context / 1e6,
        "step_ms_per_longest_mtok": longest_mtok,
        "others_prefill": others_prefill_s,
    }
    columns = {name: column[rows] for name, column in interval_columns.items()}
    step_ms = 1000 * (decode_s / divisor)[rows]
    counts = steps[rows]
    # A calibration adds batch sizes that the run may never have reached.
    if result.calibration and not result.calibration.problem:
        extra_columns, extra_ms, extra_counts = step_rows(result.calibration)
        if not is_one_rank:
            del extra_columns["step_ms_per_longest_mtok"]
        for name, column in columns.items():
            columns[name] = np.append(column, extra_columns.get(name, np.zeros_like(extra_ms)))
        step_ms = np.append(step_ms, extra_ms)
        counts = np.append(counts, extra_counts)
    costs = solve(columns, step_ms, np.sqrt(counts))
    del costs["others_prefill"]
    return costs


def _step_costs_by_batch(result: Result) -> Costs:
    """Fit step time as a line in the batch size, from the counters' sums over all steps."""
    names = ("steps", "batch", "decode_s", "batch_squared", "batch_by_s")
    sums = _counters(result, *(f"timed_{name}" for name in names)).sum(axis=(1, 2))
    steps, batch, seconds, batch_squared, batch_by_s = sums.tolist()
    spread = steps * batch_squared - batch**2
    slope_s = (steps * batch_by_s - batch * seconds) / spread if spread > 0 else 0.0
    slope_s = min(max(slope_s, 0), seconds / batch)
    step_s = (seconds - slope_s * batch) / steps
    return {"step_ms": 1000 * step_s, "step_ms_per_request": 1000 * slope_s}


def prefill_costs(
    result: Result, served: ServedRequests | None, step_ms: float, halves_at: float | None
) -> Costs:
    """Fit the costs of prefill.

    `halves_at` comes from a calibration, if there is one. A run's prefills are mostly too short to
    show how the context slows them.
    """
    names = ("timed_prefill_s", "timed_prefill_tokens", "prefill_passes", "prefill_cached_tokens")
    seconds, new, passes, hits = _counters(result, *names).sum(axis=1)
    rows = (passes > 0) & (seconds > 0)
    if (
        not served
        or rows.sum() < _MIN_INTERVALS
        or abs(served.new.sum() / new.sum() - 1) > _MAX_TOKEN_MISMATCH
    ):
        # In this simpler fit, each pass costs one step in addition to its tokens.
        token_s = max(seconds.sum() - step_ms / 1000 * passes.sum(), seconds.sum() / 100)
        return {"prefill_tok_s": float(new.sum() / token_s)}
    pairs, from_host = _work_by_interval(served, new)
    tokens = {"flat": new + pairs / halves_at} if halves_at else token_columns(new, pairs)
    columns = {"pass": passes, **tokens, "hit": hits, "host": from_host}
    columns = {name: column[rows] for name, column in columns.items()}
    fitted_ms = solve(columns, 1000 * seconds[rows], 1 / np.sqrt(passes[rows]))
    costs = prefill_speed(fitted_ms)
    if halves_at:
        costs["prefill_halves_at"] = halves_at
    costs["prefill_pass_ms"] = at_least_min_cost(fitted_ms["pass"] - _overlap_ms(result))
    costs["prefill_us_per_hit_token"] = 1000 * fitted_ms["hit"]
    if columns["host"].any():
        costs["host_load_tok_s"] = 1000 / at_least_min_cost(fitted_ms["host"])
    return costs


def _overlap_ms(result: Result) -> float:
    """Return the time per prefill pass that the counters count twice.

    SGLang launches a prefill, and starts its clock, while the last decode step is still running.
    So its passes add up to more than the time that went by.
    """
    names = ("timed_steps", "timed_decode_s", "decode_steps", "timed_prefill_s", "prefill_passes")
    columns, _ = rank_columns_in_window(result, *names, "idle_s", "seconds")
    timed, decode_s, steps, prefill_s, passes, idle_s, wall_s = np.nansum(columns, axis=(1, 2))
    if not (timed and passes and wall_s):
        return 0.0
    step_s = decode_s / timed
    excess_s = step_s * steps + prefill_s + idle_s - wall_s
    return 1000 * float(np.clip(excess_s / passes, 0, step_s))


def _work_by_interval(served: ServedRequests, counted_new: Floats) -> tuple[Floats, Floats]:
    """Return each interval's attention pairs, and its tokens loaded from the host tier.

    Prefill is first come first served. So the requests' new tokens are laid end to end, and cut
    where the server's count of them stood at the end of each interval.
    """
    offsets = _sums_before(served.new)
    # The counters miss the tokens before the first scrape, and the requests miss cancelled ones.
    unread = max(offsets[-1] - counted_new.sum(), 0)
    cuts = np.minimum(unread + _sums_before(counted_new), offsets[-1])
    index = np.minimum(np.searchsorted(offsets, cuts, side="right") - 1, len(served.new) - 1)
    prefilled = cuts - offsets[index]
    pairs = _sums_before(attention_pairs(served.cached, served.new))[index]
    pairs += attention_pairs(served.cached[index], prefilled)
    # A request loads all its host tokens when its prefill begins.
    from_host = _sums_before(served.from_host)[np.where(prefilled > 0.5, index + 1, index)]
    return np.diff(pairs), np.diff(from_host)


def _sums_before(values: Floats) -> Floats:
    return np.append(0, np.cumsum(values))


def _counters(result: Result, *names: str) -> Floats:
    """Return counters by [name, rank, interval] for the ranks that time steps. Unknown is 0."""
    return np.nan_to_num(rank_columns(result, "timed_steps", *names)[1:])
