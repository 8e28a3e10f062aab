"""`treeplay kernels` compares the GPU kernels of two runs, or of two torch profiles."""

from functools import partial

from treeplay.cli.parser import Parser
from treeplay.cli.terminal import screen

_DESCRIPTION = """\
Show which GPU kernels take longer in NEW than in BASE. Each is a run that was made with --kernels,
a torch profile, or a folder with one profile for each rank."""
_EXAMPLES = """\
  treeplay kernels runs/yesterday runs/tonight
  treeplay kernels old-TP-0.trace.json.gz new-TP-0.trace.json.gz --all

exit codes: 0 compared, whatever was found; 2 bad input"""


def build_parser() -> Parser:
    parser = Parser("treeplay kernels", _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    add("base", metavar="BASE", help="the run or the profile that is the baseline")
    add("new", metavar="NEW", help="the run or the profile to compare with the baseline")
    add("--all", action="store_true", help="list every kernel, rather than the main ones")
    add("--json", action="store_true", help="print every kernel as JSON, with its full name")
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse(argv)

    from treeplay.experiments.verdicts import kernels
    from treeplay.reports.terminal.kernels import kernels_text

    as_text = partial(kernels_text, lists_all=args.all)
    screen.show_answer(args.json, kernels(args.base, args.new), as_text)
    return 0
