"""Raise the limit on open files. Every stream needs one, and the usual limit is only 1,024."""

import contextlib
import resource

_MAX_OPEN_FILES = 1 << 20


def raise_file_limit() -> int:
    """Raise the soft limit as far as it goes, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _MAX_OPEN_FILES
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    # macOS has a lower limit than the hard one, so halve the request until it is granted.
    while wanted > soft:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
        wanted //= 2
    return soft
