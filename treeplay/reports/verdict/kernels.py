"""This module puts a comparison of kernels into one line, and into the rows of tables.

The line blames a family by the net change of its marked kernels. So a kernel that only replaced
another of equal cost is not blamed, and neither is one that drifted by a few percent.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from treeplay.profiles.compare import MIN_STEP_CHANGE
from treeplay.reports.text import Rows
from treeplay.reports.verdict.phrases import change_text, join_list
from treeplay.store.kernels import FamilyChange, KernelChange, Phase, PhaseComparison, Sides
from treeplay.values import count_of

PHASE_TITLES: dict[Phase, str] = {
    "decode": "Decode step",
    "prefill": "Prefill",
    "step": "Profiler step",
    "whole": "Whole profile",
}
IDLE_NOTE = "Profiling slows the host, so the idle time is longer than it is without a profiler."

_UNITS: dict[Phase, str] = {
    "decode": "a step",
    "prefill": "a prefill",
    "step": "a step",
    "whole": "in the whole profile, which marks no steps",
}
_MIN_BLAMED_SHARE = 0.25  # of the change in kernel time
_MIN_RUNNER_UP_RATIO = 0.25  # A second kernel is named if it moved this much of what the first did.
# The host's speed varies by 20% between launches, so idle time must change by far more to count.
_MIN_IDLE_RATIO = 1.5
_MIN_IDLE_SHARE = 0.1  # of the step
_MIN_WAITING_SHARE = 0.02  # of the step
_MAX_ROWS = 12


def kernels_line(phases: Sequence[PhaseComparison]) -> str:
    """Return a line on the first phase that has a finding."""
    comparable = [phase for phase in phases if phase.is_same_load]
    if not comparable:
        loads = f"{load_text(phases[0], 'base')} in BASE and {load_text(phases[0], 'new')} in NEW"
        return f"Kernels: not comparable, as the loads differ: {loads}."
    # `max` keeps the first of equals, which is the decode step.
    main = max(comparable, key=lambda phase: bool(_blame(phase) or _waiting_clauses(phase)))
    sentences = ["; ".join([_kernels_clause(main), *_waiting_clauses(main)])]
    for other in phases:
        title = PHASE_TITLES[other.phase].lower()
        if not other.is_same_load:
            sentences.append(f"The {title} is not comparable, as its load differs")
        elif other is not main and (clauses := _brief_clauses(other)):
            sentences.append(f"In the {title}, {'; '.join(clauses)}")
    if main.ranks.difference:
        sentences.append(
            f"BASE has {count_of(round(main.ranks.base), 'rank')}, and NEW {main.ranks.new:g}"
        )
    elif main.ranks.new > 1 and (_has_changed(main) or _waiting_clauses(main)):
        sentences.append(f"The slowest rank is {main.rank}")
    return f"Kernels: {'. '.join(sentences)}."


def _brief_clauses(phase: PhaseComparison) -> list[str]:
    if not _has_changed(phase):
        return _waiting_clauses(phase)
    blame = _blame(phase)
    mainly = f", mainly in `{blame.kernels[0].name}`" if blame else ""
    return [f"GPU time changed by {_change(phase.busy_us)}{mainly}", *_waiting_clauses(phase)]


def load_text(phase: PhaseComparison, side: str) -> str:
    """Describe the load of one side, which is "base" or "new"."""
    if not phase.size:
        return "an unknown load"
    size = round(getattr(phase.size, side))
    if phase.phase == "prefill":
        return f"a prefill of {count_of(size, 'token')}"
    context = f" with {getattr(phase.context, side):,.0f} tokens each" if phase.context else ""
    return f"a batch of {size:,}{context}"


def _has_changed(phase: PhaseComparison) -> bool:
    return abs(phase.busy_us.difference) > MIN_STEP_CHANGE * phase.busy_us.base


def _change(sides: Sides) -> str:
    return change_text(sides.difference / sides.base if sides.base else None, "")


class _Blame(NamedTuple):
    kernels: list[KernelChange]  # one family's marked kernels, with the main contributor first
    share: float  # their net share of the change in kernel time


def _blame(phase: PhaseComparison) -> _Blame | None:
    added_us = sum(kernel.added_us for kernel in phase.kernels)
    if not (added_us and _has_changed(phase)):
        return None
    by_family: dict[str, list[KernelChange]] = defaultdict(list)
    for kernel in sorted(phase.kernels, key=lambda kernel: -kernel.added_us / added_us):
        if kernel.how:
            by_family[kernel.family].append(kernel)
    blames = [
        _Blame(kernels, sum(kernel.added_us for kernel in kernels) / added_us)
        for kernels in by_family.values()
    ]
    largest = max(blames, key=lambda blame: blame.share, default=None)
    return largest if largest and largest.share >= _MIN_BLAMED_SHARE else None


def _kernels_clause(phase: PhaseComparison) -> str:
    unit, change = _UNITS[phase.phase], _change(phase.busy_us)
    total = f"{_ms_range(phase.busy_us.base, phase.busy_us.new)} {unit}"
    if not _has_changed(phase):
        least_us = MIN_STEP_CHANGE * phase.busy_us.base
        moved = [k for k in phase.kernels if k.how and abs(k.added_us) > least_us]
        if offsetting := list(map(_phrase, moved[:2])):
            return f"GPU time is unchanged ({change}), but {join_list(offsetting)}"
        return f"unchanged (GPU time {total}, {change})"

    blame = _blame(phase)
    if not blame:
        return f"GPU time {total} ({change}), and no kernel stands out"
    first, *others = blame.kernels
    family: str = first.family
    runners_up = [k for k in others[:1] if k.added_us / first.added_us > _MIN_RUNNER_UP_RATIO]
    named = [*runners_up, *(k for k in _new_and_gone(others) if k not in runners_up)]
    phrases = join_list([_phrase(first, unit), *map(_phrase, named)])
    share = "all of" if blame.share > 0.95 else f"{blame.share:.0%} of"
    if blame.share > 1 + _MIN_BLAMED_SHARE:  # Other kernels moved the opposite way.
        share = "more than"
    if family == "communication" and (phase.ranks.difference or phase.ranks.new == 1):
        family = "waiting for another rank, or communication (it takes every rank to tell),"
    subject = "" if family == "other" else f"{family} "
    together = ","
    if named:
        rest = len(others) - len(named)
        together = f"; with {rest} more, they are" if rest else "; they are"
    return f"{subject}{phrases}{together} {share} the {change} change in GPU time"


def _new_and_gone(kernels: Sequence[KernelChange]) -> list[KernelChange]:
    """Return the longest kernel that is new, and the longest that is gone, if there are any."""
    groups = ([kernel for kernel in kernels if kernel.how == how] for how in ("new", "gone"))
    return [max(group, key=lambda kernel: abs(kernel.added_us)) for group in groups if group]


def _phrase(kernel: KernelChange, unit: str = "") -> str:
    """Say how a kernel changed. With a unit, its times are always given."""
    times = f"{_ms_range(kernel.base_us, kernel.new_us)} {unit}".rstrip()
    if kernel.how in ("slower", "faster"):
        return f"`{kernel.name}` {times}"
    how = {"more calls": "called more often", "fewer calls": "called less often"}
    phrase = f"`{kernel.name}` is {how.get(kernel.how or '', kernel.how)}"
    return f"{phrase} ({times})" if unit else phrase


def _waiting_clauses(phase: PhaseComparison) -> list[str]:
    """Return a clause on the GPU's wait for the host, and one for other ranks, if they changed."""
    step_us = phase.busy_us.base + phase.waiting_us.base + phase.idle_us.base
    clauses = []
    for whom, us, min_share in (
        ("the host", phase.idle_us, _MIN_IDLE_SHARE),
        ("other ranks", phase.waiting_us, _MIN_WAITING_SHARE),
    ):
        shorter_us, longer_us = sorted((us.base, us.new))
        if longer_us > max(_MIN_IDLE_RATIO * shorter_us, shorter_us + min_share * step_us):
            waits = "waits for" if us.new > us.base else "waits less for"
            times = f"{_ms_range(us.base, us.new)} {_UNITS[phase.phase]}"
            clauses.append(f"the GPU {waits} {whom} ({times})")
    return clauses


