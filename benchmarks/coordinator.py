"""Measure what the coordinator costs at a million chunks a second, with its files included.

python -m benchmarks.coordinator [--streams N] [--tokens N]

It is a whole run, but no small machine could read that many chunks. So the workers only pretend:
they report what real ones would of streams of 50 one-token chunks a second. It takes a minute.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import meter
from benchmarks.known_server import Timing, known_server

_WITH_PRETENDERS = """
import runpy, treeplay.replay.send.workers as workers
workers.WORKER_MODULE = "benchmarks.pretend_worker"
runpy.run_module("treeplay", run_name="__main__")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=20_480)
    parser.add_argument("--tokens", type=int, default=1024, help="of each reply")
    parser.add_argument("--workers", type=int, default=16)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as out, known_server(Timing()) as url:
        flags = ["--url", url, "--out", out, "--conc", args.streams, "--workers", args.workers]
        flags += ["--isl", 1024, "--osl", args.tokens, "--range-ratio", 1, "--warmup-requests", 0]
        flags += ["--warmup", 10, "--duration", 30, "--grace", 0]
        command = [sys.executable, "-c", _WITH_PRETENDERS, *map(str, flags)]
        subprocess.run(command, cwd=meter.BENCH.parent, capture_output=True)
        result = meter.result_in(Path(out))
        coordinator = json.loads(Path(out, "state.json").read_text())["processes"][-1]
    if result["status"] != "complete":
        sys.exit(f"the run was cut short: {result['warnings'][0]}")
    chunks_s, cpu = result["output_tok_s"], coordinator["cpu_s"] / coordinator["seconds"]
    lag = result["client"]["send_lag_ms"]
    print(
        f"{chunks_s:,.0f} chunks and {chunks_s / args.tokens:,.0f} requests a second take "
        f"{cpu:.0%} of a core and {coordinator['peak_rss_mb']:.0f} MB; "
        f"requests leave {lag['p50']:.1f} ms late at p50, and {lag['p99']:.0f} ms at p99"
    )


if __name__ == "__main__":
    main()
