"""`--resume`: refuse changed settings, and keep the files of an unfinished attempt."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treeplay.cli.options import flag_of
from treeplay.errors import InputError
from treeplay.replay import provenance
from treeplay.replay.replayer import Replayer
from treeplay.replay.supply import Supply
from treeplay.servers.facts import ServerFacts
from treeplay.settings import Settings
from treeplay.store.folder import (
    MANIFEST,
    REPORT,
    REQUESTS,
    RESULT,
    SAMPLES,
    STATE,
    is_being_written,
    to_json,
)

_ATTEMPTS = ".attempts"
_RUN_FILES = (MANIFEST, STATE, REQUESTS, SAMPLES, RESULT, REPORT)
# A job that is started again may find its server and its files elsewhere.
_MAY_CHANGE = ("url", "metrics_url", "ca_cert", "ray", "wait_ready", "server_env", "cache_salt")


def changes(old: dict[str, Any], settings: Settings, replayer: Replayer) -> list[str]:
    """Against the manifest of an earlier point. A trace is known by its content, not its path."""
    replayer.secrets.add(settings.api_key)
    new = provenance.manifest(settings, ServerFacts(), replayer.secrets, None)["settings"]
    found = [
        f"{flag_of(name)} was {_shown(old['settings'][name])} and is now {_shown(value)}"
        for name, value in json.loads(to_json(new)).items()
        if name not in (*_MAY_CHANGE, "trace") and old["settings"].get(name, value) != value
    ]
    if not found and old["workload"]["fingerprint"]:
        supply = Supply(settings, replayer.corpus, old["server"]["context_tokens"])
        if supply.describe(None)["parts"]["trace"] != old["workload"]["parts"]["trace"]:
            found.append("--trace holds other sessions than it did")
    return found


@contextlib.contextmanager
def set_aside(folder: Path) -> Iterator[int]:
    """Move an earlier attempt away, and back if no new one begins. Gives how many there were."""
    if is_being_written(folder):
        raise InputError(
            f"a run is still writing to {folder}; wait for it, or choose another --out"
        )
    names = [name for name in _RUN_FILES if (folder / name).exists()]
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
