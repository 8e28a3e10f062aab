"""Find the runs in a folder: one run, a sweep, or any tree of separate runs."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treeplay.errors import InputError
from treeplay.store.folder import MANIFEST, RESULT, RunFolder, read_json


@dataclass
class Point:
    path: Path  # the run folder, or a result file that goes by another name
    result: dict[str, Any] | None = None
    failure: str | None = None  # why there is no result
    conc: int | None = None
    rate: float | None = None
    labels: dict[str, str] = field(default_factory=dict)
    config: str = ""  # the labels that differ between the runs found: "k=v, k=v"


def load_points(path: Path | str) -> list[Point]:
    """By configuration, then load. Repeats of one point stay separate."""
    path = Path(path)
    if path.is_file():
        points = [load_point(path.parent if path.name in (RESULT, MANIFEST) else path)]
    else:
        points = [load_point(folder) for folder in run_folders(path)]
    if not points:
        problem = "holds no run" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}; give the folder of a run, or a folder of runs")
    keys = sorted({key for point in points for key in point.labels})
    differing = [key for key in keys if len({point.labels.get(key) for point in points}) > 1]
    for point in points:
        point.config = ", ".join(f"{k}={point.labels[k]}" for k in differing if k in point.labels)
    return sorted(points, key=lambda p: (p.config, p.rate or 0, p.conc or 0, p.path))


def run_folders(top: Path) -> Iterator[Path]:
    """Hidden folders are passed over: `--resume` keeps unfinished attempts in one."""
    seen = set()
    for folder, subfolders, files in os.walk(top, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in seen
        seen.add(real)
        is_run = RESULT in files or MANIFEST in files
        if is_run and is_new:
            yield Path(folder)
        descend = is_new and not is_run
        subfolders[:] = sorted(name for name in subfolders if descend and name[0] != ".")


def load_point(path: Path) -> Point:
    file = path if path.is_file() else path / RESULT
    result = read_json(file) if file.exists() else _summarize_killed(path)
    if not {"settings", "labels", "valid", "workload"} <= result.keys():
        raise InputError(f"{file} is not the result of a run; give the folder of a run")
    settings, never_began = result["settings"], result["workload"]["fingerprint"] is None
    failure = result["invalid_reasons"][0] if never_began else None
    return Point(
        path,
        None if failure else result,
        failure,
        settings.get("conc"),
        settings.get("rate"),
        result["labels"],
    )


def _summarize_killed(path: Path) -> dict[str, Any]:
    from treeplay.metrics.summary import summarize  # numpy, which finished runs can do without
    from treeplay.metrics.table import Table

    folder = RunFolder(path)
    return summarize(folder, Table(folder))
