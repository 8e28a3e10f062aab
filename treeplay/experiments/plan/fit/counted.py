"""Speeds from what a server timed of itself during a run, as SGLang's /v1/loads does.

The counters say how long each interval's passes took, and the requests say what was in them.
"""

import numpy as np

from treeplay.experiments.plan.fit.calibrated import step_rows
from treeplay.experiments.plan.fit.costs import (
    Costs,
    Timed,
    above_zero,
    attended,
    prefill_speed,
    solve,
    token_columns,
)
from treeplay.experiments.plan.fit.served import Served
from treeplay.metrics.rank_series import in_window, of_ranks
from treeplay.metrics.table import Floats
from treeplay.store.result import Result

_FEWEST_INTERVALS = 10  # to tell four costs apart
_MOST_TOKENS_APART = 0.1  # the share by which the requests and the counters may differ


def has_timed_itself(result: Result) -> bool:
    names = ("timed_steps", "timed_batch", "timed_prefill_s", "timed_prefill_tokens")
    return bool(_counters(result, *names).sum(axis=(1, 2)).all())


def timed_by(result: Result, served: Served | None) -> Timed:
    steps, batch = _counters(result, "timed_steps", "timed_batch")
    context = served.prompt.max() if served else 0
    return Timed(float((batch / np.maximum(steps, 1)).max()), float(context))


def mean_step_ms(result: Result) -> float:
    steps, decode_s = _counters(result, "timed_steps", "timed_decode_s").sum(axis=(1, 2))
    return float(1000 * decode_s / steps)


def accept_length(result: Result) -> float:
    batch, tokens = _counters(result, "timed_batch", "timed_decode_tokens").sum(axis=(1, 2))
    return max(result.accept_length.mean or float(tokens / batch), 1.0)


def step_costs(result: Result, served: Served | None, steps_together: bool) -> Costs:
    steps, batch, decode_s, prefill_s = _counters(
        result, "timed_steps", "timed_batch", "timed_decode_s", "timed_prefill_s"
    )
    rows = steps > 0
    if not served or rows.any(axis=0).sum() < _FEWEST_INTERVALS:
        return _step_costs_by_batch(result)
    each = np.maximum(steps, 1)
    batch = batch / each
    if steps_together:  # at the pace of the fullest
        batch = np.broadcast_to(batch.max(axis=0), batch.shape)
    mean, longest = served.contexts(np.array(result.server_metrics.series.t_s))
    is_one_rank = len(steps) == 1  # a record does not say which rank served it
    of_intervals = {
        "step_ms": np.ones(steps.shape),
        "step_ms_per_request": batch,
        "step_ms_per_mtok": batch * mean / 1e6,
        "step_ms_per_longest_mtok": is_one_rank * np.ones(steps.shape) * longest / 1e6,
        # A rank that decodes while another prefills times one long step.
        "stalled": steps_together * (prefill_s.sum(axis=0) - prefill_s) / each,
    }
    columns = {name: column[rows] for name, column in of_intervals.items()}
    step_ms, counts = 1000 * (decode_s / each)[rows], steps[rows]
    if (
        result.calibration and not result.calibration.problem
    ):  # it reaches batches that a run does not
        cells, cell_ms, cell_steps = step_rows(result.calibration)
        cells["step_ms_per_longest_mtok"] *= is_one_rank
        columns = {k: np.append(v, cells.get(k, 0 * cell_ms)) for k, v in columns.items()}
        step_ms, counts = np.append(step_ms, cell_ms), np.append(counts, cell_steps)
    costs = solve(columns, step_ms, np.sqrt(counts))
    del costs["stalled"]
    return costs


def _step_costs_by_batch(result: Result) -> Costs:
    """The counters hold sums over all steps, which are enough for a line."""
    names = ("steps", "batch", "decode_s", "batch_squared", "batch_by_s")
    sums = _counters(result, *(f"timed_{name}" for name in names)).sum(axis=(1, 2))
    steps, batch, seconds, batch_squared, batch_by_s = sums.tolist()
    spread = steps * batch_squared - batch**2
    slope_s = (steps * batch_by_s - batch * seconds) / spread if spread > 0 else 0.0
    slope_s = min(max(slope_s, 0), seconds / batch)
    step_s = (seconds - slope_s * batch) / steps
    return {"step_ms": 1000 * step_s, "step_ms_per_request": 1000 * slope_s}


