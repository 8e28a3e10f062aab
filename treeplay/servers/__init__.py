"""Launch the server under test, connect to it, and read its configuration and its counters."""
