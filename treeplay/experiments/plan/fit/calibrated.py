"""Speeds from a calibration, which times any server from the client alone."""

import numpy as np

from treeplay.experiments.plan.fit.costs import (
    Costs,
    Timed,
    attended,
    prefill_speed,
    prompt_costs,
    solve,
    token_columns,
)
from treeplay.metrics.table import Floats
from treeplay.store.calibration import Calibration, StepCell

_VISIBLE_SHARE = 0.25  # of a pass's fixed cost; a prefill that adds less may be hidden behind it


def calibrated_costs(calibration: Calibration) -> Costs:
    """Empty if its cells are too few."""
    columns, step_ms, _ = step_rows(calibration)
    if calibration.problem or not len(step_ms) or not calibration.prefills:
        return {}
    # One long cell cannot tell the longest context from their sum.
    del columns["step_ms_per_longest_mtok"]
    steps = solve(columns, step_ms, 1 / step_ms)
    accepted = [cell.accept_length or 1 for cell in calibration.steps if cell.step_ms]
    speculation = {"accept_length": max(float(np.mean(accepted or 1)), 1)}
    return steps | speculation | _prefill(calibration, steps["step_ms"]) | _output(calibration)


def step_rows(calibration: Calibration) -> tuple[dict[str, Floats], Floats, Floats]:
    """For each cell that timed the GPUs: the columns of a step, its time, and how many it took."""
    cells = [cell for cell in calibration.steps if _step_ms(cell)]
    batch = np.ceil(np.array([cell.batch for cell in cells]) / calibration.ranks)
    context = np.array([cell.context + cell.output_tokens / 2 for cell in cells]) / 1e6
    columns = {
        "step_ms": np.ones(len(cells)),
        "step_ms_per_request": batch,
        "step_ms_per_mtok": batch * context,
        "step_ms_per_longest_mtok": context,
    }
    steps = [cell.output_tokens / (cell.accept_length or 1) for cell in cells]
    return columns, np.array(list(map(_step_ms, cells)), float), np.array(steps, float)


def timed_by(calibration: Calibration) -> Timed:
    batch = max((cell.batch for cell in calibration.steps), default=0) / calibration.ranks
    return Timed(batch, max((cell.context for cell in calibration.steps), default=0))


def _step_ms(cell: StepCell) -> float | None:
    """Where steps cannot be told from tokens, each token counts as one."""
    return cell.server_step_ms if cell.limited_by else cell.step_ms or cell.token_ms


def _prefill(calibration: Calibration, step_ms: float) -> Costs:
    cells = calibration.prefills
    cached, new, ttft_ms, resent_ms = np.array(
        [(cell.cached, cell.new, cell.ttft_ms, cell.resent_ms) for cell in cells], float
    ).T
    is_reused = np.array([cell.prefill_ms is not None for cell in cells])
    launch_ms = token_ms = 0.0
    if is_reused.any():  # a prompt sent again costs the front end's time, and an empty pass
        columns = {"pass": np.ones(len(cells)), "token": cached + new}
        launch_ms, token_ms = solve(columns, resent_ms, is_reused / resent_ms).values()
    else:
        cached, new = 0 * cached, cached + new
    pass_ms = np.maximum(ttft_ms - token_ms * (cached + new), 1e-3)
    is_visible = (pass_ms > (1 + _VISIBLE_SHARE) * launch_ms) | (new == new.max())
    columns = token_columns(new, attended(cached, new))
    costs = solve(columns, pass_ms - step_ms, is_visible / pass_ms)
    return prefill_speed(costs) | {"prefill_launch_ms": launch_ms} | prompt_costs(1000 * token_ms)


def _output(calibration: Calibration) -> Costs:
    """A cell that the front end limited shows how many tokens it can stream."""
    limited = [c.token_ms / c.batch for c in calibration.steps if c.limited_by == "front end"]
    return {"front_us_per_token": 1000 * min(limited)} if limited else {}
