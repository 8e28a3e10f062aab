"""Each run's value and standard error, from its records, its calibration or its server's counters.

A measure takes all the runs of a comparison at once, because it puts them on equal terms: the same
requests, the same cells, or the same load.
"""
