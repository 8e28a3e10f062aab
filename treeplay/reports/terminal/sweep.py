"""A sweep as the table and the few lines that go to the terminal."""

import textwrap
from collections.abc import Callable, Iterator
from functools import partial

from treeplay.metrics.catalogue import METRICS, Metric
from treeplay.metrics.run import Run
from treeplay.metrics.sweep import Sweep
from treeplay.reports.slo import misses_in
from treeplay.reports.text import figure, table

_SLO_WORDS = {True: "met", False: "missed", None: ""}


def sweep_text(sweep: Sweep) -> str:
    """Columns that are empty are left out."""
    columns: dict[str, Callable[[Run], str]] = {
        "config": lambda run: run.config,
        "rate": lambda run: f"{rate:g}" if (rate := run.result.settings.rate) else "",
        "conc": lambda run: str(run.result.settings.conc or ""),
        **{metric.heading: partial(_cell, metric) for metric in METRICS.values() if metric.heading},
        "SLO": _slo,
        "run": lambda run: _state(run) + (" *" if run in sweep.frontier else "  "),
    }
    shown = {name: cell for name, cell in columns.items() if any(map(cell, sweep.runs))}
    rows = [[cell(run) or "-" for cell in shown.values()] for run in sweep.runs]
    wrap = partial(textwrap.fill, width=100, subsequent_indent="  ", break_on_hyphens=False)
    notes = "\n".join(map(wrap, _notes(sweep)))
    return f"{table([list(shown), *rows], left_columns=int('config' in shown))}\n\n{notes}"


def point_line(name: str, run: Run) -> str:
    result = run.result
    figures = f"{figure(result.output_tok_s)} tok/s, TTFT p90 {figure(result.ttft_ms.p90)} ms"
    if result.settings.only_calibrates and result.calibration and result.calibration.steps:
        cell = result.calibration.steps[-1]
        figures = f"{figure(cell.token_ms)} ms a token at a batch of {cell.batch}"
    figures += f", SLO {_slo(run)}" if _slo(run) else ""
    return f"{name} {_state(run)}: {run.reason or figures}"


def _notes(sweep: Sweep) -> Iterator[str]:
    if sweep.frontier:
        per_gpu = " per GPU" if sweep.axes[1] is METRICS["output_per_gpu"] else ""
        yield f"* on the frontier of output tok/s{per_gpu} against tok/s per user"
    if any(run.result.simulated for run in sweep.runs):
        yield "SIMULATED figures"
    invalid = (run for run in sweep.runs if run.reason)
    yield from (f"{sweep.name_of(run)} {_state(run)}: {run.reason}" for run in invalid)
    yield from misses_in(sweep)
    yield from (f"warning: {warning}" for warning in sweep.warnings)
    if sweep.finding:
        yield sweep.finding.text


def _cell(metric: Metric, run: Run) -> str:
    if (value := metric.of(run.result)) is None:
        return ""
    return f"{value:.1%}" if metric.unit == "share" else figure(value)


def _slo(run: Run) -> str:
    return _SLO_WORDS[run.result.slo.met if run.result.slo else None]


def _state(run: Run) -> str:
    if run.status != "complete":
        return run.status
    return "valid" if run.valid else "invalid"
