"""Format the answer of `treeplay kernels` for the terminal."""

from treeplay.reports.text import printable_line, table
from treeplay.reports.verdict.kernels import IDLE_NOTE, kernels_table, shown_kernels, totals_table
from treeplay.store.kernels import KernelComparison


def kernels_text(comparison: KernelComparison, lists_all: bool) -> str:
    sections = [printable_line(comparison.summary)]
    for phase in comparison.phases:
        kernels = phase.kernels if lists_all else shown_kernels(phase)
        sections += [table(totals_table(phase)), table(kernels_table(phase, kernels), 2)]
        if phase.phase == "prefill" and phase.size and not phase.is_same_load:
            sections.append(f"NEW's times are scaled to {phase.size.base:,.0f} tokens.")
    return "\n\n".join([*sections, IDLE_NOTE])
