"""Fit speeds to a calibration's microbenchmarks, which time any server from the client alone."""

import numpy as np

from treeplay.experiments.plan.fit.costs import (
    Costs,
    TimedRange,
    attention_pairs,
    prefill_speed,
    prompt_costs,
    solve,
    token_columns,
)
from treeplay.metrics.table import Floats
from treeplay.store.calibration import Calibration, StepMicrobenchmark

# A prefill that adds less than this share to a pass's fixed cost may be hidden behind that cost.
_VISIBLE_SHARE = 0.25


def calibrated_costs(calibration: Calibration) -> Costs:
    """Return the fitted costs, or none if the calibration has too few microbenchmarks."""
    columns, step_ms, _ = step_rows(calibration)
    if calibration.problem or not len(step_ms) or not calibration.prefills:
        return {}
    # One long microbenchmark cannot separate the cost of the longest context from that of the sum.
    del columns["step_ms_per_longest_mtok"]
    costs = solve(columns, step_ms, 1 / step_ms)
    accept_lengths = [decode.accept_length or 1 for decode in calibration.steps if decode.step_ms]
    costs["accept_length"] = max(float(np.mean(accept_lengths or 1)), 1)
    return costs | _prefill_costs(calibration, costs["step_ms"]) | _streaming_costs(calibration)


def step_rows(calibration: Calibration) -> tuple[dict[str, Floats], Floats, Floats]:
    """Return the fit's columns, the step time and the step count of each decode microbenchmark."""
    benchmarks = [benchmark for benchmark in calibration.steps if _step_ms(benchmark)]
    batch = np.ceil(np.array([benchmark.batch for benchmark in benchmarks]) / calibration.ranks)
    mean_contexts = [benchmark.context + benchmark.output_tokens / 2 for benchmark in benchmarks]
    context_mtok = np.array(mean_contexts) / 1e6
    columns = {
        "step_ms": np.ones(len(benchmarks)),
        "step_ms_per_request": batch,
        "step_ms_per_mtok": batch * context_mtok,
        "step_ms_per_longest_mtok": context_mtok,
    }
    steps = [benchmark.output_tokens / (benchmark.accept_length or 1) for benchmark in benchmarks]
    return columns, np.array(list(map(_step_ms, benchmarks)), float), np.array(steps, float)


def timed_range(calibration: Calibration) -> TimedRange:
    batch = max((benchmark.batch for benchmark in calibration.steps), default=0) / calibration.ranks
    return TimedRange(batch, max((benchmark.context for benchmark in calibration.steps), default=0))


def _step_ms(benchmark: StepMicrobenchmark) -> float | None:
    """Return the GPU's step time. If steps cannot be told from tokens, a token counts as one."""
    if benchmark.limited_by:  # The client's timing then shows that bottleneck, and not the GPU.
        return benchmark.server_step_ms
    return benchmark.step_ms or benchmark.token_ms


def _prefill_costs(calibration: Calibration, step_ms: float) -> Costs:
    benchmarks = calibration.prefills
    rows = [(row.cached, row.new, row.ttft_ms, row.resent_ms) for row in benchmarks]
    cached, new, ttft_ms, resent_ms = np.array(rows, float).T
    is_reused = np.array([benchmark.prefill_ms is not None for benchmark in benchmarks])
    launch_ms = token_ms = 0.0
    if is_reused.any():  # A prompt that is sent again costs only the front end and an empty pass.
        columns = {"pass": np.ones(len(benchmarks)), "token": cached + new}
        weights = np.where(is_reused, 1 / resent_ms, 0)
        launch_ms, token_ms = solve(columns, resent_ms, weights).values()
    else:  # The server has no prefix cache, so every token was prefilled.
        new = cached + new
        cached = np.zeros_like(cached)
    pass_ms = np.maximum(ttft_ms - token_ms * (cached + new), 1e-3)
    is_visible = (pass_ms > (1 + _VISIBLE_SHARE) * launch_ms) | (new == new.max())
    columns = token_columns(new, attention_pairs(cached, new))
    costs = solve(columns, pass_ms - step_ms, np.where(is_visible, 1 / pass_ms, 0))
    return prefill_speed(costs) | {"prefill_launch_ms": launch_ms} | prompt_costs(1000 * token_ms)


def _streaming_costs(calibration: Calibration) -> Costs:
    """Return the front end's cost per output token, if it limited any microbenchmark."""
    limited = [benchmark for benchmark in calibration.steps if benchmark.limited_by == "front end"]
    if not limited:
        return {}
    token_ms = min(benchmark.token_ms / benchmark.batch for benchmark in limited)
    return {"front_us_per_token": 1000 * token_ms}
