"""`treeplay history`."""

from treeplay.cli.parser import Parser
from treeplay.option import build, options_of
from treeplay.settings import VerdictOptions

_DESCRIPTION = """Show the trend of each point, and name the night when a shift or a slow drift
began. DIR holds a folder for each night: a run, a sweep or a folder of runs."""
_EXAMPLES = """\
  treeplay history nights
  treeplay history nights --html trend.html

exit codes: 0 no regression shown, 1 the latest level is regressed, 2 bad input"""


def build_parser() -> Parser:
    parser = Parser("treeplay history", _DESCRIPTION, _EXAMPLES)
    parser.add_argument("folder", metavar="DIR", help="the nights")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_options(options_of(VerdictOptions).values())
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse(argv)
    options = build(VerdictOptions, vars(args))

    from treeplay.cli.answers import AnswerView
    from treeplay.experiments.verdicts import history

    return int(history(args.folder, options, AnswerView(args.json)).fails(options.strict))
