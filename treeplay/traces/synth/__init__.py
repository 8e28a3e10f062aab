"""This package generates sessions and workloads that need no trace file."""
