"""This module matches runs into points, and checks that their workloads are comparable.

Runs belong to the same point if they have the same concurrency, rate and configuration. The
configuration is the model, and each label that both varies within a folder and recurs in another
folder, such as `tp=4`. `--match` overrides that choice. Several runs of one point are repeats.
"""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from treeplay.errors import InputError
from treeplay.metrics.naming import without_labels_of_rows
from treeplay.metrics.run import Run
from treeplay.option import flag_of
from treeplay.settings import Settings
from treeplay.store.comparison import Remark, Topic
from treeplay.store.manifest import Workload
from treeplay.verdict.measure.runs import context_remedy

# A label like these names a build or a date. It counts as part of the configuration only if the
# newest runs need it to be told apart.
_BUILD_LABEL = re.compile(r"(.*[_.-])?(image|tag|version|commit|sha|build|date|night)", re.I)
# A label like these numbers repeats, and is never part of the configuration.
_REPEAT_LABEL = re.compile(r"(.*[_.-])?(run|rep|repeat|trial|attempt)([_.-]?id)?", re.I)


@dataclass
class MatchedRuns:
    """These are the runs of one point, in all the folders that are compared."""

    conc: int | None
    rate: float | None
    labels: dict[str, str]
    runs: list[list[Run]]  # one list for each folder

    @property
    def config(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.labels.items() if value)

    @property
    def terms(self) -> list[str]:
        """Return the point's configuration and load as `key=value` terms."""
        load = {"conc": self.conc, "rate": f"{self.rate:g}" if self.rate else None}
        return [f"{key}={value}" for key, value in (self.labels | load).items() if value]

    @property
    def name(self) -> str:
        return ", ".join(self.terms) or "the run"

    def is_waived(self, waivers: Sequence[str]) -> bool:
        """Return whether any waiver matches this point.

        A waiver is a concurrency, or a list of `key=pattern` terms that must all match.
        """
        terms = [*self.terms, *(term.replace("=", "-") for term in self.terms), str(self.conc)]
        for runs in self.runs:
            for run in runs:
                terms += [f"{key}={value}" for key, value in run.result.labels.items()]
        return any(
            all(fnmatch.filter(terms, pattern.strip()) for pattern in waiver.split(","))
            for waiver in waivers
        )


def match_points(
    folders: Sequence[Sequence[Run]], keys: Sequence[str] | None = None
) -> list[MatchedRuns]:
    """Group the folders' runs by point. `keys` names the labels that make up the configuration."""
    if keys is None:
        keys = _configuration_keys(folders)
    points: dict[object, MatchedRuns] = {}
    for folder_index, runs in enumerate(folders):
        for run in runs:
            identity = _identity(run, keys)
            if identity not in points:
                labels = {key: _labels(run)[key] for key in keys if key in _labels(run)}
                conc, rate = run.result.settings.conc, run.result.settings.rate
                points[identity] = MatchedRuns(conc, rate, labels, [[] for _ in folders])
            points[identity].runs[folder_index].append(run)
    return sorted(points.values(), key=lambda m: (str(m.labels), m.rate or 0, m.conc or 0))


def unused_waivers(points: Sequence[MatchedRuns], waivers: Sequence[str]) -> list[Remark]:
    """Return a remark for each waiver that matches no point."""
    return [
        Remark(Topic.UNUSED_WAIVER, {"waiver": waiver})
        for waiver in waivers
        if not any(point.is_waived([waiver]) for point in points)
    ]


def _labels(run: Run) -> dict[str, str]:
    model = run.result.model_name if run.reached_server else None
    return ({"model": model} if model else {}) | run.result.labels


def _identity(run: Run, keys: Sequence[str]) -> tuple[object, ...]:
    return run.result.settings.conc, run.result.settings.rate, *map(_labels(run).get, keys)


