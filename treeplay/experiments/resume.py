from treeplay.experiments.execution.resume import check_unchanged as check_unchanged  # noqa # FORWARD
