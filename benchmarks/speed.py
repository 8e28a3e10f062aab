"""Measure the cost of treeplay, the AgentX harness and a bare socket reader, on one server.

python -m benchmarks.speed WEKA_TRACES --tokenizer FOLDER [--aiperf PATH] [--only CASE ...]

All cases take about 6 minutes, and 15 with the peer. They want the machine to themselves.
"""

import argparse
import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import uvloop

from benchmarks import meter, peer
from benchmarks.known_server import Timing, ask, known_server

STREAMS = 128
STREAM_TOKENS = 500
PACED = Timing(ttft_s=0.05, step_s=0.02)
QUICK = Timing(ttft_s=0.05, step_s=0.01)
AT_ONCE = Timing(ttft_s=0.02, tokens_per_step=1e6)


@dataclass
class Measured:
    readings: list[meter.Reading]
    account: dict
    ttft_s: dict[str, float]  # by request id

    def added_delay_ms(self, percent: int) -> float:
        held_s = self.account["held_s"]
        return 1000 * np.percentile([s - held_s[name] for name, s in self.ttft_s.items()], percent)


def folder_mb(folder: Path) -> float:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).lstat().st_blocks * 512
    return total / 2**20


def measure(tool, args, traces: Path, timing: Timing, conc: int, seconds: int) -> Measured:
    seconds = round(seconds * args.length)
    with tempfile.TemporaryDirectory(prefix="b") as name, known_server(timing) as url:
        scratch = Path(name)

        def probe() -> dict:
            return ask(url) | {"disk_mb": sum(folder_mb(scratch / f) for f in ("tmp", "home"))}

        with tool(args, traces, scratch, url, conc, seconds) as (process, read_ttfts):
            readings = meter.follow(process, probe, shared=tool is harness)
        return Measured(readings, ask(url, "/account"), read_ttfts())


@contextlib.contextmanager
def treeplay(args, traces, scratch, url, conc, seconds):
    def read_ttfts() -> dict[str, float]:
        records = map(json.loads, (out / "requests.jsonl").read_text().splitlines())
        return {
            record["request_id"]: (record["first_token_ns"] - record["sent_ns"]) / 1e9
            for record in records
            if record["phase"] == "measure" and record["first_token_ns"]
        }

    out, env = scratch / "run", peer.environment(scratch, args.tokenizer)
    flags = ["--trace", traces, "--conc", conc, "--duration", seconds, "--preset", "agentx"]
    flags += ["--tokenizer", args.tokenizer]
    yield meter.start_treeplay(url, out, *flags, program=args.treeplay, env=env), read_ttfts


@contextlib.contextmanager
def harness(args, traces, scratch, url, conc, seconds):
    def read_ttfts() -> dict[str, float]:
        lines = (scratch / "artifacts" / "profile_export.jsonl").read_text().splitlines()
        return {
            row["metadata"]["x_request_id"]: row["metrics"]["time_to_first_token"]["value"] / 1000
            for row in map(json.loads, lines)
            if row["metadata"]["benchmark_phase"] == "profiling"
            and "time_to_first_token" in row["metrics"]
        }

    words = peer.command(args.aiperf, traces, scratch, url, conc, seconds, "m")
    with peer.started(words, scratch, args.tokenizer) as process:
        yield process, read_ttfts


@contextlib.contextmanager
def bare_reader(args, traces, scratch, url, conc, seconds):
    code = f"from benchmarks.speed import read_bare; read_bare({url!r}, {conc}, {seconds})"
    yield subprocess.Popen([sys.executable, "-c", code]), dict


def read_bare(url: str, streams: int, seconds: int) -> None:
    """Take the bytes, and look only for the end of each reply. No client can cost less."""
    body = b'{"max_tokens":%d,"stream_options":{"continuous_usage_stats":true}}' % STREAM_TOKENS
    request = b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (
        len(body),
        body,
    )

    class Reader(asyncio.Protocol):
        def connection_made(self, transport) -> None:
            self.write = transport.write
            self.write(request)

        def data_received(self, data: bytes) -> None:
            if data.endswith(b"0\r\n\r\n"):
                self.write(request)

    async def read() -> None:
        host, port = url.removeprefix("http://").split(":")
        for _ in range(streams):
            await asyncio.get_running_loop().create_connection(Reader, host, int(port))
            await asyncio.sleep(0.003)
        await asyncio.sleep(seconds)

    uvloop.run(read())


