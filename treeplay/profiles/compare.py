"""This module compares kernel tables, and marks the kernels that changed.

Ranks step together, so one slow rank holds up all the others, and a mean over the ranks would
understate its kernels. Each run's slowest rank is therefore compared, within one pipeline stage.
Where a side has several runs, each figure is their median.
"""

import bisect
import itertools
import re
import statistics
from collections.abc import Sequence
from typing import get_args

from treeplay.profiles.names import family_of, short_names
from treeplay.store.kernels import (
    Family,
    FamilyChange,
    KernelChange,
    KernelTable,
    Phase,
    PhaseComparison,
    RankKernels,
    Sides,
)

# On H200s, a step's kernel time agreed within 0.4% between launches, while one unchanged kernel
# read 4% slower beside others that had changed.
MIN_STEP_CHANGE = 0.01
_MIN_KERNEL_CHANGE = 0.05
_MIN_SHARE_OF_STEP = 0.001  # A kernel's change is not marked if it is less than this.
_MIN_KERNELS_FOR_DRIFT = 5
_MIN_CALLS_CHANGE = 0.02
_LOAD_TOLERANCE = 0.1


def compare_tables(
    base: Sequence[KernelTable], new: Sequence[KernelTable]
) -> list[PhaseComparison]:
    """Compare each phase that both sides have. Each side lists its runs' tables, oldest first."""
    comparisons = []
    for phase in get_args(Phase):
        before, after = ([table for table in side if table.phase == phase] for side in (base, new))
        if before and after:
            # A slower server may have been given a smaller batch in only some of its runs.
            latest = after[-1]
            before = [table for table in before if _is_same_load(table, latest)] or before[-1:]
            after = [table for table in after if _is_same_load(table, latest)]
            comparisons.append(_compare_phase(before, after))
    return comparisons


def _is_same_load(first: KernelTable, second: KernelTable) -> bool:
    pairs = (first.size, second.size), (first.context, second.context)
    return all(abs(b / a - 1) <= _LOAD_TOLERANCE for a, b in pairs if a and b)


def _stage_of(rank: RankKernels) -> str:
    """Return the rank's pipeline stage, since other stages run other kernels."""
    return "".join(re.findall(r"PP-\d+|pp\d+", rank.rank))


class _Side:
    """A side gives the figures of its runs' slowest ranks, as medians over the runs."""

    def __init__(self, tables: Sequence[KernelTable], stage: str, prefill_tokens: float | None):
        self._runs = []
        for table in tables:
            chosen = max(table.ranks, key=lambda other: (_stage_of(other) == stage, other.work_us))
            scale = prefill_tokens / table.size if prefill_tokens and table.size else 1
            self._runs.append(({name: i for i, name in enumerate(table.names)}, chosen, scale))
        self.latest_rank = chosen.rank

    def total(self, field: str) -> float:
        values: list[float] = [scale * getattr(rank, field) for _, rank, scale in self._runs]
        return round(statistics.median(values), 2)

    def us(self, name: str) -> float:
        values = (scale * rank.us[at[name]] if name in at else 0 for at, rank, scale in self._runs)
        return round(statistics.median(values), 2)

    def calls(self, name: str) -> float:
        values = (rank.calls[at[name]] if name in at else 0 for at, rank, _ in self._runs)
        return round(statistics.median(values), 2)


def _compare_phase(base: Sequence[KernelTable], new: Sequence[KernelTable]) -> PhaseComparison:
    last_base, last_new = base[-1], new[-1]
    stage = _stage_of(max([*last_base.ranks, *last_new.ranks], key=lambda rank: rank.work_us))
    tokens = last_base.size if last_base.phase == "prefill" else None
    before, after = _Side(base, stage, tokens), _Side(new, stage, tokens)
    names = {name for table in (*base, *new) for name in table.names}
    names = {n for n in names if before.calls(n) or after.calls(n)}
    kernels = [
        KernelChange(
            name=short_name,
            base_us=before.us(name),
            new_us=after.us(name),
            family=family_of(name),
            base_calls=before.calls(name),
            new_calls=after.calls(name),
            full_name=name,
        )
        for name, short_name in short_names(names).items()
    ]
    _mark_changes(kernels)

    def totals(field: str) -> Sides:
        return Sides(before.total(field), after.total(field))

    return PhaseComparison(
        phase=last_new.phase,
        rank=after.latest_rank,
        ranks=Sides(len(last_base.ranks), len(last_new.ranks)),
        size=_if_known(last_base.size, last_new.size),
        context=_if_known(last_base.context, last_new.context),
        is_same_load=_is_same_load(last_base, last_new),
        busy_us=totals("busy_us"),
        waiting_us=totals("waiting_us"),
        idle_us=totals("idle_us"),
        families=sorted(_families(kernels), key=lambda family: -abs(family.added_us)),
        kernels=sorted(kernels, key=lambda kernel: -abs(kernel.added_us)),
    )


def _if_known(base: float | None, new: float | None) -> Sides | None:
    return Sides(base, new) if base and new else None


def _families(kernels: Sequence[KernelChange]) -> list[FamilyChange]:
    families = []
    for family in get_args(Family):
        if members := [kernel for kernel in kernels if kernel.family == family]:
            base_us = round(sum(kernel.base_us for kernel in members), 2)
            new_us = round(sum(kernel.new_us for kernel in members), 2)
            families.append(FamilyChange(name=family, base_us=base_us, new_us=new_us))
    return families


def _mark_changes(kernels: Sequence[KernelChange]) -> None:
    step_us = sum(kernel.base_us for kernel in kernels)
    drift = _common_ratio([k for k in kernels if k.base_us > _MIN_SHARE_OF_STEP * step_us])
    for kernel in kernels:
        if abs(kernel.added_us) < _MIN_SHARE_OF_STEP * step_us:
            continue
        if not (kernel.base_calls and kernel.new_calls):
            kernel.how = "new" if kernel.new_calls else "gone"
        elif not _has_same_calls(kernel):
            kernel.how = "more calls" if kernel.new_calls > kernel.base_calls else "fewer calls"
        elif kernel.new_us > kernel.base_us * max(drift, 1) * (1 + _MIN_KERNEL_CHANGE):
            kernel.how = "slower"
        elif kernel.new_us < kernel.base_us * min(drift, 1) * (1 - _MIN_KERNEL_CHANGE):
            kernel.how = "faster"


def _has_same_calls(kernel: KernelChange) -> bool:
    return abs(kernel.new_calls - kernel.base_calls) <= _MIN_CALLS_CHANGE * kernel.base_calls


def _common_ratio(kernels: Sequence[KernelChange]) -> float:
    """Return the factor by which all kernels changed alike, as when the GPU's clock falls.

    It must hold for most of the kernels, and also for most of their time.
    """
    kernels = list(filter(_has_same_calls, kernels))
    if len(kernels) < _MIN_KERNELS_FOR_DRIFT:
        return 1.0
    kernels.sort(key=lambda kernel: kernel.new_us / kernel.base_us)
    ratios = [kernel.new_us / kernel.base_us for kernel in kernels]
    cumulative_us = list(itertools.accumulate(kernel.base_us for kernel in kernels))
    by_time = ratios[bisect.bisect_left(cumulative_us, cumulative_us[-1] / 2)]
    return statistics.median([1.0, statistics.median(ratios), by_time])
