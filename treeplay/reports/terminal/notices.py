"""Word warnings and invalid reasons so that each is printed once.

Repeats are found by their code or by equal text, never by parsing. Only the terminal's output is
shortened: each run's result.json keeps all of its own warnings.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from treeplay.store.codes import Code, Notice

_MAX_NAMES = 6


def notice_text(notice: Notice, already_printed: Collection[Notice]) -> str:
    """Return the notice's text, or a short reference to it if it is on the screen already."""
    if notice in already_printed:
        return f"{notice.code.replace('_', ' ')} (see the warning above)"
    return notice.text


def shared_warnings(warnings_by_run: Mapping[str, list[Notice]], plural: str) -> Iterator[str]:
    """Yield the warnings of several runs, once for each code, with the runs that have them.

    The runs' figures usually differ, so the text is that of the first run, which is then named.
    `plural` is what the runs are called, such as "points".
    """
    texts_by_kind: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for name, warnings in warnings_by_run.items():
        for warning in warnings:
            # Unclassified warnings of old runs share a code without being about the same thing.
            kind = warning.text if warning.code == Code.UNCLASSIFIED else warning.code
            texts_by_kind[kind].setdefault(name, []).append(warning.text)

    for texts_by_run in texts_by_kind.values():
        names = list(texts_by_run)
        if len(names) == len(warnings_by_run) > 1:
            where = f"all {len(names)} {plural}"
        else:
            where = _names_text(names)
        first_texts = texts_by_run[names[0]]
        if any(texts != first_texts for texts in texts_by_run.values()):
            where += f" (with the details of {names[0]})"
        for text in first_texts:
            yield f"warning for {where}: {text}"


def shared_reasons(reasons: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Given each run's name and reason, yield the names that share each reason, and the reason."""
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    for name, reason in reasons:
        names_by_reason[reason].append(name)
    for reason, names in names_by_reason.items():
        yield _names_text(names), reason


def _names_text(names: list[str]) -> str:
    if len(names) <= _MAX_NAMES:
        return ", ".join(names)
    return f"{', '.join(names[:_MAX_NAMES])} and {len(names) - _MAX_NAMES} more"
