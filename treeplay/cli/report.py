"""`treeplay report`: rebuild the result of a run, or assemble a folder of runs."""

from pathlib import Path

from treeplay.cli import screen
from treeplay.cli.parser import Parser

EXAMPLES = """\
  treeplay report runs/killed        result.json and report.html, from what the run had saved
  treeplay report runs/tonight       a table, sweep.csv and report.html of every run below it

exit codes: 0 valid, 1 a run is invalid or missing, 2 bad input"""


def main(argv: list[str]) -> int:
    description = "Rebuild the result and report of a run, or assemble a folder of runs."
    parser = Parser("treeplay report", description, EXAMPLES)
    parser.add_argument("folder", metavar="DIR", help="a run, a sweep, or any folder of runs")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    args = parser.parse(argv)
    return _report(Path(args.folder).expanduser(), args.json)


def _report(path: Path, as_json: bool) -> int:
    from treeplay.cli.assemble import show_sweep, write_sweep
    from treeplay.cli.outputs import show_result, write_outputs
    from treeplay.metrics.collection import load_points, run_folders
    from treeplay.metrics.sweep import SWEEP, SWEEP_CSV, sweep_summary
    from treeplay.reports.terminal.run import summary_text
    from treeplay.store.folder import MANIFEST, REPORT, RESULT, RunFolder, read_json

    path = path.parent if path.is_file() and path.name in (RESULT, MANIFEST, SWEEP) else path
    if (path / MANIFEST).exists():
        folder = RunFolder(path)
        result = write_outputs(folder)
        show_result(result, folder, as_json)
        return 0 if result["valid"] else 1

    for run in run_folders(path):
        if not (run / RESULT).exists():
            write_outputs(RunFolder(run))
    points = load_points(path)
    if points[0].path == path and (kept := points[0].result):  # a result without its records
        if as_json:
            screen.show_json(kept)
        else:
            screen.show(summary_text(kept))
        return 0 if kept["valid"] else 1
    if (path / SWEEP).exists():
        summary = write_sweep(path, points, read_json(path / SWEEP).get("plan"))
    elif path.is_file() or any((path / name).exists() for name in (RESULT, REPORT, SWEEP_CSV)):
        screen.note(f"treeplay: nothing is written, as {path} holds another result or report")
        summary = sweep_summary(points)
    else:
        summary = write_sweep(path, points, None)
    return show_sweep(summary, path, as_json)
