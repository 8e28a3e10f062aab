from treeplay.cli.commands.run import build_parser as build_parser  # FORWARD
