"""Launch the server of --serve for one run, and make sure that it never outlives treeplay."""
