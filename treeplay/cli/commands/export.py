"""`treeplay export` writes a run as the files that InferenceX reads."""

from pathlib import Path

from treeplay.cli.parser import Parser
from treeplay.cli.terminal import screen

_DESCRIPTION = """\
Write a run as InferenceX's aggregate JSON, and as the AgentX harness's own files.
Metadata such as hw and image is taken from the run's labels, then from InferenceX's
environment variables, then from the server's flags."""
_EXAMPLES = """\
  treeplay export runs/tonight
  RUNNER_TYPE=b200 PRECISION=fp4 treeplay export runs/tonight --out results

exit codes: 0 written, 1 the run is invalid, 2 bad input"""


def build_parser() -> Parser:
    parser = Parser("treeplay export", _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a run, or a folder of runs such as a sweep")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="the folder to write the files to (default: inferencex/ in each run's folder)",
    )
    add("--allow-invalid", action="store_true", help="export an invalid run too, marked as invalid")
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse(argv)

    from treeplay.reports.inferencex.files import export_all

    out = args.out.expanduser() if args.out else None
    all_valid = export_all(args.folder.expanduser(), screen.note, out, args.allow_invalid)
    return 0 if all_valid else 1
