"""Write and show the files at the top of a folder of runs."""

from pathlib import Path
from typing import Any

from treeplay.cli import screen
from treeplay.metrics.collection import Point
from treeplay.metrics.sweep import SWEEP, SWEEP_CSV, Plan, sweep_csv, sweep_summary
from treeplay.reports.html.sweep import sweep_page
from treeplay.reports.terminal.sweep import sweep_notes, sweep_table
from treeplay.store.folder import REPORT, replace_file, to_json


def write_sweep(top: Path, points: list[Point], plan: Plan | None) -> dict[str, Any]:
    """The summary is returned even if the disk will not take it."""
    summary = sweep_summary(points, top, plan)
    try:
        top.mkdir(parents=True, exist_ok=True)
        replace_file(top / SWEEP, to_json(summary))
        replace_file(top / SWEEP_CSV, sweep_csv(summary))
        if points:
            replace_file(top / REPORT, sweep_page(summary))
    except OSError as error:
        screen.note(f"treeplay: cannot write to {top}: {error.strerror}")
    return summary


def show_sweep(summary: dict[str, Any], top: Path, as_json: bool) -> int:
    """Gives the exit code."""
    if as_json:
        screen.show_json(summary)
    else:
        rows, left_columns = sweep_table(summary)
        screen.show(f"{screen.table(rows, left_columns)}\n\n{sweep_notes(summary)}")
    screen.note(f"\nsweep folder: {top}")
    return 0 if summary["valid"] else 1
