from treeplay.replay.calibration.sizes import SizeLimits as Bounds  # noqa # FORWARD
