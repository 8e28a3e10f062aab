from treeplay.experiments.execution.runner import execute as perform  # noqa # FORWARD
