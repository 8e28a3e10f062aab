"""The worker processes, which send requests and time their replies."""
