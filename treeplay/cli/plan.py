from treeplay.cli.commands.plan import main as main  # FORWARD
