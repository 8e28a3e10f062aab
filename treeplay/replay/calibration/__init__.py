"""A calibration times a server's decode steps and prefills at fixed sizes, from the client alone.

The batches of a replay never repeat, so a replay cannot show a decode step that is 1% slower. A
calibration runs microbenchmarks whose batch stays fixed. Start reading at `procedure.py`.
"""
