"""Plain `treeplay`, with no command, replays traces against a server.

`calibrate`, `ab`, `bisect` and `tune` take the same flags, and are run by `run_and_show` too.
"""

import contextlib
from collections.abc import Iterable

from treeplay import __version__
from treeplay.cli.commands import COMMANDS
from treeplay.cli.parser import Parser
from treeplay.cli.terminal import screen
from treeplay.errors import InputError
from treeplay.experiments.grid import read_options, warnings_about
from treeplay.experiments.options import GRID_OPTIONS, OPTIONS, Options
from treeplay.option import Option
from treeplay.replay.interpreter import import_numpy_without_threads, infrequent_gc

MAIN_FLAGS_TITLE = "main flags"

_USAGE = "treeplay (--trace PATH | --workload NAME | --isl N --osl N) [flags]"
_DESCRIPTION = """\
Replay recorded agent sessions against an OpenAI-compatible server, and report
output tok/s, TTFT, prefix hit rate and acceptance length."""
_MAIN_FLAGS = (
    *("trace", "workload", "conc", "duration", "url", "model"),
    *("out", "sim", "slo", "calibrate", "config", "json"),
)
_EXAMPLES = """\
  treeplay --trace agentic.jsonl --conc 128
  treeplay --workload agentic --conc 32 --duration 2m --url http://gpu-node:8000
  treeplay --workload 1k1k --conc 1,8,64,256 --out runs/tonight
  treeplay --trace examples/agentic.jsonl --conc 128 --duration 20 --sim
  treeplay --config examples/grid.toml --vary image=old,new --out runs/grid

exit codes: 0 valid, 1 invalid, 2 bad input or no server, 128 + the signal if interrupted;
a grid that compares two values of --vary exits as compare does"""


def build_parser() -> Parser:
    parser = Parser("treeplay", _DESCRIPTION, _EXAMPLES, _USAGE, add_help=False)
    parser.add_options((OPTIONS[name] for name in _MAIN_FLAGS), MAIN_FLAGS_TITLE)
    commands = "\n".join(f"{name:11}{summary}" for name, summary in COMMANDS.items())
    parser.add_argument_group("other commands (each has its own --help)", commands)
    add_remaining_run_flags(parser, GRID_OPTIONS.values())
    parser.group("help").add_argument(
        "--version",
        action="version",
        version=f"treeplay {__version__}",
        help="show treeplay's version and exit",
    )
    return parser


def add_remaining_run_flags(parser: Parser, grid_options: Iterable[Option] = ()) -> None:
    """Add the flags of a run that the parser does not have yet, by group, and then --help."""
    parser.add_options([option for name, option in OPTIONS.items() if name not in parser.options])
    parser.add_options(grid_options, "grids, and their comparison of two values of --vary")
    parser.group("help").add_argument("-h", "--help", action="help", help="show this help and exit")


def main(argv: list[str]) -> int:
    return run_and_show(read_options(vars(build_parser().parse(argv))))


@infrequent_gc()
def run_and_show(options: Options) -> int:
    """Make the runs that the options ask for, print the answer, and return the exit code."""
    import_numpy_without_threads()
    if options.controls.dry_run:
        _show_dry_run(options)
        return 0

    from treeplay.cli.terminal.answers import exit_code_of
    from treeplay.cli.terminal.progress import choose_view
    from treeplay.cli.terminal.signals import SignalInterrupt
    from treeplay.experiments.execution.runner import execute
    from treeplay.replay.interrupt import Interrupted

    view = choose_view(options.controls.json)
    interrupt = SignalInterrupt(view.close)
    try:
        with contextlib.closing(view), contextlib.suppress(Interrupted):
            exit_code = exit_code_of(execute(options, view, interrupt))
    except InputError as error:
        if not interrupt.signal:
            raise
        screen.note(f"treeplay: {error}")
    return 128 + interrupt.signal if interrupt.signal else exit_code


def _show_dry_run(options: Options) -> None:
    from treeplay.cli.terminal.dry_run import dry_run_text
    from treeplay.experiments.dry_run import dry_launches, dry_run

    for warning in warnings_about(options):
        screen.note(f"treeplay: {warning}")
    points = dry_run(options)
    launches = dry_launches(options, points)
    answer: dict[str, object] = {"points": points}
    if launches:
        answer["starts"] = launches
    screen.show_answer(options.controls.json, answer, lambda _: dry_run_text(points, launches))
