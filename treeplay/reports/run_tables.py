"""This module builds a run's calibration and diagnostics tables, for the terminal and the page."""

from collections.abc import Iterator

from treeplay.reports.text import Rows, number_text
from treeplay.store.calibration import Calibration, PrefillMicrobenchmark, StepMicrobenchmark
from treeplay.store.diagnostics import GpuFigures
from treeplay.store.result import Result
from treeplay.values import count_of

_MAX_WARNING_KINDS = 3
# Acceptance length depends on the text, so its note says which kind of text was sent.
ACCEPT_LENGTH_NOTES = {
    "generated": "on generated text; real prompts may differ",
    "corpus": "on text cut from --corpus; real prompts may differ",
    "recorded": "on the recorded prompts",
    "mixed": "on recorded prompts and generated text",
    None: "",  # The first release did not store the kind of text.
}


def calibration_tables(calibration: Calibration) -> list[Rows]:
    """Return a table of the decode microbenchmarks and one of the prefills, if there are any."""
    tables = []
    if calibration.all_steps:
        headings = ["Calibration", "step time", "std dev", "accept length", "per token"]
        tables.append([headings, *map(_step_row, calibration.all_steps)])
    if calibration.prefills:
        headings = ["Calibration", "prefill", "std dev", "tok/s", "TTFT", "cached TTFT"]
        tables.append([headings, *map(_prefill_row, calibration.prefills)])
    return tables


def _step_row(step: StepMicrobenchmark) -> list[str]:
    # If the client or the front end was the limit, the step time is not the server's.
    step_ms = None if step.limited_by else step.step_ms
    accept_length = None if step.limited_by else step.accept_length
    return [
        step.id.title,
        _ms_text(step_ms),
        f"{step.spread:.2%}",
        number_text(accept_length),
        _ms_text(step.token_ms),
    ]


def _prefill_row(prefill: PrefillMicrobenchmark) -> list[str]:
    return [
        prefill.id.title,
        _ms_text(prefill.prefill_ms),
        f"{prefill.spread:.2%}",
        number_text(prefill.tok_s) if prefill.tok_s else "-",
        _ms_text(prefill.ttft_ms),
        _ms_text(prefill.resent_ms),
    ]


def _ms_text(value: float | None) -> str:
    if value is None:
        return "unknown"
    decimals = 2 if value < 100 else 1
    return f"{value:,.{decimals}f} ms"


def diagnostics_rows(result: Result) -> Iterator[tuple[str, str]]:
    """Yield a label and a text for CUDA graph use, the GPUs, the launch and the server log."""
    if (share := result.server_metrics.graph_share) is not None:
        yield "CUDA graphs", f"{share:.1%} of decode steps"
    if result.gpus:
        yield from _gpu_rows(result.gpus)
    if launch := result.launch:
        yield "launched as", launch.command
        if launch.ready_s is not None:
            yield "", f"ready after {launch.ready_s:,.1f} s"
    if log := result.server_log:
        yield "server log", f"{log.warnings:,} warnings of {len(log.kinds)} kinds"
        for kind in log.kinds[:_MAX_WARNING_KINDS]:
            yield "", f"{kind.count:,} x {kind.text}"


def _gpu_rows(gpus: GpuFigures) -> Iterator[tuple[str, str]]:
    state = []
    if gpus.sm_mhz:
        slowest = f" (slowest {number_text(gpus.lowest_sm_mhz)})" if gpus.count > 1 else ""
        state.append(f"SM clock {number_text(gpus.sm_mhz)} MHz{slowest}")
    if gpus.hottest_celsius:
        state.append(f"up to {gpus.hottest_celsius:.0f} °C")
    if gpus.throttled_share is not None:
        state.append(f"throttled {gpus.throttled_share:.0%} of the time")
    if state:
        label = count_of(gpus.count, "GPU")
        causes = ", ".join(cause for cause, share in gpus.throttled_by.items() if share)
        yield label, ", ".join(state) + (f" ({causes})" if causes else "")

    energy = []
    if gpus.watts:
        energy.append(f"{number_text(gpus.watts)} W")
    if gpus.joules:
        energy.append(f"{number_text(gpus.joules)} J")
    if gpus.joules_per_token:
        energy.append(f"{gpus.joules_per_token:.3g} J per output token")
    if energy:
        yield "energy", ", ".join(energy)
