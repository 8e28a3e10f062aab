from treeplay.traces.inspection.accuracy import LoggedHit as LoggedHit  # noqa # FORWARD
