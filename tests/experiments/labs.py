"""Run small experiments in virtual time, on servers whose true speed the test sets."""

from dataclasses import replace

from benchmarks.virtual_lab import VirtualLab, options_of, slower
from tests.support import EXAMPLE
from treeplay.sim.settings import EngineSettings, Speed

ENGINE = EngineSettings(dp_size=1)
SPEED = Speed(step_jitter=0.01, start_jitter=0.003)
LOAD = {"trace": EXAMPLE, "conc": 4, "duration": 20, "max_output": 200, "calibrate_for": 10}


def steps(factor, **changes):
    return ENGINE, replace(slower(SPEED, factor), **changes)


def conduct(experiment, server, out, drift_per_hour=0.0, **flags):
    lab = VirtualLab(server, drift_per_hour=drift_per_hour)
    return lab.conduct(options_of(experiment, **LOAD | flags), out)


def order_of(found):
    return [next(iter(start.labels.values())) for start in found.starts]
