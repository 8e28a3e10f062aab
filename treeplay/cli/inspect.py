"""`treeplay inspect`: check every trace of a corpus, and describe it."""

import argparse
import json
from typing import Any

from msgspec.structs import asdict

from treeplay.cli import screen
from treeplay.cli.parser import Parser, count, positive
from treeplay.errors import InputError
from treeplay.traces.corpus import Corpus, ReadOptions
from treeplay.traces.describe import MEASURES, Description, draw
from treeplay.traces.model import Skipped, Tree

EXAMPLES = """\
  treeplay inspect examples/agentic.jsonl
  treeplay inspect traces/ --json
  treeplay inspect corpus.jsonl.zst --draw trace_0007"""


def main(argv: list[str]) -> int:
    parser = Parser("treeplay inspect", "Check a trace and describe it.", EXAMPLES)
    add_source_flags(parser)
    parser.add_argument("--draw", metavar="ID", help="default: the first trace with subagents")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse(argv)
    corpus = Corpus(source_of(parser, args), ReadOptions(block_size=args.block_size))
    description, problems, drawn = _survey(corpus, args.draw)
    summary = {"format": corpus.format, **description.summary()}
    if args.json:
        summary |= {"problems": list(map(asdict, problems)), "tree": drawn and draw(drawn)}
        screen.show(json.dumps(summary, indent=2))
    elif summary["sessions"]:
        screen.show(_as_text(summary) + (f"\n\n{draw(drawn)}" if drawn else ""))
    for problem in problems:
        screen.note(problem_line(problem))
    if malformed := sum(problem.reason == "malformed" for problem in problems):
        raise InputError(f"{corpus.source}: {malformed:,} malformed, listed above")
    if not summary["sessions"]:
        raise InputError(f"{corpus.source}: holds no session to replay")
    if not drawn:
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


def problem_line(problem: Skipped) -> str:
    return f"{problem.origin}: {problem.reason}: {problem.message}"


def _survey(corpus: Corpus, wanted: str | None) -> tuple[Description, list[Skipped], Tree | None]:
    description, problems = Description(), []
    drawn = None
    try:
        for item in corpus.trees():
            if isinstance(item, Skipped):
                problems.append(item)
                continue
            description.add(item)
            if wanted:
                drawn = item if item.trace_id == wanted else drawn
            elif drawn is None or len(drawn.agents) == 1 < len(item.agents):
                drawn = item
    except InputError:
        for problem in problems:
            screen.note(problem_line(problem))
        raise
    return description, problems, drawn


def _as_text(summary: dict[str, Any]) -> str:
    hit = summary["ideal_hit"]
    estimated = " (estimated from the text)" if summary["tokens_estimated"] else ""
    facts = {
        "format": summary["format"],
        "sessions": "{sessions:,}".format_map(summary),
        "requests": "{requests:,}, {subagent_requests:,} by subagents".format_map(summary),
        "subagents": "{subagents:,}, {background_subagents:,} never joined".format_map(summary),
        "tokens": "{input_tokens:,} in, {output_tokens:,} out".format_map(summary) + estimated,
        "ideal hit": "{rate:.2%}, {hit_blocks:,} of {blocks:,} blocks".format_map(hit)
        if hit["blocks"]
        else "unknown: no prompt has a block id",
    }
    rows = [["", *summary["distributions"]["input_tokens"]]]
    for name, statistics in summary["distributions"].items():
        if statistics:
            rows.append([MEASURES[name], *map(_short, statistics.values())])
    return f"{screen.table(list(facts.items()), left_columns=2)}\n\n{screen.table(rows)}"


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
