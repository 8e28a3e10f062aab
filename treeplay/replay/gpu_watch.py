from treeplay.replay.diagnostics import watch_gpus as watch_gpus  # FORWARD
