"""A run's calibration, GPUs and server log as rows of words, for the terminal and for the page."""

from collections.abc import Iterator

from treeplay.reports.text import figure
from treeplay.store.calibration import Calibration, PrefillCell, StepCell
from treeplay.store.evidence import GpuFigures
from treeplay.store.result import Result

_MOST_KINDS = 3
PROMPT_TEXTS = {
    "generated": "on generated text; real questions may differ",
    "corpus": "on text cut from --corpus; real questions may differ",
    "recorded": "on the recorded prompts",
    "mixed": "on recorded prompts and generated text",
    None: "",  # an older release did not say
}


def calibration_tables(found: Calibration) -> list[list[list[str]]]:
    steps = ["Calibration", "step", "spread", "accept length", "a token"]
    prefills = ["Calibration", "prefill", "spread", "tok/s", "TTFT", "sent again"]
    tables = (
        [steps, *map(_step_row, found.all_steps)],
        [prefills, *map(_prefill_row, found.prefills)],
    )
    return [rows for rows in tables if rows[1:]]


def _step_row(cell: StepCell) -> list[str]:
    step_ms, accept = (None, None) if cell.limited_by else (cell.step_ms, cell.accept_length)
    return [cell.code.title, _ms(step_ms), f"{cell.spread:.2%}", figure(accept), _ms(cell.token_ms)]


def _prefill_row(cell: PrefillCell) -> list[str]:
    own = _ms(cell.prefill_ms), f"{cell.spread:.2%}", figure(cell.tok_s) if cell.tok_s else "-"
    return [cell.code.title, *own, _ms(cell.ttft_ms), _ms(cell.resent_ms)]


def _ms(value: float | None) -> str:
    return "unknown" if value is None else f"{value:,.{2 if value < 100 else 1}f} ms"


def evidence_rows(result: Result) -> Iterator[tuple[str, str]]:
    if (share := result.server_metrics.graph_share) is not None:
        yield "CUDA graphs", f"{share:.1%} of decode steps"
    if result.gpus:
        yield from _gpu_rows(result.gpus)
    if launch := result.launch:
        yield "started as", launch.command
        if launch.ready_s is not None:
            yield "", f"ready after {launch.ready_s:,.1f} s"
    if log := result.server_log:
        yield "server log", f"{log.warnings:,} warnings of {len(log.kinds)} kinds"
        for kind in log.kinds[:_MOST_KINDS]:
            yield "", f"{kind.count:,} x {kind.text}"


def _gpu_rows(gpus: GpuFigures) -> Iterator[tuple[str, str]]:
    causes = ", ".join(cause for cause, share in gpus.throttled_by.items() if share)
    slowest = f" (slowest {figure(gpus.lowest_sm_mhz)})" if gpus.count > 1 else ""
    state = [
        gpus.sm_mhz and f"SM clock {figure(gpus.sm_mhz)} MHz{slowest}",
        gpus.hottest_celsius and f"up to {gpus.hottest_celsius:.0f} °C",
        gpus.throttled_share is not None and f"throttled {gpus.throttled_share:.0%} of the time",
    ]
    energy = [
        gpus.watts and f"{figure(gpus.watts)} W",
        gpus.joules and f"{figure(gpus.joules)} J",
        gpus.joules_per_token and f"{gpus.joules_per_token:.3g} J for each output token",
    ]
    if any(state):
        words = ", ".join(str(part) for part in state if part)
        yield (
            f"{gpus.count} GPU{'s' * (gpus.count > 1)}",
            words + (f" ({causes})" if causes else ""),
        )
    if any(energy):
        yield "energy", ", ".join(str(part) for part in energy if part)
