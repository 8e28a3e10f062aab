"""This package turns torch profiles into tables of GPU kernels, and compares such tables.

`timeline` reads one rank's file, `table` reduces the ranks to a time for each kernel, `names` gives
the kernels short names and families, and `compare` finds those that changed.
"""
