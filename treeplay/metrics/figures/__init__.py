"""This package computes the figures of a result that need more than a one-line formula."""
