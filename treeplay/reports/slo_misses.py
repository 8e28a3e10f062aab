"""The figure by which a run missed its SLO."""

from collections.abc import Iterator

from treeplay.metrics.sweep import Sweep
from treeplay.reports.text import figure
from treeplay.store.result import Slo

HOW_JUDGED = "The SLO goes by nearest rank, and also counts failed and unfinished requests."


def miss_text(slo: Slo) -> str:
    name, each = next((key, limit) for key, limit in slo.limits.items() if not limit.met)
    unit, name = ("ms", name.removesuffix("_ms")) if name.endswith("_ms") else ("tok/s", name)
    if each.value is None:
        return f"for {name}, {each.reason}"
    return f"{name} was {figure(each.value)} {unit} against {figure(each.limit)}"


def misses_in(sweep: Sweep) -> Iterator[str]:
    """A table's percentiles may meet a limit that was missed, so each miss gives its figure."""
    slos = [(run, slo) for run in sweep.runs if (slo := run.result.slo) and slo.met is False]
    for run, slo in slos:
        yield f"{sweep.name_of(run)} missed the SLO: {miss_text(slo)}"
    if slos:
        yield HOW_JUDGED
