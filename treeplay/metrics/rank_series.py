from treeplay.metrics.server.series import rank_columns as of_ranks  # noqa # FORWARD
from treeplay.metrics.server.series import rank_columns_in_window as in_window  # noqa # FORWARD
