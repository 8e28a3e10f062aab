"""`compare` and `history`: reach the verdict, and write the files that were asked for."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from treeplay.errors import InputError
from treeplay.metrics.verdict import comparison
from treeplay.metrics.verdict import history as trends
from treeplay.replay.view import View
from treeplay.reports.html.comparison import verdict_page
from treeplay.reports.verdict import as_junit, as_markdown
from treeplay.settings import VerdictOptions
from treeplay.store.comparison import Comparison, History
from treeplay.store.folder import to_json


def compare(base: Sequence[str], new: str, options: VerdictOptions, view: View) -> Comparison:
    *base, new = map(os.path.expanduser, [*base, new])
    found = comparison.compare(base, new, options)
    view.show(found)
    _write_all(found, options, view)
    return found


def history(folder: str, options: VerdictOptions, view: View) -> History:
    found = trends.history(Path(folder).expanduser(), options)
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
