"""How often `compare` raises a false alarm, and how small a slowdown it sees. Simulated.

usage: python -m benchmarks.verdict TRACES

128 trees play on 8 ranks in virtual time. Each step varies by 5% and each run's speed by 0.3%.
A slowdown is of the decode steps alone. `compare` has its default thresholds and one baseline
run. To save time, runs of one seed serve in several pairs; each run has its own random draws.
"""

import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

from benchmarks.virtual_run import virtual_run
from treeplay.experiments.plan.corpus import KeptCorpus
from treeplay.metrics.run import load_run
from treeplay.metrics.summary import summarize
from treeplay.metrics.table import Table
from treeplay.metrics.verdict.comparison import compare_runs
from treeplay.metrics.verdict.judge import thresholds_of
from treeplay.replay.supply import read_options
from treeplay.settings import Settings, VerdictOptions
from treeplay.sim.settings import EngineSettings as Engine
from treeplay.sim.settings import Speed
from treeplay.store.folder import RESULT, to_json

SLOWDOWNS = (0.03, 0.05, 0.1, 0.2)
MINUTES = (0.5, 1, 5, 60)


class Runs:
    def __init__(self, trace, scratch):
        self.settings = Settings(trace=trace, conc=128, grace=600.0)
        self.corpus = KeptCorpus(trace, read_options(self.settings))
        self.scratch, self.random = scratch, random.Random(0)

    def make(self, count, minutes, seed, slowdown=0.0):
        settings = replace(self.settings, duration=60.0 * minutes, seed=seed)
        return [self._run(settings, slowdown) for _ in range(count)]

    def _run(self, settings, slowdown):
        usual, night = Speed(), self.random.gauss(1, 0.003)
        speed = Speed(
            step_ms=usual.step_ms * night * (1 + slowdown),
            step_ms_per_request=usual.step_ms_per_request * night * (1 + slowdown),
            prefill_tok_s=usual.prefill_tok_s / night,
            step_jitter=0.05,
        )
        engine = Engine(dp_size=8, random_seed=self.random.getrandbits(32))
        path = Path(tempfile.mkdtemp(dir=self.scratch))
        folder = virtual_run(settings, engine, speed, path, self.corpus)
        (path / RESULT).write_bytes(to_json(summarize(folder, Table(folder))))
        return load_run(path)


def judge(pairs):
    """Count the verdicts, and what the regressions are blamed on."""
    counts = Counter()
    for base, new in pairs:
        point = compare_runs([base], [new], thresholds_of(VerdictOptions()))
        counts[point.verdict] += 1
        if point.verdict == "regressed":
            counts[f"blamed on {' and '.join(point.cause.blamed) or 'nothing'}"] += 1
    return counts


def twenty_minutes(runs):
    unchanged, slowed = Counter(), Counter()
    for seed in range(20):
        usual, slow = runs.make(4, 20, seed), runs.make(3, 20, seed, 0.03)
        unchanged += judge(
            (usual[a], usual[b]) for a, b in ((0, 1), (1, 2), (2, 3), (3, 0), (0, 2))
        )
        slowed += judge((usual[a], slow[b]) for a, b in ((0, 0), (1, 1), (2, 2), (3, 0), (3, 1)))
    print("20 minutes; 140 runs, of 20 seeds")
    print("  100 unchanged pairs:", dict(unchanged))
    print("  100 pairs with a 3% slowdown:", dict(slowed), flush=True)
    return unchanged["regressed"] <= 1 and slowed["regressed"] >= 95


def smallest_change(runs, minutes):
    """Twenty pairs for each slowdown: for five seeds, two runs against two."""
    usual = {seed: runs.make(2, minutes, seed) for seed in range(100, 105)}
    alarms = judge(pair for two in usual.values() for pair in (two, two[::-1]))["regressed"]
    print(f"{minutes} minutes: {alarms} false alarms in 10", end="")
    for slowdown in SLOWDOWNS:
        slow = {seed: runs.make(2, minutes, seed, slowdown) for seed in usual}
        pairs = [pair for seed in usual for pair in product(usual[seed], slow[seed])]
        caught = judge(pairs)["regressed"]
        print(f"; {slowdown:.0%} caught in {caught} of 20", end="", flush=True)
        if caught >= 19:
            break
    print()


def main(trace):
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(trace, scratch)
        is_met = twenty_minutes(runs)
        for minutes in MINUTES:
            smallest_change(runs, minutes)
    print(f"{'met' if is_met else 'MISSED'}, in {time.process_time():.0f} CPU seconds")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 2 else __doc__)
