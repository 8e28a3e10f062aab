"""`treeplay report` rebuilds the result of a run, or assembles a folder of runs."""

from pathlib import Path

from treeplay.cli.parser import Parser

_DESCRIPTION = "Rebuild the result and report of a run, or assemble a folder of runs into a sweep."
_EXAMPLES = """\
  treeplay report runs/killed    # write result.json and report.html from what the run saved
  treeplay report runs/tonight   # write sweep.csv and report.html for all the runs below it

exit codes: 0 valid, 1 a run is invalid or missing, 2 bad input;
for the folder of ab, bisect or tune, the exit codes of that command"""


def build_parser() -> Parser:
    parser = Parser("treeplay report", _DESCRIPTION, _EXAMPLES)
    parser.add_argument(
        "folder", metavar="DIR", help="a run, a sweep, an experiment, or any folder of runs"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse(argv)

    from treeplay.cli.terminal.answers import AnswerView, exit_code_of
    from treeplay.experiments.outputs import rebuild

    view = AnswerView(args.json)
    answer = rebuild(Path(args.folder).expanduser(), view)
    view.show(answer)
    return exit_code_of(answer)
