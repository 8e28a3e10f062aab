"""This package has one module for each input format, grouped by the source of the file.

`detect.py` picks the format of a trace set. To add a format, write its module and list it there.
An agent's own log is listed in `agents/folder.py` instead.
"""
