"""This package computes what `treeplay inspect` reports about a trace set."""
