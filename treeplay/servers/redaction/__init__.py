"""Keep secrets out of everything that treeplay saves or shows."""
