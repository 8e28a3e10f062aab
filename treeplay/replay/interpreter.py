"""Neither a collection of garbage nor the thread that reads traces may make a request late."""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator

# Thresholds for the collector, which would otherwise walk every live stream again and again.
SELDOM_GC = (10_000, 20, 100)
_SWITCH_INTERVAL_S = 0.001

_lock, _undo = threading.Lock(), contextlib.ExitStack()
_runs = 0


@contextlib.contextmanager
def tuned_for_timing() -> Iterator[None]:
    """Runs of the Python API may overlap. The first tunes the process, and the last restores it."""
    global _runs
    with _lock:
        _runs += 1
        if _runs == 1:
            _tune()
    try:
        yield
    finally:
        with _lock:
            _runs -= 1
            if not _runs:
                _undo.close()


def _tune() -> None:
    _undo.callback(gc.set_threshold, *gc.get_threshold())
    gc.set_threshold(*SELDOM_GC)
    if (interval_s := sys.getswitchinterval()) > _SWITCH_INTERVAL_S:
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        _undo.callback(sys.setswitchinterval, interval_s)
    if not gc.get_freeze_count():
        _undo.callback(gc.unfreeze)
        gc.freeze()
