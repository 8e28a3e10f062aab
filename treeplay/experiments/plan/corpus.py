from treeplay.experiments.plan.planner import CachedCorpus as KeptCorpus  # noqa # FORWARD
