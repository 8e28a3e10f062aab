"""The open loop in which each play starts when its session was recorded to begin."""

from functools import partial

from treeplay.replay.schedule.shapes.open_loop import Gap, OpenLoop
from treeplay.replay.schedule.shapes.shape import Draw, LoadShape
from treeplay.settings import Settings


def _gaps(settings: Settings) -> Gap:
    def gap_s(last: Draw, following: Draw) -> float:
        if following[0] != last[0]:
            return 1.0  # between laps, so that time always moves on
        recorded_s = (following[1].arrival_s or 0.0) - (last[1].arrival_s or 0.0)
        return max(recorded_s, 0.0) * settings.time_scale

    return gap_s


RECORDED = LoadShape(
    "recorded",
    partial(OpenLoop, _gaps),
    lambda _: "recorded arrivals",
    is_open=True,
    needs_recorded_times=True,
)
