"""The open loop: when each play is due to start, whatever the server does.

Each time follows from the one before and never from the clock, so lateness cannot thin the load.
An arrival is drawn only when it is taken, so a backlog costs no memory.
"""

import random
from collections.abc import Iterator

from treeplay.replay.schedule.clock import to_ns
from treeplay.settings import Workload
from treeplay.traces.model import Tree

Draw = tuple[int, Tree]  # the lap over the corpus, and the tree


class Arrivals:
    def __init__(self, workload: Workload, draws: Iterator[Draw]) -> None:
        self.due_ns = 0  # of the next one
        self._workload = workload
        self._draws = draws
        self._random = random.Random(f"arrivals:{workload.seed}")
        self._next = next(draws, None)

    @property
    def is_over(self) -> bool:
        return self._next is None

    def take(self) -> Draw:
        assert self._next
        taken, self._next = self._next, next(self._draws, None)
        if self._next:
            self.due_ns += to_ns(self._gap_s(taken, self._next))
        return taken

    def drop_until(self, end_ns: int) -> int:
        """How many were due before the end and never started."""
        dropped = 0
        while self._next and self.due_ns < end_ns:
            dropped += 1
            if self._workload.rate:  # the times do not depend on the trees, so none is read
                self.due_ns += to_ns(self._gap_s(self._next, self._next))
            else:
                self.take()
        return dropped

    def _gap_s(self, last: Draw, following: Draw) -> float:
        workload = self._workload
        if workload.rate is None:
            if following[0] != last[0]:
                return 1.0  # between laps, so that time always moves on
            recorded_s = (following[1].arrival_s or 0.0) - (last[1].arrival_s or 0.0)
            return max(recorded_s, 0.0) * workload.time_scale
        if workload.arrival == "constant":
            return 1 / workload.rate
        shape = workload.burstiness if workload.arrival == "bursty" else 1.0  # 1 is Poisson
        return self._random.gammavariate(shape, 1 / (workload.rate * shape))
