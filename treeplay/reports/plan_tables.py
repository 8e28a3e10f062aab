"""This module builds the parts of a cache plan's report that the terminal and the page share."""

from collections.abc import Callable

from treeplay.option import flag_of
from treeplay.reports.text import Rows, number_text
from treeplay.store.plan import (
    COLLAPSE_LOSS,
    PREFIX_HIT_FIGURE,
    CurvePoint,
    PredictedSpeed,
    ReferenceSummary,
)

LOSS_HEADING = f"loses over {COLLAPSE_LOSS:.0%} of hits"
POOL_NOTE = "* This size is too small to hold some of the traces. They are left out, as in a run."
SPEED_METRICS: dict[str, Callable[[PredictedSpeed], float | None]] = {
    "output tok/s": lambda speed: speed.output_tok_s,
    "TTFT mean, ms": lambda speed: speed.ttft_ms.mean,
    "TTFT p50, ms": lambda speed: speed.ttft_ms.p50,
    "TTFT p90, ms": lambda speed: speed.ttft_ms.p90,
    "TPOT mean, ms": lambda speed: speed.tpot_ms.mean,
    "TPOT p50, ms": lambda speed: speed.tpot_ms.p50,
    "TPOT p90, ms": lambda speed: speed.tpot_ms.p90,
}


def pool_mark(point: CurvePoint) -> str:
    """Return the asterisk that refers to POOL_NOTE, if that note applies to this point."""
    return "*" if point.traces_too_long_for_pool else ""


def flags_from_run(like: ReferenceSummary) -> dict[str, str]:
    """Return the server, load and speed settings that `--like` took from its run, as flags."""
    settings_by_part = {"server": like.server, "load": like.load, "speeds": like.speeds}
    return {
        part: " ".join(_flag_text(name, value) for name, value in settings.items())
        for part, settings in settings_by_part.items()
        if settings
    }


def simulation_error_rows(like: ReferenceSummary) -> Rows:
    """Return the measured value, the simulated value and the error of each `--like` metric."""
    rows = []
    for metric in like.check:
        measured, simulated = metric.measured, metric.simulated
        if metric.name == PREFIX_HIT_FIGURE:
            points = 100 * (simulated - measured)
            cells = [f"{measured:.1%}", f"{simulated:.1%}", f"{points:+.1f} points"]
        else:
            error = simulated / measured - 1
            cells = [number_text(measured), number_text(simulated), f"{error:+.0%}"]
        rows.append([metric.name, *cells])
    return rows


def _flag_text(name: str, value: object) -> str:
    if isinstance(value, bool):
        return flag_of(name if value else f"no_{name}")
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    elif isinstance(value, float):
        value = round(value) if value >= 1000 else f"{value:.4g}"
    return f"{flag_of(name)}={value}"
