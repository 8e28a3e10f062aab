"""What else differed between the runs: the GPUs' state, CUDA graphs, and the server's warnings."""

import statistics
from collections.abc import Callable, Sequence

from treeplay.metrics.run import Run
from treeplay.servers.server_log import new_warnings
from treeplay.store.comparison import Change, ComparedEvidence
from treeplay.store.evidence import GpuFigures
from treeplay.store.result import Result

_Witness = Callable[[Result], float | None]


def _of_gpus(figure: Callable[[GpuFigures], float | None]) -> _Witness:
    return lambda run: figure(run.gpus) if run.gpus else None


def _warnings(run: Result) -> float | None:
    return run.server_log.warnings if run.server_log else None


_FIGURES: list[tuple[str, str, str, _Witness]] = [
    ("sm_mhz", "SM clock", "MHz", _of_gpus(lambda gpus: gpus.sm_mhz)),
    ("lowest_sm_mhz", "SM clock of the slowest GPU", "MHz", _of_gpus(lambda g: g.lowest_sm_mhz)),
    ("memory_mhz", "Memory clock", "MHz", _of_gpus(lambda gpus: gpus.memory_mhz)),
    ("throttled_share", "Throttled", "share", _of_gpus(lambda gpus: gpus.throttled_share)),
    ("watts", "Power", "W", _of_gpus(lambda gpus: gpus.watts)),
    ("joules_per_token", "Energy for a token", "J", _of_gpus(lambda g: g.joules_per_token)),
    ("graph_share", "CUDA graph coverage", "share", lambda run: run.server_metrics.graph_share),
    ("warnings", "Warnings in the log", "lines", _warnings),
]


def evidence(base: Sequence[Run], new: Sequence[Run]) -> ComparedEvidence | None:
    found = ComparedEvidence()
    # A calibration keeps a GPU otherwise busy than a replay does.
    is_alike = len({run.result.settings.only_calibrates for run in (*base, *new)}) == 1
    for name, title, unit, figure in _FIGURES:
        before, after = _median(base, figure), _median(new, figure)
        if before is not None and after is not None and (is_alike or name == "warnings"):
            change = after - before if unit == "share" else after / before - 1 if before else None
            row = Change(name=name, title=title, unit=unit, base=before, new=after, change=change)
            found.figures.append(row)
    logs = [log for run in base if (log := run.result.server_log) and log.lines]
    if logs and (log := new[-1].result.server_log) and log.lines:
        found.new_warnings = new_warnings(logs, log)
    return found if found.figures else None


def _median(runs: Sequence[Run], figure: _Witness) -> float | None:
    known = [value for run in runs if (value := figure(run.result)) is not None]
    return float(statistics.median(known)) if known else None
