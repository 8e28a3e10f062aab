"""The closed loop: `--conc` lanes, each of which starts a play when its last one ends."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from treeplay.replay.schedule.shapes.shape import Draw, LoadShape

if TYPE_CHECKING:
    from treeplay.replay.schedule.scheduler import Scheduler


class ClosedLoop:
    has_more = False

    def __init__(self, scheduler: "Scheduler", draws: Iterator[Draw]) -> None:
        self._scheduler = scheduler
        self._draws = draws

    def fill_lanes(self) -> None:
        for draw in islice(self._draws, self._scheduler.settings.conc or 0):
            self._scheduler.seat(draw)

    def note_stage_began(self, now_ns: int) -> None:
        """The lanes are full already."""

    def note_lane_freed(self, freed_ns: int) -> None:
        scheduler = self._scheduler
        is_run_over = scheduler.stage.phase == "measure" and not scheduler.is_sending
        if not is_run_over and (draw := next(self._draws, None)):
            scheduler.begin(draw, freed_ns)

    def count_unstarted(self, end_ns: int) -> int:
        return 0


CLOSED = LoadShape(None, ClosedLoop, lambda settings: f"conc {settings.conc}", is_open=False)
