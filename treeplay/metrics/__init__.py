"""This package computes results from run folders. It needs no server and writes no file."""
