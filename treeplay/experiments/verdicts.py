"""`compare` and `history`: reach the verdict, and write the files that were asked for."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from treeplay.errors import InputError
from treeplay.replay.view import View
from treeplay.reports.html.comparison import verdict_page
from treeplay.reports.verdict import put_into_words
from treeplay.reports.verdict.formats import as_junit, as_markdown
from treeplay.settings import AcceptOptions, VerdictOptions
from treeplay.store.comparison import Comparison, History
from treeplay.store.folder import to_json
from treeplay.verdict import compare as comparison
from treeplay.verdict import history as trends
from treeplay.verdict.nights import save_acceptances


def compare(base: Sequence[str], new: str, options: VerdictOptions, view: View) -> Comparison:
    *base, new = map(os.path.expanduser, [*base, new])
    found = comparison.compare(base, new, options)
    put_into_words(found)
    if not any(point.verdict for point in found.points):
        point = next((each for each in found.points if each.base and each.new), found.points[0])
        raise InputError(f"nothing can be compared: {point.name} is {point.problem}")
    view.show(found)
    _write_all(found, options, view)
    return found


def history(folder: str, options: VerdictOptions, accepting: AcceptOptions, view: View) -> History:
    night, reason = accepting.accept, (accepting.reason or "").strip()
    if bool(night) != bool(reason):
        raise InputError('give --accept NIGHT and --reason "why the change is intended" together')
    path = Path(folder).expanduser()
    found = trends.history(path, options, (night, reason) if night else None)
    put_into_words(found)
    if not any(point.verdict for point in found.points):
        raise InputError(
            f"nothing can be compared: {found.points[0].name} is {found.points[0].problem}"
        )
    if night:
        view.note(f"wrote {save_acceptances(path, found.accepted)}")
    view.show(found)
    _write_all(found, options, view)
    return found


def _write_all(found: Comparison | History, options: VerdictOptions, view: View) -> None:
    name = "history" if isinstance(found, History) else "comparison"
    formats: list[tuple[str, Path | None, Callable[[], bytes]]] = [
        ("json", None, lambda: to_json(found)),
        ("md", options.markdown, lambda: as_markdown(found)),
        ("xml", options.junit, lambda: as_junit(found, options.strict)),
        ("html", options.html, lambda: verdict_page(found)),
    ]
    for suffix, path, render in formats:
        if path:
            _write(path, render(), view, append=suffix == "md")
        if options.out:
            _write(options.out / f"{name}.{suffix}", render(), view)


def _write(path: Path, content: bytes, view: View, append: bool = False) -> None:
    path = path.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_replaced = not append and path.is_file() and path.stat().st_size > 0
        with path.open("ab" if append else "wb") as file:
            file.write(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    view.note(f"{'replaced' if is_replaced else 'wrote'} {path}")
