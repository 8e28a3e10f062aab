"""`treeplay tune`."""

from treeplay.cli.experiment import conduct, parser_for
from treeplay.cli.parser import Parser

_DESCRIPTION = """\
Find the combination and the --conc (1:512:x2) with the most output for each GPU that meets --slo.
Short runs drop the losers, and the winner is confirmed on a fresh start."""
_EXAMPLES = """\
  treeplay tune --serve './serve.sh {mem} {chunk}' --vary mem=0.8,0.85,0.9 --vary chunk=8192,16384
      --trace agentic.jsonl --conc 32:256:32 --duration 10m --slo ttft_p90=2s --budget 6h

exit codes: 0 a winner is confirmed, 1 none is, 2 bad input"""


def build_parser() -> Parser:
    return parser_for("tune", "--vary NAME=A,B,... --slo LIMITS", _DESCRIPTION, _EXAMPLES)


def main(argv: list[str]) -> int:
    return conduct("tune", build_parser(), argv)
