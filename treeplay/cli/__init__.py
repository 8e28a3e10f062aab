"""The command line parses flags, calls the other layers, prints, and returns an exit code.

`commands/` holds the commands, `terminal/` what they print through, and `harness/` the translation
of the AgentX harness's command line for `treeplay profile`.
"""
