"""This package defines the types that treeplay saves, and reads and writes the run folder.

The docstrings and field comments of these types become docs/json.md and the JSON schemas. So they
are written for users, and each field's comment must make sense by itself.
"""
