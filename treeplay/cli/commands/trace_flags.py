"""`inspect`, `convert` and `synth` share these flags for reading traces."""

import argparse

from treeplay.cli.parser import Parser
from treeplay.option import options_of
from treeplay.settings import Settings
from treeplay.values import count, positive


def add_column_flag(parser: Parser) -> None:
    parser.add_options([options_of(Settings)["column"]], "tables")
    parser.set_defaults(column=[])


def add_source_flags(parser: Parser) -> None:
    add_column_flag(parser)
    add = parser.add_argument
    add(
        "source",
        nargs="?",
        metavar="TRACE",
        help="the traces to read: a file, a folder, - for standard input, or hf:ORG/NAME",
    )
    add("--trace", metavar="PATH", help="the traces to read, as an alternative to TRACE")
    add(
        "--block-size",
        type=positive(count),
        metavar="TOKENS",
        help="the tokens per hash id, for traces that do not declare it",
    )


def source_of(parser: Parser, args: argparse.Namespace) -> str:
    """Return the path of the traces, which must be given either as TRACE or with --trace."""
    if (args.source is None) == (args.trace is None):
        parser.error("name one trace")
    return str(args.source or args.trace or "")
