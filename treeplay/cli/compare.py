"""`treeplay compare`, and the flags and outputs that `history` shares with it."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treeplay.cli import screen
from treeplay.cli.parser import Parser, fraction, listed, number
from treeplay.errors import InputError

if TYPE_CHECKING:
    from treeplay.metrics.verdict.comparison import Rules

_DESCRIPTION = """Say whether NEW regressed against BASE, and why. Each is a run, a sweep
or a folder of runs. Several baseline runs of a point give its night-to-night noise."""
_EXAMPLES = """\
  treeplay compare runs/yesterday runs/tonight
  treeplay compare nights/03-0[1-7] nights/03-08 --waive conc=384 --junit verdict.xml

exit codes: 0 no regression shown, 1 a regression, 2 runs that cannot be compared"""


def main(argv: list[str]) -> int:
    parser = Parser("treeplay compare", _DESCRIPTION, _EXAMPLES)
    parser.add_argument(
        "base", metavar="BASE", nargs="+", help="the baseline; there may be several"
    )
    parser.add_argument("new", metavar="NEW", help="what is judged")
    add_shared_flags(parser)
    args = parser.parse(argv)

    from treeplay.metrics.verdict.comparison import compare

    return deliver(compare(args.base, args.new, rules_of(args)), args, "comparison")


def add_shared_flags(parser: Parser) -> None:
    add = parser.add_argument_group("the verdict").add_argument
    add("--throughput-threshold", type=fraction, default=0.02, metavar="X", help="of tok/s (2%%)")
    add("--latency-threshold", type=fraction, default=0.1, metavar="X", help="of latencies (10%%)")
    add("--latency-floor-ms", type=number, default=10.0, metavar="N", help="and at least (10)")
    add("--failure-threshold", type=fraction, default=0.01, metavar="X", help="of requests (1%%)")
    add("--hit-threshold", type=fraction, default=0.02, metavar="X", help="of prompt tokens (2%%)")
    add(
        "--waive",
        action="append",
        default=[],
        metavar="POINT",
        help="a point that may fail, as 128 or tp=4,conc=128; may repeat",
    )
    add(
        "--match",
        type=listed(str),
        metavar="KEY[,KEY...]",
        help="the labels that name a configuration (found from the runs)",
    )
    add("--strict", action="store_true", help="also fail if it is too noisy to tell")
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON")
    add("--markdown", type=Path, metavar="FILE", help="append a job summary")
    add("--junit", type=Path, metavar="FILE", help="write JUnit XML")
    add("--html", type=Path, metavar="FILE", help="write a page")
    add("--out", type=Path, metavar="DIR", help="write all four into this folder")


def rules_of(args: argparse.Namespace) -> "Rules":
    from treeplay.metrics.verdict.comparison import Rules
    from treeplay.metrics.verdict.measures import Thresholds

    limits = Thresholds(
        args.throughput_threshold,
        args.latency_threshold,
        args.latency_floor_ms,
        args.failure_threshold,
        args.hit_threshold,
    )
    return Rules(limits, args.waive, args.match)


def deliver(report: dict[str, Any], args: argparse.Namespace, name: str) -> int:
    from treeplay.reports import verdict as text
    from treeplay.store.folder import to_json

    if args.json:
        screen.show_json(report)
    else:
        screen.show(text.as_text(text.outline(report), screen.table))
    formats: list[tuple[str, Path | None, Callable[[], bytes]]] = [
        ("json", None, lambda: to_json(report)),
        ("md", args.markdown, lambda: text.as_markdown(report)),
        ("xml", args.junit, lambda: text.as_junit(report, args.strict, screen.table)),
        ("html", args.html, lambda: _page(report, name)),
    ]
    for suffix, path, render in formats:
        if path:
            _write(path, render(), append=suffix == "md")
        if args.out:
            _write(args.out / f"{name}.{suffix}", render())
    return int(
        report["verdict"] == "regressed" or (args.strict and report["verdict"] == "too_noisy")
    )


def _page(report: dict[str, Any], name: str) -> bytes:
    from treeplay.reports.html import comparison as pages

    return pages.history_page(report) if name == "history" else pages.comparison_page(report)


def _write(path: Path, content: bytes, append: bool = False) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_replaced = not append and path.is_file() and path.stat().st_size > 0
        with path.open("ab" if append else "wb") as file:
            file.write(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    screen.note(f"{'replaced' if is_replaced else 'wrote'} {path}")
