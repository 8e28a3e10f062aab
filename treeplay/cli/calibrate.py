"""`treeplay calibrate`."""

from treeplay.cli.parser import Parser
from treeplay.cli.run import perform_and_show
from treeplay.experiments.options import OPTIONS, Options

_DESCRIPTION = """\
Time the server's decode steps at held batch sizes up to --conc (32), and its prefill, in about a
minute. compare and history take the folder. It takes the flags of a run: a trace, if there is one,
only gives the length of the long context, and a shorter --duration also ends it sooner."""
_EXAMPLES = """\
  treeplay calibrate --conc 128 --out nights/today
  treeplay calibrate --conc 128 --trace agentic.jsonl --url http://gpu-node:8000

exit codes: 0 calibrated, 1 no batch could be held, 2 bad input or no server"""


def build_parser() -> Parser:
    parser = Parser("treeplay calibrate", _DESCRIPTION, _EXAMPLES)
    parser.usage = "treeplay calibrate [--conc N] [flags]"
    parser.add_options(OPTIONS.values())
    return parser


def main(argv: list[str]) -> int:
    return perform_and_show(Options(vars(build_parser().parse(argv)), only_calibrates=True))
