"""Score how often `compare` is right about the verdict, the size and the cause.

usage: python -m benchmarks.verdict real [ARCHIVE...]
       python -m benchmarks.verdict simulated TRACES [--pairs 100] [--keep DIR] [--only TRUTH,...]

`real` judges the recorded runs of tests/recorded. `simulated` makes its runs first, as
verdict_runs.py describes. `compare` has its default thresholds. benchmarks/experiments.py has the
same for `ab`, `bisect` and `tune`.

The judging uses only the public API. To score another release on the same runs, make them with
--keep, and then run this file with `python -P` and that release's checkout in PYTHONPATH.
"""

import argparse
import itertools
import multiprocessing
import shutil
import sys
import tarfile
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import treeplay

RECORDED = Path(__file__).resolve().parents[1] / "tests" / "recorded"
CAUSES = (
    *("step_time", "accept_length", "prefix_hit", "prefill_speed", "imbalance", "queueing"),
    *("front_end-x2", "front_end-x5"),
)
BASELINES = 5
_NOISY_TRIALS_A_SEED = 10

# For each archive: the runs in which nothing was changed, and then for each other run the
# baselines that share its flags and the factors that were really slowed.
_LARGE = ["same-1a", "same-1b", "same-2a", "same-2b"]
_SMALL = ["same-1", "same-2", "same-3"]
_CALIBRATED = [f"{start}-{again}" for start in range(4) for again in (1, 2)]
_HELD_OUT = [f"same-{start}" for start in range(1, 7)]
REAL = {
    "held-out": (
        _HELD_OUT,
        {
            name: (_HELD_OUT, {"step_time"})
            for name in ("kv-splits-7", "kv-splits-3", "small-graphs")
        },
    ),
    "changes": (
        ["same-1", "same-2", "same-3", "same-4"],
        {
            "kv-splits": (["same-1", "same-2"], {"step_time", "prefill_speed"}),
            "fallback": (["same-3", "same-4"], {"step_time", "prefill_speed"}),
            "no-overlap": (["same-3", "same-4"], {"step_time"}),
            "stalls": (["same-3", "same-4"], {"stalls", "step_time"}),
            "max-running": (["same-3", "same-4"], {"queueing"}),
            "small-chunks": (["same-3", "same-4"], {"prefill_speed"}),
        },
    ),
    "large": (
        _LARGE,
        {name: (_LARGE, {"step_time"}) for name in ("steps-1a", "steps-2a")}
        | {name: (_LARGE, {"prefill_speed"}) for name in ("prefill-1b", "prefill-2b")},
    ),
    "small": (
        _SMALL,
        {
            "no-graphs": (_SMALL, {"step_time"}),
            "small-cache": (_SMALL, {"prefix_hit"}),
            "small-chunks": (_SMALL, {"prefill_speed"}),
        },
    ),
    "calibrated": (_CALIBRATED, {"0-front": (_CALIBRATED, {"front_end"})}),
}


def judged(base, new):
    """Return the verdict, the blamed factors, and the change in the decode step."""
    [point] = treeplay.compare(base, new).points
    factors = {each.name: each.change for each in point.cause.factors} if point.cause else {}
    blamed = point.cause.blamed if point.verdict == "regressed" and point.cause else []
    return point.verdict, blamed, factors.get("step_time")


def servers_own_step_ms(run):
    """Return SGLang's mean time for a decode step during the replay."""
    series = treeplay.open_run(run).result.server_metrics.series
    seconds, steps = (
        sum(map(sum, series.known(name, 0, float("inf"))))
        for name in ("timed_decode_s", "timed_steps")
    )
    return 1000 * seconds / steps if steps else None


def _print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _print_head(*more):
    _print_row("truth", "unchanged", "too noisy", "improved", "regressed", *more)


def _print_outcomes(name, outcomes, right=(), *more):
    counts = Counter(verdict for verdict, *_ in outcomes)
    verdicts = [counts[each] for each in ("unchanged", "too_noisy", "improved", "regressed")]
    first = sum(bool(blamed) and blamed[0] in right for _, blamed, _ in outcomes)
    wrong = Counter(cause for _, blamed, _ in outcomes for cause in blamed if cause not in right)
    _print_row(name, *verdicts, first if right else "", dict(wrong) or 0, *more)


