"""Write the export of a run, or of each run in a folder."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from treeplay.errors import InputError
from treeplay.metrics.run import run_folders
from treeplay.metrics.summary import summarize
from treeplay.metrics.table import Table
from treeplay.reports.inferencex.export import AGGREGATE, ARTIFACTS, ENDINGS, Asked, Export, Files
from treeplay.reports.inferencex.metadata import VARIABLES, deployment
from treeplay.reports.inferencex.scraped import Scraped, open_scraped
from treeplay.servers.secrets import Secrets
from treeplay.store.folder import MANIFEST, RunFolder, replace_file
from treeplay.store.result import Result

EXPORT = "inferencex"  # its place in a run folder

Note = Callable[[str], None]


def export_all(top: Path, note: Note, out: Path | None, if_invalid: bool) -> bool:
    """Whether all the runs are valid."""
    all_valid = True
    for path in [found for found in run_folders(top) if (found / MANIFEST).exists()] or [top]:
        folder, its_out = RunFolder(path), out and out / path.relative_to(top)
        all_valid &= export_run(folder, summarize(folder, Table(folder)), note, its_out, if_invalid)
    return all_valid


def export_run(
    folder: RunFolder, result: Result, note: Note, out: Path | None = None, if_invalid: bool = False
) -> bool:
    """Whether the run is valid. Only the export inside the run's own folder is ever replaced."""
    export = Export(folder, result, Asked())
    if export.problems and not if_invalid:
        note(
            f"treeplay: {folder.path} is not exported for InferenceX: {export.problems[0]} "
            "(treeplay export --allow-invalid writes it, marked as invalid)"
        )
        return False
    deployment(result, _variables())  # a bad variable is refused before anything is written
    target = out or folder.path / EXPORT
    paths = [*(target / ARTIFACTS / name for name in ENDINGS), target / AGGREGATE]
    if out and (taken := list(filter(os.path.exists, paths))):
        raise InputError(f"{taken[0]} exists; choose another --out")
    scraped = write_artifacts(export, target / ARTIFACTS, note)
    write_aggregate(export, scraped, target)
    note(f"files for InferenceX: {target}")
    note_reasons(export, note)
    return not export.problems


def write_artifacts(export: Export, target: Path, note: Note) -> Scraped:
    """The harness's files. The small ones come first, as a job's last seconds may be running."""
    asked = export.asked

    def write(files: Files) -> None:
        for name, parts in files.items():
            replace_file(target / asked.file_name(name), parts)

    with _explained(target):
        write(export.request_files())
        if not asked.wants_server:
            return Scraped()
        with open_scraped(export.folder, export.result, asked.slice_s, target) as scraped:
            write(export.server_files(scraped, _variables()))
    for warning in scraped.warnings:
        note(f"treeplay: {warning}")
    return scraped


def write_aggregate(export: Export, scraped: Scraped, target: Path) -> None:
    with _explained(target):
        replace_file(target / AGGREGATE, [export.aggregate(scraped, _variables())])


def note_reasons(export: Export, note: Note) -> None:
    if reasons := export.problems + export.departures:
        note(f"  not an AgentX submission: {'; '.join(reasons)}")


def _variables() -> dict[str, str]:
    variables: dict[str, str] = Secrets().redact({n: os.environ.get(n, "") for n in VARIABLES})
    return variables


@contextlib.contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        target.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"cannot write to {target}: {error.strerror}") from None
