"""Simulate an SGLang server, with no model and no GPU.

The simulator shares no wire code with the client, so that a mistake in one cannot cancel out the
same mistake in the other. Its replies and error bodies imitate SGLang's, and tests compare them
with captures of a real server.
"""
