"""This package reads tables in which each row is a request.

`csv_rows.py` and `parquet_rows.py` yield the rows. `layout.py` decides how they are read, using
`columns.py` for the role of each column and `cells.py` for its numbers and times.
"""
