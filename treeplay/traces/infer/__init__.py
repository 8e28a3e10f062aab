"""This package infers what a trace does not record: its agents, its edges and its messages.

- For traces with block ids, `chains.py` finds the agents, `edges.py` links their requests, and
  `layout.py` divides each prompt into messages.
- For traces with text, `messages.py` and `prompts.py` find the token counts and the shared blocks,
  `conversation.py` builds the tree, and `breaks.py` explains lost prefixes.
- `logs/` builds trees from logs of separate requests.
"""
