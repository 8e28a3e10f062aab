"""`treeplay record` runs a proxy that writes the requests passing through it as traces."""

import asyncio
from pathlib import Path

from treeplay.cli.parser import Parser
from treeplay.cli.terminal import screen
from treeplay.cli.terminal.signals import stop_signals
from treeplay.file_limit import raise_file_limit
from treeplay.record.events import RecordedCounts
from treeplay.record.proxy import RecordOptions, record
from treeplay.record.upstream import parse_upstream
from treeplay.reports.text import printable_line
from treeplay.values import count, count_of, duration, utf8

_DESCRIPTION = """\
Forward Chat Completions, Messages and Responses requests to a server, and record them as traces.
The recording holds times, token counts and keyed hashes, and no text, headers or API keys."""
_EXAMPLES = """\
  treeplay record --upstream gpu-node:30000 --port 8080 --out agents.jsonl
  treeplay record --upstream https://api.anthropic.com --port 8080 --out claude.jsonl
  ANTHROPIC_BASE_URL=http://127.0.0.1:8080 claude      # then point the agent at the proxy"""


def build_parser() -> Parser:
    parser = Parser("treeplay record", _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    add(
        "--upstream",
        required=True,
        type=utf8,
        metavar="URL",
        help="the server to forward requests to",
    )
    add(
        "--out",
        required=True,
        metavar="FILE",
        help="the file to record to: a new one, or an earlier recording to append to",
    )
    add(
        "--port",
        type=count,
        default=8080,
        metavar="PORT",
        help="the port to listen on; 0 picks a free one (default: %(default)s)",
    )
    add(
        "--host",
        type=utf8,
        default="127.0.0.1",
        help="the address to listen on (default: %(default)s)",
    )
    add(
        "--keep-text",
        action="store_true",
        help="record the text of prompts and replies, rather than hashes",
    )
    add(
        "--ca-cert",
        metavar="FILE",
        help="the certificate of a private CA to verify the upstream's TLS against",
    )
    add(
        "--grace",
        type=duration,
        default=30.0,
        metavar="DURATION",
        help="how long to wait for requests in flight when the proxy is stopped "
        "(default: %(default)g s)",
    )
    return parser


def main(argv: list[str]) -> int:
    import uvloop

    args = build_parser().parse(argv)
    upstream = parse_upstream(args.upstream, args.ca_cert)
    raise_file_limit()
    recording = RecordOptions(
        upstream, args.host, args.port, Path(args.out), args.keep_text, args.grace
    )
    counts = uvloop.run(_record_until_signalled(recording))
    line = f"recorded {count_of(counts.recorded, 'request')} to {printable_line(args.out)}"
    if counts.failed:
        line += f", {counts.failed:,} of them failed"
    if counts.missed:
        line += f"; {counts.missed:,} more passed unrecorded"
    screen.show(line)
    return 1 if counts.missed else 0


async def _record_until_signalled(recording: RecordOptions) -> RecordedCounts:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)

    def announce(url: str) -> None:
        screen.show(f"listening on {url}")
        form = "with their text" if recording.keeps_text else "as hashes, with no text"
        screen.note(f"recording requests to {recording.upstream.url} {form}; Ctrl-C stops it")

    return await record(recording, signals, announce, lambda text: screen.note(f"treeplay: {text}"))
