"""`treeplay history`."""

from treeplay.cli.parser import Parser
from treeplay.option import build, options_of
from treeplay.settings import AcceptOptions, VerdictOptions

_DESCRIPTION = """Say whether the latest night is worse than the baseline, and name the night when
each shift or slow drift began. The baseline is the first night's level, until a later one is
accepted. DIR holds a folder for each night: a run, a sweep or a folder of runs."""
_EXAMPLES = """\
  treeplay history nights
  treeplay history nights --html trend.html
  treeplay history nights --accept 03-08 --reason "the new kernel is slower, but correct"

exit codes: 0 no regression shown, 1 a regression or a failed point, 2 bad input,
3 no answer: run it again"""


def build_parser() -> Parser:
    parser = Parser("treeplay history", _DESCRIPTION, _EXAMPLES)
    parser.add_argument("folder", metavar="DIR", help="the nights")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_options(options_of(AcceptOptions, VerdictOptions).values())
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse(argv)
    options, accepting = build(VerdictOptions, vars(args)), build(AcceptOptions, vars(args))

    from treeplay.cli.answers import AnswerView
    from treeplay.experiments.verdicts import history

    return history(args.folder, options, accepting, AnswerView(args.json)).exit_code(options.strict)
