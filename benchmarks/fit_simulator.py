"""Fit the model to recorded runs as `plan --like` does, and see how it then predicts the others.

usage: python -m benchmarks.fit_simulator TRACES

The runs are those in tests/recorded, and TRACES is what the small model played. A plan is given
only the other run's pool, chunk size and load.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import treeplay
from tests.recorded import unpack
from treeplay.experiments.plan.fit.speeds import fit_speeds
from treeplay.experiments.plan.options import make_plan
from treeplay.option import flag_of
from treeplay.reports.plan_tables import SPEED_METRICS

LAUNCHES = ("same-2", "same-3", "small-cache", "small-chunks")  # four with the same step
PAIRS = (
    *(("same-3", name) for name in ("same-3", "same-1", "same-2", "small-cache", "small-chunks")),
    *((name, "small-cache") for name in ("same-1", "same-2")),
    *((name, name) for name in ("no-graphs", "ngram", "busy-front-end")),
)


def simulator_flags(runs):
    run = treeplay.open_run(runs / "same-3")
    others = (treeplay.compare(runs / LAUNCHES[0], runs / name).points[0] for name in LAUNCHES)
    changes = [m.change for point in others for m in point.metrics if m.name == "step_time"]
    busy = fit_speeds(treeplay.open_run(runs / "busy-front-end")).costs
    costs = fit_speeds(run).costs | {
        "front_us_per_token": busy["front_us_per_token"],
        "start_jitter": float(np.std(changes, ddof=1)),
    }
    return [
        f"{flag_of(name)} {float(f'{value:.3g}'):.10g}" for name, value in costs.items() if value
    ]


def errors(like, target, trace):
    """Return the hit rate's error in points, and each speed figure's in percent."""
    real = treeplay.open_run(target).result
    given = {
        "like": like,
        "max_total_tokens": [real.server.kv_pool_tokens],
        "chunked_prefill_size": real.server.flags["chunked_prefill_size"],
        "conc": [real.settings.conc],
    }
    if real.settings.trace:
        given |= {"trace": trace, "duration": real.settings.duration}
    point = make_plan(given, lambda _: None).curves[0].points[0]
    # A result names these figures as a plan does.
    speeds = [100 * (of(point.speed) / of(real) - 1) for of in SPEED_METRICS.values()]
    return [100 * (point.rate - real.prefix_hit.rate), *speeds]


def calibration_alone(run, out):
    """Return the run as a server that does not time its steps would have left it."""
    result = json.loads((run / "result.json").read_text())
    result["server_metrics"]["series"]["ranks"] = {}
    out.mkdir()
    (out / "result.json").write_text(json.dumps(result))
    return out


def show(like, predicted, *rows):
    cells = []
    for place, column in enumerate(np.array(rows).T):
        ends = (f"{end:+.0f}%" if place else f"{end:+.1f}" for end in (column.min(), column.max()))
        cells.append(" to ".join(dict.fromkeys(ends)))
    print("|", " | ".join([like, predicted, *cells]), "|", flush=True)


def main(trace):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        small, large = unpack("small", scratch), sorted(unpack("large", scratch).glob("*/"))
        large = [run for run in large if run.is_dir()]
        print(*simulator_flags(small))
        print("|", " | ".join(["like", "predicts", "hit", *SPEED_METRICS]), "|")
        print("| --- " * (3 + len(SPEED_METRICS)) + "|")
        for like, target in PAIRS:
            predicted = "itself" if like == target else f"`{target}`"
            show(f"`{like}`", predicted, errors(small / like, small / target, trace))
        show("each of 8 large runs", "itself", *(errors(run, run, trace) for run in large))
        alone = {run: calibration_alone(run, scratch / run.name) for run in large}
        show("its calibration alone", "that run", *(errors(alone[r], r, trace) for r in large))
        short = unpack("calibrated", scratch) / "0-1"
        show("a calibration of short prompts", "`same-3`", errors(short, small / "same-3", trace))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
