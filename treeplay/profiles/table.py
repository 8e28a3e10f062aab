"""This module reduces the profiles of a server's ranks to one table for each phase.

A communication kernel starts when its own rank arrives, and ends when the slowest has. So the
shortest that any rank took for a call counts as communication, and the rest counts as waiting.

A kernel's time is its mean over the steps. Waiting and idle time are medians, because starting the
profiler delays the first step, and by a different time on each rank.
"""

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from treeplay.errors import InputError
from treeplay.profiles.names import family_of
from treeplay.profiles.timeline import Timeline, read_timeline
from treeplay.store.kernels import KernelTable, Phase, RankKernels

Floats = NDArray[np.float64]

_PROFILE_SUFFIXES = (".json", ".json.gz", ".json.zst")
_RANK_IN_NAME = re.compile(
    r"(worker\d+-)?(TP-\d+(-[DPE]P-\d+)*|(dp\d+_\w*?)?rank[-_]?\d+)", re.IGNORECASE
)
_REPLICA = re.compile(r"-DP-\d+")
_MIN_PREFILL_SHARE = 0.1  # of the tokens of the rank that prefills most
_BATCH_TOLERANCE = 0.1


def rank_of(path: Path) -> str | None:
    """Return the rank that a profile's file name gives, or None if it is no rank's profile."""
    match = _RANK_IN_NAME.search(path.name)
    is_profile = path.name.endswith(_PROFILE_SUFFIXES) and not path.name.startswith(".")
    return match[0] if match and is_profile else None


def read_tables(path: Path) -> list[KernelTable]:
    """Reduce one profile, or a folder that has one for each rank."""
    files = [path]
    if path.is_dir():
        files = sorted(filter(rank_of, path.iterdir()))
        if not files:
            raise InputError(
                f"{path} holds no run, and no profile with a rank such as TP-0 or rank0 in its "
                "name; give the folder of a run, or the profile itself"
            )
    tables = reduce_timelines([read_timeline(file, rank_of(file) or "") for file in files])
    if not tables:
        raise InputError(f"{path} holds no GPU kernels; profile the GPU while it runs requests")
    for table in tables:
        ranks = [rank.rank for rank in table.ranks]
        if len(set(ranks)) < len(ranks):
            raise InputError(
                f"{path} holds several profiles of {statistics.mode(ranks)}; give one file, or a "
                "folder with one profile for each rank"
            )
    return tables


def reduce_timelines(timelines: Sequence[Timeline]) -> list[KernelTable]:
    """Return a table for each phase in which any rank ran a kernel."""
    tables = []
    for phase in get_args(Phase):
        ranks = [_RankPhase(timeline, phase) for timeline in timelines]
        ranks = [rank for rank in ranks if rank.is_selected.any()]
        if phase == "prefill" and ranks:  # A PD decode worker prefills a prompt's last token.
            min_tokens = _MIN_PREFILL_SHARE * max(rank.size for rank in ranks)
            ranks = [rank for rank in ranks if rank.size >= min_tokens]
        if ranks:
            names = sorted({name for rank in ranks for name in rank.names})
            communication = [name for name in names if family_of(name) == "communication"]
            for group, name in itertools.product(_lockstep_groups(ranks), communication):
                _find_waits(group, name)
            size = round(statistics.mean(rank.size for rank in ranks), 1) or None
            reduced = [rank.reduce(names) for rank in ranks]
            tables.append(KernelTable(phase=phase, size=size, names=names, ranks=reduced))
    return tables


