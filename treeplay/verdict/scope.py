"""This module finds what the configurations that regressed have in common, and the others lack.

That is a lead to follow, not a proof: a grid's rows differ in many ways at once. So it only orders
what the report shows, and never changes a verdict.
"""

import re
from collections.abc import Mapping, Sequence

from treeplay.metrics.differences import (
    differences,
    is_derived,
    name_of,
    names_in,
    typed_names,
)
from treeplay.option import options_of
from treeplay.settings import ROW_LABEL, Settings
from treeplay.store.comparison import ComparedPoint, Difference, Scope, Trait
from treeplay.store.diagnostics import WarningKind
from treeplay.store.result import Result

# What follows these words in a flag's name is the feature that the flag belongs to.
_FLAG_PREFIX = re.compile(r"((enable|disable|use|no|max|min|num|sglang|vllm)_)*")
# SGLang's --enable-hierarchical-cache turns on the feature whose other flags begin with "hicache".
_FEATURE_ALIASES = {"hierarchical": "hicache"}
_WORKLOAD_OPTIONS = [
    name
    for name, option in options_of(Settings).items()
    if option.is_workload and name not in ("conc", "rate")
]


def find_scope(points: Sequence[ComparedPoint], results: Mapping[str, Result]) -> Scope | None:
    """Return the scope of a regression, or None unless only some configurations regressed.

    `results` maps the folder of each run that reached its server to its result. The changes and the
    warnings of the regressed points are reordered, with those that bear on the scope first.
    """
    inside = _alike_regressions(points, results)
    regressed = list(dict.fromkeys(point.config for point in inside))
    by_config: dict[str, list[ComparedPoint]] = {}
    for point in points:
        by_config.setdefault(point.config, []).append(point)
    spared = [name for name, group in by_config.items() if _is_spared(group, inside)]
    outside = [point for name in spared for point in by_config[name]]
    # A server that did not start reported no flags, so the baselines then stand for every row.
    has_started = all(any(run in results for run in point.new) for point in inside)

    def results_of(group: list[ComparedPoint]) -> list[Result]:
        runs = (run for point in group for run in (point.new if has_started else point.base))
        return [results[run] for run in runs if run in results]

    if not (inside and outside):
        return None
    shared = _shared_traits(results_of(inside), results_of(outside))
    if len(regressed) == 1:  # Its own name says nothing new about it.
        terms = regressed[0].split(", ")
        shared = [trait for trait in shared if f"{trait.key}={trait.value}" not in terms]
    warnings_outside = {kind.text for point in outside for kind in _flag_warnings(point)}
    for point in inside:
        _flag_warnings(point).sort(key=lambda kind: kind.text in warnings_outside)
    warned = names_in(" ".join(kind.text for point in inside for kind in _flag_warnings(point)))
    typed = {name for result in results_of(inside) for name in typed_names(result)}
    shared.sort(key=lambda trait: _trait_order(trait, warned, typed))

    features = {_feature_of(trait.key) for trait in shared if _is_chosen(trait, typed)}
    changes_outside = [change for point in outside for change in point.changes]
    for point in inside:
        _put_related_changes_first(point, changes_outside, features)
    return Scope(regressed, spared, shared)


def _alike_regressions(
    points: Sequence[ComparedPoint], results: Mapping[str, Result]
) -> list[ComparedPoint]:
    """Return the points that got worse, or else those that worked before and now fail.

    A crash and a slowdown seldom have one cause, so they are not searched for shared settings.
    """
    regressed = [point for point in points if point.verdict == "regressed" and not point.waived]
    valid = {run for run, result in results.items() if result.valid}
    failed = [point for point in regressed if point.new and valid.intersection(point.base)]
    return [point for point in regressed if point.metrics] or failed


def _is_spared(points: Sequence[ComparedPoint], regressed: Sequence[ComparedPoint]) -> bool:
    """Return whether a configuration looks no worse, and a loss like the others' is ruled out."""
    if any(point.verdict == "regressed" or point.needs_rerun for point in points):
        return False
    own = [row for point in points for row in point.metrics]
    losses = [row for point in regressed for row in point.metrics if row.verdict == "regressed"]
    if not losses:  # The others failed outright.
        return bool(own)
    return any(
        row.name == loss.name and row.ruled_out < abs(loss.change or 0)
        for row in own
        for loss in losses
        if row.ruled_out is not None
    )


def _flag_warnings(point: ComparedPoint) -> list[WarningKind]:
    return point.evidence.flag_warnings if point.evidence else []


def _shared_traits(inside: Sequence[Result], outside: Sequence[Result]) -> list[Trait]:
    """Return the settings that have one value in all runs inside, and another in each outside."""
    first, *rest = inside
    varying = {key for other in rest for key in _differing_values(other, first)}
    against_each = [_differing_values(other, first) for other in outside]
    return [
        Trait(kind, key, value)
        for (kind, key), value in against_each[0].items()
        if all((kind, key) in values for values in against_each)
        and (kind, key) not in (*varying, ("label", ROW_LABEL))
    ]


def _differing_values(other: Result, result: Result) -> dict[tuple[str, str], object]:
    """Return the result's value of each setting in which the other run differs, by kind and key."""
    changes = [c for c in differences(other, result) if c.kind not in ("client", "script")]
    values: dict[tuple[str, str], object] = {(c.kind, c.key): c.new for c in changes}
    for name in _WORKLOAD_OPTIONS:
        if getattr(other.settings, name) != getattr(result.settings, name):
            values["workload", name] = getattr(result.settings, name)
    return values


def _is_chosen(trait: Trait, typed: set[str]) -> bool:
    """Return whether the user chose this setting, as far as is known, rather than the server."""
    return trait.kind != "flag" or name_of(trait.key) in typed or trait.value is True


def _trait_order(trait: Trait, warned: set[str], typed: set[str]) -> tuple[bool, ...]:
    """Return a sort key that is smallest for a feature that the user turned on."""
    return (
        name_of(trait.key) not in warned,
        trait.value is None,
        not _is_chosen(trait, typed),
        trait.value is not True,
        is_derived(trait.key, trait.value),
    )


def _feature_of(key: str) -> str:
    """Return the first word that names a feature, such as "hicache" for `hicache_ratio`."""
    word = _FLAG_PREFIX.sub("", name_of(key), count=1).partition("_")[0]
    return _FEATURE_ALIASES.get(word, word)


def _put_related_changes_first(
    point: ComparedPoint, changes_outside: Sequence[Difference], features: set[str]
) -> None:
    """Lead with what a warning names, then what changed only here or is of a shared feature."""
    warned = names_in(" ".join(kind.text for kind in _flag_warnings(point)))
    keys_outside = {(change.kind, change.key) for change in changes_outside}

    def reasons(change: Difference) -> tuple[bool, bool, bool]:
        is_setting = change.kind in ("flag", "env") and not is_derived(change.key, change.new)
        return (
            is_setting and name_of(change.key) in warned,
            is_setting and (change.kind, change.key) not in keys_outside,
            is_setting and _feature_of(change.key) in features,
        )

    for change in point.changes:
        change.notable |= any(reasons(change))
    point.changes.sort(key=reasons, reverse=True)
