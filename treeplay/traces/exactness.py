from treeplay.traces.inspection.accuracy import Estimates as Estimated  # noqa # FORWARD
