"""Measure in simulation how often `ab`, `bisect` and `tune` are right, and what they cost.

usage: python -m benchmarks.experiments {ab,bisect,tune} TRACES [--trials N]

The server has two ranks with DP attention. Each pass varies by 2% and each launch by 0.3%, and the
steps drift by 0.3% an hour, up or down. A launch takes two minutes. Each trial has its own seed.
"""

import argparse
import multiprocessing
import pickle
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.verdict_runs import SPEED
from benchmarks.virtual_lab import LaunchFailed, VirtualLab, options_of, slower
from treeplay.experiments.strategies.timing import wall_time_s
from treeplay.sim.settings import EngineSettings

ENGINE = EngineSettings(dp_size=2, enable_dp_attention=True)
DRIFT = 0.003
BUILDS = 32
GRID = {
    "mem": ["0.70", "0.74", "0.78", "0.82", "0.86", "0.90", "0.94"],
    "chunk": ["4096", "16384", "65536"],
    "hicache": ["0", "2"],
}
_WEIGHTS = 0.62  # of the memory


def _lab(server, seed):
    return VirtualLab(server, seed, drift_per_hour=DRIFT * random.Random(seed).choice([-1, 1]))


def _load(args, seed):
    return {"trace": args.trace, "seed": seed, "max_context": 200_000, "conc": 16, "duration": 120}


def ab_trial(args, out, seed):
    outcomes = []
    for change in args.changes:
        speeds = {"old": SPEED, "new": slower(SPEED, 1 + change / 100)}
        speeds = {k: replace(v, start_jitter=args.start_jitter / 100) for k, v in speeds.items()}
        lab = _lab(lambda values, speeds=speeds: (ENGINE, speeds[values["build"]]), seed)
        lab.seed = f"{seed}/{change}"
        flags = _load(args, seed) | {"vary": "build=old,new", "step_threshold": "0.5%"}
        found = lab.conduct(options_of("ab", **flags), out / str(change))
        cause = found.comparison.cause
        outcomes.append((found.verdict, len(found.starts), cause.blamed if cause else []))
    return outcomes


def ab_report(args, trials):
    is_met = True
    for change, outcomes in zip(args.changes, zip(*trials, strict=True), strict=True):
        caught = [blamed for verdict, n, blamed in outcomes if verdict == "regressed" and n <= 10]
        verdicts = Counter(verdict for verdict, _, _ in outcomes)
        launches = statistics.mean(n for _, n, _ in outcomes)
        print(
            f"steps {change:+g}%: {dict(verdicts)}; {launches:.1f} launches on average; regressed "
            f"within ten in {len(caught)}, blamed on steps alone in {caught.count(['step_time'])}"
        )
        if change:
            is_met &= len(caught) >= 0.93 * len(trials)
        else:
            is_met &= verdicts["regressed"] <= 0.01 * len(trials)
    return is_met


def bisect_trial(args, out, seed):
    first_bad = random.Random(f"bad/{seed}").randrange(1, BUILDS)
    speeds = SPEED, slower(SPEED, 1.02)
    lab = _lab(lambda values: (ENGINE, speeds[int(values["build"]) >= first_bad]), seed)
    options = options_of("bisect", **_load(args, seed), vary={"build": range(BUILDS)})
    found = lab.conduct(options, out)
    word = "wrong" if found.first_bad else "range"
    return "right" if found.first_bad == str(first_bad) else word, len(found.starts)


def bisect_report(args, trials):
    counts, launches = Counter(word for word, _ in trials), [n for _, n in trials]
    print(
        f"{dict(counts)}; {statistics.mean(launches):.1f} launches on average, "
        f"{max(launches)} at most"
    )
    return counts["right"] >= 0.95 * len(trials)


