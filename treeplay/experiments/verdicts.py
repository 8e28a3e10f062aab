"""Carry out `compare`, `history` and `kernels`: reach the answer, and write the requested files."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from treeplay.errors import InputError
from treeplay.replay.view import ProgressView
from treeplay.reports.html.comparison import verdict_page
from treeplay.reports.verdict import describe_report
from treeplay.reports.verdict.kernels import kernels_line
from treeplay.reports.verdict.render import as_junit, as_markdown
from treeplay.settings import AcceptOptions, VerdictOptions
from treeplay.store.comparison import Comparison, History
from treeplay.store.encoding import to_json
from treeplay.store.kernels import KernelComparison
from treeplay.verdict import compare as comparison
from treeplay.verdict import history as trends
from treeplay.verdict.history.nights import save_acceptances
from treeplay.verdict.kernels import compare_kernels


def compare(
    base: Sequence[str], new: str, options: VerdictOptions, view: ProgressView
) -> Comparison:
    *base_paths, new_path = map(os.path.expanduser, [*base, new])
    report = comparison.compare(base_paths, new_path, options)
    describe_report(report)
    if not any(point.verdict for point in report.points):
        # A point that both sides have explains more than one that a side lacks.
        shared = (point for point in report.points if point.base and point.new)
        example = next(shared, report.points[0])
        raise _nothing_comparable(example.name, example.problem)
    view.show(report)
    _write_all(report, options, view)
    return report


def history(
    folder: str, options: VerdictOptions, accept: AcceptOptions, view: ProgressView
) -> History:
    night = accept.accept
    reason = (accept.reason or "").strip()
    if bool(night) != bool(reason):
        raise InputError('give --accept NIGHT and --reason "why the change is intended" together')
    path = Path(folder).expanduser()
    report = trends.history(path, options, (night, reason) if night else None)
    describe_report(report)
    if not any(point.verdict for point in report.points):
        raise _nothing_comparable(report.points[0].name, report.points[0].problem)
    if night:
        view.note(f"wrote {save_acceptances(path, report.accepted)}")
    view.show(report)
    _write_all(report, options, view)
    return report


def kernels(base: str, new: str) -> KernelComparison:
    report = compare_kernels(Path(base).expanduser(), Path(new).expanduser())
    report.summary = kernels_line(report.phases)
    return report


def _nothing_comparable(point_name: str, problem: str | None) -> InputError:
    return InputError(f"nothing can be compared at {point_name}: {problem}")


def _write_all(report: Comparison | History, options: VerdictOptions, view: ProgressView) -> None:
    name = "history" if isinstance(report, History) else "comparison"
    formats: list[tuple[str, Path | None, Callable[[], bytes]]] = [
        ("json", None, lambda: to_json(report)),
        ("md", options.markdown, lambda: as_markdown(report)),
        ("xml", options.junit, lambda: as_junit(report, options.strict)),
        ("html", options.html, lambda: verdict_page(report)),
    ]
    for suffix, path, render in formats:
        if path:
            _write(path, render(), view, append=suffix == "md")
        if options.out:
            _write(options.out / f"{name}.{suffix}", render(), view)


def _write(path: Path, content: bytes, view: ProgressView, append: bool = False) -> None:
    path = path.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_replaced = not append and path.is_file() and path.stat().st_size > 0
        with path.open("ab" if append else "wb") as file:
            file.write(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    view.note(f"{'replaced' if is_replaced else 'wrote'} {path}")
