"""Format a sweep as text or Markdown: the answer, the points, the sizing, and the warnings."""

import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial

from treeplay.metrics.catalogue import METRICS, RunMetric
from treeplay.metrics.run import Run
from treeplay.metrics.sweep import Sweep
from treeplay.reports.blocks import Block, blocks_markdown
from treeplay.reports.sizing import sizing_rows, slo_sentence
from treeplay.reports.slo import still_waiting_lines, sweep_miss_lines
from treeplay.reports.terminal.notices import notice_text, shared_reasons, shared_warnings
from treeplay.reports.text import Rows, cost_text, number_text, table
from treeplay.store.codes import Code, Notice

_WIDTH = 100
_SLO_STATES = {True: "met", False: "missed", None: ""}


def sweep_text(sweep: Sweep, already_printed: Collection[Notice] = ()) -> str:
    """Return the summary. Reasons in `already_printed` are referred to, not repeated."""
    rows = _point_rows(sweep)
    sections = [wrapped(_answer_lines(sweep)), table(rows, int(rows[0][0] == "config"))]
    if sizing := sweep.sizing:
        slo = wrapped([slo_sentence(each.slo for each in sizing)])
        sections.append(f"{table(sizing_rows([[each] for each in sizing]))}\n{slo}")
    sections.append(wrapped([*_legend_lines(sweep), *note_lines(sweep, already_printed)]))
    return "\n\n".join(filter(None, sections))


def sweep_markdown(sweep: Sweep) -> bytes:
    headline, *findings = _answer_lines(sweep)
    blocks: list[Block] = [("title", headline), ("lead", findings), ("table", _point_rows(sweep))]
    blocks += [("text", line) for line in _legend_lines(sweep)]
    if sizing := sweep.sizing:
        blocks.append(("table", sizing_rows([[each] for each in sizing])))
        blocks.append(("text", slo_sentence(each.slo for each in sizing)))
    if notes := list(note_lines(sweep)):
        blocks.append(("fold", ("Notes and warnings", [("list", notes)])))
    return blocks_markdown(blocks).encode()


def point_line(name: str, run: Run) -> str:
    """Return the line of progress that follows one point of a sweep or an experiment."""
    result = run.result
    if run.reason:
        # A refused flush was announced before the load, on the same stream as this line.
        announced = [reason for reason in result.problems if reason.code == Code.CACHE_NOT_FLUSHED]
        return f"{name} {_state(run)}: {_reason_text(run, announced)}"
    if result.settings.only_calibrates and result.calibration and result.calibration.steps:
        largest = result.calibration.steps[-1]
        figures = f"{number_text(largest.token_ms)} ms per token at a batch size of {largest.batch}"
    else:
        tok_s, ttft_ms = number_text(result.output_tok_s), number_text(result.ttft_ms.p90)
        figures = f"{tok_s} tok/s, TTFT p90 {ttft_ms} ms"
    if slo := _slo_state(run):
        figures += f", SLO {slo}"
    return f"{name} {_state(run)}: {figures}"


def wrapped(lines: Iterable[str]) -> str:
    wrap = partial(textwrap.fill, width=_WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    return "\n".join(map(wrap, lines))


def _answer_lines(sweep: Sweep) -> Iterator[str]:
    valid = sum(run.valid for run in sweep.runs)
    headline = f"Valid points: {valid} of {len(sweep.runs)}"
    if valid < len(sweep.runs):
        headline += f", with {len(sweep.runs) - valid} INVALID"
    if any(run.result.simulated for run in sweep.runs):
        headline += " (SIMULATED figures)"
    yield headline
    if sweep.finding:
        yield sweep.finding.text


def _point_rows(sweep: Sweep) -> Rows:
    """Return a row for each run. A column that is empty throughout is left out."""
    columns: dict[str, Callable[[Run], str]] = {
        "config": lambda run: run.config,
        "rate": lambda run: f"{run.result.settings.rate:g}" if run.result.settings.rate else "",
        "conc": lambda run: str(run.result.settings.conc or ""),
    }
    for metric in METRICS.values():
        if metric.heading:
            columns[metric.heading] = partial(_metric_text, metric)
    columns["SLO"] = _slo_state
    columns["run"] = lambda run: _state(run) + (" *" if run in sweep.frontier else "  ")

    shown = {heading: cell for heading, cell in columns.items() if any(map(cell, sweep.runs))}
    rows = [[cell(run) or "-" for cell in shown.values()] for run in sweep.runs]
    return [list(shown), *rows]


def _legend_lines(sweep: Sweep) -> Iterator[str]:
    if sweep.frontier:
        per_gpu = " per GPU" if sweep.axes[1] is METRICS["output_per_gpu"] else ""
        yield f"* on the Pareto frontier of output tok/s{per_gpu} against tok/s per user"


def note_lines(sweep: Sweep, already_printed: Collection[Notice] = ()) -> Iterator[str]:
    """Yield why runs are invalid or missed the SLO, and then the warnings."""
    reasons = [
        (sweep.name_of(run), f"{_state(run)}: {_reason_text(run, already_printed)}")
        for run in sweep.runs
        if run.reason
    ]
    for names, reason in shared_reasons(reasons):
        yield f"{names} {reason}"
    if not sweep.comparison:  # Its table marks the misses.
        yield from sweep_miss_lines(sweep)
    yield from still_waiting_lines(sweep)
    for warning in sweep.warnings:
        yield f"warning: {warning}"
    warnings_by_point = {sweep.name_of(run): run.result.other_warnings for run in sweep.runs}
    yield from shared_warnings(warnings_by_point, "points")


def _reason_text(run: Run, already_printed: Collection[Notice]) -> str:
    if not run.reached_server:
        return run.reason or ""
    return "; ".join(notice_text(reason, already_printed) for reason in run.result.problems)


def _metric_text(metric: RunMetric, run: Run) -> str:
    value = metric.of(run.result)
    if value is None:
        return ""
    if metric.unit == "cost":
        return cost_text(value)
    return f"{value:.1%}" if metric.unit == "share" else number_text(value)


def _slo_state(run: Run) -> str:
    return _SLO_STATES[run.result.slo.met if run.result.slo else None]


def _state(run: Run) -> str:
    if run.status != "complete":
        return run.status
    return "valid" if run.valid else "invalid"
