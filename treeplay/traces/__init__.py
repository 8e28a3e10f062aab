"""This package reads trace files into session trees, and turns trees into prompt text.

Start with `model.py`, which defines a tree, and `trace_set.py`, which reads one tree at a time.

- `read/` turns files into rows.
- `formats/` turns the rows of each format into trees, and `chat/` normalizes their messages.
- `infer/` works out what a trace does not record, such as its agents and its prefix sharing.
- `synth/` generates trees without a file.
- `text/` makes the prompt text for a tree's block ids.
- `inspection/` computes what `treeplay inspect` reports.
"""

# The command line sets this to show the Hugging Face hub's progress bars and warnings. It is off by
# default because a library should print nothing.
shows_downloads = False
# The command line clears this on a signal, because a signal does not wake a thread that is reading
# a pipe.
waits_for_pipes = True
