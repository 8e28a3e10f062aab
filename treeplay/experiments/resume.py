"""`--resume`: refuse changed settings, and keep the files of an unfinished attempt."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from treeplay.errors import InputError
from treeplay.experiments.options import Load
from treeplay.metrics.run import load_run
from treeplay.option import flag_of, options_of
from treeplay.replay import provenance
from treeplay.replay.digests import digests_like, text_digest
from treeplay.replay.replayer import Replayer
from treeplay.replay.supply import Supply
from treeplay.settings import Settings
from treeplay.store.folder import (
    MANIFEST,
    RESULT,
    RUN_FILES,
    CutShort,
    RunFolder,
    is_being_written,
    is_stillborn,
    read_json,
)
from treeplay.store.manifest import Manifest
from treeplay.store.result import Result
from treeplay.store.state import TraceDigests

_ATTEMPTS = ".attempts"
# Beside the workload, these change what is sent, to which server, or how it is judged. The rest may
# change: a job that is started again may find its server elsewhere, or need more workers.
_MUST_STAY = (
    *("preset", "grace", "sim", "sim_args", "model", "tokenizer", "header_names", "routing_header"),
    *("flush_cache", "request_timeout", "slo", "max_failed", "expect_accept_length", "gpus"),
    *("label", "only_calibrates"),
)
_FLAGS = {"header_names": "--header", "only_calibrates": "whether it only calibrates"}


def is_done(folder: Path) -> bool:
    """It ran to its end, and a second attempt would tell no more."""
    if is_stillborn(folder) or not ((folder / RESULT).exists() or (folder / MANIFEST).exists()):
        return False
    try:
        run = load_run(folder)
    except CutShort:  # and there is no result to keep
        return False
    return run.status == "complete" and not run.inconclusive


def check_unchanged(
    folders: list[Path],
    load: Load | None,
    settings_at: Callable[[Load], Settings],
    replayer: Replayer,
) -> None:
    """`load` is None in a sweep, whose points each have their own."""
    earlier = {folder: _described(folder) for folder in folders}
    traces: TraceDigests | None = None
    for folder, old in earlier.items():
        settings = settings_at(load or Load(old.settings.conc, old.settings.rate))
        now = provenance.manifest(settings, replayer.secrets).settings
        # Files are known by their content, not their path.
        files = ["trace", "corpus"] if old.workload.corpus_digest else ["trace"]
        changes = list(_changed_settings(old.settings, now, files))
        if not changes and old.workload.fingerprint and not settings.only_calibrates:
            if old.workload.traces and replayer.corpus:
                known = [each.workload.traces for each in earlier.values()]
                traces = traces or digests_like(filter(None, known), replayer.corpus)
                is_same = old.workload.traces.differ_within(traces) is None
            else:
                supply = Supply(settings, replayer.corpus, old.server.context_tokens)
                is_same = supply.workload(None).parts["trace"] == old.workload.parts["trace"]
            if not is_same:
                changes.append("--trace holds other sessions than it did")
            if old.workload.corpus_digest and old.workload.corpus_digest != text_digest(settings):
                changes.append("--corpus holds other text than it did")
        if changes:
            remedy = "Give the earlier settings, or another --out"
            raise InputError(f"cannot resume {folder}: {'; '.join(changes)}. {remedy}")


def _described(folder: Path) -> Manifest | Result:
    """By what knows most of the traces that the run read."""
    if (folder / RESULT).exists():
        return read_json(folder / RESULT, Result)
    try:
        return RunFolder(folder).manifest
    except CutShort:
        return read_json(folder / MANIFEST, Manifest)


def _changed_settings(old: Settings, new: Settings, but: list[str]) -> Iterator[str]:
    of_workload = [name for name, option in options_of(Settings).items() if option.is_workload]
    for name in (*of_workload, *_MUST_STAY):
        before, now = getattr(old, name), getattr(new, name)
        if name not in but and before != now:
            yield f"{_FLAGS.get(name, flag_of(name))} was {_shown(before)} and is now {_shown(now)}"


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
