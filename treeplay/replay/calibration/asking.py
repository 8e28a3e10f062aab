from treeplay.replay.calibration.client import CalibrationReply as HeldReply  # noqa # FORWARD
