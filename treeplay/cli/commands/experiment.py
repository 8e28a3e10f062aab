"""`treeplay ab`, `bisect` and `tune` launch the server themselves, once for each run."""

from dataclasses import dataclass, replace

from treeplay.cli.commands.run import MAIN_FLAGS_TITLE, add_remaining_run_flags, run_and_show
from treeplay.cli.parser import Parser
from treeplay.experiments.grid import read_options
from treeplay.experiments.options import EXPERIMENT_OPTIONS, OPTIONS
from treeplay.option import Option, options_of
from treeplay.settings import ExperimentOptions


@dataclass(frozen=True)
class ExperimentCommand:
    name: str
    required_flags: str  # for the usage line, after --serve
    description: str
    examples: str
    run_options: tuple[Option, ...]  # the flags of a run that its help shows first

    def build_parser(self) -> Parser:
        prog = f"treeplay {self.name}"
        usage = f"{prog} --serve COMMAND {self.required_flags} [flags]"
        parser = Parser(prog, self.description, self.examples, usage, add_help=False)
        parser.add_options([OPTIONS["serve"], OPTIONS["serve_stop"]], MAIN_FLAGS_TITLE)
        parser.add_options(self.run_options, MAIN_FLAGS_TITLE)
        for name, option in EXPERIMENT_OPTIONS[self.name].items():
            is_main = name in options_of(ExperimentOptions)
            parser.add_options([option], MAIN_FLAGS_TITLE if is_main else None)
        add_remaining_run_flags(parser)
        return parser

    def main(self, argv: list[str]) -> int:
        given = vars(self.build_parser().parse(argv))
        return run_and_show(read_options(given, experiment=self.name))


_AB = ExperimentCommand(
    name="ab",
    required_flags="--vary NAME=A,B",
    description="""\
Test whether the second value of --vary is worse than the first. The two builds are launched
alternately, and each launch is calibrated and sent the load, until the difference is statistically
clear. Without a trace or a workload, each launch is only calibrated. Without --budget, the test
ends after 20 launches at most.""",
    examples="""\
  treeplay ab --serve './serve.sh {image}' --vary image=v1,v2 --trace agentic.jsonl --conc 128
  treeplay ab --serve './serve.sh {flag}' --vary flag=,--enable-torch-compile --budget 1h

exit codes: 0 no regression found, 1 a regression, 2 bad input, or builds that cannot be compared,
3 inconclusive: give it more time with --resume""",
    run_options=(
        replace(
            OPTIONS["vary"],
            help="the two values to compare, baseline first, for {NAME} and $NAME in the --serve "
            "command",
        ),
    ),
)
_BISECT = ExperimentCommand(
    name="bisect",
    required_flags="--vary NAME=OLDEST,...,NEWEST",
    description="""\
Find the first bad build. This confirms that the last build is worse than the first, bisects the
builds in between, and retests the final pair. Without a trace or a workload, each launch is only
calibrated.""",
    examples="""\
  treeplay bisect --serve './serve.sh {day}' --vary day=01,02,03,04,05,06 --conc 64 --budget 3h
  treeplay bisect --config night.toml --vary "commit=$(git rev-list --reverse v1~..v2)"

exit codes: 0 the first bad build was found, 1 only a range was found, or no bad build,
2 bad input""",
    run_options=(
        replace(
            OPTIONS["vary"],
            metavar="NAME=OLDEST,...,NEWEST",
            help="the builds to search, oldest first, for {NAME} and $NAME in the --serve command",
        ),
    ),
)
_TUNE = ExperimentCommand(
    name="tune",
    required_flags="--vary NAME=A,B,... --slo LIMITS",
    description="""\
Find the combination of --vary values, and the concurrency, with the most output tok/s per GPU that
meets --slo. Short screening runs drop the weak candidates, and the best one is confirmed on a new
server launch.""",
    examples="""\
  treeplay tune --serve './serve.sh {mem} {chunk}' --vary mem=0.8,0.85,0.9 --vary chunk=8192,16384
      --trace agentic.jsonl --conc 32:256:32 --duration 10m --slo ttft_p90=2s --budget 6h

exit codes: 0 the best candidate was confirmed, 1 none was confirmed, 2 bad input""",
    run_options=(
        OPTIONS["vary"],
        OPTIONS["slo"],
        replace(
            OPTIONS["conc"],
            default=None,
            help="the numbers of concurrent sessions to try, such as 8,16,32 or 32:256:32 "
            "(default: 1:512:x2)",
        ),
    ),
)
EXPERIMENT_COMMANDS = {command.name: command for command in (_AB, _BISECT, _TUNE)}
