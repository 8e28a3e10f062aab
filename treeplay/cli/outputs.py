"""Turn a run folder into its result and its report."""

from typing import Any

from treeplay.cli import screen
from treeplay.cli.export import EXPORT, export_run
from treeplay.errors import InputError
from treeplay.metrics.summary import summarize
from treeplay.metrics.table import Table
from treeplay.reports.html.run import run_page
from treeplay.reports.terminal.run import summary_text
from treeplay.store.folder import REPORT, RESULT, RunFolder, replace_file, to_json


def write_outputs(folder: RunFolder) -> dict[str, Any]:
    """A result that the disk will not take is still returned, as invalid."""
    table = Table(folder)
    result = summarize(folder, table)
    try:
        replace_file(folder.path / RESULT, to_json(result))
    except OSError as error:
        why = (
            f"cannot write {folder.path / RESULT}: {error.strerror}; "
            f"make room, then run: treeplay report {folder.path}"
        )
        told = {key: [why, *result[key]] for key in ("invalid_reasons", "warnings")}
        return result | told | {"valid": False}
    try:
        replace_file(folder.path / REPORT, run_page(folder, table, result))
    except Exception as error:  # whatever stops the page, the result stands
        screen.note(f"treeplay: cannot write {folder.path / REPORT}: {error!r}")
    # Only once: a later `report` lacks the environment that the first export was filled from.
    if result["settings"]["preset"] == "agentx" and not (folder.path / EXPORT).exists():
        try:
            export_run(folder, result)
        except InputError as error:
            screen.note(f"treeplay: {error}; then run: treeplay export {folder.path}")
    return result


def show_result(result: dict[str, Any], folder: RunFolder, as_json: bool) -> None:
    if as_json:
        screen.show_json(result)
    else:
        screen.show(summary_text(result))
    screen.note(f"\nrun folder: {folder.path}")
