"""Make the simulated runs that benchmarks/verdict.py scores, each with a known truth.

128 sessions play for 10 minutes in virtual time, on 8 ranks with DP attention, after a calibration.
Each pass varies by 2%. Between launches the GPU's speed varies by 0.3% and the host's by 22%, which
is how the cached TTFT and the front end's time varied on real H200s.
"""

import random
import shutil
from dataclasses import replace
from functools import cache

from benchmarks.virtual_run import virtual_run
from treeplay.experiments.plan.planner import CachedTraceSet
from treeplay.metrics.summary import summarize
from treeplay.metrics.table import Table
from treeplay.replay.sampling.sampler import read_options
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.store.encoding import to_json
from treeplay.store.folder import RESULT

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
HOST = {"host_jitter": 0.22, "prefill_launch_ms": 40.0}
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


# The changes to the engine, and to its speed. A name begins with the factor that is to be blamed.
TRUTHS = {
    "step_time": ({}, _times(_STEPS, 1.02)),
    "accept_length": ({}, _times(["accept_length"], 0.95)),
    "prefix_hit": ({"max_total_tokens": 1_500_000}, {}),
    "prefill_speed": ({}, _times(["prefill_tok_s"], 1 / 1.2)),
    "imbalance": ({}, {"routing_skew": 0.5}),
    "queueing": ({"max_running_requests": 3}, {}),
    "front_end-x2": ({}, _times(_FRONT_END, 2)),
    "front_end-x5": ({}, _times(_FRONT_END, 5)),
    "noisy": ({}, {"start_jitter": 0.01}),
}


@cache
def _trace_set(trace):
    return CachedTraceSet(trace, read_options(Settings(trace=trace)))


def make_run(args, seed, path):
    """Make the run whose truth is the name of `path`, up to its first dot."""
    shutil.rmtree(path, ignore_errors=True)
    settings = Settings(
        trace=args.trace,
        conc=128,
        duration=600.0,
        grace=600.0,
        max_context=1_000_000,
        seed=seed,
        calibrate=not args.bare,
    )
    own_engine, own_speed = TRUTHS.get(path.name.partition(".")[0], ({}, {}))
    start = random.Random(f"{seed}/{path.name}").getrandbits(31) + 1
    engine = replace(ENGINE, random_seed=start, **SERVERS[args.server] | own_engine)
    speed = replace(SPEED, **HOST | own_speed)
    folder = virtual_run(settings, engine, speed, path, _trace_set(args.trace))
    (path / RESULT).write_bytes(to_json(summarize(folder, Table(folder))))
