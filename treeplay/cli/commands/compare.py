"""`treeplay compare` tests a new run against one or more baselines."""

from treeplay.cli.parser import Parser
from treeplay.option import build, options_of
from treeplay.settings import VerdictOptions

_DESCRIPTION = """\
Test whether NEW regressed against BASE, and name the cause. Each is a run, a sweep or a folder of
runs. With several baseline runs of a point, the noise between nights is measured from them."""
_EXAMPLES = """\
  treeplay compare runs/yesterday runs/tonight
  treeplay compare nights/03-0[1-7] nights/03-08 --waive conc=384 --junit verdict.xml

exit codes: 0 no regression found, 1 a regression, 2 runs that cannot be compared,
3 no answer, so run it again. "Too noisy to tell" exits with 3 if a primary metric looks
worse, or if the new run or its calibration is unusable. Otherwise it exits with 0, or
with 1 under --strict."""


def build_parser() -> Parser:
    parser = Parser("treeplay compare", _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    add("base", metavar="BASE", nargs="+", help="the folder of the baseline, or several folders")
    add("new", metavar="NEW", help="the folder to test against the baseline")
    add("--json", action="store_true", help="print the comparison as JSON")
    parser.add_options(options_of(VerdictOptions).values())
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse(argv)
    options = build(VerdictOptions, vars(args))

    from treeplay.cli.terminal.answers import AnswerView
    from treeplay.experiments.verdicts import compare

    return compare(args.base, args.new, options, AnswerView(args.json)).exit_code(options.strict)
