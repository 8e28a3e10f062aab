"""`treeplay inspect`: check every trace of a corpus, and describe it."""

import argparse

from msgspec.structs import astuple

from treeplay.cli import screen
from treeplay.cli.parser import Parser
from treeplay.cli.problems import problem_notes
from treeplay.errors import InputError
from treeplay.reports.text import table
from treeplay.traces.corpus import Corpus
from treeplay.traces.model import Skipped
from treeplay.traces.read.rows import ReadOptions
from treeplay.traces.survey import Quantities, QuantitySpread, Survey, survey
from treeplay.values import count, positive

EXAMPLES = """\
  treeplay inspect examples/agentic.jsonl
  treeplay inspect traces/ --json
  treeplay inspect corpus.jsonl.zst --draw trace_0007"""
_QUANTITY_LABELS = Quantities(
    session_requests="requests per session",
    session_subagents="subagents per session",
    depth="depth of subagents",
    fan_out="fan-out of a spawning request",
    session_s="session length, s",
    peak_context_tokens="peak context, tokens",
    input_tokens="input tokens",
    output_tokens="output tokens",
    think_s="think time, s",
)


def build_parser() -> Parser:
    parser = Parser("treeplay inspect", "Check a trace and describe it.", EXAMPLES)
    add_source_flags(parser)
    parser.add_argument("--draw", metavar="ID", help="default: the first trace with subagents")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def main(argv: list[str]) -> int:
    parser = build_parser()
    args = parser.parse(argv)
    corpus = Corpus(source_of(parser, args), ReadOptions(block_size=args.block_size))
    problems: list[Skipped] = []
    try:
        found = survey(corpus, args.draw, problems)
        if args.json or found.sessions:
            screen.answer(args.json, found, _as_text)
    finally:
        with problem_notes() as note:
            for problem in problems:
                note(problem)
    if malformed := sum(problem.reason == "malformed" for problem in problems):
        raise InputError(f"{corpus.source}: {malformed:,} malformed, listed above")
    if not found.sessions:
        raise InputError(f"{corpus.source}: holds no session to replay")
    if not found.tree:
        raise InputError(f"{corpus.source}: no trace has the id {args.draw!r}; check --draw")
    return 0


def add_source_flags(parser: Parser) -> None:
    parser.add_argument("source", nargs="?", metavar="TRACE", help="file, folder, - or hf:ORG/NAME")
    parser.add_argument("--trace", metavar="PATH", help="the same, as a flag")
    parser.add_argument(
        "--block-size", type=positive(count), metavar="N", help="where the trace declares none"
    )


def source_of(parser: Parser, args: argparse.Namespace) -> str:
    if (args.source is None) == (args.trace is None):
        parser.error("name one trace")
    return str(args.source or args.trace or "")


def _as_text(found: Survey) -> str:
    hit = found.ideal_hit
    estimated = " (estimated from the text)" if found.tokens_estimated else ""
    hit_text = "unknown: no prompt has a block id"
    if hit.rate is not None:
        hit_text = f"{hit.rate:.2%}, {hit.hit_blocks:,} of {hit.blocks:,} blocks"
    facts = [
        ("format", str(found.format)),
        ("sessions", f"{found.sessions:,}"),
        ("requests", f"{found.requests:,}, {found.subagent_requests:,} by subagents"),
        ("subagents", f"{found.subagents:,}, {found.background_subagents:,} never joined"),
        ("tokens", f"{found.input_tokens:,} in, {found.output_tokens:,} out{estimated}"),
        ("ideal hit", hit_text),
    ]
    rows = [["", *QuantitySpread.__struct_fields__]]
    for label, spread in zip(astuple(_QUANTITY_LABELS), astuple(found.distributions), strict=True):
        if spread:
            rows.append([label, *map(_short, astuple(spread))])
    parts = [table(facts, left_columns=2), table(rows), found.tree]
    return "\n\n".join(filter(None, parts))


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