def _ms_range(base_us: float, new_us: float) -> str:
    largest_us = max(base_us, new_us)
    decimals = 1 if largest_us >= 20_000 else 2 if largest_us >= 200 else 3
    return f"{base_us / 1000:,.{decimals}f} -> {new_us / 1000:,.{decimals}f} ms"


def phase_title(phase: PhaseComparison) -> str:
    """Return the phase with its load and its rank, as in "Decode step, a batch of 32"."""
    parts = [PHASE_TITLES[phase.phase]]
    if phase.size:
        parts.append(load_text(phase, "base").removeprefix("a prefill of "))
    if phase.ranks.new > 1:
        parts.append(f"on the slowest of {phase.ranks.new:g} ranks")
    return ", ".join(parts)


def totals_of(phase: PhaseComparison) -> list[FamilyChange]:
    """Return the GPU's busy time, its parts by family, and then its waiting and idle time."""

    def row(name: str, us: Sides) -> FamilyChange:
        return FamilyChange(name=name, base_us=us.base, new_us=us.new)

    rows = [row("GPU busy", phase.busy_us), *phase.families]
    if phase.waiting_us.base or phase.waiting_us.new:
        rows.append(row("waiting for other ranks", phase.waiting_us))
    return [*rows, row("GPU idle", phase.idle_us)]


def shown_kernels(phase: PhaseComparison) -> list[KernelChange]:
    """Return the kernels that changed, and after them the longest of the others."""
    others = sorted((k for k in phase.kernels if not k.how), key=lambda kernel: -kernel.new_us)
    return [*(kernel for kernel in phase.kernels if kernel.how), *others][:_MAX_ROWS]


def time_cells(row: FamilyChange) -> list[str]:
    return [
        f"{row.base_us / 1000:,.3f}",
        f"{row.new_us / 1000:,.3f}",
        f"{row.added_us / 1000:+z,.3f}",
    ]


def calls_text(kernel: KernelChange) -> str:
    base, new = (f"{round(calls, 1):,g}" for calls in (kernel.base_calls, kernel.new_calls))
    return base if base == new else f"{base} -> {new}"


def totals_table(phase: PhaseComparison) -> Rows:
    rows = [[phase_title(phase), "base ms", "new ms", "change"]]
    for row in totals_of(phase):
        indent = "  " if row in phase.families else ""
        rows.append([indent + row.name, *time_cells(row)])
    return rows


def kernels_table(phase: PhaseComparison, kernels: Sequence[KernelChange]) -> Rows:
    heading = f"{PHASE_TITLES[phase.phase]}: {len(kernels)} of {len(phase.kernels)} kernels"
    rows = [[heading, "family", "base ms", "new ms", "change", "calls", ""]]
    for kernel in kernels:
        cells = [kernel.family, *time_cells(kernel), calls_text(kernel), kernel.how or ""]
        rows.append([kernel.name, *cells])
    return rows