def prefill_costs(
    result: Result, served: Served | None, step_ms: float, halves_at: float | None
) -> Costs:
    """`halves_at` is a calibration's, if it has one: a run's short prefills hide that slope."""
    names = ("timed_prefill_s", "timed_prefill_tokens", "prefill_passes", "prefill_cached_tokens")
    seconds, new, passes, hits = _counters(result, *names).sum(axis=1)
    rows = (passes > 0) & (seconds > 0)
    if (
        not served
        or rows.sum() < _FEWEST_INTERVALS
        or abs(served.new.sum() / new.sum() - 1) > _MOST_TOKENS_APART
    ):  # the model then charges each pass one step, besides its tokens
        own_s = max(seconds.sum() - step_ms / 1000 * passes.sum(), seconds.sum() / 100)
        return {"prefill_tok_s": float(new.sum() / own_s)}
    pairs, from_host = _work_by_interval(served, new)
    tokens = {"flat": new + pairs / halves_at} if halves_at else token_columns(new, pairs)
    columns = {"pass": passes, **tokens, "hit": hits, "host": from_host}
    columns = {name: column[rows] for name, column in columns.items()}
    found = solve(columns, 1000 * seconds[rows], 1 / np.sqrt(passes[rows]))
    costs = prefill_speed(found) | ({"prefill_halves_at": halves_at} if halves_at else {})
    costs["prefill_pass_ms"] = above_zero(found["pass"] - _overlap_ms(result))
    costs["prefill_us_per_hit_token"] = 1000 * found["hit"]
    if columns["host"].any():
        costs["host_load_tok_s"] = 1000 / above_zero(found["host"])
    return costs


def _overlap_ms(result: Result) -> float:
    """For each prefill pass, the time that is counted twice.

    SGLang launches a prefill, and starts its clock, while the last decode step is still running.
    So its passes add up to more than the time that went by.
    """
    names = ("timed_steps", "timed_decode_s", "decode_steps", "timed_prefill_s", "prefill_passes")
    columns, _ = in_window(result, *names, "idle_s", "seconds")
    timed, decode_s, steps, prefill_s, passes, idle_s, wall_s = np.nansum(columns, axis=(1, 2))
    if not (timed and passes and wall_s):
        return 0.0
    step_s = decode_s / timed
    excess_s = step_s * steps + prefill_s + idle_s - wall_s
    return 1000 * float(np.clip(excess_s / passes, 0, step_s))


def _work_by_interval(served: Served, counted_new: Floats) -> tuple[Floats, Floats]:
    """Attended pairs, and tokens from the host tier.

    Prefill is first come first served. So the requests' new tokens are laid end to end, and cut
    where the server's count of them stood at the end of each interval.
    """
    starts = _sums_before(served.new)
    # The counters miss what came before their first reading, and the requests what was cancelled.
    unread = max(starts[-1] - counted_new.sum(), 0)
    cuts = np.minimum(unread + _sums_before(counted_new), starts[-1])
    place = np.minimum(np.searchsorted(starts, cuts, side="right") - 1, len(served.new) - 1)
    done = cuts - starts[place]
    pairs = _sums_before(attended(served.cached, served.new))[place]
    pairs += attended(served.cached[place], done)
    from_host = _sums_before(served.from_host)[place + (done > 0.5)]
    return np.diff(pairs), np.diff(from_host)


def _sums_before(values: Floats) -> Floats:
    return np.append(0, np.cumsum(values))


def _counters(result: Result, *names: str) -> Floats:
    """`[name, rank, interval]`, of the ranks that time their steps. What is unknown is zero."""
    return np.nan_to_num(of_ranks(result, "timed_steps", *names)[1:])
