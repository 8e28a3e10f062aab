"""This package builds session trees from logs of separate requests.

A format reads its log into the `LoggedRequest`s of `request.py`, with help from `reader.py` for
logs that repeat every prompt, or from `agent_chain.py` for an agent's own log. `trees.py` is the
outline from there on. It uses `linking.py` to find which request follows which, and
`counted_sharing.py` if the log has only token counts.
"""
