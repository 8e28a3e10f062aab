"""This module builds a run's calibration and diagnostics tables, for the terminal and the page."""

from collections import defaultdict
from collections.abc import Iterator

from treeplay.profiles.names import family_of
from treeplay.reports.text import Rows, number_text
from treeplay.store.answers import STAGE_PHRASES, Answers
from treeplay.store.calibration import Calibration, PrefillMicrobenchmark, StepMicrobenchmark
from treeplay.store.diagnostics import GpuFigures
from treeplay.store.kernels import KernelTable
from treeplay.store.result import Result
from treeplay.values import count_of

_MAX_WARNING_KINDS = 3
_MAX_WRONG_ANSWERS = 4
_MAX_AFTER_LINES = 3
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
    """Yield a label and a text for each check and each diagnostic that the run has."""
    if result.answers:
        yield from _answer_rows(result.answers)
    if after := result.after:
        yield "--after", f"exit code {after.exit_code} in {after.seconds:,.1f} s"
        for line in after.last_words[-_MAX_AFTER_LINES:]:
            yield "", line
    for table in result.kernel_tables:
        yield f"{table.phase} kernels", _kernels_text(table)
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


def _answer_rows(answers: Answers) -> Iterator[tuple[str, str]]:
    if not answers.replies:
        yield "answers", "not checked"
        return
    counts = [
        f"{sum(bool(reply.is_right) for reply in replies)} of {len(replies)} {phrase}"
        for stage, phrase in STAGE_PHRASES.items()
        if (replies := [r for r in answers.at(stage) if r.failure or r.is_right is not None])
    ]
    yield "right answers", ", ".join(counts)
    for reply in answers.at("restored"):
        if tiers := reply.cached_by_tier:
            yield "", f"that prefix was found in: {', '.join(tiers)}"
    wrong = [reply for reply in answers.replies if reply.is_right is False]
    for reply in wrong[:_MAX_WRONG_ANSWERS]:
        yield "", f'{STAGE_PHRASES[reply.stage]}, for {reply.expected}: "{reply.text}"'


def _kernels_text(table: KernelTable) -> str:
    """Give the slowest rank's GPU time, and each family's share of it."""
    rank = max(table.ranks, key=lambda rank: rank.work_us)
    us_by_family: dict[str, float] = defaultdict(float)
    for name, us in zip(table.names, rank.us, strict=True):
        us_by_family[family_of(name)] += us
    total_us = sum(rank.us) or 1
    families = sorted(us_by_family.items(), key=lambda item: -item[1])
    shares = ", ".join(f"{family} {us / total_us:.0%}" for family, us in families)
    size = f"{table.size or 0:,.0f}"
    load = f"{size} tokens" if table.phase == "prefill" else f"a step of batch {size}"
    return f"{_ms_text(rank.busy_us / 1000)} for {load}: {shares}"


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
