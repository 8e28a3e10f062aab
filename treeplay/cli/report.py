"""`treeplay report`: rebuild the result of a run, or assemble a folder of runs."""

from pathlib import Path

from treeplay.cli.parser import Parser

EXAMPLES = """\
  treeplay report runs/killed        result.json and report.html, from what the run had saved
  treeplay report runs/tonight       a table, sweep.csv and report.html of every run below it

exit codes: 0 valid, 1 a run is invalid or missing, 2 bad input; for an experiment, its own"""


def build_parser() -> Parser:
    description = "Rebuild the result and report of a run, or assemble a folder of runs."
    parser = Parser("treeplay report", description, EXAMPLES)
    parser.add_argument(
        "folder", metavar="DIR", help="a run, a sweep, an experiment, or any folder of runs"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse(argv)

    from treeplay.cli.answers import AnswerView, exit_code_of
    from treeplay.experiments.outputs import rebuild

    view = AnswerView(args.json)
    view.show(made := rebuild(Path(args.folder).expanduser(), view))
    return exit_code_of(made)
