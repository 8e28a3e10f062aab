"""Several points as the table and the few lines that go to the terminal."""

import textwrap
from collections.abc import Callable
from typing import Any

from treeplay.metrics.sweep import Row
from treeplay.reports.terminal.run import figure

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "config": ("config", str),
    "rate": ("rate", "{:g}".format),
    "conc": ("conc", str),
    "output_tok_s": ("output tok/s", figure),
    "output_tok_s_per_gpu": ("per GPU", figure),
    "interactivity_p90_tok_s": ("per user p90", figure),
    "ttft_p50_ms": ("TTFT p50 ms", figure),
    "ttft_p90_ms": ("p90 ms", figure),
    "prefix_hit": ("hit", "{:.1%}".format),
    "accept_length": ("accept", "{:.2f}".format),
    "goodput_tok_s": ("goodput tok/s", figure),
    "slo_met": ("SLO", lambda is_met: "met" if is_met else "missed"),
}


def sweep_table(summary: dict[str, Any]) -> tuple[list[list[str]], int]:
    """The cells, without columns that are empty, and how many of the columns hold text."""
    rows = summary["rows"]
    shown = [name for name in _COLUMNS if any(row[name] not in (None, "") for row in rows)]
    cells = [[*(_COLUMNS[name][0] for name in shown), "run"]]
    for row in rows:
        figures = ("-" if row[name] is None else _COLUMNS[name][1](row[name]) for name in shown)
        cells.append([*figures, _state(row) + (" *" if row["on_frontier"] else "  ")])
    return cells, int("config" in shown)


def sweep_notes(summary: dict[str, Any]) -> str:
    rows, lines = summary["rows"], []
    if any(row["on_frontier"] for row in rows):
        per_gpu = " per GPU" if summary["frontier"]["y"].endswith("gpu") else ""
        lines.append(f"* on the frontier of output tok/s{per_gpu} against tok/s per user")
    if any(row["simulated"] for row in rows):
        lines.append("SIMULATED figures")
    lines += [f"{row['path']} {_state(row)}: {row['reason']}" for row in rows if row["reason"]]
    lines += [f"warning: {warning}" for warning in summary["warnings"]]
    lines += [summary[key]["text"] for key in ("knee", "search") if key in summary]
    return "\n".join(
        textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False) for line in lines
    )


def point_line(row: Row) -> str:
    slo = {True: ", SLO met", False: ", SLO missed", None: ""}[row["slo_met"]]
    figures = f"{figure(row['output_tok_s'])} tok/s, TTFT p90 {figure(row['ttft_p90_ms'])} ms"
    return f"{row['path']} {_state(row)}: {row['reason'] or figures + slo}"


def _state(row: Row) -> str:
    if row["status"] != "complete":
        return str(row["status"])
    return "valid" if row["valid"] else "invalid"
