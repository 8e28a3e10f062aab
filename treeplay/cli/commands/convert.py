"""`treeplay convert` writes traces of any format as Weka JSONL."""

from treeplay.cli.commands.trace_flags import add_source_flags, source_of
from treeplay.cli.parser import Parser
from treeplay.cli.terminal import screen
from treeplay.cli.terminal.problems import problem_printer
from treeplay.cli.terminal.signals import unwind_on_termination
from treeplay.reports.text import printable_line
from treeplay.traces.formats.benchmarks.weka_writer import weka_values
from treeplay.traces.read.rows import ReadOptions
from treeplay.traces.save import save_jsonl
from treeplay.traces.text.tokenizer import load_tokenizer
from treeplay.traces.trace_set import TraceSet, valid_items
from treeplay.values import count_of

_DESCRIPTION = """\
Write traces of any format as Weka JSONL. The text is dropped. Only the lengths, the pauses and the
prefix sharing are kept, so that a private workload can be shared."""
_EXAMPLES = """\
  treeplay convert requests.log.jsonl --out redacted.jsonl.zst
  treeplay convert sharegpt.json chat.jsonl --tokenizer Qwen/Qwen3-8B"""


def build_parser() -> Parser:
    parser = Parser("treeplay convert", _DESCRIPTION, _EXAMPLES)
    add_source_flags(parser)
    add = parser.add_argument
    add(
        "target",
        nargs="?",
        metavar="OUT",
        help="the new file to write; a name that ends in .gz or .zst is compressed",
    )
    add("--out", metavar="PATH", help="the new file to write, as an alternative to OUT")
    add(
        "--tokenizer",
        metavar="NAME",
        help="count each message of real text with this tokenizer, without the chat template, "
        "in place of any logged count (default: the logged count, or an estimate)",
    )
    add("--skip-malformed", action="store_true", help="skip malformed traces, and write the rest")
    return parser


def main(argv: list[str]) -> int:
    parser = build_parser()
    args = parser.parse(argv)
    source = source_of(parser, args)
    if (args.target is None) == (args.out is None):
        parser.error("name one file to write, with --out")
    out = args.target or args.out or ""
    count_tokens = load_tokenizer(args.tokenizer).count if args.tokenizer else None
    options = ReadOptions(
        block_size=args.block_size, count_tokens=count_tokens, columns=dict(args.column)
    )
    trace_set = TraceSet(source, options)
    with problem_printer() as print_problem, unwind_on_termination():
        valid_traces = valid_items(
            weka_values(trace_set), source, args.skip_malformed, print_problem
        )
        written = save_jsonl(out, valid_traces)
    screen.show(
        f"wrote {count_of(written, 'trace')} to {printable_line(out)}, from {trace_set.format}"
    )
    return 0
