from treeplay.replay.tracking.tracker import TrackedRequest as Flight  # noqa # FORWARD
