"""Implement --resume: keep finished runs, set unfinished ones aside, and refuse changed settings.

A run is made again if it was cut off, was client-limited, or has neither a result nor complete
records. Its earlier files are moved into `.attempts/`, and are never deleted.
"""

import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from treeplay.errors import InputError
from treeplay.experiments.execution.folders import ATTEMPTS, count_attempts, set_aside
from treeplay.experiments.outputs import complete_outputs
from treeplay.experiments.strategies.next_run import launch_number
from treeplay.metrics.run import Run, load_run
from treeplay.option import flag_of, options_of
from treeplay.replay import provenance
from treeplay.replay.digests import corpus_text_digest, current_trace_digests
from treeplay.replay.replayer import Replayer
from treeplay.replay.sampling.sampler import TraceSampler
from treeplay.replay.view import ProgressView
from treeplay.servers.launch.command import script_digests
from treeplay.settings import ROW_LABEL, Settings
from treeplay.store.diagnostics import LAUNCH_LOG
from treeplay.store.folder import (
    MANIFEST,
    RESULT,
    RUN_FILES,
    RunFolder,
    TruncatedFileError,
    is_being_written,
    is_half_created,
    read_json,
)
from treeplay.store.manifest import Manifest
from treeplay.store.result import Result
from treeplay.store.state import TraceDigests

_SERVER_STOP_TIMEOUT_S = 30.0
# Besides the workload options, these change what is sent, to which server, or how it is judged.
# The others may change, as a restarted job may find its server elsewhere or need more workers.
_FIXED_ON_RESUME = (
    *("preset", "grace", "sim", "sim_args", "model", "tokenizer", "header_names", "routing_header"),
    *("flush_cache", "request_timeout", "slo", "max_failed", "expect_accept_length", "gpus"),
    *("label", "only_calibrates", "serve", "check_answers", "after", "gpu_price"),
)
_NAMES_IN_MESSAGES = {"header_names": "--header", "only_calibrates": "whether it only calibrates"}


def is_done(folder: Path) -> bool:
    """Return whether the folder holds a complete run, which need not be made again."""
    run = _conclusive_run(folder)
    return run is not None and run.status == "complete"


def _conclusive_run(folder: Path) -> Run | None:
    """Return the folder's run, or None if there is none that says anything about the server."""
    if is_half_created(folder) or not ((folder / RESULT).exists() or (folder / MANIFEST).exists()):
        return None
    try:
        run = load_run(folder)
    except TruncatedFileError:  # The records are truncated, and there is no result to fall back on.
        return None
    return None if run.why_uninformative else run


def wait_for_servers(out: Path, view: ProgressView) -> None:
    """Wait for the servers of a treeplay process that was just killed to finish stopping."""
    logs = [log for depth in range(3) for log in out.glob("*/" * depth + LAUNCH_LOG)]
    deadline_s = time.monotonic() + _SERVER_STOP_TIMEOUT_S
    for log in logs:
        if is_being_written(log.parent, LAUNCH_LOG):
            view.step("waiting for an earlier server to stop")
        while is_being_written(log.parent, LAUNCH_LOG):
            if time.monotonic() > deadline_s or is_being_written(log.parent):
                raise InputError(
                    f"a server is still writing to {log}; wait for it, or choose another --out"
                )
            time.sleep(0.1)


def finished_launches(top: Path, view: ProgressView) -> list[Run]:
    """Return an experiment's finished runs. Set aside those that were cut off or never started."""
    done = []
    for folder in sorted(filter(launch_number, top.glob("*_*/")), key=launch_number):
        run = _conclusive_run(folder)
        if run and run.reached_server:
            done.append(complete_outputs(folder, view))
        elif any((folder / name).exists() for name in (MANIFEST, LAUNCH_LOG)):
            try:
                set_aside([folder], top)
            except OSError as error:
                problem = f"cannot move {folder} to {top / ATTEMPTS}: {error.strerror}"
                raise InputError(problem) from None
    return done


