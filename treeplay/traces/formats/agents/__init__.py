"""Read the session logs that coding agents write. `folder.py` is the entry point."""
