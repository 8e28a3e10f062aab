"""This module draws a comparison of kernels: a pair of bars for each family and each kernel."""

from collections.abc import Sequence

import htpy as h

from treeplay.reports.html.charts import legend_entry
from treeplay.reports.html.markup import badge, data_table, panel
from treeplay.reports.verdict.kernels import (
    IDLE_NOTE,
    calls_text,
    phase_title,
    shown_kernels,
    time_cells,
    totals_of,
)
from treeplay.store.kernels import FamilyChange, PhaseComparison

_TIME_HEADINGS = ("Base ms", "New ms", "Change")


def kernel_panels(phases: Sequence[PhaseComparison], when: str = "") -> h.Node:
    """Return a panel for each phase whose load was the same on both sides."""
    return [_phase_panel(phase, when) for phase in phases if phase.is_same_load]


def _phase_panel(phase: PhaseComparison, when: str) -> h.Node:
    totals, kernels = totals_of(phase), shown_kernels(phase)
    longest_us = max(max(row.base_us, row.new_us) for row in (*totals, *kernels)) or 1
    rows: list[list[h.Node]] = []
    for row in totals:
        name = row.name if row in phase.families else h.b[row.name]
        rows.append([name, _bars(row, longest_us), *time_cells(row), "", ""])
    for kernel in kernels:
        name = h.code(title=kernel.full_name)[kernel.name]
        cells = [*time_cells(kernel), calls_text(kernel), badge(kernel.how)]
        rows.append([name, _bars(kernel, longest_us), *cells])
    legend = h.div(".legend-row")[legend_entry("base", "muted"), legend_entry("new", "c0")]
    caption = (
        f"The kernels that changed come first, of {len(phase.kernels)} in all. They do not affect "
        f"the verdict. {IDLE_NOTE}"
    )
    table = data_table(["", "", *_TIME_HEADINGS, "Calls", ""], rows, text_columns=[1, 6])
    return panel(f"Kernels{when}: {phase_title(phase)}", caption, legend, table)


def _bars(row: FamilyChange, longest_us: float) -> h.Node:
    return h.svg(".bar.pair", aria_hidden="true")[
        h.rect(".base", width=f"{row.base_us / longest_us:.2%}", height=5),
        h.rect(".new", y=7, width=f"{row.new_us / longest_us:.2%}", height=5),
    ]
