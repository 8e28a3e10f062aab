"""This package replays session trees against a server, and writes one record for each request.

Start reading at `replayer.py`, which is the outline of a run. `driver.py` takes the load through
its phases on any clock, and `coordinator.py` connects the driver to the workers of a real run.
"""
