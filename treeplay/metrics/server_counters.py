from treeplay.metrics.server.counters import summarize_server as summarize_server  # FORWARD
