"""Carry out `compare`, `history`, `kernels` and a grid's comparison, and write their files."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from treeplay.errors import InputError
from treeplay.experiments.strategies.rows import Pair, Sides
from treeplay.metrics.sweep import Sweep
from treeplay.replay.view import ProgressView
from treeplay.reports.frontier import Frontier
from treeplay.reports.html.comparison import verdict_page
from treeplay.reports.verdict import describe_report
from treeplay.reports.verdict.kernels import kernels_line
from treeplay.reports.verdict.render import as_junit, as_markdown
from treeplay.settings import AcceptOptions, VerdictOptions
from treeplay.store.codes import Code
from treeplay.store.comparison import ComparedPoint, Comparison, History, Remark, Topic
from treeplay.store.encoding import to_json
from treeplay.store.kernels import KernelComparison
from treeplay.verdict import compare as comparison
from treeplay.verdict import history as trends
from treeplay.verdict.decide import worst_verdict
from treeplay.verdict.history.nights import save_acceptances
from treeplay.verdict.kernels import compare_kernels
from treeplay.verdict.match import MatchedRuns


def compare(
    base: Sequence[str], new: str, options: VerdictOptions, view: ProgressView
) -> Comparison:
    *base_paths, new_path = map(os.path.expanduser, [*base, new])
    report = comparison.compare(base_paths, new_path, options)
    _describe_comparison(report)
    view.show(report)
    write_report(report, options, view.note)
    return report


def compare_sides(sweep: Sweep, sides: Sides) -> Comparison:
    """Compare the two sides of a grid.

    `compare` counts a missing, interrupted or failed run as a regression. A grid knows when it has
    only not got to a point yet, or when its recipe fails on both sides, and asks for another run.
    """
    ended = {sweep.name_of(run): run for run in sweep.runs if not run.stopped_by}
    base_folder, new_folder = sides.folders
    finished, pending = [], []
    for pair in sides.pairs:
        runs = ended.get(f"{base_folder}/{pair.folder}"), ended.get(f"{new_folder}/{pair.folder}")
        if runs[0] and runs[1]:
            finished.append((runs[0], runs[1]))
        else:
            pending.append(_pending_point(pair))
    options = VerdictOptions(match=sides.match, **sides.verdict_options)
    base, new = ([runs[side] for runs in finished] for side in (0, 1))
    paths = [str(sweep.path / base_folder)], str(sweep.path / new_folder)
    report = comparison.compare_runs(base, new, *paths, options)
    reasons = {
        str(after.path): after.reason
        for before, after in finished
        if before.reason and after.reason and not before.why_uninformative
    }
    for point in report.points:
        if point.verdict == "regressed" and (reason := reasons.get(point.new[0])):
            point.verdict, point.needs_rerun = "too_noisy", True
            point.problem_remark = Remark(Topic.BOTH_FAILED, {"reason": reason}, Code.BOTH_FAILED)
    report.side_names = sides.names
    report.simulated = any(run.result.simulated for run in sweep.runs)
    order = [_pending_point(pair).name for pair in sides.pairs]
    report.points = sorted(
        [*report.points, *pending],
        key=lambda point: order.index(point.name) if point.name in order else len(order),
    )
    configs = [point.config for point in report.points]
    report.sizing.sort(key=lambda each: configs.index(each.config) if each.config in configs else 0)
    report.verdict = worst_verdict(point.verdict for point in report.points if not point.waived)
    _describe_comparison(report)
    return report


def _pending_point(pair: Pair) -> ComparedPoint:
    matched = MatchedRuns(pair.conc, pair.rate, pair.labels, [])
    return ComparedPoint(
        name=matched.name,
        config=matched.config,
        conc=pair.conc,
        rate=pair.rate,
        verdict="too_noisy",
        needs_rerun=True,
        problem_remark=Remark(Topic.NOT_RUN_YET, code=Code.POINTS_NOT_RUN),
    )


def _describe_comparison(report: Comparison) -> None:
    """Fill in the report's sentences, or raise an error if no point has a verdict."""
    describe_report(report)
    if not any(point.verdict for point in report.points):
        # A point that both sides have explains more than one that a side lacks.
        shared = (point for point in report.points if point.base and point.new)
        example = next(shared, report.points[0])
        raise _nothing_comparable(example.name, example.problem)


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
    write_report(report, options, view.note)
    return report


def kernels(base: str, new: str) -> KernelComparison:
    report = compare_kernels(Path(base).expanduser(), Path(new).expanduser())
    report.summary = kernels_line(report.phases)
    return report


def _nothing_comparable(point_name: str, problem: str | None) -> InputError:
    return InputError(f"nothing can be compared at {point_name}: {problem}")


def write_report(
    report: Comparison | History,
    options: VerdictOptions,
    note: Callable[[str], None] = lambda text: None,
) -> None:
    """Write the files that the options ask for, and pass a line about each to `note`."""
    name = "history" if isinstance(report, History) else "comparison"
    # Each function takes the path to write to, from which a page's links start.
    formats: list[tuple[str, Path | None, Callable[[Path], bytes]]] = [
        ("json", None, lambda _: to_json(report)),
        ("md", options.markdown, lambda _: as_markdown(report)),
        ("xml", options.junit, lambda _: as_junit(report, options.strict)),
        ("html", options.html, lambda path: verdict_page(report, path.expanduser().parent)),
    ]
    for suffix, path, render in formats:
        if path:
            note(write_file(path, render(path), append=suffix == "md"))
        if options.out:
            path = options.out / f"{name}.{suffix}"
            note(write_file(path, render(path)))
    if options.out and isinstance(report, Comparison) and len(report.points) > 1:
        from treeplay.reports.image import frontier_images  # It loads matplotlib.

        for file_name, image in frontier_images(Frontier.of_comparison(report), name):
            note(write_file(options.out / file_name, image))


def write_file(path: Path, content: bytes, append: bool = False) -> str:
    """Write a file that the user asked for, and return a line that says so."""
    path = path.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_replaced = not append and path.is_file() and path.stat().st_size > 0
        with path.open("ab" if append else "wb") as file:
            file.write(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return f"{'replaced' if is_replaced else 'wrote'} {path}"
