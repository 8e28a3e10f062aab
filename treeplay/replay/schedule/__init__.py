"""This package decides when each request is due. It runs on any clock, and does no IO."""
