"""How often `compare` is right, of the verdict and of the cause. Simulated.

usage: python -m benchmarks.verdict TRACES [--pairs 100] [--only TRUTH,...] [--server NAME] [--bare]

128 trees play for 10 minutes in virtual time, on 8 ranks that step together, after a calibration.
Each pass varies by 2% and each start by 0.3%. `compare` has its default thresholds and one
baseline. The pairs of one truth are independent: each has a workload seed and two starts of its
own. A seed's baseline serves once for each truth.
"""

import argparse
import multiprocessing
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import treeplay
from benchmarks.virtual_run import virtual_run
from treeplay.experiments.plan.corpus import KeptCorpus
from treeplay.metrics.summary import summarize
from treeplay.metrics.table import Table
from treeplay.replay.supply import read_options
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.store.folder import RESULT, to_json

ENGINE = EngineSettings(dp_size=8, enable_dp_attention=True)
SPEED = Speed(
    step_ms_per_mtok=4.0,
    step_jitter=0.02,
    start_jitter=0.003,
    prefill_tok_s=100e3,
    prefill_halves_at=200_000,
    front_us_per_prompt_token=0.5,
    front_us_per_token=20.0,
)
SERVERS = {
    "together": {},
    "apart": {"enable_dp_attention": False},
    "split": {"prefill_ranks": 4},
    "saturated": {"max_running_requests": 2},
}
_STEPS = ("step_ms", "step_ms_per_request", "step_ms_per_mtok")
_FRONT_END = ("front_us_per_prompt_token", "front_us_per_token")


def _times(names, factor):
    return {name: getattr(SPEED, name) * factor for name in names}


# By the factor that is to be blamed: the changes to the engine, and to its speed.
TRUTHS = {
    "nothing": ({}, {}),
    "step_time": ({}, _times(_STEPS, 1.02)),
    "accept_length": ({}, _times(["accept_length"], 0.95)),
    "prefix_hit": ({"max_total_tokens": 1_500_000}, {}),
    "prefill_speed": ({}, _times(["prefill_tok_s"], 1 / 1.2)),
    "imbalance": ({}, {"routing_skew": 0.5}),
    "queueing": ({"max_running_requests": 3}, {}),
    "front_end": ({}, _times(_FRONT_END, 2)),
}


@cache
def _corpus(trace):
    return KeptCorpus(trace, read_options(Settings(trace=trace)))


def _run(args, seed, truth, path):
    if not (path / RESULT).exists():
        shutil.rmtree(path, ignore_errors=True)
        settings = Settings(
            trace=args.trace,
            conc=128,
            duration=60.0 * args.minutes,
            grace=600.0,
            max_context=1_000_000,
            seed=seed,
            calibrate=not args.bare,
        )
        own_engine, own_speed = TRUTHS.get(truth, ({}, {}))
        start = random.Random(f"{seed}/{truth}").getrandbits(31) + 1
        engine = replace(ENGINE, random_seed=start, **SERVERS[args.server] | own_engine)
        folder = virtual_run(
            settings, engine, replace(SPEED, **own_speed), path, _corpus(args.trace)
        )
        (path / RESULT).write_bytes(to_json(summarize(folder, Table(folder))))
    return path


def _judge_seed(args, scratch, seed):
    folder = scratch / str(seed)
    base, outcomes = _run(args, seed, "base", folder / "base"), []
    for truth in args.only:
        point = treeplay.compare(base, _run(args, seed, truth, folder / truth)).points[0]
        blamed = point.cause.blamed if point.verdict == "regressed" and point.cause else []
        outcomes.append((truth, point.verdict, blamed))
    if not args.keep:
        shutil.rmtree(folder)
    return outcomes


def _report(outcomes, args):
    """Prints the table of truth against blame, and says whether the targets are met."""
    causes, pairs, is_met = [*TRUTHS][1:], args.pairs, True
    heads = [
        "truth",
        "unchanged",
        "too_noisy",
        "improved",
        "regressed",
        *causes,
        "none",
        "a wrong one",
    ]
    print("| " + " | ".join(heads) + " |")
    for truth in args.only:
        own = [(verdict, blamed) for each, verdict, blamed in outcomes if each == truth]
        counts = Counter(verdict for verdict, _ in own)
        counts.update(b[0] if b else "none" for verdict, b in own if verdict == "regressed")
        counts["a wrong one"] = sum(bool(set(blamed) - {truth}) for _, blamed in own)
        print("| " + " | ".join([truth, *(str(counts[head]) for head in heads[1:])]) + " |")
        if truth == "nothing":
            is_met &= counts["unchanged"] >= 0.9 * pairs and counts["regressed"] <= 0.01 * pairs
        else:
            is_met &= counts[truth] >= 0.9 * pairs and counts["a wrong one"] <= 0.02 * pairs
            is_met &= truth != "step_time" or counts["regressed"] >= 0.95 * pairs
    return is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--only", type=lambda text: text.split(","), default=[*TRUTHS])
    parser.add_argument("--server", choices=SERVERS, default="together")
    parser.add_argument("--bare", action="store_true", help="with no calibration")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs for next time")
    parser.add_argument("--processes", type=int)
    args, began = parser.parse_args(), time.monotonic()
    seeds = range(args.first_seed, args.first_seed + args.pairs)
    with tempfile.TemporaryDirectory() as scratch, multiprocessing.Pool(args.processes) as pool:
        judged = pool.map(partial(_judge_seed, args, args.keep or Path(scratch)), seeds, 1)
    is_met = _report([outcome for each in judged for outcome in each], args)
    print(f"{'met' if is_met else 'MISSED'}, in {time.monotonic() - began:.0f} s")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
