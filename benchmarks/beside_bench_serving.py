"""Run treeplay and sglang.bench_serving in turn, at equal load on one real SGLang.

Run it with a Python that has SGLang, against a server that you started:

    python benchmarks/beside_bench_serving.py URL MODEL_FOLDER --pairs 12
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from sglang.benchmark import serving  # once, as it takes longer to import than a run lasts

BENCH = Path(__file__).parent.parent / "bench.py"


def theirs(args, folder):
    with urllib.request.urlopen(f"{args.url}/v1/models") as page:
        name = json.load(page)["data"][0]["id"]
    flags = (
        f"--backend sglang-oai-chat --base-url {args.url} --served-model-name {name} "
        f"--dataset-name random-ids --random-input-len {args.isl} --random-output-len {args.osl} "
        f"--random-range-ratio 1 --num-prompts {args.conc} --max-concurrency {args.conc} "
        "--flush-cache --disable-tqdm"
    )

    def run():
        sys.argv[1:] = [*flags.split(), "--model", args.model, "--output-file", f"{folder}/r.json"]
        with contextlib.redirect_stdout(None):
            serving.cli_main()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    return json.loads(Path(folder, "r.json").read_text())["output_throughput"], ""


def ours(args, folder):
    flags = (
        f"--url {args.url} --isl {args.isl} --osl {args.osl} --range-ratio 1 --conc {args.conc} "
        f"--requests {args.conc} --warmup-requests 0 --flush-cache --json"
    )
    greedy = ("--extra-body", '{"temperature": 0}')  # as bench_serving's requests are
    command = [sys.executable, BENCH, *flags.split(), *greedy, "--out", f"{folder}/run"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    cpu = result["server_metrics"].get("front_end_cpu")
    says_so = any("process was the limit" in warning for warning in result["warnings"])
    return result["output_tok_s"], f"server's CPU {cpu}{', called the limit' if says_so else ''}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    for name, default in (("pairs", 12), ("conc", 256), ("isl", 1024), ("osl", 512)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args, ratios = parser.parse_args(), []
    for pair in range(-1, args.pairs):  # the first only warms the server up
        rates = {}
        for tool in (ours, theirs)[:: 1 if pair % 2 else -1]:
            with tempfile.TemporaryDirectory() as folder:
                rates[tool] = tool(args, folder)
        (our_rate, note), (their_rate, _) = rates[ours], rates[theirs]
        ratios += [our_rate / their_rate] if pair >= 0 else []
        line = f"treeplay {our_rate:,.0f} tok/s, bench_serving {their_rate:,.0f}; {note}"
        if len(ratios) > 1:
            error = statistics.stdev(ratios) / math.sqrt(len(ratios))
            line += f"; ratio of {len(ratios)} pairs {statistics.mean(ratios):.3f} ± {error:.3f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
