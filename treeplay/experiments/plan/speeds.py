from treeplay.experiments.plan.fit.speeds import fit_speeds as speeds_like  # noqa # FORWARD
