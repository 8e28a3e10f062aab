"""`treeplay synth`: generate traces, from parameters or fitted to a corpus."""

from itertools import islice

from treeplay.cli import screen
from treeplay.cli.inspect import add_column_flag
from treeplay.cli.parser import Parser
from treeplay.cli.problems import problem_notes
from treeplay.cli.signals import unwind_on_termination
from treeplay.option import build, options_of
from treeplay.reports.text import printable_line
from treeplay.traces.corpus import Corpus, sound
from treeplay.traces.read.rows import ReadOptions
from treeplay.traces.save import save_jsonl
from treeplay.traces.synth.adjust import Adjustments, adjusted
from treeplay.traces.synth.sessions import sessions
from treeplay.traces.synth.shape import CODING_AGENTS, fit_shape
from treeplay.values import count, positive

DESCRIPTION = """\
Generate session trees as Weka JSONL. They are shaped like real coding-agent sessions, or like
the corpus given to --fit. A median that you set keeps the spread about it."""
EXAMPLES = """\
  treeplay synth --out agents.jsonl.zst --sessions 500
  treeplay synth --out small.jsonl --max-context 32k --think-time 2s --subagents 4
  treeplay synth --out lookalike.jsonl.zst --fit private/"""


def main(argv: list[str]) -> int:
    args = build_parser().parse(argv)
    shape = CODING_AGENTS
    if args.fit:
        trees = Corpus(args.fit, ReadOptions(columns=dict(args.column))).trees()
        with problem_notes() as note:
            shape = fit_shape(sound(trees, args.fit, args.skip_malformed, note))
    wanted = build(Adjustments, vars(args))
    values = sessions(adjusted(shape, wanted), args.seed, wanted.max_context, args.block_size)
    with unwind_on_termination():
        written = save_jsonl(args.out, islice(values, args.sessions))
    screen.show(f"wrote {written:,} traces to {printable_line(args.out)}")
    return 0


def build_parser() -> Parser:
    parser = Parser("treeplay synth", DESCRIPTION, EXAMPLES)
    size = positive(count)
    add = parser.add_argument
    add("--out", required=True, metavar="PATH", help="a new file; .gz or .zst compresses")
    add("--sessions", type=size, default=100, metavar="N", help="default 100")
    add("--seed", type=int, default=42, metavar="N", help="default 42")
    add("--block-size", type=size, default=64, metavar="N", help="tokens per hash id; default 64")
    add("--fit", metavar="CORPUS", help="take the shape from these traces, in any format")
    add("--skip-malformed", action="store_true", help="fit to the other traces")
    add_column_flag(parser)
    parser.add_options(options_of(Adjustments).values())
    return parser
