"""`treeplay ab`."""

from treeplay.cli.experiment import conduct, parser_for
from treeplay.cli.parser import Parser

_DESCRIPTION = """\
Is the second value worse? Start the server with each in turn, calibrate and replay on every start,
and stop as soon as the starts tell. With nothing to send, it only calibrates. With no --budget, it
takes 20 starts at most."""
_EXAMPLES = """\
  treeplay ab --serve './serve.sh {image}' --vary image=v1,v2 --trace agentic.jsonl --conc 128
  treeplay ab --serve './serve.sh {flag}' --vary flag=,--enable-torch-compile --budget 1h

exit codes: 0 no regression shown, 1 a regression, 2 bad input, or sides that cannot be compared,
3 undecided: give it more time with --resume"""


def build_parser() -> Parser:
    return parser_for("ab", "--vary NAME=A,B", _DESCRIPTION, _EXAMPLES)


def main(argv: list[str]) -> int:
    return conduct("ab", build_parser(), argv)
