"""Turn run folders into results and pages, both after a run and for `treeplay report`.

The pages and the export are imported where they are written, so that they do not delay the load.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from treeplay.errors import InputError
from treeplay.experiments import strategies
from treeplay.experiments.strategies import SweepStrategy
from treeplay.experiments.strategies.next_run import launch_number
from treeplay.experiments.strategies.rows import Rows
from treeplay.metrics.run import Run, load_run, load_runs, run_folders
from treeplay.metrics.summary import summarize
from treeplay.metrics.sweep import Sweep
from treeplay.metrics.table import Table
from treeplay.replay.view import ProgressView
from treeplay.reports.spreadsheet import sweep_csv
from treeplay.reports.sweep import sweep_markdown
from treeplay.settings import VerdictOptions
from treeplay.store.codes import Code, Notice
from treeplay.store.encoding import to_json
from treeplay.store.experiment import EXPERIMENT_FILES, Experiment, experiment_file
from treeplay.store.folder import (
    COMPARISON_FILES,
    MANIFEST,
    REPORT,
    REQUESTS,
    RESULT,
    SWEEP,
    SWEEP_CSV,
    SWEEP_FILES,
    SWEEP_MARKDOWN,
    RunFolder,
    is_half_created,
    replace_file,
)
from treeplay.store.result import Result


def write_outputs(folder: RunFolder, view: ProgressView) -> Run:
    """Write a run's result and page. A result that cannot be saved is returned as invalid."""
    table = Table(folder)
    result = summarize(folder, table)
    try:
        replace_file(folder.path / RESULT, to_json(result))
    except OSError as error:
        problem = Notice(
            Code.CANNOT_WRITE,
            f"cannot write {folder.path / RESULT}: {error.strerror}; "
            f"make room, then run: treeplay report {folder.path}",
        )
        result.set_validity([problem, *result.problems], result.other_warnings)
        return Run(folder.path, result)
    _write_page(folder, table, result, view)
    _export_once(folder, result, view)
    return Run(folder.path, result)


def complete_outputs(path: Path, view: ProgressView) -> Run:
    """Write the files that a kill or a full disk left unwritten, but keep an existing result."""
    if not (path / RESULT).exists():
        return write_outputs(RunFolder(path), view)
    run = load_run(path)
    if folder := _open_records(run, view):
        with contextlib.suppress(InputError):  # With damaged records, only the page is lost.
            if not (path / REPORT).exists():
                _write_page(folder, Table(folder), run.result, view)
        _export_once(folder, run.result, view)
    return run


def _open_records(run: Run, view: ProgressView) -> RunFolder | None:
    """Open the run's folder, or return None if its records are missing or damaged."""
    try:
        return RunFolder(run.path) if (run.path / REQUESTS).exists() else None
    except InputError as error:
        view.note(f"treeplay: {error}. Its {RESULT} is used unchanged")
        return None


def _export_once(folder: RunFolder, result: Result, view: ProgressView) -> None:
    """Write the InferenceX files only once: a later `report` lacks the run's environment."""
    if result.settings.preset != "agentx":
        return
    from treeplay.reports.inferencex.files import EXPORT_FOLDER, export_run

    if not (folder.path / EXPORT_FOLDER).exists():
        try:
            export_run(folder, result, view.note)
        except InputError as error:
            view.note(f"treeplay: {error}; then run: treeplay export {folder.path}")


def write_sweep(
    top: Path, runs: list[Run], strategy: SweepStrategy | None, view: ProgressView
) -> None:
    """Write the files of a sweep that is still running."""
    with _noting_write_errors(top, view):
        _write_sweep_files(strategies.assemble(top, runs, strategy))


def finish_sweep(
    top: Path,
    runs: list[Run],
    strategy: SweepStrategy | None,
    view: ProgressView,
    markdown: Path | None = None,
) -> Sweep:
    """Write all the sweep's files, and return the sweep even if they cannot be written.

    A grid's comparison and the images are made only here, since they would delay the next point.
    """
    from treeplay.experiments.verdicts import write_file, write_report
    from treeplay.reports.frontier import Frontier
    from treeplay.reports.verdict.render import as_markdown

    view.step("writing the report")
    sweep = _final_sweep(top, runs, strategy)
    with _noting_write_errors(top, view):
        _write_sweep_files(sweep)
        if sweep.comparison:
            write_report(sweep.comparison, VerdictOptions(out=top, strict=sweep.is_strict))
        else:
            from treeplay.reports.image import frontier_images

            if sweep.cannot_be_compared:  # An earlier comparison would pass for today's answer.
                for name in COMPARISON_FILES:
                    (top / name).unlink(missing_ok=True)
            for name, image in frontier_images(Frontier.of_sweep(sweep), Path(SWEEP).stem):
                replace_file(top / name, image)
        if markdown:
            content = as_markdown(sweep.comparison) if sweep.comparison else sweep_markdown(sweep)
            write_file(markdown, content, append=True)
    return sweep


