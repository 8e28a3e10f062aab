"""This package gives a metric a value and a standard error in each run.

The values come from the runs' records, their calibrations or their servers' counters. A measure
takes all the runs of a comparison at once, because it must compare like with like: the same
requests, the same microbenchmarks, or the same load.
"""
