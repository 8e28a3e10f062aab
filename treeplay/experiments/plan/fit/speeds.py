"""Fit the engine model's speeds to the best timings that a run has.

The server's own timing counters are preferred, and a calibration fills in what they cannot show. A
calibration alone is the weaker source, because its prompts may be shorter than the workload's. With
DP attention each rank times the slowest rank's prefill, so the fitted prefill is somewhat slow. The
run's hit rate is never used, so comparing it with the model's is a real check.
"""

from typing import NamedTuple

from treeplay.experiments.plan.fit import from_calibration, from_counters, front_end
from treeplay.experiments.plan.fit.costs import Costs, TimedRange
from treeplay.experiments.plan.fit.served import ServedRequests
from treeplay.metrics.run import Run
from treeplay.option import build
from treeplay.sim.settings import Speed


class FittedSpeeds(NamedTuple):
    costs: Costs
    source: str  # what the costs were fitted to, in words
    timed_range: TimedRange


def fit_speeds(run: Run, has_dp_attention: bool = False) -> FittedSpeeds | None:
    """Return the fitted speeds, or None if the run has neither counters nor a calibration."""
    result, calibration = run.result, run.result.calibration
    calibrated = from_calibration.calibrated_costs(calibration) if calibration else {}
    calibrated_range = TimedRange()
    if calibration and calibrated:
        calibrated_range = from_calibration.timed_range(calibration)
    if result.settings.only_calibrates or not from_counters.has_timing_counters(result):
        return FittedSpeeds(calibrated, "the calibration", calibrated_range) if calibrated else None

    served = ServedRequests.of(run)
    costs = from_counters.step_costs(result, served, has_dp_attention)
    halves_at = calibrated.get("prefill_halves_at")
    costs |= from_counters.prefill_costs(result, served, costs["step_ms"], halves_at)
    costs["accept_length"] = from_counters.accept_length(result)

    step_ms = from_counters.mean_step_ms(result)
    costs |= front_end.cost_of_prompts(served, build(Speed, costs), step_ms)
    # A calibration times the front end in isolation, so its figures replace the run's.
    for name, cost in calibrated.items():
        if name.startswith(("front_", "tokenizer_")):
            costs[name] = cost
    if served and "tokenizer_threads" in costs:
        ranks = result.server.ranks or 1
        costs |= front_end.cost_of_waiting(served, build(Speed, costs), step_ms, ranks)
    costs |= front_end.cost_of_output(result, costs["accept_length"])

    source = "the server's own timing"
    if calibrated:
        source += " and the calibration"
    counted_range = from_counters.timed_range(result, served)
    timed_range = TimedRange(
        max(counted_range.batch, calibrated_range.batch),
        max(counted_range.context_tokens, calibrated_range.context_tokens),
    )
    return FittedSpeeds(costs, source, timed_range)
