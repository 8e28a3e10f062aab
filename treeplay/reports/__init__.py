"""This package presents results to people and to other tools.

`terminal`, `html` and `inferencex` each write one kind of output. `verdict` holds the sentences of
a verdict. The modules beside them hold the tables and the formatting that several outputs share.
"""