def _final_sweep(top: Path, runs: list[Run], strategy: SweepStrategy | None) -> Sweep:
    sweep = strategies.assemble(top, runs, strategy)
    if isinstance(strategy, Rows) and strategy.sides:
        from treeplay.experiments.verdicts import compare_sides

        try:
            sweep.comparison = compare_sides(sweep, strategy.sides)
            sweep.is_strict = strategy.sides.verdict_options["strict"]
        except InputError as error:
            sweep.warn(Notice(Code.RUNS_DIFFER, str(error)))
            sweep.valid, sweep.cannot_be_compared = False, True
    return sweep


def _write_sweep_files(sweep: Sweep) -> None:
    top = sweep.path
    top.mkdir(parents=True, exist_ok=True)
    replace_file(top / SWEEP, to_json(sweep.as_json()))
    replace_file(top / SWEEP_CSV, sweep_csv(sweep))
    if sweep.runs:
        from treeplay.reports.html.sweep import sweep_page

        replace_file(top / SWEEP_MARKDOWN, sweep_markdown(sweep))
        replace_file(top / REPORT, sweep_page(sweep))


@contextlib.contextmanager
def _noting_write_errors(top: Path, view: ProgressView) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        view.note(f"treeplay: cannot write to {top}: {error.strerror}")
    except InputError as error:
        view.note(f"treeplay: {error}")


def write_experiment(top: Path, answer: Experiment, view: ProgressView) -> Experiment:
    """Write the experiment's files, and return its answer even if they cannot be written."""
    try:
        top.mkdir(parents=True, exist_ok=True)
        replace_file(top / f"{answer.kind}.json", to_json(answer))
        if answer.starts:
            from treeplay.reports.html.experiment import experiment_page

            replace_file(top / REPORT, experiment_page(answer))
    except Exception as error:  # A failure to render the page must not lose the answer.
        view.note(f"treeplay: cannot write to {top}: {getattr(error, 'strerror', error)}")
    return answer


def open_experiment(top: Path) -> Experiment:
    top = top.parent if top.is_file() else top
    if not (strategy := strategies.saved_experiment(top)):
        raise InputError(f"{top} holds no experiment; give the folder of ab, bisect or tune")
    launch_folders = sorted(filter(launch_number, run_folders(top)), key=launch_number)
    return strategy.answer(top, list(map(load_run, launch_folders)))


def open_sweep(top: Path) -> Sweep:
    top = top.parent if top.is_file() else top
    return _final_sweep(top, load_runs(top), strategies.saved_sweep(top))


def rebuild(path: Path, view: ProgressView) -> Run | Sweep | Experiment:
    """Rebuild a run's result from its records, or the top-level files of a folder of runs."""
    is_top_level_file = path.is_file() and path.name in (RESULT, MANIFEST, SWEEP, *EXPERIMENT_FILES)
    path = path.parent if is_top_level_file else path
    if (path / MANIFEST).exists() and not is_half_created(path):
        return write_outputs(RunFolder(path), view)
    for run_path in run_folders(path):
        if not (run_path / RESULT).exists():
            write_outputs(RunFolder(run_path), view)
    if experiment_file(path):
        for run_path in run_folders(path):
            complete_outputs(run_path, view)
        return write_experiment(path, open_experiment(path), view)
    runs = load_runs(path)
    is_new_sweep = not (path / SWEEP).exists()
    if runs[0].path == path:  # The path is a result without its records.
        return runs[0]
    if is_new_sweep and any((path / name).exists() for name in (REPORT, *SWEEP_FILES)):
        view.note(f"treeplay: nothing is written, as {path} holds another result or report")
        return Sweep(path, runs, has_own_files=False)
    sweep = finish_sweep(path, runs, strategies.saved_sweep(path), view)
    # The sweep's page links to each run's page, and each of those must link back.
    for run in runs:
        lacks_link = is_new_sweep and _enclosing_folder(run.path) == path.absolute()
        folder = _open_records(run, view)
        if folder and (lacks_link or not (run.path / REPORT).exists()):
            with contextlib.suppress(InputError):  # With damaged records, only the page is lost.
                _write_page(folder, Table(folder), run.result, view)
    return sweep


def _enclosing_folder(run: Path) -> Path | None:
    """Return the folder of the experiment or sweep that the run belongs to, if there is one."""
    parent = run.absolute().parent
    if experiment_file(parent):
        return parent
    return next((top for top in run.absolute().parents if (top / SWEEP).exists()), None)


def _write_page(folder: RunFolder, table: Table, result: Result, view: ProgressView) -> None:
    top = _enclosing_folder(folder.path)
    link = os.path.relpath(top / REPORT, folder.path) if top else None
    try:
        from treeplay.reports.html.run import run_page

        replace_file(folder.path / REPORT, run_page(folder, table, result, link))
    except Exception as error:  # A failure to render the page must not lose the result.
        view.note(f"treeplay: cannot write {folder.path / REPORT}: {error!r}")
