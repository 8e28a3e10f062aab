"""Which runs are the same point, and whether their workloads may be compared.

A point is one load and one configuration.
"""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from treeplay.errors import InputError
from treeplay.metrics.run import Run
from treeplay.option import flag_of
from treeplay.settings import Settings
from treeplay.store.manifest import Workload
from treeplay.verdict.measure.runs import context_remedy

# Labels that say when a run was made or of which build, unless the newest runs differ in them.
_OF_A_BUILD = re.compile(r"(.*[_.-])?(image|tag|version|commit|sha|build|date|night)", re.I)
_REPEAT = re.compile(r"(.*[_.-])?(run|rep|repeat|trial|attempt)([_.-]?id)?", re.I)


@dataclass
class MatchedRuns:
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
) -> list[MatchedRuns]:
    keys = _configuration_keys(folders) if keys is None else keys
    points: dict[object, MatchedRuns] = {}
    for place, runs in enumerate(folders):
        for run in runs:
            if (identity := _identity(run, keys)) not in points:
                labels = {key: _labels(run)[key] for key in keys if key in _labels(run)}
                conc, rate = run.result.settings.conc, run.result.settings.rate
                points[identity] = MatchedRuns(conc, rate, labels, [[] for _ in folders])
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


def check_alike(runs: Sequence[Run]) -> None:
    begun = [run for run in runs if run.has_begun]
    begun.sort(key=lambda run: run.result.settings.only_calibrates)  # which fits almost any load
    for run in begun[1:]:
        _check_comparable(begun[0], run)


def _check_comparable(base: Run, new: Run) -> None:
    both = f"{base.path} and {new.path}"
    if base.result.simulated != new.result.simulated:
        raise InputError(f"{both} cannot be compared: one is simulated and the other is real")
    parts = base.result.workload.parts, new.result.workload.parts
    if any(run.result.settings.only_calibrates for run in (base, new)):
        shared = parts[0].keys() & parts[1].keys() - {"corpus"}
        parts = {k: parts[0][k] for k in shared}, {k: parts[1][k] for k in shared}
    # A version of treeplay that lacked a setting ran as if it had its default.
    defaults = orjson.loads(orjson.dumps(Settings()))
    before, after = ({key: defaults.get(key) for key in parts[0] | parts[1]} | p for p in parts)
    keys = [key for key in before if before[key] != after[key] and (before[key] or after[key])]
    if len(keys) > 1 and base.result.workload.format == "generated":
        keys = [key for key in keys if key != "trace"]  # it follows the rest
    differences = [
        f"{'the content of ' if key in ('trace', 'corpus') else ''}{flag_of(key)} is "
        f"{orjson.dumps(before[key]).decode()} against {orjson.dumps(after[key]).decode()}"
        for key in keys
    ]
    if differences := differences or _other_content(base.result.workload, new.result.workload):
        raise InputError(
            f"{both} are different workloads: {'; '.join(differences)}; "
            + (context_remedy(base.result, new.result) or "run both with the same")
        )


def _other_content(base: Workload, new: Workload) -> list[str]:
    """Beyond the fingerprint. The first release stored none of this."""
    found = []
    if base.traces and new.traces and (count := base.traces.differ_within(new.traces)):
        where = f"within its first {count:,} traces" if count > 1 else "in its first trace"
        found.append(f"the content of --trace differs {where}")
    if base.corpus_digest and new.corpus_digest and base.corpus_digest != new.corpus_digest:
        found.append("the content of --corpus differs")
    return found