def _span(changes):
    known = [change for change in changes if change is not None]
    return f"{min(known):+.1%} to {max(known):+.1%}" if known else ""


def real(args, scratch):
    _print_head("blamed first", "wrongly blamed", "step", "the server's own")
    for archive in args.archives or REAL:
        with tarfile.open(RECORDED / f"{archive}.tar.xz") as file:
            file.extractall(scratch, filter="data")
        same, changed = REAL[archive]
        rows = {"unchanged": (list(itertools.permutations(same, 2)), ())}
        for name, (bases, right) in changed.items():
            rows[name] = [(base, name) for base in bases], right
        for name, (pairs, right) in rows.items():
            pairs = [[scratch / archive / run for run in pair] for pair in pairs]
            outcomes = [judged(*pair) for pair in pairs]
            own_ms = [list(map(servers_own_step_ms, pair)) for pair in pairs]
            own = _span(new / base - 1 for base, new in own_ms if base)
            step = _span(change for *_, change in outcomes)
            _print_outcomes(f"{archive}: {name}", outcomes, right, step, own)


def _run(args, seed, folder, name):
    if not (folder / name / "result.json").exists():
        from benchmarks.verdict_runs import make_run

        make_run(args, seed, folder / name)
    return folder / name


def _judge_seed(args, scratch, seed):
    """Judge one seed's pairs, which share a workload and a baseline but no other launch."""
    run, place = partial(_run, args, seed, scratch / str(seed)), seed - args.first_seed
    truths = [each for each in args.only if each != "noisy"]
    truths = truths if place < args.pairs else [each for each in truths if each == "nothing"]
    trials = [(truth, [run("base")], run(truth)) for truth in truths]
    if "noisy" in args.only and place < args.pairs / 5:
        # To save time, these trials share their runs: each run is judged against five others.
        runs = [run(f"noisy.{at}") for at in range(_NOISY_TRIALS_A_SEED)]
        for at, new in enumerate(runs):
            others = (runs[at + 1 :] + runs[:at])[:BASELINES]
            trials += [("noisy, one baseline", others[:1], new), ("noisy, five", others, new)]
    outcomes = [(truth, judged(base, new)) for truth, base, new in trials if not args.make_only]
    if not args.keep:
        shutil.rmtree(scratch / str(seed), ignore_errors=True)
    return outcomes


def simulated(args, scratch):
    seeds = range(args.first_seed, args.first_seed + 2 * args.pairs)
    with multiprocessing.Pool(args.processes) as pool:
        by_seed = pool.map(partial(_judge_seed, args, args.keep or scratch), seeds, 1)
    outcomes = list(itertools.chain.from_iterable(by_seed))
    _print_head("blamed first", "wrongly blamed")
    for truth in dict.fromkeys(name for name, _ in outcomes):
        right = {truth.partition("-")[0]} if truth in CAUSES else ()
        _print_outcomes(truth, [each for name, each in outcomes if name == truth], right)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    of_real, of_simulated = parts.add_parser("real"), parts.add_parser("simulated")
    of_real.set_defaults(part=real)
    of_real.add_argument("archives", nargs="*", help=f"of {', '.join(REAL)}")
    of_simulated.set_defaults(part=simulated)
    add = of_simulated.add_argument
    add("trace")
    add("--pairs", type=int, default=100, help="for each cause; twice as many are unchanged")
    add("--first-seed", type=int, default=0)
    add("--only", type=lambda text: text.split(","), default=["nothing", *CAUSES, "noisy"])
    add("--server", choices=("together", "apart", "split", "saturated"), default="together")
    add("--bare", action="store_true", help="with no calibration")
    add("--keep", type=Path, help="a folder that keeps the runs for next time")
    add("--make-only", action="store_true", help="make the runs, and judge none")
    add("--processes", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        args.part(args, Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
