"""This module compares the runs' diagnostics: GPU state, kernels, logprobs and log warnings.

Diagnostics are shown beside a verdict, and never change it.
"""

import statistics
from collections.abc import Callable, Sequence

from treeplay.metrics.differences import differences, name_of, names_in, typed_names
from treeplay.metrics.run import Run
from treeplay.profiles.compare import compare_tables
from treeplay.servers.server_log import names_setting, new_warnings
from treeplay.store.comparison import Change, ComparedDiagnostics
from treeplay.store.diagnostics import GpuFigures, WarningKind
from treeplay.store.result import Result

_Getter = Callable[[Result], float | None]


def _from_gpus(get: Callable[[GpuFigures], float | None]) -> _Getter:
    return lambda result: get(result.gpus) if result.gpus else None


def _warning_count(result: Result) -> float | None:
    return result.server_log.warnings if result.server_log else None


# Each entry holds a name, a title, a unit and a getter.
_DIAGNOSTICS: list[tuple[str, str, str, _Getter]] = [
    ("sm_mhz", "SM clock", "MHz", _from_gpus(lambda gpus: gpus.sm_mhz)),
    ("lowest_sm_mhz", "SM clock of the slowest GPU", "MHz", _from_gpus(lambda g: g.lowest_sm_mhz)),
    ("memory_mhz", "Memory clock", "MHz", _from_gpus(lambda gpus: gpus.memory_mhz)),
    ("throttled_share", "Time throttled", "share", _from_gpus(lambda gpus: gpus.throttled_share)),
    ("watts", "Power", "W", _from_gpus(lambda gpus: gpus.watts)),
    ("joules_per_token", "Energy per token", "J", _from_gpus(lambda gpus: gpus.joules_per_token)),
    ("graph_share", "CUDA graph coverage", "share", lambda r: r.server_metrics.graph_share),
    ("warnings", "Warnings in the server log", "lines", _warning_count),
]


def compare_diagnostics(base: Sequence[Run], new: Sequence[Run]) -> ComparedDiagnostics | None:
    """Return the diagnostics that both sides have, or None if they share none."""
    compared = ComparedDiagnostics()
    # A calibration loads a GPU differently from a replay, so only their warnings are comparable.
    has_same_load = len({run.result.settings.only_calibrates for run in (*base, *new)}) == 1
    for name, title, unit, get in _DIAGNOSTICS:
        before, after = _median(base, get), _median(new, get)
        if before is None or after is None or not (has_same_load or name == "warnings"):
            continue
        row = Change(name=name, title=title, unit=unit, base=before, new=after)
        if unit == "share":
            row.change = after - before
        elif before:
            row.change = after / before - 1
        compared.figures.append(row)
    compared.new_warnings = _new_warnings([run.result for run in base], new[-1].result)
    compared.flag_warnings = flag_warnings([run.result for run in base], new[-1].result)
    compared.kernels = compare_tables(
        *([table for run in runs for table in run.result.kernel_tables] for runs in (base, new))
    )
    compared.logprob_gap = _logprob_gap(base[-1].result, new[-1].result)
    return None if compared == ComparedDiagnostics() else compared


def _new_warnings(base: Sequence[Result], new: Result) -> list[WarningKind] | None:
    base_logs = [log for result in base if (log := result.server_log) and log.lines]
    has_logs = base_logs and new.server_log and new.server_log.lines
    return new_warnings(base_logs, new.server_log) if has_logs and new.server_log else None


def flag_warnings(base: Sequence[Result], new: Result) -> list[WarningKind]:
    """Return the new warnings that name a flag or a variable, with those of the recipe first."""
    kinds = _new_warnings(base, new)
    if not kinds:
        return []
    changed = {name_of(change.key) for change in differences(base[-1], new)}
    of_recipe = typed_names(new) | changed
    of_server = set(map(name_of, new.server.flags))
    named = [
        k for k in kinds if names_in(k.text) & (of_recipe | of_server) or names_setting(k.text)
    ]
    return sorted(named, key=lambda kind: not names_in(kind.text) & of_recipe)


def _logprob_gap(base: Result, new: Result) -> float | None:
    """Return the largest gap between the sides' logprobs for any question that was asked cold."""
    if not (base.answers and new.answers):
        return None
    gaps = [
        _mean_difference(first.logprobs, second.logprobs)
        for first, second in zip(base.answers.at("cold"), new.answers.at("cold"), strict=False)
        # Another chat template or context length makes another prompt.
        if first.logprobs and second.logprobs and first.prompt_tokens == second.prompt_tokens
    ]
    return round(max(gaps), 4) if gaps else None


def _mean_difference(base: dict[str, float], new: dict[str, float]) -> float:
    """Compare two lists of the likeliest tokens' logprobs.

    A token that one side does not list can be no likelier there than the last that it lists, and
    counts with the smallest difference that this allows.
    """
    differences = []
    for token in base.keys() | new.keys():
        before = base.get(token, min(*base.values(), new.get(token, 0)))
        after = new.get(token, min(*new.values(), before))
        differences.append(abs(after - before))
    return statistics.mean(differences)


def _median(runs: Sequence[Run], get: _Getter) -> float | None:
    known = [value for run in runs if (value := get(run.result)) is not None]
    return float(statistics.median(known)) if known else None