@contextlib.contextmanager
def new_attempt(folder: Path, includes_log: bool) -> Iterator[int]:
    """Clear a run folder for a new attempt, and yield the number of earlier attempts.

    If the new attempt never starts, the earlier files are moved back.
    """
    if is_being_written(folder) or is_being_written(folder, LAUNCH_LOG):
        raise InputError(
            f"a run is still writing to {folder}; wait for it, or choose another --out"
        )
    names = (*RUN_FILES, LAUNCH_LOG) if includes_log else RUN_FILES
    earlier_files = [folder / name for name in names if (folder / name).exists()]
    try:
        moved_to = set_aside(earlier_files, folder) if earlier_files else None
    except OSError as error:
        problem = f"cannot move an earlier attempt to {folder / ATTEMPTS}: {error.strerror}"
        raise InputError(problem) from None
    try:
        yield count_attempts(folder)
    finally:
        if moved_to and not (folder / MANIFEST).exists():
            for path in earlier_files:
                (moved_to / path.name).rename(path)
            moved_to.rmdir()


def check_unchanged(
    folders: list[Path], current_settings: Callable[[Settings], Settings], replayer: Replayer
) -> None:
    """Refuse to resume if a setting, the trace or the text corpus differs from an earlier run's.

    `current_settings` maps an earlier run's settings to those that its point would get now.
    """
    earlier = {folder: _result_or_manifest(folder) for folder in folders}
    traces: TraceDigests | None = None
    for folder, old in earlier.items():
        settings = current_settings(old.settings)
        workload = old.workload
        # Files are compared by their content below, so their paths may change.
        ignored = ["trace", "corpus"] if workload.corpus_digest else ["trace"]
        after = provenance.manifest(settings, replayer.secrets).settings
        before = provenance.with_redacted_commands(old.settings)
        changes = list(_changed_settings(before, after, ignored))
        if not changes and workload.fingerprint and not settings.only_calibrates:
            if workload.traces and replayer.trace_set:
                known = [stored.workload.traces for stored in earlier.values()]
                traces = traces or current_trace_digests(filter(None, known), replayer.trace_set)
                is_same_trace = workload.traces.differ_within(traces) is None
            else:
                sampler = TraceSampler(settings, replayer.trace_set, workload.max_context)
                is_same_trace = sampler.workload(None).parts["trace"] == workload.parts["trace"]
            if not is_same_trace:
                changes.append("--trace holds other sessions than it did")
            if workload.corpus_digest and workload.corpus_digest != corpus_text_digest(settings):
                changes.append("--corpus holds other text than it did")
        if changes:
            remedy = "Give the earlier settings, or another --out"
            raise InputError(f"cannot resume {folder}: {'; '.join(changes)}. {remedy}")


def check_scripts(done: list[Run], current_settings: Callable[[Settings], Settings]) -> None:
    """Refuse to resume if a script that --serve names was edited after the earlier launches."""
    # A script has several digests if the command itself checks it out for each build.
    earlier_digests: dict[str, set[str]] = defaultdict(set)
    for launch in filter(None, (run.result.launch for run in done)):
        for name, digest in launch.scripts.items():
            earlier_digests[name].add(digest)
    for run in done:
        for name, digest in script_digests(current_settings(run.result.settings)).items():
            if name in earlier_digests and digest not in earlier_digests[name]:
                raise InputError(
                    f"cannot resume {run.path.parent}: {name} has been edited since its runs were "
                    "made. Undo the edit, or give another --out"
                )


def row_of(folder: Path) -> str | None:
    """Return the name of the grid's row that a stored run belongs to."""
    return _result_or_manifest(folder).labels.get(ROW_LABEL)


def _result_or_manifest(folder: Path) -> Manifest | Result:
    """Return the stored file that says most about which traces the run read."""
    if (folder / RESULT).exists():
        return read_json(folder / RESULT, Result)
    try:
        return RunFolder(folder).manifest
    except TruncatedFileError:
        return read_json(folder / MANIFEST, Manifest)


def _changed_settings(old: Settings, new: Settings, ignored: list[str]) -> Iterator[str]:
    workload_names = [name for name, option in options_of(Settings).items() if option.is_workload]
    for name in (*workload_names, *_FIXED_ON_RESUME):
        before, after = getattr(old, name), getattr(new, name)
        if name not in ignored and before != after:
            subject = _NAMES_IN_MESSAGES.get(name, flag_of(name))
            yield f"{subject} was {_value_text(before)} and is now {_value_text(after)}"


def _value_text(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
