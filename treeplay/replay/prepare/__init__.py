"""This package probes the server, sizes the prompt text and clears caches, before the load."""
