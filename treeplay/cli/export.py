"""`treeplay export`: a run in the files that InferenceX reads."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treeplay.cli import screen
from treeplay.cli.parser import Parser
from treeplay.errors import InputError

if TYPE_CHECKING:
    from treeplay.store.folder import RunFolder

EXPORT = "inferencex"  # its place in a run folder

_DESCRIPTION = """\
Write a run as InferenceX's aggregate JSON, and as the AgentX harness's own files.
Facts such as hw and image come from the run's labels, then from InferenceX's
environment variables, then from the server's flags (docs/inferencex.md)."""

_EXAMPLES = """\
  treeplay export runs/tonight
  RUNNER_TYPE=b200 PRECISION=fp4 treeplay export runs/tonight --out results

exit codes: 0 written, 1 the run is invalid, 2 bad input"""


def main(argv: list[str]) -> int:
    parser = Parser("treeplay export", _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a run, or a folder of runs such as a sweep")
    add("--out", type=Path, metavar="DIR", help=f"default: {EXPORT}/ in each run's folder")
    add("--allow-invalid", action="store_true", help="write an invalid run too, marked as such")
    args = parser.parse(argv)

    from treeplay.metrics.summary import summarize
    from treeplay.metrics.table import Table
    from treeplay.store.folder import MANIFEST, RunFolder

    top = args.folder.expanduser()
    all_valid = True
    for path in sorted(found.parent for found in top.rglob(MANIFEST)) or [top]:
        folder = RunFolder(path)
        out = args.out and args.out.expanduser() / path.relative_to(top)
        all_valid &= export_run(folder, summarize(folder, Table(folder)), out, args.allow_invalid)
    return 0 if all_valid else 1


def export_run(
    folder: "RunFolder", result: dict[str, Any], out: Path | None = None, if_invalid: bool = False
) -> bool:
    """Whether the run is valid. Only the export inside the run's own folder is ever replaced."""
    from treeplay.reports.inferencex.export import Export
    from treeplay.reports.inferencex.metadata import VARIABLES
    from treeplay.servers.secrets import Secrets
    from treeplay.store.folder import replace_file

    export = Export(folder, result)
    if export.problems and not if_invalid:
        screen.note(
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
    screen.note(f"files for InferenceX: {target}")
    if reasons := export.problems + export.departures:
        screen.note(f"  not an AgentX submission: {'; '.join(reasons)}")
    return not export.problems
