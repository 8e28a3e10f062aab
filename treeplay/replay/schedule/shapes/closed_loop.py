"""In the closed loop, each of `--conc` lanes starts a new play as soon as its last one ends."""

from collections.abc import Iterator
from itertools import islice

from treeplay.replay.schedule.shapes.shape import Lanes, LoadShape, SampledTree


class ClosedLoop:
    has_more = False

    def __init__(self, lanes: Lanes, trees: Iterator[SampledTree]) -> None:
        self._lanes = lanes
        self._trees = trees

    def fill_lanes(self) -> None:
        for sampled in islice(self._trees, self._lanes.settings.conc or 0):
            self._lanes.assign_lane(sampled)

    def on_stage_began(self, now_ns: int) -> None:
        """Do nothing, because the lanes are already full."""

    def on_lane_freed(self, freed_ns: int) -> None:
        lanes = self._lanes
        is_run_over = lanes.stage.phase == "measure" and not lanes.is_sending
        if is_run_over:
            return
        if sampled := next(self._trees, None):
            lanes.start_play(sampled, freed_ns)

    def count_never_started(self, end_ns: int) -> int:
        return 0


CLOSED = LoadShape(None, ClosedLoop, lambda settings: f"concurrency {settings.conc}", is_open=False)
