"""Files to session trees, and trees to prompt text."""

# The hub's progress bars and warnings. The command line turns them on; a library prints nothing.
shows_downloads = False
# The command line clears this on a signal, which does not wake a thread that reads a pipe.
waits_for_pipes = True
