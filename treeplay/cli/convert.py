"""`treeplay convert`: write any trace as Weka JSONL."""

from treeplay.cli import screen
from treeplay.cli.inspect import add_source_flags, source_of
from treeplay.cli.parser import Parser
from treeplay.cli.problems import problem_notes
from treeplay.cli.signals import unwind_on_termination
from treeplay.reports.text import printable_line
from treeplay.traces.corpus import Corpus, sound
from treeplay.traces.formats.weka_writer import weka_values
from treeplay.traces.read.rows import ReadOptions
from treeplay.traces.save import save_jsonl
from treeplay.traces.text.tokenizer import load_tokenizer

DESCRIPTION = """\
Write any trace as Weka JSONL. Of real text it keeps only lengths, pauses and which prompts
share a prefix, so that a private workload can be shared."""
EXAMPLES = """\
  treeplay convert requests.log.jsonl --out shareable.jsonl.zst
  treeplay convert sharegpt.json chat.jsonl --tokenizer Qwen/Qwen3-8B"""


def build_parser() -> Parser:
    parser = Parser("treeplay convert", DESCRIPTION, EXAMPLES)
    add_source_flags(parser)
    parser.add_argument(
        "target", nargs="?", metavar="OUT", help="a new file; .gz or .zst compresses"
    )
    parser.add_argument("--out", metavar="PATH", help="the same, as a flag")
    parser.add_argument("--tokenizer", metavar="NAME", help="count real text; default: estimate")
    parser.add_argument("--skip-malformed", action="store_true", help="write the other traces")
    return parser


def main(argv: list[str]) -> int:
    parser = build_parser()
    args = parser.parse(argv)
    source = source_of(parser, args)
    if (args.target is None) == (args.out is None):
        parser.error("name one file to write, with --out")
    out = args.target or args.out or ""
    counter = load_tokenizer(args.tokenizer).count if args.tokenizer else None
    options = ReadOptions(
        block_size=args.block_size, count_tokens=counter, columns=dict(args.column)
    )
    corpus = Corpus(source, options)
    with problem_notes() as note, unwind_on_termination():
        written = save_jsonl(out, sound(weka_values(corpus), source, args.skip_malformed, note))
    screen.show(f"wrote {written:,} traces to {printable_line(out)}, from {corpus.format}")
    return 0
