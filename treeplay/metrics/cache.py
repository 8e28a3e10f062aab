from treeplay.metrics.figures.prefix_hit import hit_rate as hit_rate  # FORWARD
