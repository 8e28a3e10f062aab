"""Judge the runs that sglang-gpu/verdicts.sh left, and check their energy.

usage: python -m benchmarks.gpu_verdicts FOLDER

FOLDER holds the unpacked results of one round or several. A run's name begins with its truth, and
ends with its start of the server.
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np

import treeplay

RIGHT = {
    "same": ("unchanged", []),
    "steps": ("regressed", ["step_time"]),
    "prefill": ("regressed", ["prefill_speed"]),
}
_SHOWN = ("step_time", "prefill_speed")


def pairs_in(folder):
    """Each run against every unchanged run of another start."""
    runs = sorted(path.parent for path in folder.glob("*/result.json"))
    for new in runs:
        truth, start = new.name.split("-")
        for base in runs:
            if base.name.startswith("same-") and not base.name.endswith(start):
                yield truth, base, new


def energy_errors(folder):
    """Against the counter as another process read it."""
    rows = np.concatenate([np.loadtxt(path, delimiter=",") for path in folder.glob("energy-*.csv")])
    times, joules = rows[np.argsort(rows[:, 0])].T
    for path in folder.glob("*/result.json"):
        result = treeplay.open_run(path).result
        start, seconds = result.window.start_unix, result.window.seconds
        before, after = np.interp([start, start + seconds], times, joules)
        yield result.gpus.joules / (after - before) - 1


def main(folder):
    right, every, changes = Counter(), Counter(), {}
    for truth, base, new in pairs_in(folder):
        [point] = treeplay.compare(base, new).points
        every[truth] += 1
        right[truth] += (point.verdict, point.cause.blamed) == RIGHT[truth]
        for metric in (each for each in point.metrics if each.name in _SHOWN):
            changes.setdefault(truth, {}).setdefault(metric.name, []).append(metric.change)
    for truth, count in every.items():
        spans = [f"{n} {min(c):+.2%} to {max(c):+.2%}" for n, c in changes[truth].items()]
        print(f"{truth}: {right[truth]} of {count} pairs are right; {', '.join(spans)}")
    errors = list(energy_errors(folder))
    print(f"energy of {len(errors)} runs: {min(errors):+.2%} to {max(errors):+.2%}")
    return int(right != every or max(map(abs, errors)) > 0.03)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
