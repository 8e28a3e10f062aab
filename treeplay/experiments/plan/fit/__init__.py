"""Fit the speeds of the engine model to the timings of a real server. Begin at `speeds`."""
