"""This module names the configurations of runs that are shown together.

Labels name them where they can. Otherwise a few server flags do. A server derives many flags from
each one that the user sets, so a derived flag is used only if nothing else tells two runs apart.
"""

import zlib
from collections import Counter

from treeplay.metrics.differences import differences, is_derived, typed_names
from treeplay.settings import ROW_LABEL
from treeplay.store.result import Result

_MAX_FLAGS_IN_NAME = 3
_MAX_VALUE_CHARS = 40


def configurations(results: list[Result]) -> list[str]:
    """Name each run by the labels that set it apart, and by server flags where labels do not."""
    keys = sorted({key for result in results for key in result.labels})
    keys = [key for key in keys if len({result.labels.get(key) for result in results}) > 1]
    keys = without_labels_of_rows(keys, results)
    labels = [[f"{k}={result.labels[k]}" for k in keys if k in result.labels] for result in results]
    needed, other_typed = _naming_flags(results, labels)
    names = []
    for terms, result in zip(labels, results, strict=True):
        unusual = _unusual_values(needed, result, results)
        room = max(_MAX_FLAGS_IN_NAME - len(unusual), 0)
        terms += [*unusual, *_unusual_values(other_typed, result, results)[:room]]
        names.append(", ".join(terms) or ("usual flags" if needed else ""))
    return names


def without_labels_of_rows(keys: list[str], *folders: list[Result]) -> list[str]:
    """Put the row of a grid first, and leave out the labels that its name already stands for."""
    if ROW_LABEL not in keys:
        return keys

    def counts(*names: str) -> list[int]:
        return [len({tuple(map(r.labels.get, names)) for r in results}) for results in folders]

    return [ROW_LABEL, *(key for key in keys if counts(ROW_LABEL, key) != counts(ROW_LABEL))]


def _naming_flags(results: list[Result], labels: list[list[str]]) -> tuple[list[str], list[str]]:
    """Return the flags that are needed to tell runs apart, and the others that the user varied."""
    first_by_point: dict[object, Result] = {}
    changed_by_run: list[dict[str, str]] = []  # against the first run with its labels and load
    derived = set()
    for terms, result in zip(labels, results, strict=True):
        point = tuple(terms), result.settings.conc, result.settings.rate
        first = first_by_point.setdefault(point, result) if result.server.flags else result
        changes = [c for c in differences(first, result) if c.kind == "flag" and c.how == "changed"]
        changed_by_run.append({change.key: str(change.new) for change in changes})
        derived |= {change.key for change in changes if is_derived(change.key, change.new)}

    def group_count(flags: list[str]) -> int:
        return len({tuple(map(changed.get, flags)) for changed in changed_by_run})

    typed = {name for result in results for name in typed_names(result)}
    varied = {flag for changed in changed_by_run for flag in changed}
    needed: list[str] = []
    for flag in sorted(varied, key=lambda flag: (flag not in typed, flag in derived, flag)):
        if group_count([*needed, flag]) > group_count(needed):
            needed.append(flag)
    return needed, sorted((varied & typed).difference(needed))


def _unusual_values(flags: list[str], result: Result, results: list[Result]) -> list[str]:
    """Return the run's "flag=value" terms, leaving out a value that is the most common one."""
    terms = []
    for flag in flags:
        counts = Counter(str(other.server.flags.get(flag)) for other in results)
        (commonest, count), (_, second_count) = counts.most_common(2)
        value = str(result.server.flags.get(flag))
        if flag in result.server.flags and (value != commonest or count == second_count):
            terms.append(f"{flag}={_shortened(value)}")
    return terms


def _shortened(value: str) -> str:
    """Keep the end of a long value, with a checksum so that two such values stay different."""
    if len(value) <= _MAX_VALUE_CHARS:
        return value
    checksum = zlib.crc32(value.encode(errors="replace"))
    return f"...{value[-_MAX_VALUE_CHARS // 2 :]} ({checksum:08x})"
