"""This module says which SLO limit a run missed, and where its TTFT is only a lower bound."""

from collections.abc import Iterator

from treeplay.metrics.sweep import Sweep
from treeplay.reports.text import number_text
from treeplay.store.result import Slo
from treeplay.values import count_of

SLO_METHOD_NOTE = (
    "The SLO uses nearest-rank percentiles, and also counts failed and unfinished requests."
)


def miss_text(slo: Slo) -> str:
    """Describe the first limit that was not met."""
    key, missed = next((key, limit) for key, limit in slo.limits.items() if not limit.met)
    name = key.removesuffix("_ms")
    unit = "ms" if key.endswith("_ms") else "tok/s"
    if missed.value is None:
        return f"for {name}, {missed.reason}"
    value, limit = number_text(missed.value), number_text(missed.limit)
    return f"{name} was {value} {unit} against a limit of {limit}"


def sweep_miss_lines(sweep: Sweep) -> Iterator[str]:
    """Yield a line for each run that missed the SLO.

    Each line gives the value that was judged, because the sweep's table computes its percentiles
    differently and may seem to meet the limit.
    """
    misses = [(run, slo) for run in sweep.runs if (slo := run.result.slo) and slo.met is False]
    for run, slo in misses:
        yield f"{sweep.name_of(run)} missed the SLO: {miss_text(slo)}"
    if misses:
        yield SLO_METHOD_NOTE


def still_waiting_lines(sweep: Sweep) -> Iterator[str]:
    """Yield a line for each run that ended while requests were waiting for their first token."""
    for run in sweep.runs:
        if count := run.result.ttft_ms.still_waiting:
            yield (
                f"{sweep.name_of(run)} ended with {count_of(count, 'request')} still waiting for a "
                "first token, so its TTFT is a lower bound; a longer --grace measures it"
            )