def write_streams(folder: Path) -> Path:
    """Write traces with small prompts, long outputs and no pauses."""
    folder.mkdir(exist_ok=True)
    for number in range(8):
        shape = {"type": "s", "model": "m", "in": 64, "out": STREAM_TOKENS, "hash_ids": [1]}
        requests = [shape | {"t": turn * 0.01, "api_time": 0.01} for turn in range(200)]
        trace = {"id": f"t{number}", "models": ["m"], "block_size": 64, "hash_id_scope": "local"}
        (folder / f"{number}.json").write_text(json.dumps(trace | {"requests": requests}))
    return folder


def write_hurried(source: Path, folder: Path, count: int, longest_gap_s: float, first=0) -> Path:
    """Write real traces with their pauses cut short, so that a minute holds enough requests."""
    if folder.exists():
        return folder
    peer.write_traces(source, folder, count, first=first)
    for path in folder.iterdir():
        trace, at_s = json.loads(path.read_bytes()), 0.0
        trace["requests"] = [each for each in trace["requests"] if each["type"] != "subagent"]
        times_s = [each["t"] for each in trace["requests"]]
        for each, gap_s in zip(trace["requests"], np.diff([times_s[0], *times_s]), strict=True):
            at_s += min(max(gap_s, 0.001), longest_gap_s)
            each |= {"t": at_s, "api_time": 0}
        path.write_text(json.dumps(trace))
    return folder


def start(tool, args) -> dict[str, float]:
    traces = write_hurried(args.traces, args.scratch / "real", 100, 1, args.first_trace)
    run = measure(tool, args, traces, PACED, STREAMS, 90)
    print(f"{tool.__name__}: {len(run.ttft_s)} TTFTs", file=sys.stderr)
    first_s = run.account["first_request_s"]
    return {
        "CPU to the first request, s": meter.cpu_until(run.readings, first_s),
        "peak memory, MB": meter.peak_mb(run.readings),
        "scratch disk, MB": max(reading.extra["disk_mb"] for reading in run.readings),
        "delay added to TTFT at p50, ms": run.added_delay_ms(50),
        "delay added to TTFT at p99, ms": run.added_delay_ms(99),
    }


def chunks(timing: Timing, tool, args) -> dict[str, float]:
    def each_us(tool, seconds: int) -> float:
        run = measure(tool, args, write_streams(args.scratch / "streams"), timing, STREAMS, seconds)
        return meter.cpu_us_each(run.readings, "chunks")

    name = f"CPU per chunk at {timing.step_s * 1000:g} ms a step"
    if tool is harness:
        return {f"{name}, µs": each_us(tool, 40)}
    # The floor is taken on both sides of ours, since a shared machine's speed wanders.
    before, ours, after = each_us(bare_reader, 20), each_us(tool, 40), each_us(bare_reader, 20)
    print(f"a bare reader: {before:.1f} µs before and {after:.1f} after", file=sys.stderr)
    return {f"{name}, µs": ours, f"{name}, times a bare reader's": 2 * ours / (before + after)}


def requests(tool, args) -> dict[str, float]:
    traces = write_hurried(args.traces, args.scratch / "hurried", 30, 0.001, args.first_trace)
    run = measure(tool, args, traces, AT_ONCE, 16, 30)
    mean_kb = run.account["prompt_bytes"] / run.account["requests"] / 1000
    print(f"{tool.__name__}: bodies of {mean_kb:.0f} KB", file=sys.stderr)
    return {"CPU per request, ms": meter.cpu_us_each(run.readings, "requests") / 1000}


CASES = {
    "start": start,
    "chunks": partial(chunks, PACED),
    "quick-chunks": partial(chunks, QUICK),
    "requests": requests,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    parser.add_argument("--tokenizer", type=Path, required=True)
    parser.add_argument("--aiperf", type=Path, help="the peer's command; without it, no peer")
    parser.add_argument("--treeplay", type=Path, help="a command to measure for this checkout's")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--first-trace", type=int, default=0, help="skips this many traces")
    parser.add_argument("--length", type=float, default=1, help="scales the length of each run")
    args = parser.parse_args()
    rows = [["", "treeplay", "peer", "peer / treeplay"]]
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = Path(scratch)
        for case in map(CASES.get, args.only):
            ours = case(treeplay, args)
            theirs = case(harness, args) if args.aiperf else {}
            for name, value in ours.items():
                other = theirs.get(name)
                ratio = f"{other / value:.1f}" if other and value else "-"
                rows.append([name, f"{value:,.2f}", f"{other:,.2f}" if other else "-", ratio])
    meter.print_table(rows)


if __name__ == "__main__":
    main()
