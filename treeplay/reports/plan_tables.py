"""What the terminal and the page both say of a plan."""

from collections.abc import Callable

from treeplay.option import flag_of
from treeplay.reports.text import figure
from treeplay.store.plan import HIT, CurvePoint, Likeness, Plan, PredictedSpeed

SPEED_FIGURES: dict[str, Callable[[PredictedSpeed], float | None]] = {
    "output tok/s": lambda speed: speed.output_tok_s,
    "TTFT mean, ms": lambda speed: speed.ttft_ms.mean,
    "TTFT p50, ms": lambda speed: speed.ttft_ms.p50,
    "TTFT p90, ms": lambda speed: speed.ttft_ms.p90,
    "TPOT mean, ms": lambda speed: speed.tpot_ms.mean,
    "TPOT p50, ms": lambda speed: speed.tpot_ms.p50,
    "TPOT p90, ms": lambda speed: speed.tpot_ms.p90,
}


def is_too_small(point: CurvePoint, plan: Plan) -> bool:
    """It leaves out traces that the context limit, which all sizes share, does not explain."""
    context = plan.settings.get("context_length")
    return bool(point.traces_left_out) and not (context and point.device_tokens > context)


def taken_flags(like: Likeness) -> dict[str, str]:
    """What came from the run, as flags: those of its server, its load and its speeds."""
    parts = {"server": like.server, "load": like.load, "speeds": like.speeds}
    return {
        part: " ".join(map(_flag, taken, taken.values())) for part, taken in parts.items() if taken
    }


def check_rows(like: Likeness) -> list[list[str]]:
    """The name, the measured figure, the simulated one, and its error."""
    rows = []
    for each in like.check:
        both = each.measured, each.simulated
        if each.name == HIT:
            points = 100 * (each.simulated - each.measured)
            rows.append([each.name, *(f"{hit:.1%}" for hit in both), f"{points:+.1f} points"])
        else:
            error = each.simulated / each.measured - 1
            rows.append([each.name, *map(figure, both), f"{error:+.0%}"])
    return rows


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return flag_of(name if value else f"no_{name}")
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    elif isinstance(value, float):
        value = round(value) if value >= 1000 else f"{value:.4g}"
    return f"{flag_of(name)}={value}"
