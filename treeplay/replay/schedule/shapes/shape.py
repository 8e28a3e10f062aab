"""What the scheduler, the options and the reports need to know of a load shape."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from treeplay.settings import Settings
from treeplay.traces.model import Tree

if TYPE_CHECKING:
    from treeplay.replay.schedule.scheduler import Scheduler

Draw = tuple[int, Tree]  # the lap over the corpus, and the tree


class Starter(Protocol):
    """Starts the plays of one run, by the scheduler's `seat` and `begin`."""

    @property
    def has_more(self) -> bool:
        """A play is still to come, even if none is live."""

    def fill_lanes(self) -> None:
        """Before warm-up."""

    def note_stage_began(self, now_ns: int) -> None: ...

    def note_lane_freed(self, freed_ns: int) -> None: ...

    def count_unstarted(self, end_ns: int) -> int:
        """Plays that were due by the end, and were still waiting for a lane."""


@dataclass(frozen=True)
class LoadShape:
    name: str | None
    starter: Callable[["Scheduler", Iterator[Draw]], Starter]
    describe: Callable[[Settings], str]  # as in "conc 8"
    # Plays start whatever the server does. --conc is then a cap, and an SLO counts from when due.
    is_open: bool
    needs_rate: bool = False
    needs_recorded_times: bool = False
