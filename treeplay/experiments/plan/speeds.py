"""The engine model's speeds, from the best source that a run has."""

from typing import NamedTuple

from treeplay.experiments.plan.fit import calibrated, counted, front_end
from treeplay.experiments.plan.fit.costs import Costs, Timed
from treeplay.experiments.plan.fit.served import Served
from treeplay.metrics.run import Run
from treeplay.option import build
from treeplay.sim.settings import Speed


class FittedSpeeds(NamedTuple):
    costs: Costs
    source: str  # in words
    timed: Timed


def speeds_like(run: Run, steps_together: bool = False) -> FittedSpeeds | None:
    """None if nothing timed the server. The run's hit rate is not used."""
    result, calibration = run.result, run.result.calibration
    held = calibrated.calibrated_costs(calibration) if calibration else {}
    held_timed = calibrated.timed_by(calibration) if calibration and held else Timed()
    if result.settings.only_calibrates or not counted.has_timed_itself(result):
        return FittedSpeeds(held, "the calibration", held_timed) if held else None
    served = Served.of(run)
    costs = counted.step_costs(result, served, steps_together)
    costs |= counted.prefill_costs(result, served, costs["step_ms"], held.get("prefill_halves_at"))
    costs["accept_length"] = counted.accept_length(result)
    step_ms, ranks = counted.mean_step_ms(result), result.server.ranks or 1
    costs |= front_end.cost_of_prompts(served, build(Speed, costs), step_ms)
    # A calibration times the front end by itself, so it knows better.
    costs |= {name: held[name] for name in held if name.startswith(("front_", "tokenizer_"))}
    if served and "tokenizer_threads" in costs:
        costs |= front_end.cost_of_waiting(served, build(Speed, costs), step_ms, ranks)
    costs |= front_end.cost_of_output(result, costs["accept_length"])
    source = "the server's own timing" + (" and the calibration" if held else "")
    return FittedSpeeds(
        costs, source, Timed(*map(max, counted.timed_by(result, served), held_timed))
    )
