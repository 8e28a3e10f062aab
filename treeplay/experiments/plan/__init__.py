"""`treeplay plan` runs the real scheduler against the simulator's engine, in virtual time.

`options.make_plan` is the outline. `inputs` holds the typed options, `reference` and `fit` fill
them in from the run of --like, and `planner` simulates each point.
"""
