"""This module finds the nights in a folder, puts them in order, and stores which were accepted.

Nights are ordered by the time of their first run, because a name such as 01-01 need not give the
year. A folder without runs is a night whose job died, and must fail the gate. It counts as a night
if it shows signs of a run, or if its name differs from the other nights' only in its digits.
"""

import re
from itertools import pairwise
from pathlib import Path

from treeplay.errors import InputError
from treeplay.metrics.run import Run, load_runs, never_started_folders, run_folders
from treeplay.store.comparison import Acceptance, Acceptances
from treeplay.store.encoding import to_json
from treeplay.store.folder import SWEEP, read_json, replace_file
from treeplay.store.manifest import SCHEMA_VERSION
from treeplay.verdict.usable import usable_runs

ACCEPTED = "accepted.json"
_MAX_COPY_S = 3600  # Folders whose times are closer than this may have been copied together.


def load_nights(folder: Path) -> dict[str, list[Run]]:
    """Return the runs of each night by the night's name, the oldest night first."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; give one that holds a folder for each night")
    paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    # A link to another night, such as `latest`, is not a night of its own.
    real_paths = {path.resolve() for path in paths if not path.is_symlink()}
    paths = [path for path in paths if not (path.is_symlink() and path.resolve() in real_paths)]
    paths.sort(key=lambda path: (_name_pattern(path), _numbers_in_name(path), path.name))
    nights = {path: load_runs(path) for path in paths if any(run_folders(path))}
    if not nights:
        raise InputError(
            f"{folder} holds no nights; give a folder that holds a folder of runs for each night"
        )
    ordered = sorted(nights, key=lambda path: _start_unix(nights[path]))
    patterns = set(map(_name_pattern, nights))
    for path in paths:
        if path not in nights and _is_empty_night(path, patterns):
            ordered.insert(_index_of_empty_night(path, ordered), path)
    return {path.name: nights.get(path, []) for path in ordered}


def load_acceptances(
    folder: Path, nights: dict[str, list[Run]], accept: tuple[str, str] | None
) -> list[Acceptance]:
    """Return the saved acceptances, followed by `accept`, which is a night and a reason."""
    file = folder / ACCEPTED
    remedy = "delete it, and accept a night again"
    saved = read_json(file, Acceptances, remedy).accepted if file.is_file() else []
    if not accept:
        return saved
    night, reason = accept
    name = Path(night).name  # A shell's completion turns the name into a path.
    if name not in nights:
        raise InputError(f"{folder} has no night {name}; its latest is {list(nights)[-1]}")
    if not usable_runs(nights[name]):
        raise InputError(f"{folder / name} has no valid run to be a baseline; accept another night")
    others = [acceptance for acceptance in saved if acceptance.night != name]
    return [*others, Acceptance(name, reason, _start_unix(nights[name]))]


def save_acceptances(folder: Path, acceptances: list[Acceptance]) -> Path:
    """Write the acceptances into the folder of nights, and return the file's path."""
    try:
        replace_file(folder / ACCEPTED, to_json(Acceptances(SCHEMA_VERSION, acceptances)))
    except OSError as error:
        raise InputError(f"cannot write {folder / ACCEPTED}: {error.strerror}") from None
    return folder / ACCEPTED


def accepted_index(acceptance: Acceptance, nights: dict[str, list[Run]]) -> int:
    """Return the index of the accepted night, or of the next night if that one was deleted."""
    if acceptance.night in nights:
        return list(nights).index(acceptance.night)
    for index, runs in enumerate(nights.values()):
        if runs and _start_unix(runs) > acceptance.start_unix:
            return index
    return 0


def _start_unix(runs: list[Run]) -> float:
    return min(run.result.window.start_unix for run in runs)


def _is_empty_night(path: Path, patterns: set[str]) -> bool:
    """Return whether a path without runs is a night whose job died before its first run."""
    has_job_files = (path / SWEEP).exists() or any(never_started_folders(path))
    return path.is_dir() and (patterns == {_name_pattern(path)} or has_job_files)


def _index_of_empty_night(night: Path, others: list[Path]) -> int:
    """Return where a night without runs belongs among the others, which are in order.

    Its only time is that of its folder, which a copy loses. So the numbers in its name decide,
    unless the folder is clearly the newest or its name does not resemble the others.
    """
    first, last = 0, len(others)
    newer_by_s = night.stat().st_mtime - max(other.stat().st_mtime for other in others)
    if newer_by_s > _MAX_COPY_S:
        return last
    if any(_name_pattern(other) != _name_pattern(night) for other in others):
        return last if newer_by_s > 0 else first
    date = _numbers_in_name(night)
    dates = [_numbers_in_name(other) for other in others]
    for index, (before, after) in enumerate(pairwise(dates), 1):
        wraps_around = after < before  # Dates without a year do so at the new year.
        if before < date < after or (wraps_around and not after < date < before):
            return index
    if date > dates[0]:
        return last
    # The date is no later than the first one, so it comes first unless the dates wrapped around.
    is_in_first_month = len(date) > 1 and date[:-1] == dates[0][:-1]
    has_wrapped_around = dates[-1] < date or (len(date) > 1 and newer_by_s > 0)
    return last if has_wrapped_around and not is_in_first_month else first


def _name_pattern(path: Path) -> str:
    """Return the folder's name with every number replaced by 0."""
    return re.sub(r"\d+", "0", path.name)


def _numbers_in_name(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", path.name)]
