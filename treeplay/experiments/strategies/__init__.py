"""Given the runs so far, the next one."""
