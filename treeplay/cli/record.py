"""`treeplay record`: a proxy that writes what passes through it as a trace."""

import asyncio
import signal
from pathlib import Path

from treeplay.cli import screen
from treeplay.cli.parser import Parser
from treeplay.file_limit import raise_file_limit
from treeplay.record.notices import RecordedCounts
from treeplay.record.proxy import Recording, record
from treeplay.record.upstream import parse_upstream
from treeplay.reports.text import printable_line
from treeplay.values import count, duration, utf8

DESCRIPTION = """\
Pass chat completions, Messages and Responses on to a server, and write them as a trace. It keeps
times, token counts and keyed hashes: no text, header or key."""
EXAMPLES = """\
  treeplay record --upstream gpu-node:30000 --port 8080 --out agents.jsonl
  treeplay record --upstream https://api.anthropic.com --port 8080 --out claude.jsonl
  ANTHROPIC_BASE_URL=http://127.0.0.1:8080 claude      # then point the agent at it"""


def build_parser() -> Parser:
    parser = Parser("treeplay record", DESCRIPTION, EXAMPLES)
    add = parser.add_argument
    add("--upstream", required=True, type=utf8, metavar="URL", help="the server to forward to")
    add("--out", required=True, metavar="FILE", help="a new file, or a recording to add to")
    add("--port", type=count, default=8080, metavar="N", help="default 8080; 0 picks a free one")
    add("--host", type=utf8, default="127.0.0.1", help="to listen on; default %(default)s")
    add("--keep-text", action="store_true", help="write prompts and replies in place of hashes")
    add("--ca-cert", metavar="FILE", help="a private CA to verify the upstream's TLS against")
    add("--grace", type=duration, default=30.0, metavar="T", help="for requests, at the end (30)")
    return parser


def main(argv: list[str]) -> int:
    import uvloop

    args = build_parser().parse(argv)
    upstream, out = parse_upstream(args.upstream, args.ca_cert), Path(args.out)
    raise_file_limit()
    wanted = Recording(upstream, args.host, args.port, out, args.keep_text, args.grace)
    tally = uvloop.run(_record_until_signalled(wanted))
    failed = f", {tally.failed:,} of them failed" if tally.failed else ""
    missed = f"; {tally.missed:,} more passed unrecorded" if tally.missed else ""
    screen.show(
        f"recorded {tally.recorded:,} requests to {printable_line(args.out)}{failed}{missed}"
    )
    return 1 if tally.missed else 0


async def _record_until_signalled(wanted: Recording) -> RecordedCounts:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)

    def announce(url: str) -> None:
        screen.show(f"listening on {url}")
        kept = "with their text" if wanted.keeps_text else "as hashes, with no text"
        screen.note(f"recording requests to {wanted.upstream.url} {kept}; Ctrl-C stops it")

    return await record(wanted, signals, announce, lambda text: screen.note(f"treeplay: {text}"))
