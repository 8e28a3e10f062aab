"""Check the planner's prefix hit rate against SGLang's, at three sizes, with and without HiCache.

    python -m benchmarks.plan_accuracy DIR     # DIR is from tests/sglang-cpu/setup.sh

It starts six servers, one after another, and plays a trace on each with and without its pauses.
With --write-back it starts two for each size instead: one of each write policy.
It exits with 1 if a prediction misses by over 3 points.
"""

import argparse
import contextlib
import itertools
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from treeplay.sim.cache import PrefixCache, block_prompt
from treeplay.store.folder import RunFolder
from treeplay.traces.trace_set import TraceSet

ROOT = Path(__file__).parent.parent
TARGET_POINTS = 3.0
HOST_RATIO = 2
SYNTH = (
    "--sessions 20 --max-context 3k --first-prompt 900 --turns 5 --subagent-turns 4 --osl 3 "
    "--think-time 0.3"
)
LOADS = {
    "none": "--conc 8 --once --time-scale 0",
    "recorded": "--conc 8 --once --tree-idle-cap 2",
}
SERVER = "--max-running-requests 32 --chunked-prefill-size 2048"  # as in sglang.sh
HICACHE = (
    f"--enable-hierarchical-cache --hicache-ratio {HOST_RATIO} --hicache-io-backend direct "
    "--hicache-mem-layout layer_first"
)


def treeplay(*args: object) -> str:
    command = [sys.executable, str(ROOT / "bench.py"), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode > 1:  # 1 can be a busy client, which does not change a count of hits
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def free_port(first: int) -> int:
    for port in range(first, first + 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    sys.exit("no port is free; change --port")


@contextlib.contextmanager
def sglang(built: str, port: int, flags: str, log: Path) -> Iterator[str]:
    command = [str(ROOT / "tests/sglang-cpu/sglang.sh"), built, str(port), *flags.split()]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            while "ready to roll" not in (text := log.read_text()):
                if server.poll() is not None or "already in use" in text:
                    sys.exit(f"SGLang did not start; see {log}")
                time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


class Tiers(NamedTuple):
    size: int
    ratio: int
    policy: str = "write_through"

    @property
    def name(self) -> str:
        return f"{self.size}x{self.ratio}-{self.policy}"

    @property
    def flags(self) -> str:
        return f"--max-total-tokens {self.size} --hicache-write-policy {self.policy}"


def measure(args: argparse.Namespace, trace: Path, tiers: Tiers) -> dict[str, Any]:
    """Return the result of each load on one server."""
    outs = {name: trace.parent / name / tiers.name for name in LOADS}
    if missing := [name for name in LOADS if not (outs[name] / "result.json").exists()]:
        flags = f"{tiers.flags} --page-size 1 {HICACHE if tiers.ratio else ''}"
        log = trace.with_name(f"{tiers.name}.log")
        with sglang(args.built, free_port(args.port), flags, log) as url:
            for name in missing:
                where = "--url", url, "--flush-cache", "--out", outs[name]
                treeplay("--trace", trace, *LOADS[name].split(), *where)
    results = {name: json.loads((outs[name] / "result.json").read_text()) for name in LOADS}
    for name, result in results.items():
        if result["status"] != "complete" or result["requests"]["failed"]:
            sys.exit(f"the run in {outs[name]} did not end well")
    return results


def predict(trace: Path, tiers: Tiers, flags: str) -> Any:
    flags += f" {SERVER} {tiers.flags} --hicache-ratio {tiers.ratio} --json"
    return json.loads(treeplay("plan", trace, *flags.split()))["curves"][0]["points"][0]


def hit_in_real_order(trace: Path, run: Path, tiers: Tiers) -> float:
    """Run the cache model alone, on the requests in the order in which they were served."""
    trees = {tree.trace_id: tree for tree in TraceSet(str(trace)).trees()}
    records = [record for batch in RunFolder(run).records() for record in batch]
    records.sort(key=lambda record: record.sent_ns)
    # The server admits in the order of arrival, whichever first token of a batch is seen first.
    starts_ns = sorted(record.first_token_ns or record.ended_ns for record in records)
    events = [(min(starts_ns[i], r.ended_ns), False, i) for i, r in enumerate(records)]
    events += [(r.ended_ns, True, i) for i, r in enumerate(records)]
    writes_back, leases = tiers.policy == "write_back", {}
    cache = PrefixCache(tiers.size, tiers.size * tiers.ratio, writes_back=writes_back)
    for _, is_end, index in sorted(events):
        record = records[index]
        tree, output_tokens = trees[record.trace], record.asked_output_tokens
        request = tree.requests[record.request]
        prompt = block_prompt(record.play, request.blocks, tree.block_size, request.input_tokens)
        if is_end and index in leases:
            cache.release(leases[index], output_tokens)
        elif not is_end and (lease := cache.admit(prompt, output_tokens)):
            cache.store(lease, prompt.tokens)
            leases[index] = lease
    hit_tokens = sum(lease.device_hit + lease.host_hit for lease in leases.values())
    return hit_tokens / sum(lease.prompt.tokens for lease in leases.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("built", metavar="DIR")
    parser.add_argument("--port", type=int, default=33000, help="the first to try")
    parser.add_argument("--keep", type=Path, help="a folder for the runs; those in it are reused")
    parser.add_argument("--seed", type=int, default=42, help="of the generated trace")
    parser.add_argument("--sizes", type=int, nargs="+", default=[4500, 9000, 24000])
    parser.add_argument("--write-back", action="store_true", help="compare the write policies")
    args = parser.parse_args()
    trace = (args.keep or Path(tempfile.mkdtemp())) / f"seed{args.seed}" / "trace.jsonl"
    if not trace.exists():
        trace.parent.mkdir(parents=True, exist_ok=True)
        treeplay("synth", "--out", trace, "--seed", args.seed, *SYNTH.split())
    print("| pauses | device | host | measured | predicted | error | default speeds | real order |")
    print("| --- " * 8 + "|")
    worst = 0.0
    hosts = [(0,), (HOST_RATIO,)]
    if args.write_back:
        hosts = [(HOST_RATIO, "write_back"), (HOST_RATIO,)]
    for size, host in itertools.product(args.sizes, hosts):
        tiers = Tiers(size, *host)
        for name, result in measure(args, trace, tiers).items():
            real = result["prefix_hit"]
            run = trace.parent / name / tiers.name
            timed = predict(trace, tiers, f"{LOADS[name]} --like {run}")
            untimed = predict(trace, tiers, LOADS[name])
            ordered = hit_in_real_order(trace, run, tiers)
            errors = [100 * (r - real["rate"]) for r in (timed["rate"], untimed["rate"], ordered)]
            cells = [name, f"{size:,}", f"{size * tiers.ratio:,}"]
            cells[-1] += f", {tiers.policy}" if args.write_back else ""
            for hit in (real, timed):
                from_host = f" ({hit['by_tier'].get('host', 0):.1%})" if tiers.ratio else ""
                cells.append(f"{hit['rate']:.1%}{from_host}")
            print("|", " | ".join(cells + [f"{e:+.1f}" for e in errors]), "|", flush=True)
            worst = max(worst, abs(errors[0]))
    return int(worst > TARGET_POINTS)


if __name__ == "__main__":
    sys.exit(main())
