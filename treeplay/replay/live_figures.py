from treeplay.replay.tracking.live_metrics import LiveMetrics as LiveFigures  # noqa # FORWARD
