"""`--resume`: refuse changed settings, and keep the files of an unfinished attempt."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from treeplay.errors import InputError
from treeplay.experiments.options import Load
from treeplay.metrics.run import load_run
from treeplay.option import flag_of
from treeplay.replay import provenance
from treeplay.replay.replayer import Replayer
from treeplay.replay.supply import Supply
from treeplay.settings import Settings
from treeplay.store.folder import MANIFEST, RESULT, RUN_FILES, is_being_written, read_json
from treeplay.store.manifest import Manifest

_ATTEMPTS = ".attempts"
# A job that is started again may find its server and its files elsewhere.
_MAY_CHANGE = ("url", "metrics_url", "ca_cert", "ray", "wait_ready", "server_env", "cache_salt")
_FLAGS = {"header_names": "--header"}


def is_done(folder: Path) -> bool:
    has_run = (folder / RESULT).exists() or (folder / MANIFEST).exists()
    return has_run and load_run(folder).status == "complete"


def check_unchanged(
    folder: Path, load: Load | None, settings_at: Callable[[Load], Settings], replayer: Replayer
) -> None:
    """`load` is None in a sweep, whose points each have their own."""
    has_manifest = (folder / MANIFEST).exists()
    old = read_json(folder / MANIFEST, Manifest) if has_manifest else load_run(folder).result
    settings = settings_at(load or Load(old.settings.conc, old.settings.rate))
    before = asdict(old.settings)
    now = asdict(provenance.manifest(settings, replayer.secrets).settings)
    changes = [
        f"{_FLAGS.get(name, flag_of(name))} was {_shown(before[name])} and is now {_shown(new)}"
        for name, new in now.items()
        if name not in (*_MAY_CHANGE, "trace") and before[name] != new
    ]
    if not changes and old.workload.fingerprint:  # a trace is known by its content, not its path
        supply = Supply(settings, replayer.corpus, old.server.context_tokens)
        if supply.workload(None).parts["trace"] != old.workload.parts["trace"]:
            changes.append("--trace holds other sessions than it did")
    if changes:
        remedy = "Give the earlier settings, or another --out"
        raise InputError(f"cannot resume {folder}: {'; '.join(changes)}. {remedy}")


@contextlib.contextmanager
def set_aside(folder: Path) -> Iterator[int]:
    """Move an earlier attempt away, and back if no new one begins. Gives how many there were."""
    if is_being_written(folder):
        raise InputError(
            f"a run is still writing to {folder}; wait for it, or choose another --out"
        )
    names = [name for name in RUN_FILES if (folder / name).exists()]
    attempts = len(list(folder.glob(f"{_ATTEMPTS}/*"))) + bool(names)
    aside = folder / _ATTEMPTS / str(attempts)
    try:
        if names:
            aside.mkdir(parents=True)
        for name in names:
            (folder / name).rename(aside / name)
    except OSError as error:
        raise InputError(f"cannot move an earlier attempt to {aside}: {error.strerror}") from None
    try:
        yield attempts
    finally:
        if names and not (folder / MANIFEST).exists():
            for name in names:
                (aside / name).rename(folder / name)
            aside.rmdir()


def _shown(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
