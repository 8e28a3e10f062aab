"""Turn the scrapes of a run into the series of the harness's server_metrics_export.json.

The series differ from the harness's in these ways:

- treeplay scrapes once a second or less often, and the harness three times, so a peak can be lower.
- A counter's time slices are interpolated, and a histogram's percentiles are linear in a bucket.
- The series cover only the measured load, and not warm-up.
- A counter that first appears during the run counts from 0.
- If a counter falls, its whole family has no statistics.
"""