def tuned_server(seed, start_jitter=SPEED.start_jitter):
    """Return a server whose flags have trade-offs, in amounts that are drawn from the seed.

    More memory gives more cache, until a launch runs out of memory, which large chunks hasten.
    Small chunks take more passes, and a host tier slows every step.
    """
    draw = random.Random(f"hardware/{seed}").uniform
    tokens, host_cost, pass_ms = draw(1.5e6, 4e6), draw(1.02, 1.08), draw(20, 80)
    most_memory, for_a_chunk = draw(0.87, 0.95), draw(0.03, 0.09) / 65536
    speed = replace(SPEED, prefill_pass_ms=pass_ms, start_jitter=start_jitter)

    def server(values):
        memory, chunk, ratio = float(values["mem"]), int(values["chunk"]), int(values["hicache"])
        if memory + chunk * for_a_chunk > most_memory:
            raise LaunchFailed("the server did not start (out of memory)")
        engine = replace(
            ENGINE,
            max_total_tokens=round((memory - _WEIGHTS) * tokens),
            chunked_prefill_size=chunk,
            enable_hierarchical_cache=bool(ratio),
            hicache_ratio=ratio or 2,
        )
        return engine, slower(speed, host_cost) if ratio else speed

    return server


def _whole_grid(args, options, out, seed):
    """Return each point's output if it meets the SLO, and its time, with no launch noise."""
    cache_file = args.keep and args.keep / f"{seed}-{args.conc}-{args.slo}.pickle"
    if cache_file and cache_file.exists():
        return pickle.loads(cache_file.read_bytes())
    grid, lab = {}, VirtualLab(tuned_server(seed, start_jitter=0), seed)
    for values, load in options.points:
        run = lab.run(options.settings(load, False, values), out / "grid")
        shutil.rmtree(run.path)
        output = run.result.per_gpu.output_tok_s if run.valid and run.result.slo.met else 0
        grid[*values.values(), load.conc] = output, wall_time_s(run)
    if cache_file:
        cache_file.write_bytes(pickle.dumps(grid))
    return grid


def tune_trial(args, out, seed):
    """Tune over all loads, and then at the best one alone, with a smaller grid and budget."""
    flags = _load(args, seed) | {"vary": GRID, "conc": args.conc, "duration": 600, "slo": args.slo}
    grid, shares = _whole_grid(args, options_of("tune", **flags), out, seed), []
    best = max(grid, key=grid.get)
    for conc, points in ((args.conc, [*grid]), (best[-1], [p for p in grid if p[-1] == best[-1]])):
        grid_s = sum(grid[point][1] for point in points)
        options = options_of("tune", **flags | {"conc": conc}, budget=grid_s / 3)
        found = _lab(tuned_server(seed), seed).conduct(options, out / str(len(points)))
        chosen = (*found.best.labels.values(), found.best.conc) if found.best else None
        shares.append(grid[chosen][0] / grid[best][0] if chosen else 0)
        near = sum(grid[point][0] >= 0.98 * grid[best][0] for point in points)
        print(
            f"seed {seed}, {len(points)} points of which {near} are within 2% of {best}: "
            f"{chosen} gives {shares[-1]:.1%}, after {len(found.starts)} launches and "
            f"{found.seconds / grid_s:.1%} of the grid's time; confirmed: {found.confirmed}",
            flush=True,
        )
    return shares


def tune_report(args, trials):
    of_all, of_one = (sum(share >= 0.98 for share in each) for each in zip(*trials, strict=True))
    print(f"of {len(trials)}, within 2%: {of_all} over all loads, and {of_one} at one")
    return min(of_all, of_one) >= 0.9 * len(trials)


JOBS = {
    "ab": (ab_trial, ab_report, 100),
    "bisect": (bisect_trial, bisect_report, 100),
    "tune": (tune_trial, tune_report, 10),
}


def _trial(args, seed):
    with tempfile.TemporaryDirectory() as scratch:
        return JOBS[args.job][0](args, Path(scratch), seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("trace")
    parser.add_argument("--trials", type=int)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--changes", type=float, nargs="+", default=[0, 1], help="of ab, in %%")
    parser.add_argument("--start-jitter", type=float, default=0.3, help="of ab, in %%")
    parser.add_argument("--conc", default="16,32,48,64", help="of tune")
    parser.add_argument("--slo", default="ttft_p90=2s,tok_s_user_p90=30", help="of tune")
    parser.add_argument("--keep", type=Path, help="a folder that keeps tune's grids for next time")
    parser.add_argument("--processes", type=int)
    args, began = parser.parse_args(), time.monotonic()
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    _, report, usual = JOBS[args.job]
    seeds = range(args.first_seed, args.first_seed + (args.trials or usual))
    with multiprocessing.Pool(args.processes) as pool:
        is_met = report(args, pool.map(partial(_trial, args), seeds, 1))
    print(f"{'met' if is_met else 'MISSED'}, in {time.monotonic() - began:.0f} s")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
