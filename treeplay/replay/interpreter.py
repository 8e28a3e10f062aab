"""This module tunes Python so that garbage collection and other threads do not delay requests."""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator

# With its default thresholds, the collector would walk every live stream again and again.
GC_THRESHOLDS = (10_000, 20, 100)
# The thread that reads traces must hand back the GIL quickly when a request falls due.
_SWITCH_INTERVAL_S = 0.001

_lock = threading.Lock()
_restore = contextlib.ExitStack()
_active_runs = 0


@contextlib.contextmanager
def tuned_for_timing() -> Iterator[None]:
    """Tune the interpreter while the block runs.

    Runs of the Python API may overlap, so the first one tunes it and the last one restores it.
    """
    global _active_runs
    with _lock:
        _active_runs += 1
        if _active_runs == 1:
            _tune()
    try:
        yield
    finally:
        with _lock:
            _active_runs -= 1
            if not _active_runs:
                _restore.close()


def _tune() -> None:
    _restore.callback(gc.set_threshold, *gc.get_threshold())
    gc.set_threshold(*GC_THRESHOLDS)
    if (interval_s := sys.getswitchinterval()) > _SWITCH_INTERVAL_S:
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        _restore.callback(sys.setswitchinterval, interval_s)
    if not gc.get_freeze_count():
        _restore.callback(gc.unfreeze)
        gc.freeze()
