"""Generated sessions and workloads."""
