"""The engine model's speeds, fitted to what was timed of a real server."""
