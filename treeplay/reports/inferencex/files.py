"""Write the export of a run, or of each run in a folder."""

import os
from collections.abc import Callable
from pathlib import Path

from treeplay.errors import InputError
from treeplay.metrics.summary import summarize
from treeplay.metrics.table import Table
from treeplay.reports.inferencex.export import Export
from treeplay.reports.inferencex.metadata import VARIABLES
from treeplay.servers.secrets import Secrets
from treeplay.store.folder import MANIFEST, RunFolder, replace_file
from treeplay.store.result import Result

EXPORT = "inferencex"  # its place in a run folder


def export_all(top: Path, note: Callable[[str], None], out: Path | None, if_invalid: bool) -> bool:
    """Whether all the runs are valid."""
    all_valid = True
    for path in sorted(found.parent for found in top.rglob(MANIFEST)) or [top]:
        folder, its_out = RunFolder(path), out and out / path.relative_to(top)
        all_valid &= export_run(folder, summarize(folder, Table(folder)), note, its_out, if_invalid)
    return all_valid


def export_run(
    folder: RunFolder,
    result: Result,
    note: Callable[[str], None],
    out: Path | None = None,
    if_invalid: bool = False,
) -> bool:
    """Whether the run is valid. Only the export inside the run's own folder is ever replaced."""
    export = Export(folder, result)
    if export.problems and not if_invalid:
        note(
            f"treeplay: {folder.path} is not exported for InferenceX: {export.problems[0]} "
            "(treeplay export --allow-invalid writes it, marked as invalid)"
        )
        return False
    files = export.files(Secrets().redact({name: os.environ.get(name, "") for name in VARIABLES}))
    target = out or folder.path / EXPORT
    try:
        if taken := [name for name in files if out and (out / name).exists()]:
            raise InputError(f"{target / taken[0]} exists; choose another --out")
        for name, content in files.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            replace_file(target / name, content)
    except OSError as error:
        raise InputError(f"cannot write to {target}: {error.strerror}") from None
    note(f"files for InferenceX: {target}")
    if reasons := export.problems + export.departures:
        note(f"  not an AgentX submission: {'; '.join(reasons)}")
    return not export.problems
