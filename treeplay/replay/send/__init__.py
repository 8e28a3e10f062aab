"""This package holds the worker processes, which send requests and time their replies."""

WORKER_MODULE = f"{__name__}.worker"
