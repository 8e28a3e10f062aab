"""Manage the folder of --out, so that no run is ever overwritten."""

import contextlib
import itertools
import os
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from treeplay.errors import InputError
from treeplay.metrics.run import run_folders
from treeplay.store.experiment import EXPERIMENT_FILES, experiment_file
from treeplay.store.folder import MANIFEST, REPORT, SWEEP, SWEEP_FILES, check_unused

# `report` skips hidden folders, and InferenceX looks only one level down, so neither takes the
# files in .attempts/N for results.
ATTEMPTS = ".attempts"


def check_out(out: Path, is_sweep: bool, is_resumed: bool, experiment: str = "") -> None:
    """Refuse a folder that cannot be written, or that holds runs which are not being resumed."""
    try:
        nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}; change --out") from None
    if file := experiment_file(out):
        if is_resumed and file.stem == experiment:
            return
        remedy = "add --resume, or choose" if file.stem == experiment else "choose"
        raise InputError(f"{out} already holds {file.name}; {remedy} another --out")
    holds_sweep = (out / SWEEP).exists()
    if experiment and (holds_sweep or any(run_folders(out))):
        raise InputError(f"{out} already holds runs; choose another --out")
    if is_resumed and (holds_sweep or (not is_sweep and (out / MANIFEST).exists())):
        return
    check_unused(out)
    if holds_sweep:
        raise InputError(f"{out} already holds runs; add --resume, or choose another --out")
    if is_sweep and (any((out / name).exists() for name in SWEEP_FILES) or any(run_folders(out))):
        raise InputError(f"{out} already holds runs; choose another --out")


def set_aside(paths: Iterable[Path], folder: Path) -> Path:
    """Move an earlier attempt's files into a new `folder/.attempts/N`, and return that path.

    The caller turns an OSError into a message that names its own flag.
    """
    candidates = (folder / ATTEMPTS / str(number) for number in itertools.count(1))
    destination = next(path for path in candidates if not path.exists())
    destination.mkdir(parents=True)
    for path in paths:
        path.rename(destination / path.name)
    return destination


def count_attempts(folder: Path) -> int:
    """Return how many earlier attempts have been set aside in the folder."""
    return len(list(folder.glob(f"{ATTEMPTS}/*")))


def remove_unused(out: Path) -> None:
    """Remove the folder of a sweep or experiment that made no run, so the command can be rerun."""
    with contextlib.suppress(OSError):
        for name in (*SWEEP_FILES, REPORT, *EXPERIMENT_FILES):
            (out / name).unlink(missing_ok=True)
        out.rmdir()


def new_folder() -> Path:
    """Return a path under runs/. It has a random suffix, as two runs may start in one second."""
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")
