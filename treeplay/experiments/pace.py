from treeplay.experiments.strategies.timing import TimeBudget as Pace  # noqa # FORWARD
from treeplay.experiments.strategies.timing import wall_time_s as seconds_of  # noqa # FORWARD
