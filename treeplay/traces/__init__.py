"""Files to session trees, and trees to prompt text."""

# The hub's progress bars and warnings. The command line turns them on; a library prints nothing.
shows_downloads = False
