"""A run in the files that InferenceX reads. docs/inferencex.md describes them."""
