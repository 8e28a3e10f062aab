"""This module defines a load shape, and the interface between a load shape and the scheduler."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from treeplay.replay.schedule.clock import Clock
from treeplay.replay.schedule.play import Play
from treeplay.replay.schedule.stage import Stage
from treeplay.settings import Settings
from treeplay.traces.model import Tree

# The number is the epoch: how many times the sampler had passed through the whole trace set.
SampledTree = tuple[int, Tree]


class Lanes(Protocol):
    """An arrival process sees only this part of the scheduler."""

    clock: Clock
    settings: Settings
    stage: Stage
    plays: dict[int, Play]  # by lane

    @property
    def is_sending(self) -> bool:
        """Return whether the stage has time and requests left."""

    @property
    def lane_free_since_ns(self) -> int:
        """Return the time at which the next play's lane became free."""

    def assign_lane(self, sampled: SampledTree) -> Play:
        """Put a new play in a lane. It sends nothing until the next stage starts."""

    def start_play(self, sampled: SampledTree, start_ns: int, lane_wait_ns: int = 0) -> None:
        """Put a new play in a lane, and run it from its first request."""


class ArrivalProcess(Protocol):
    """An arrival process decides when each play of a run starts."""

    @property
    def has_more(self) -> bool:
        """Return whether another play will arrive even if no lane is freed."""

    def fill_lanes(self) -> None:
        """Assign the plays that are live before the warm-up."""

    def on_stage_began(self, now_ns: int) -> None: ...

    def on_lane_freed(self, freed_ns: int) -> None: ...

    def count_never_started(self, end_ns: int) -> int:
        """Return how many plays were due before `end_ns`, and were still waiting for a lane."""


@dataclass(frozen=True)
class LoadShape:
    name: str | None  # the value of --arrival
    make_arrival_process: Callable[[Lanes, Iterator[SampledTree]], ArrivalProcess]
    describe: Callable[[Settings], str]  # returns a label such as "concurrency 8"
    # In an open loop, plays start whatever the server does. --conc is then only a cap, and an SLO
    # counts from the time at which a request was due.
    is_open: bool
    needs_rate: bool = False
    needs_recorded_times: bool = False
