from treeplay.metrics.validity.front_end import front_end_warnings as front_end_limits  # noqa # FORWARD
