"""The decode step at equal load, from the steps that the scheduler timed during a replay.

A step takes longer in a larger batch and over more context. One that follows a prefill includes
its end. Under DP attention it also waits for the fullest rank, and for any rank's prefill. So each
run's steps are fitted to all of these, and read off at one load, with no prefill.
"""

from dataclasses import dataclass, replace

import numpy as np

from treeplay.metrics.table import Floats
from treeplay.metrics.verdict import series
from treeplay.metrics.verdict.estimate import (
    Estimate,
    Figure,
    Groups,
    Wander,
    beyond_white_noise,
    resample,
)
from treeplay.metrics.verdict.pair import Pair
from treeplay.store.result import Result

_COLUMNS = ("timed_steps", "timed_batch", "timed_decode_s", "timed_prefill_s")
_STALLS = 2  # the first features
_RIDGE = 1e-3
_ROWS_A_FEATURE = 3
_WILD = 2.0  # times the usual miss; a row beyond it counts for less
_WANDER = Wander(0.7, 0.2)  # for each unit of scatter; docs/measurements.md has their source
_DOUBT = 0.15  # of what the fit takes out of the change


@dataclass
class _StepRows:
    """One for each rank and interval."""

    steps: Floats
    step_ms: Floats
    features: Floats  # [feature, row]
    spans: Groups
    ranks: int


def timed_step_ms(pair: Pair) -> Estimate | None:
    sides = [_rows(run) for run in pair.results]
    if not all(len(side.steps) for side in sides):
        return None
    load = np.mean([np.average(s.features, axis=1, weights=s.steps) for s in sides], axis=0)
    scale = np.concatenate([side.features for side in sides], axis=1).std(axis=1)
    load[:_STALLS] = 0
    used = np.flatnonzero(scale > 0)
    if min(len(side.steps) for side in sides) < _ROWS_A_FEATURE * (len(used) + 1):
        used = used[used == _STALLS]  # the batch alone
    designs = [(side.features - load[:, None])[used] / scale[used, None] for side in sides]
    base, new = map(_fit, sides, designs)
    if not (estimate := resample(base, new)):
        return None
    before, after = (np.average(side.step_ms, weights=side.steps) for side in sides)
    if all(side.ranks == 1 for side in sides) and estimate.errors:
        # With more ranks, the scatter is mostly of what the fit cannot know.
        error, degrees = estimate.errors[0]
        scatter = beyond_white_noise(error * np.sqrt((degrees + 1) / 2))
        estimate.wander = Wander(_WANDER.restarted * scatter, _WANDER.running * scatter)
    estimate = estimate.doubted(_DOUBT * abs(np.log(after / before) - estimate.delta))
    return replace(estimate, source="timed steps")


def _rows(run: Result) -> _StepRows:
    columns, groups = series.in_window(
        run, *_COLUMNS, "sequence_tokens", "running", without="prefill"
    )
    steps, batches, decode_s, prefill_s, tokens, running = np.nan_to_num(columns)
    each = np.maximum(steps, 1)
    batch = batches / each
    context = batch * _context_of_a_request(tokens, running)
    others_s = prefill_s.sum(axis=0) - prefill_s
    features = [prefill_s / each, others_s / each, batch, context]
    if len(steps) > 1:
        features += [np.broadcast_to(own.max(axis=0), own.shape) for own in (batch, context)]
    else:
        features += [np.zeros_like(batch)] * 2
    rows = (steps > 0) & (decode_s > 0)
    step_ms = 1000 * decode_s / each
    return _StepRows(
        steps[rows], step_ms[rows], np.array(features)[:, rows], groups[rows], len(steps)
    )


def _context_of_a_request(tokens: Floats, running: Floats) -> Floats:
    """From the gauges at both ends of an interval."""
    tokens = tokens * (running > 0)
    usual = tokens.sum() / max(running.sum(), 1)
    tokens, running = (each + np.roll(each, 1, axis=1) for each in (tokens, running))
    return np.where(running > 0, tokens / np.maximum(running, 1e-9), usual)


def _fit(rows: _StepRows, features: Floats) -> Figure:
    """Least squares, as a statistic of sums. The features are zero at the load that is wanted."""
    design, weights = np.vstack([np.ones(len(rows.steps)), features]), rows.steps
    size = len(design)
    ridge = _RIDGE * np.diag(np.arange(size) > 0)

    def sums_of(weights: Floats) -> Floats:
        products = (design[:, None] * design).reshape(size * size, -1)
        return np.asarray(np.vstack([products, design * rows.step_ms]) * weights)

    def solve(sums: Floats) -> Floats:
        squares = sums[: size * size].T.reshape(-1, size, size)
        squares = squares + ridge * squares[:, :1, :1]
        return np.asarray(
            np.linalg.solve(squares, sums[size * size :].T[:, :, None])[:, :, 0], np.float64
        )

    for _ in range(3):  # Huber's weights, as a kernel that is compiled stalls one interval
        fitted = solve(sums_of(weights).sum(axis=1, keepdims=True))[0] @ design
        misses = np.abs(rows.step_ms - fitted) * np.sqrt(rows.steps) + 1e-9
        weights = rows.steps * np.minimum(_WILD * np.median(misses) / misses, 1)
    return Figure(list(sums_of(weights)), lambda sums: solve(sums)[:, 0], [rows.spans])
