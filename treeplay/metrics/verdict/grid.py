"""Every baseline run paired with every new one, and a change pooled over those pairs.

Runs differ by more than the noise within them, above all after a restart. That is learnt from
repeats where there are any. Until then it is judged by how the speed scatters within the runs.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from treeplay.metrics.run import Run
from treeplay.metrics.table import Floats
from treeplay.metrics.verdict.estimate import MANY_DEGREES, Estimate, Wander
from treeplay.metrics.verdict.pair import Pair, Side

START_FLOOR = 0.003  # no restart is taken to be steadier, until repeats show that it is

_PRIOR_RUNS = 2  # what the guess counts for, beside the repeats
_PRIOR_DEGREES = 6
_ENOUGH_DEGREES = 2  # with fewer, a bad night cannot be told from the server's habit

_ByBaseline = dict[int, list[Estimate]]


class PairGrid:
    def __init__(self, base: Sequence[Run], new: Sequence[Run], with_records: bool = True) -> None:
        self.base, self.new = (sorted(runs, key=_start_unix) for runs in (base, new))
        before, after = (
            [Side(run, with_records) for run in runs] for runs in (self.base, self.new)
        )
        self._pairs = [[Pair(one, other) for other in after] for one in before]
        self.kept = list(range(len(base)))
        self._measured: dict[Hashable, _ByBaseline] = {}

    @property
    def pairs(self) -> list[Pair]:
        return [pair for place in self.kept for pair in self._pairs[place]]

    @property
    def latest(self) -> Pair:
        return self._pairs[self.kept[-1]][-1]

    @property
    def baselines(self) -> list[Run]:
        return [self.base[place] for place in self.kept]

    @property
    def is_restart(self) -> bool:
        starts = {run.result.server_metrics.start_id for run in (*self.baselines, *self.new)}
        is_itself = {run.path for run in self.baselines} == {run.path for run in self.new}
        return not is_itself and (None in starts or len(starts) > 1)

    @property
    def starts(self) -> list[int]:
        """On each side; or runs, if all are of one start."""
        return [len(set(self._samples(runs))) for runs in (self.baselines, self.new)]

    def pooled(
        self,
        measure: Callable[[Pair], Estimate | None],
        wander: Wander | None = None,
        floor: float = 0.0,
    ) -> Estimate | None:
        """`wander` is of the decode step, for a figure that follows it. `floor` is for restarts."""
        rows = {place: row for place, row in self.rows(measure).items() if place in self.kept}
        if not rows:
            return None
        flat = [each for row in rows.values() for each in row]
        typical = sorted(flat, key=lambda each: each.within)[len(flat) // 2]
        deltas = np.array([[each.delta for each in row] for row in rows.values()])
        base = _by_sample(-deltas.mean(axis=1), self._samples([self.base[at] for at in rows]))
        new = _by_sample(deltas.mean(axis=0), self._samples(self.new))
        own = Wander(*np.median([each.wander for each in flat], axis=0).tolist())
        guess = max(own[not self.is_restart], (wander or own)[not self.is_restart])
        fewer = math.sqrt(sum(1 / runs for runs in deltas.shape) / 2)
        pooled = replace(
            typical,
            base=float(np.mean([each.base for each in flat])),
            new=float(np.mean([each.new for each in flat])),
            errors=[(error * fewer, degrees) for error, degrees in typical.errors],
            wander=own,
        )
        _add_between(pooled, base, new, guess, floor * self.is_restart, typical.within)
        return pooled

    def against(self, place: int, measure: Callable[[Pair], Estimate | None]) -> float | None:
        """NEW's change from one baseline, kept or not."""
        row = self.rows(measure).get(place)
        return float(np.mean([each.delta for each in row])) if row else None

    def rows(self, measure: Callable[[Pair], Estimate | None]) -> _ByBaseline:
        """Of the baselines that give it for every new run, from the same source as the latest."""
        if measure not in self._measured:
            rows = {at: list(filter(None, map(measure, row))) for at, row in enumerate(self._pairs)}
            rows = {at: row for at, row in rows.items() if len(row) == len(self.new)}
            source = rows[max(rows)][0].source if rows else None
            alike = {at: row for at, row in rows.items() if {e.source for e in row} == {source}}
            self._measured[measure] = alike
        return self._measured[measure]

    def _samples(self, runs: Sequence[Run]) -> list[Hashable]:
        """Runs of one start say nothing of how starts differ, so they count as one."""
        if not self.is_restart:
            return [run.path for run in runs]
        return [run.result.server_metrics.start_id or run.path for run in runs]


def _add_between(
    estimate: Estimate, base: Floats, new: Floats, guess: float, floor: float, within: float
) -> None:
    runs = 1 / len(base) + 1 / len(new)
    prior, habit = max(guess, floor) ** 2, guess**2
    variance, degrees = prior, MANY_DEGREES
    if repeats := len(base) + len(new) - 2:
        squares = sum(float(((side - side.mean()) ** 2).sum()) for side in (base, new))
        seen = max(squares / repeats - within**2 / 2, 0)
        variance = max(seen, (_PRIOR_RUNS * prior + repeats * seen) / (_PRIOR_RUNS + repeats))
        degrees = repeats + _PRIOR_DEGREES
        habit = variance if repeats >= _ENOUGH_DEGREES else min(habit, variance)
    estimate.between, estimate.usual = (
        (math.sqrt(variance * runs), degrees),
        math.sqrt(habit * runs),
    )


def _by_sample(values: Floats, samples: list[Hashable]) -> Floats:
    places = [
        [at for at, own in enumerate(samples) if own == one] for one in dict.fromkeys(samples)
    ]
    return np.array([values[each].mean() for each in places])


def _start_unix(run: Run) -> float:
    return run.result.window.start_unix
