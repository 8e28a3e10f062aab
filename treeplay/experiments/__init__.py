"""Turn options into runs: single runs, sweeps, A/B tests, bisection, tuning and plans.

`options` gives each run its settings, `strategies` chooses the next run, `execution` makes it, and
`outputs` and `verdicts` write the files. `dry_run` and `plan` run in virtual time, with no server.
"""
