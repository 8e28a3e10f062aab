"""Request bodies and event streams, with no IO."""
