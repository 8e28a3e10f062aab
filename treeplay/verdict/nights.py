"""The nights in a folder, in the order in which they ran, and those that were accepted."""

import re
from itertools import pairwise
from pathlib import Path

from treeplay.errors import InputError
from treeplay.metrics.run import Run, load_runs, run_folders, stillborn_folders
from treeplay.store.comparison import Acceptance, Acceptances
from treeplay.store.folder import SWEEP, read_json, replace_file, to_json
from treeplay.store.manifest import SCHEMA_VERSION
from treeplay.verdict.usable import usable

ACCEPTED = "accepted.json"
_LONGEST_COPY_S = 3600


def nights_in(folder: Path) -> dict[str, list[Run]]:
    """By the runs' own times, as a name such as 01-01 need not tell the year."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; give one that holds a folder for each night")
    paths = [path for path in folder.iterdir() if path.name[0] != "."]
    real = {path.resolve() for path in paths if not path.is_symlink()}
    paths = [path for path in paths if not (path.is_symlink() and path.resolve() in real)]
    paths.sort(key=_by_name)
    nights = {path: load_runs(path) for path in paths if any(run_folders(path))}
    if not nights:
        raise InputError(f"{folder} holds no nights; give a folder with a folder of runs for each")
    ordered = sorted(nights, key=lambda path: _start_unix(nights[path]))
    shapes = set(map(_shape, nights))
    for path in paths:
        if path not in nights and _was_a_night(path, shapes):
            ordered.insert(_place_of_empty(path, ordered), path)
    return {path.name: nights.get(path, []) for path in ordered}


def acceptances_in(
    folder: Path, nights: dict[str, list[Run]], accept: tuple[str, str] | None
) -> list[Acceptance]:
    """Return those that the folder keeps, and then `accept`, which is a night and a reason."""
    file = folder / ACCEPTED
    remedy = "delete it, and accept a night again"
    kept = read_json(file, Acceptances, remedy).accepted if file.is_file() else []
    if not accept:
        return kept
    name = Path(accept[0]).name  # a shell completes it to a path
    if name not in nights:
        raise InputError(f"{folder} has no night {name}; its latest is {list(nights)[-1]}")
    if not usable(nights[name]):
        raise InputError(f"{folder / name} has no valid run to be a baseline; accept another night")
    new = Acceptance(name, accept[1], _start_unix(nights[name]))
    return [*(each for each in kept if each.night != name), new]


def save_acceptances(folder: Path, accepted: list[Acceptance]) -> Path:
    try:
        replace_file(folder / ACCEPTED, to_json(Acceptances(SCHEMA_VERSION, accepted)))
    except OSError as error:
        raise InputError(f"cannot write {folder / ACCEPTED}: {error.strerror}") from None
    return folder / ACCEPTED


def first_since(accepted: Acceptance, nights: dict[str, list[Run]]) -> int:
    """Return the place of the accepted night, or of the next one if it was deleted."""
    if accepted.night in nights:
        return list(nights).index(accepted.night)
    starts = (_start_unix(runs) if runs else 0 for runs in nights.values())
    return next((at for at, start in enumerate(starts) if start > accepted.start_unix), 0)


def _start_unix(runs: list[Run]) -> float:
    return min(run.result.window.start_unix for run in runs)


def _was_a_night(path: Path, shapes: set[str]) -> bool:
    """Its job died before any run."""
    has_begun = (path / SWEEP).exists() or any(stillborn_folders(path))
    return path.is_dir() and (shapes == {_shape(path)} or has_begun)


def _place_of_empty(night: Path, others: list[Path]) -> int:
    """It has no time but its folder's, which a copy loses. So its name decides where it can."""
    newer_by_s = night.stat().st_mtime - max(other.stat().st_mtime for other in others)
    if newer_by_s > _LONGEST_COPY_S:
        return len(others)
    if any(_shape(other) != _shape(night) for other in others):
        return len(others) if newer_by_s > 0 else 0
    own, names = _numbers(night), list(map(_numbers, others))
    for place, (before, after) in enumerate(pairwise(names), 1):
        starts_over = after < before  # as at a new year
        if before < own < after or (starts_over and not after < own < before):
            return place
    if own > names[0]:
        return len(others)
    is_of_first_month = len(own) > 1 and own[:-1] == names[0][:-1]
    has_started_over = names[-1] < own or (len(own) > 1 and newer_by_s > 0)
    return len(others) if has_started_over and not is_of_first_month else 0


def _by_name(path: Path) -> tuple[str, list[int], str]:
    return _shape(path), _numbers(path), path.name


def _shape(path: Path) -> str:
    return re.sub(r"\d+", "0", path.name)


def _numbers(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", path.name)]