def _configuration_keys(folders: Sequence[Sequence[Run]]) -> list[str]:
    """Return the labels that vary within a folder, and whose values recur in the last folder."""

    def values(runs: Sequence[Run], key: str) -> set[str | None]:
        return {_labels(run).get(key) for run in runs}

    def varies_within_a_folder(key: str) -> bool:
        begun_by_folder = ([run for run in runs if run.reached_server] for runs in folders)
        return any(len(values(runs, key)) > 1 for runs in begun_by_folder)

    def recurs_in_last_folder(key: str) -> bool:
        return any(values(runs, key) & values(folders[-1], key) for runs in folders[:-1])

    def unmatched_values(key: str) -> int:
        return sum(len(values(runs, key) ^ values(folders[-1], key)) for runs in folders)

    def point_counts(keys: Sequence[str], some_folders: Sequence[Sequence[Run]]) -> list[int]:
        return [len({_identity(run, keys) for run in runs}) for runs in some_folders]

    def drop_order(key: str) -> tuple[bool, int]:
        return not _BUILD_LABEL.fullmatch(key), -unmatched_values(key)

    all_keys = sorted({key for runs in folders for run in runs for key in _labels(run)})
    keys = [key for key in all_keys if not _REPEAT_LABEL.fullmatch(key)]
    keys = [key for key in keys if varies_within_a_folder(key) and recurs_in_last_folder(key)]
    # One configuration may get a new image while another keeps its old one. A label like that is
    # dropped if the other labels tell the runs apart without it.
    for key in sorted(keys, key=drop_order):
        other_keys = [other for other in keys if other != key]
        checked = folders[-1:] if _BUILD_LABEL.fullmatch(key) else folders
        is_redundant = point_counts(other_keys, checked) == point_counts(keys, checked)
        if is_redundant and unmatched_values(key):
            keys = other_keys
    return without_labels_of_rows(keys, *([run.result for run in runs] for runs in folders))


def check_comparable(runs: Sequence[Run]) -> None:
    """Raise an error unless all runs have the same workload, and all or none are simulated."""
    begun = [run for run in runs if run.reached_server]
    # A calibration without a replay matches almost any workload, so it must not be the reference.
    begun.sort(key=lambda run: run.result.settings.only_calibrates)
    for run in begun[1:]:
        _check_pair(begun[0], run)


def _check_pair(base: Run, new: Run) -> None:
    both = f"{base.path} and {new.path}"
    if base.result.simulated != new.result.simulated:
        raise InputError(f"{both} cannot be compared: one is simulated and the other is real")
    differences = _setting_differences(base, new)
    if not differences:
        differences = _content_differences(base.result.workload, new.result.workload)
    if differences:
        remedy = context_remedy(base.result, new.result) or "run both with the same workload"
        raise InputError(f"{both} are different workloads: {'; '.join(differences)}; {remedy}")


def _setting_differences(base: Run, new: Run) -> list[str]:
    """Describe each setting in which the two workload fingerprints differ."""
    before, after = base.result.workload.parts, new.result.workload.parts
    if base.result.settings.only_calibrates or new.result.settings.only_calibrates:
        shared = (before.keys() & after.keys()) - {"corpus"}
        before = {key: before[key] for key in shared}
        after = {key: after[key] for key in shared}
    # A release of treeplay that lacked a setting ran as if the setting had its default.
    all_defaults = orjson.loads(orjson.dumps(Settings()))
    defaults = {key: all_defaults.get(key) for key in before | after}
    before, after = defaults | before, defaults | after
    # None, 0 and an empty value all mean that a setting is off, so they count as equal.
    keys = [key for key in before if before[key] != after[key] and (before[key] or after[key])]
    if len(keys) > 1 and base.result.workload.format == "generated":
        keys = [key for key in keys if key != "trace"]  # A generated trace follows from the rest.
    differences = []
    for key in keys:
        name = f"the content of {flag_of(key)}" if key in ("trace", "corpus") else flag_of(key)
        first, second = orjson.dumps(before[key]).decode(), orjson.dumps(after[key]).decode()
        differences.append(f"{name} is {first} against {second}")
    return differences


def _content_differences(base: Workload, new: Workload) -> list[str]:
    """Describe how the traces or the `--corpus` text differ beyond what the fingerprint covers.

    Two runs are checked as far as both read the traces. The first release stored no such digests.
    """
    differences = []
    if base.traces and new.traces and (count := base.traces.differ_within(new.traces)):
        where = f"within its first {count:,} traces" if count > 1 else "in its first trace"
        differences.append(f"the content of --trace differs {where}")
    if base.corpus_digest and new.corpus_digest and base.corpus_digest != new.corpus_digest:
        differences.append("the content of --corpus differs")
    return differences
