"""`treeplay bisect`."""

from treeplay.cli.experiment import conduct, parser_for
from treeplay.cli.parser import Parser

_DESCRIPTION = """\
Which build is the first bad one? Confirm that the last is worse than the first, halve those
between, and retest the last pair. With nothing to send, it only calibrates."""
_EXAMPLES = """\
  treeplay bisect --serve './serve.sh {day}' --vary day=01,02,03,04,05,06 --conc 64 --budget 3h
  treeplay bisect --config night.toml --vary "commit=$(git rev-list --reverse v1..v2)"

exit codes: 0 the first bad build is found, 1 only a range or none is, 2 bad input"""


def build_parser() -> Parser:
    return parser_for("bisect", "--vary NAME=OLDEST,...,NEWEST", _DESCRIPTION, _EXAMPLES)


def main(argv: list[str]) -> int:
    return conduct("bisect", build_parser(), argv)
