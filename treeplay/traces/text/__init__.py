"""This package turns block ids into prompt text with a known number of tokens.

`source.py` supplies the raw text, `sizing.py` counts its words to make a `Pool`, and `prompt.py`
cuts prompts from that pool. Nothing is tokenized during a run.
"""
