"""`treeplay compare`."""

from treeplay.cli.parser import Parser
from treeplay.option import build, options_of
from treeplay.settings import VerdictOptions

_DESCRIPTION = """Say whether NEW regressed against BASE, and why. Each is a run, a sweep
or a folder of runs. Several baseline runs of a point give its night-to-night noise."""
_EXAMPLES = """\
  treeplay compare runs/yesterday runs/tonight
  treeplay compare nights/03-0[1-7] nights/03-08 --waive conc=384 --junit verdict.xml

exit codes: 0 no regression shown, 1 a regression, 2 runs that cannot be compared,
3 no answer: run it again"""


def build_parser() -> Parser:
    parser = Parser("treeplay compare", _DESCRIPTION, _EXAMPLES)
    parser.add_argument("base", metavar="BASE", nargs="+", help="the baseline, or several")
    parser.add_argument("new", metavar="NEW", help="what is judged")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_options(options_of(VerdictOptions).values())
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse(argv)
    options = build(VerdictOptions, vars(args))

    from treeplay.cli.answers import AnswerView
    from treeplay.experiments.verdicts import compare

    return compare(args.base, args.new, options, AnswerView(args.json)).exit_code(options.strict)
