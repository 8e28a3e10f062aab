from treeplay.traces.infer.logs.trees import LogTreeBuilder as LogTrees  # noqa # FORWARD
