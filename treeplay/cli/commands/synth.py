"""`treeplay synth` generates traces, from parameters or fitted to a trace set."""

from itertools import islice

from treeplay.cli.commands.trace_flags import add_column_flag
from treeplay.cli.parser import Parser
from treeplay.cli.terminal import screen
from treeplay.cli.terminal.problems import problem_printer
from treeplay.cli.terminal.signals import unwind_on_termination
from treeplay.option import build, options_of
from treeplay.reports.text import printable_line
from treeplay.traces.read.rows import ReadOptions
from treeplay.traces.save import save_jsonl
from treeplay.traces.synth.adjust import Adjustments, adjust_shape
from treeplay.traces.synth.sessions import generate_sessions
from treeplay.traces.synth.shape import CODING_AGENTS, fit_shape
from treeplay.traces.trace_set import TraceSet, valid_items
from treeplay.values import count, count_of, positive

_DESCRIPTION = """\
Generate traces as Weka JSONL. They are shaped like real coding-agent sessions, or like the traces
given to --fit. A flag that sets a median scales the whole distribution to that median."""
_EXAMPLES = """\
  treeplay synth --out agents.jsonl.zst --sessions 500
  treeplay synth --out small.jsonl --max-context 32k --think-time 2s --subagents 4
  treeplay synth --out lookalike.jsonl.zst --fit private/"""


def build_parser() -> Parser:
    parser = Parser("treeplay synth", _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    add(
        "--out",
        required=True,
        metavar="PATH",
        help="the new file to write; a name that ends in .gz or .zst is compressed",
    )
    add(
        "--sessions",
        type=positive(count),
        default=100,
        metavar="N",
        help="the number of sessions to generate (default: %(default)s)",
    )
    add(
        "--seed",
        type=int,
        default=42,
        metavar="N",
        help="the random seed for the sessions (default: %(default)s)",
    )
    add(
        "--block-size",
        type=positive(count),
        default=64,
        metavar="TOKENS",
        help="the tokens per hash id in the generated traces (default: %(default)s)",
    )
    add("--fit", metavar="TRACES", help="fit the distributions to these traces, of any format")
    add(
        "--skip-malformed",
        action="store_true",
        help="skip the malformed traces of --fit, and fit to the rest",
    )
    add_column_flag(parser)
    parser.add_options(options_of(Adjustments).values())
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse(argv)
    shape = CODING_AGENTS
    if args.fit:
        trees = TraceSet(args.fit, ReadOptions(columns=dict(args.column))).trees()
        with problem_printer() as print_problem:
            shape = fit_shape(valid_items(trees, args.fit, args.skip_malformed, print_problem))
    adjustments = build(Adjustments, vars(args))
    shape = adjust_shape(shape, adjustments)
    traces = generate_sessions(shape, args.seed, adjustments.max_context, args.block_size)
    with unwind_on_termination():
        written = save_jsonl(args.out, islice(traces, args.sessions))
    screen.show(f"wrote {count_of(written, 'trace')} to {printable_line(args.out)}")
    return 0
