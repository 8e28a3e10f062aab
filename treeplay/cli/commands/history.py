"""`treeplay history` finds regressions and drifts in a folder of nightly runs."""

from treeplay.cli.parser import Parser
from treeplay.option import build, options_of
from treeplay.settings import AcceptOptions, VerdictOptions

_DESCRIPTION = """\
Test whether the latest night is worse than the baseline, and name the night on which each shift or
slow drift began. The baseline is the first nights, until performance improves for two nights or
you accept a later night."""
_EXAMPLES = """\
  treeplay history nights
  treeplay history nights --html trend.html
  treeplay history nights --accept 03-08 --reason "the new kernel is slower, but correct"

exit codes: 0 no regression found, 1 a regression or a failed point, 2 bad input,
3 inconclusive: run it again"""


def build_parser() -> Parser:
    parser = Parser("treeplay history", _DESCRIPTION, _EXAMPLES)
    parser.add_argument(
        "folder",
        metavar="DIR",
        help="a folder with a subfolder for each night: a run, a sweep or a folder of runs",
    )
    parser.add_argument("--json", action="store_true", help="print the history as JSON")
    parser.add_options(options_of(AcceptOptions, VerdictOptions).values())
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse(argv)
    options = build(VerdictOptions, vars(args))
    accept_options = build(AcceptOptions, vars(args))

    from treeplay.cli.terminal.answers import AnswerView
    from treeplay.experiments.verdicts import history

    answer = history(args.folder, options, accept_options, AnswerView(args.json))
    return answer.exit_code(options.strict)
