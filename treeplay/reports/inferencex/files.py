"""Write the export of a run, or of each run in a folder."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from treeplay.errors import InputError
from treeplay.metrics.run import run_folders
from treeplay.metrics.summary import summarize
from treeplay.metrics.table import Table
from treeplay.reports.inferencex.export import (
    AGGREGATE,
    ARTIFACTS,
    FILE_SUFFIXES,
    Export,
    ExportOptions,
    Files,
)
from treeplay.reports.inferencex.metadata import VARIABLES, deployment
from treeplay.reports.inferencex.series.scraped import ScrapedMetrics, open_scraped
from treeplay.servers.redaction.secrets import Secrets
from treeplay.store.folder import MANIFEST, RunFolder, replace_file
from treeplay.store.result import Result

EXPORT_FOLDER = "inferencex"  # the export's place inside a run folder

Note = Callable[[str], None]


def export_all(top: Path, note: Note, out: Path | None, allow_invalid: bool) -> bool:
    """Export every run under `top`, and return whether all of them are valid."""
    all_valid = True
    paths = [path for path in run_folders(top) if (path / MANIFEST).exists()]
    for path in paths or [top]:  # With no run at all, opening `top` gives the error.
        folder = RunFolder(path)
        result = summarize(folder, Table(folder))
        target = out / path.relative_to(top) if out else None
        if not export_run(folder, result, note, target, allow_invalid):
            all_valid = False
    return all_valid


def export_run(
    folder: RunFolder,
    result: Result,
    note: Note,
    out: Path | None = None,
    allow_invalid: bool = False,
) -> bool:
    """Export one run, and return whether it is valid.

    An export inside the run's own folder is replaced. Files under `out` are never overwritten.
    """
    export = Export(folder, result, ExportOptions())
    if export.problems and not allow_invalid:
        note(
            f"treeplay: {folder.path} is not exported for InferenceX: {export.problems[0]} "
            "(treeplay export --allow-invalid writes it, marked as invalid)"
        )
        return False
    deployment(result, _variables())  # This refuses a bad variable before any file is written.
    target = out or folder.path / EXPORT_FOLDER
    paths = [*(target / ARTIFACTS / name for name in FILE_SUFFIXES), target / AGGREGATE]
    if out and (existing := list(filter(os.path.exists, paths))):
        raise InputError(f"{existing[0]} exists; choose another --out")
    scraped = write_artifacts(export, target / ARTIFACTS, note)
    write_aggregate(export, scraped, target)
    note(f"files for InferenceX: {target}")
    note_reasons(export, note)
    return not export.problems


def write_artifacts(export: Export, target: Path, note: Note) -> ScrapedMetrics:
    """Write the harness's files. The small ones go first, in case the job is about to be killed."""
    options = export.options

    def write(files: Files) -> None:
        for name, parts in files.items():
            replace_file(target / options.file_name(name), parts)

    with _writing_to(target):
        write(export.request_files())
        if not options.has_server_metrics:
            return ScrapedMetrics()
        with open_scraped(export.folder, export.result, options.slice_s, target) as scraped:
            write(export.server_files(scraped, _variables()))
    for warning in scraped.warnings:
        note(f"treeplay: {warning}")
    return scraped


def write_aggregate(export: Export, scraped: ScrapedMetrics, target: Path) -> None:
    with _writing_to(target):
        replace_file(target / AGGREGATE, [export.aggregate(scraped, _variables())])


def note_reasons(export: Export, note: Note) -> None:
    if reasons := export.problems + export.departures:
        note(f"  not an AgentX submission: {'; '.join(reasons)}")


def _variables() -> dict[str, str]:
    """Return InferenceX's environment variables, with any credentials redacted."""
    variables: dict[str, str] = Secrets().redact({n: os.environ.get(n, "") for n in VARIABLES})
    return variables


@contextlib.contextmanager
def _writing_to(target: Path) -> Iterator[None]:
    """Create the folder, and turn a failure to write there into an InputError."""
    try:
        target.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"cannot write to {target}: {error.strerror}") from None
