"""This module tunes Python so that garbage collection and other threads do not delay requests."""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterator

# With its default thresholds, the collector would walk every live stream again and again.
GC_THRESHOLDS = (10_000, 20, 100)
# The thread that reads traces must hand back the GIL quickly when a request falls due.
_SWITCH_INTERVAL_S = 0.001
_BLAS_THREADS = "OPENBLAS_NUM_THREADS"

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


@contextlib.contextmanager
def infrequent_gc() -> Iterator[None]:
    """Collect garbage seldom while the block runs. Imports and traces make very little of it."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*GC_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def import_numpy_without_threads() -> None:
    """Import numpy with a single BLAS thread, unless the user has chosen a number.

    OpenBLAS starts a thread for each core as it loads, and each spins for about 0.1 s of CPU.
    The variable is removed afterwards, so that a server of --serve does not inherit it.
    """
    if _BLAS_THREADS not in os.environ:
        os.environ[_BLAS_THREADS] = "1"
        try:
            import numpy  # noqa: F401
        finally:
            del os.environ[_BLAS_THREADS]


def _tune() -> None:
    _restore.enter_context(infrequent_gc())
    if (interval_s := sys.getswitchinterval()) > _SWITCH_INTERVAL_S:
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        _restore.callback(sys.setswitchinterval, interval_s)
    if not gc.get_freeze_count():
        _restore.callback(gc.unfreeze)
        gc.freeze()
