"""Whether a server regressed, and why. docs/compare.md states the model.

`measure` gives each run a value and a standard error, `model` contrasts two groups of runs,
`decide` applies the one rule, and `attribute` names the cause. `compare`, `history` and
`sequential` differ only in which runs they contrast. The sentences are in `reports/verdict`.
"""
