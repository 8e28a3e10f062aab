"""Every stream is an open file, and the usual limit is 1,024."""

import contextlib
import resource

_AMPLE = 1 << 20


def raise_file_limit() -> int:
    """Raise the soft limit as far as it goes, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _AMPLE
    wanted = _AMPLE if hard == resource.RLIM_INFINITY else min(hard, _AMPLE)
    while wanted > soft:  # macOS refuses what is over a limit of its own
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
        wanted //= 2
    return soft
