"""Which runs of several folders are the same point: those of one load and one configuration."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass

from treeplay.metrics.run import Run

# Labels that say when a run was made or of which build, unless the newest runs differ in them.
_OF_A_BUILD = re.compile(r"(.*[_.-])?(image|tag|version|commit|sha|build|date|night)", re.I)
_REPEAT = re.compile(r"(.*[_.-])?(run|rep|repeat|trial|attempt)([_.-]?id)?", re.I)


@dataclass
class Point:
    conc: int | None
    rate: float | None
    labels: dict[str, str]
    runs: list[list[Run]]  # for each folder

    @property
    def terms(self) -> list[str]:
        load = {"conc": self.conc, "rate": self.rate and f"{self.rate:g}"}
        return [f"{key}={value}" for key, value in (self.labels | load).items() if value]

    @property
    def name(self) -> str:
        return ", ".join(self.terms) or "the run"

    def is_waived(self, waivers: Sequence[str]) -> bool:
        """A waiver is a concurrency, or `key=pattern` terms that must all hold."""
        terms = [*self.terms, *(term.replace("=", "-") for term in self.terms), str(self.conc)]
        terms += [
            f"{k}={v}" for runs in self.runs for run in runs for k, v in run.result.labels.items()
        ]
        return any(
            all(fnmatch.filter(terms, term.strip()) for term in waiver.split(","))
            for waiver in waivers
        )


def match_points(
    folders: Sequence[Sequence[Run]], keys: Sequence[str] | None = None
) -> list[Point]:
    keys = _configuration_keys(folders) if keys is None else keys
    points: dict[object, Point] = {}
    for place, runs in enumerate(folders):
        for run in runs:
            if (identity := _identity(run, keys)) not in points:
                labels = {key: _labels(run)[key] for key in keys if key in _labels(run)}
                conc, rate = run.result.settings.conc, run.result.settings.rate
                points[identity] = Point(conc, rate, labels, [[] for _ in folders])
            points[identity].runs[place].append(run)
    return sorted(points.values(), key=lambda m: (str(m.labels), m.rate or 0, m.conc or 0))


def _labels(run: Run) -> dict[str, str]:
    model = run.result.server.model if run.has_begun else None
    return ({"model": model} if model else {}) | run.result.labels


def _identity(run: Run, keys: Sequence[str]) -> tuple[object, ...]:
    return run.result.settings.conc, run.result.settings.rate, *map(_labels(run).get, keys)


def _configuration_keys(folders: Sequence[Sequence[Run]]) -> list[str]:
    """The labels that tell runs of one folder apart, and whose values come again in the last."""

    def values(runs: Sequence[Run], key: str) -> set[str | None]:
        return {_labels(run).get(key) for run in runs}

    def strays(key: str) -> int:
        return sum(len(values(runs, key) ^ values(folders[-1], key)) for runs in folders)

    def count(keys: Sequence[str], among: Sequence[Sequence[Run]]) -> list[int]:
        return [len({_identity(run, keys) for run in runs}) for runs in among]

    every = sorted({key for runs in folders for run in runs for key in _labels(run)})
    keys = [
        key
        for key in every
        if not _REPEAT.fullmatch(key)
        and any(len(values([r for r in runs if r.has_begun], key)) > 1 for runs in folders)
        and any(values(runs, key) & values(folders[-1], key) for runs in folders[:-1])
    ]
    # One configuration may get a new image while another keeps its own. Such a label is dropped
    # if the others tell the runs apart without it.
    for key in sorted(keys, key=lambda key: (not _OF_A_BUILD.fullmatch(key), -strays(key))):
        fewer = [other for other in keys if other != key]
        among = folders[-1:] if _OF_A_BUILD.fullmatch(key) else folders
        if strays(key) and count(fewer, among) == count(keys, among):
            keys = fewer
    return keys
