"""The folder of `--out`. No run is ever written over."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

from treeplay.errors import InputError
from treeplay.metrics.run import run_folders
from treeplay.store.experiment import EXPERIMENT_FILES, experiment_file
from treeplay.store.folder import MANIFEST, REPORT, SWEEP, SWEEP_CSV, check_unused


def check_out(out: Path, is_sweep: bool, is_resumed: bool, experiment: str = "") -> None:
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
    if experiment and ((out / SWEEP).exists() or any(run_folders(out))):
        raise InputError(f"{out} already holds runs; choose another --out")
    holds_sweep = (out / SWEEP).exists()
    if is_resumed and (holds_sweep or (not is_sweep and (out / MANIFEST).exists())):
        return
    check_unused(out)
    if holds_sweep or (is_sweep and ((out / SWEEP_CSV).exists() or any(run_folders(out)))):
        remedy = "add --resume, or choose another --out" if holds_sweep else "choose another --out"
        raise InputError(f"{out} already holds runs; {remedy}")


def leave_no_trace(out: Path) -> None:
    """Of a sweep that never began, so that the same command can be given again."""
    with contextlib.suppress(OSError):
        for name in (SWEEP, SWEEP_CSV, REPORT, *EXPERIMENT_FILES):
            (out / name).unlink(missing_ok=True)
        out.rmdir()


def new_folder() -> Path:
    """With a random end, as two runs may start in one second."""
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")
