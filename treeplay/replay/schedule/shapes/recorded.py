"""In this open loop, each play starts at the time that its trace recorded."""

from functools import partial

from treeplay.replay.schedule.shapes.open_loop import GapFunction, OpenLoop
from treeplay.replay.schedule.shapes.shape import LoadShape, SampledTree
from treeplay.settings import Settings


def _make_gap_function(settings: Settings) -> GapFunction:
    def gap_s(previous: SampledTree, following: SampledTree) -> float:
        previous_epoch, previous_tree = previous
        epoch, tree = following
        if epoch != previous_epoch:
            return 1.0  # Time must advance even if all traces of the trace set arrive together.
        recorded_s = (tree.arrival_s or 0.0) - (previous_tree.arrival_s or 0.0)
        return max(recorded_s, 0.0) * settings.time_scale

    return gap_s


RECORDED = LoadShape(
    "recorded",
    partial(OpenLoop, _make_gap_function),
    lambda _: "recorded arrivals",
    is_open=True,
    needs_recorded_times=True,
)