class _RankPhase:
    """This is the part of one rank's timeline that belongs to one phase."""

    def __init__(self, timeline: Timeline, phase: Phase) -> None:
        self.timeline = timeline
        self._is_prefill = phase == "prefill"
        self._steps = [index for index, step in enumerate(timeline.steps) if step.phase == phase]
        if phase == "decode" and self._steps:  # A batch that fills or drains runs other kernels.
            usual = statistics.median_low(timeline.steps[index].size for index in self._steps)
            self._steps = [
                index
                for index in self._steps
                if abs(timeline.steps[index].size - usual) <= _BATCH_TOLERANCE * usual
            ]
        self.is_selected = np.isin(timeline.step_indices, self._steps)
        used = np.unique(timeline.name_indices[self.is_selected])
        self.names = {timeline.names[index]: index for index in used}
        self.waits_us = np.zeros_like(timeline.durations_us)

    @property
    def size(self) -> float:
        return sum(self.timeline.steps[index].size for index in self._steps) / self._divisor

    @property
    def _divisor(self) -> int:
        return 1 if self._is_prefill else len(self._steps)

    def calls_of(self, name: str) -> NDArray[np.bool_]:
        is_call: NDArray[np.bool_] = self.timeline.name_indices == self.names[name]
        return is_call & self.is_selected

    def reduce(self, names: Sequence[str]) -> RankKernels:
        timeline = self.timeline
        ends_us = timeline.ends_us
        occupied_us, idle_us = self._busy_and_idle_by_step(timeline.starts_us, ends_us)
        busy_us, _ = self._busy_and_idle_by_step(timeline.starts_us + self.waits_us, ends_us)
        indices = timeline.name_indices[self.is_selected]
        total_us = np.bincount(indices, (timeline.durations_us - self.waits_us)[self.is_selected])

        def per_step(totals: NDArray[np.float64 | np.int64]) -> list[float]:
            values = (totals[self.names[name]] if name in self.names else 0 for name in names)
            return [round(float(value) / self._divisor, 2) for value in values]

        return RankKernels(
            rank=timeline.rank,
            steps=len(self._steps),
            busy_us=round(float(busy_us.sum()) / self._divisor, 2),
            waiting_us=self._typical(occupied_us - busy_us),
            idle_us=self._typical(idle_us),
            us=per_step(total_us),
            calls=per_step(np.bincount(indices)),
        )

    def _typical(self, us_by_step: Floats) -> float:
        if self._is_prefill:
            return round(float(us_by_step.sum()), 2)
        # The profile ends before the pause that follows its last step.
        return round(float(np.median(us_by_step[:-1] if len(us_by_step) > 1 else us_by_step)), 2)

    def _busy_and_idle_by_step(self, starts_us: Floats, ends_us: Floats) -> tuple[Floats, Floats]:
        """Count the time of overlapping kernels once. A pause belongs to the kernel before it."""
        order = np.argsort(starts_us, kind="stable")
        starts_us = starts_us[order]
        busy_until_us = np.maximum.accumulate(ends_us[order])
        busy_us = busy_until_us - np.maximum(starts_us, np.append(-np.inf, busy_until_us[:-1]))
        idle_us = np.maximum(np.append(starts_us[1:], -np.inf) - busy_until_us, 0)
        bins = self.timeline.step_indices[order] + 1  # Bin 0 is for the time before the first step.
        busy_by_step, idle_by_step = (
            np.bincount(bins, us, len(self.timeline.steps) + 1)[1:][self._steps].astype(float)
            for us in (busy_us, idle_us)
        )
        return busy_by_step, idle_by_step


def _lockstep_groups(ranks: Sequence[_RankPhase]) -> list[list[_RankPhase]]:
    """Separate the ranks of different workers, and of SGLang's DP replicas.

    Each replica numbers its TP ranks from 0, while the ranks of DP attention share one numbering.
    """
    groups: dict[tuple[str, ...], list[_RankPhase]] = defaultdict(list)
    labels = [rank.timeline.rank for rank in ranks]
    has_replicas = len({_REPLICA.sub("", label) for label in labels}) < len(labels)
    for rank, label in zip(ranks, labels, strict=True):
        replica = _REPLICA.findall(label) if has_replicas else []
        groups[*re.findall(r"^worker\d+", label), *replica].append(rank)
    return list(groups.values())


def _find_waits(ranks: Sequence[_RankPhase], name: str) -> None:
    """Set how long each call of a communication kernel waited for a slower rank."""
    calls = [(rank, rank.calls_of(name)) for rank in ranks if name in rank.names]
    durations = [rank.timeline.durations_us[is_call] for rank, is_call in calls]
    ends = [rank.timeline.ends_us[is_call] for rank, is_call in calls]
    for (rank, is_call), own_us, own_ends_us in zip(calls, durations, ends, strict=True):
        transfer_us = own_us
        for other_us, other_ends_us in zip(durations, ends, strict=True):
            # Pairing by order is safe from the offsets between the clocks of several nodes. But if
            # one rank was profiled for longer, only the common end identifies a call.
            if len(other_us) != len(own_us):
                other_us = other_us[_nearest(other_ends_us, own_ends_us)]
            transfer_us = np.minimum(transfer_us, other_us)
        rank.waits_us[is_call] = own_us - transfer_us


def _nearest(candidates: Floats, targets: Floats) -> NDArray[np.int64]:
    """Return the index of the nearest candidate for each target."""
    order = np.argsort(candidates)
    midpoints = (candidates[order][1:] + candidates[order][:-1]) / 2
    return order[np.searchsorted(midpoints, targets)]
