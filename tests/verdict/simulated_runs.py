"""These helpers simulate runs in virtual time, and make edited copies of them."""

import json
import shutil
from dataclasses import replace

from benchmarks.virtual_run import virtual_run
from tests.metrics.runs import changed
from tests.support import EXAMPLE
from treeplay.metrics.summary import summarize
from treeplay.metrics.table import Table
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings as Engine
from treeplay.sim.settings import Speed
from treeplay.store.encoding import to_json
from treeplay.store.folder import RESULT

SETTINGS = Settings(trace=str(EXAMPLE), conc=64, duration=40.0, grace=600.0)


def slower(factor):
    return {"step_ms": 18 * factor, "step_ms_per_request": 0.25 * factor}


def simulate(path, seed, speed=None, engine=None, flags=None, startup_s=None, **settings):
    folder = virtual_run(
        replace(SETTINGS, **settings),
        Engine(**{"dp_size": 4, "random_seed": seed} | (engine or {})),
        Speed(**{"step_jitter": 0.05} | (speed or {})),
        path,
        flags=flags,
        startup_s=startup_s,
    )
    (path / RESULT).write_bytes(to_json(summarize(folder, Table(folder))))
    return path


def copy(run, path, records=True, **changes):
    """Copy a run, and replace fields of its result. A double underscore names a nested field."""
    path.mkdir(parents=True)
    if records:
        shutil.copytree(run, path, dirs_exist_ok=True)
    (path / RESULT).write_bytes(to_json(changed(json.loads((run / RESULT).read_text()), **changes)))
    return path


def named(rows, name):
    return next(row for row in rows if row["name"] == name)
