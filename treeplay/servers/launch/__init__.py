"""`--serve`: a server that we start for one run, and that never outlives us."""
