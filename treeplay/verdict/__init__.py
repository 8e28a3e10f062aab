"""This package decides whether a server regressed, and why. docs/compare.md describes the model.

`measure` gives each metric of each run a value and a standard error, `model` contrasts two groups
of runs, `decide` applies the decision rule, and `attribute` names the cause. `compare`, `history`
and `sequential` differ only in which runs they contrast.

The package returns numbers and remarks. `reports/verdict` turns them into sentences.
"""
