"""This package builds request bodies and parses reply streams. It does no IO."""
