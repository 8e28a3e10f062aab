"""The real scheduler against the engine model, in virtual time."""
