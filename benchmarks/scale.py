"""Measure how cost grows with the traces, prompts, run and streams, and check timing accuracy.

python -m benchmarks.scale WEKA_TRACES --tokenizer FOLDER [--only NAME ...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks import meter, peer
from benchmarks.known_server import Timing, ask, known_server
from tests.sim.launch import simulator

FAULTS = ("http503", "http500", "hangup", "error", "cut", "drop", "abort", "malformed")


def run(args, timing: Timing, *flags: object):
    out = Path(tempfile.mkdtemp(dir=args.scratch))
    with known_server(timing) as url:
        began_s = time.monotonic()
        process = meter.start_treeplay(url, out, "--tokenizer", args.tokenizer, *flags)
        readings = meter.follow(process, every_s=0.1)
        account = ask(url, "/account")
    first_s = account["first_request_s"]
    start = f"{meter.cpu_until(readings, first_s):.1f} CPU s and {first_s - began_s:.1f} s to start"
    return meter.result_in(out), account, f"{start}, {meter.peak_mb(readings):.0f} MB at peak", out


def records_in(out: Path):
    with (out / "requests.jsonl").open() as file:
        yield from map(json.loads, file)


def each_trace(args):
    folder = args.scratch / "traces"
    if not folder.exists():
        peer.write_traces(args.traces, folder)
    return [path.read_bytes() for path in sorted(folder.iterdir())]


def trace_set(args):
    lines = each_trace(args)
    for name, data in (
        ("small", lines[:160]),
        ("large", lines * (2**31 // sum(map(len, lines)) + 1)),
    ):
        path = args.scratch / f"{name}.jsonl"
        with path.open("wb") as file:
            file.writelines(data)
        flags = ["--trace", path, "--conc", 128, "--duration", 10, "--grace", 0]
        cost = run(args, Timing(0.05, 0.2, 10), *flags)[2]
        yield f"{path.stat().st_size / 1e9:.2f} GB trace set: {cost}"
        path.unlink()


def prompts(args):
    for tokens in (90_000, 900_000):
        flags = [
            "--isl",
            tokens,
            "--osl",
            100,
            "--range-ratio",
            1,
            "--conc",
            128,
            "--requests",
            256,
        ]
        result, _, cost, _ = run(args, Timing(2.0, 0.2, 10), *flags, "--warmup-requests", 0)
        yield f"128 prompts of {tokens:,} tokens at once: {cost}, {result['requests']}"


def length(args):
    for seconds in (20, 200):
        flags = ["--trace", args.traces, "--conc", 128, "--time-scale", 0, "--duration", seconds]
        result, _, cost, _ = run(args, Timing(0.5, 0.2, 100), *flags)
        yield f"{seconds} s, {result['requests']['ok']:,} real requests: {cost}"


def streams(args):
    flags = ["--isl", 1024, "--osl", 1024, "--conc", 4096, "--workers", 1, "--duration", 30]
    result, _, cost, _ = run(
        args, Timing(0.5, 0.2, 10), *flags, "--warmup-requests", 0, "--grace", 0
    )
    client, peak = result["client"], result["concurrency"]["peak_requests"]
    yield (
        f"{peak:,} streams in one worker: {cost}, {client['cpu']:.0%} of a core, loop lag p99 "
        f"{client['loop_lag_ms']['p99']:.1f} ms, {result['requests']}, valid: {result['valid']}"
    )


def accuracy(args):
    flags = ["--trace", args.traces, "--conc", 128, "--time-scale", 0, "--duration", 60]
    result, account, _, _ = run(args, Timing(0.05, 0.02, 2.5), *flags)
    start_s = result["window"]["start_unix"] - (time.time() - time.monotonic())
    tenths = sorted((int(tenth), count) for tenth, count in account["tokens_by_tenth"].items())
    edges_s, sent = [(t + 1) / 10 for t, _ in tenths], np.cumsum([count for _, count in tenths])
    tok_s = np.diff(np.interp([start_s, start_s + 60], edges_s, sent))[0] / 60
    yield f"tok/s {result['output_tok_s']:,.1f}; the server wrote {tok_s:,.1f}"
    yield f"acceptance length {result['accept_length']['mean']:.3f}; the server was set to 2.5"
    yield f"median TTFT {result['ttft_ms']['p50']:.2f} ms; the server was set to 50"


def replay(args):
    def requests_of(entry):
        for item in entry["requests"]:
            yield from requests_of(item) if "requests" in item else [item]

    traces = map(json.loads, each_trace(args))
    recorded = Counter((t["id"], r["in"], max(r["out"], 1)) for t in traces for r in requests_of(t))
    flags = ["--trace", args.traces, "--once", "--time-scale", 0, "--conc", 32]
    result, account, cost, out = run(args, Timing(0.03, 0, 1e6), *flags)
    sent = Counter(
        (r["trace"], r["asked_prompt_tokens"], r["output_tokens"]) for r in records_in(out)
    )
    yield (
        f"{account['requests']:,} requests served in {result['window']['seconds']:.0f} s, "
        f"{(recorded - sent).total()} missing, {(sent - recorded).total()} extra; {cost}; "
        f"valid: {result['valid']}"
    )


def soak(args):
    out, faults = args.scratch / "soak", [f"--fault={kind}=0.002" for kind in FAULTS]
    flags = ["--isl", 64, "--osl", 8, "--conc", 64, "--requests", args.soak_requests]
    with simulator("--instant", "--disable-radix-cache", *faults) as url:
        process = meter.start_treeplay(url, out, *flags, "--warmup-requests", 0)
        readings = meter.follow(process, lambda: ask(url, "/sim/stats"), every_s=1)
        stats = ask(url, "/sim/stats")
    yield f"the simulator received {stats['received']:,}: {stats['outcomes']}"
    result = meter.result_in(out)
    causes = {group["cause"]: group["count"] for group in result["failures"]}
    yield f"treeplay: {result['requests']}, {causes}"
    for share in (0.1, 0.5, 0.99):
        at = next(r for r in readings if r.extra["received"] >= share * stats["received"])
        yield f"at {share:.0%}: {at.memory_mb:.0f} MB, {at.open_files} open files"
    began_s = time.monotonic()
    report = subprocess.Popen(
        [sys.executable, meter.BENCH, "report", out], stdout=subprocess.DEVNULL
    )
    memory_mb = meter.peak_mb(meter.follow(report, every_s=0.1))
    yield f"result and report rebuilt in {time.monotonic() - began_s:.1f} s and {memory_mb:.0f} MB"


def main() -> None:
    cases = {c.__name__: c for c in (trace_set, prompts, length, streams, accuracy, replay, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    parser.add_argument("--tokenizer", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument("--soak-requests", type=int, default=1_000_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = Path(scratch)
        for name in args.only:
            for line in cases[name](args):
                print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
