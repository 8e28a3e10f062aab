"""This package turns a file, a folder, a pipe or a dataset into rows with typed fields.

`files.py` finds the files and yields their bytes. `containers.py` recognizes what each file holds,
and passes it to `json_rows.py` or to `table/`. `rows.py` defines the `Row` that a format receives.
"""
