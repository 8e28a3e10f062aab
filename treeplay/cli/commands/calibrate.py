"""`treeplay calibrate` times the server's decode steps and prefill, and sends no other load."""

from dataclasses import replace

from treeplay.cli.commands.run import MAIN_FLAGS_TITLE, add_remaining_run_flags, run_and_show
from treeplay.cli.parser import Parser
from treeplay.experiments.grid import read_options
from treeplay.experiments.options import OPTIONS
from treeplay.settings import DEFAULT_CALIBRATION_CONC

_USAGE = "treeplay calibrate [--conc N] [flags]"
_DESCRIPTION = """\
Time the server's decode steps at fixed batch sizes, and its prefill, in about a minute.
Give the resulting folder to compare or history."""
_EXAMPLES = """\
  treeplay calibrate --conc 128 --out nights/today
  treeplay calibrate --conc 128 --trace agentic.jsonl --url http://gpu-node:8000

exit codes: 0 calibrated, 1 no fixed batch could be timed, 2 bad input or no server"""


def build_parser() -> Parser:
    parser = Parser("treeplay calibrate", _DESCRIPTION, _EXAMPLES, _USAGE, add_help=False)
    main_options = [
        replace(
            OPTIONS["conc"],
            metavar="N",
            default=DEFAULT_CALIBRATION_CONC,
            help="the largest batch size to time",
        ),
        replace(
            OPTIONS["calibrate_for"],
            help="roughly how long the calibration may take; if this is not given, a shorter "
            "--duration also shortens it",
        ),
        replace(
            OPTIONS["trace"],
            help="traces from which to take the long context's length, and a batch of prompts",
        ),
        *(OPTIONS[name] for name in ("url", "model", "out", "sim", "config", "json")),
    ]
    parser.add_options(main_options, MAIN_FLAGS_TITLE)
    add_remaining_run_flags(parser)
    return parser


def main(argv: list[str]) -> int:
    return run_and_show(read_options(vars(build_parser().parse(argv)), only_calibrates=True))
