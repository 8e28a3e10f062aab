"""The AgentX harness's command line, for `treeplay profile`."""
