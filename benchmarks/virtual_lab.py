"""Run the strategies of `ab`, `bisect` and `tune` on the engine model, in virtual time."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from benchmarks.virtual_run import virtual_run
from treeplay.experiments import strategies
from treeplay.experiments.options import EXPERIMENT_OPTIONS, OPTIONS, Options
from treeplay.experiments.plan.planner import CachedTraceSet
from treeplay.experiments.strategies.timing import TimeBudget, wall_time_s
from treeplay.metrics.run import Run
from treeplay.metrics.summary import summarize
from treeplay.metrics.table import Table
from treeplay.option import read_values
from treeplay.replay import provenance
from treeplay.replay.sampling.sampler import read_options
from treeplay.servers.redaction.secrets import Secrets
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.store.codes import Code, Notice
from treeplay.store.diagnostics import LAUNCH, Launch
from treeplay.store.encoding import to_json
from treeplay.store.folder import CALIBRATION, RESULT, FolderWriter, RunFolder, read_json
from treeplay.store.record import NS_PER_S
from treeplay.store.state import State

_STEPS = ("step_ms", "step_ms_per_request", "step_ms_per_mtok")


class LaunchFailed(Exception):
    """A simulated server raises this if it would not start."""


class ServerDied(Exception):
    """A simulated server raises this if it would die under load."""


def slower(speed: Speed, factor: float) -> Speed:
    return replace(speed, **{name: getattr(speed, name) * factor for name in _STEPS})


@cache
def _trace_set(trace):
    return CachedTraceSet(trace, read_options(Settings(trace=trace)))


def options_of(experiment, **flags):
    given = read_values(OPTIONS | EXPERIMENT_OPTIONS[experiment], {"serve": "true"} | flags)
    return Options(given, experiment=experiment)


@dataclass
class VirtualLab:
    server: Callable[[dict[str, str]], tuple[EngineSettings, Speed]]  # from the varied values
    seed: int = 0
    launch_s: float = 120.0
    drift_per_hour: float = 0.0  # of the steps

    def conduct(self, options, out):
        """Return the experiment's answer. A run that the budget would cut off is lost."""
        strategy, done, spent_s = strategies.choose_experiment(options), [], 0.0
        budget_s = options.experiment_options.budget or math.inf
        while True:
            budget = TimeBudget.of(done, options.first_settings, budget_s - spent_s)
            wanted = strategy.next_run(options, done, budget)
            if not wanted or not budget.fits(budget.run_s(wanted.duration)):
                break
            settings = options.settings(wanted.load, False, wanted.values)
            settings = wanted.applied_to(settings)
            run = self.run(settings, out / wanted.name, spent_s)
            spent_s += wall_time_s(run)
            if spent_s > budget_s:
                break
            done.append(run)
        return strategy.answer(out, done)

    def run(self, settings, path: Path, at_s=0.0):
        launch = Launch(f"serve {settings.vary}", seconds=self.launch_s)
        try:
            engine, speed = self.server(settings.vary)
        except LaunchFailed as error:
            launch.problem, launch.out_of_memory = str(error), "memory" in str(error)
            writer = FolderWriter(path, provenance.manifest(settings, Secrets()))
            launch.problem_code, state = Code.SERVER_DID_NOT_START, State(status="aborted")
            state.add_problem(Notice(launch.problem_code, launch.problem))
            writer.close(state)
            folder = RunFolder(path)
        except ServerDied as error:
            launch.problem_code, launch.problem = Code.SERVER_DIED, str(error)
            folder = self._replay(settings, EngineSettings(dp_size=1), Speed(), path, launch)
        else:
            speed = slower(speed, 1 + self.drift_per_hour * at_s / 3600)
            folder = self._replay(settings, engine, speed, path, launch)
        (path / LAUNCH).write_bytes(to_json(launch))
        result = summarize(folder, Table(folder))
        (path / RESULT).write_bytes(to_json(result))
        return Run(path, result)

    def _replay(self, settings, engine, speed, path, launch):
        launch_seed = random.Random(f"{self.seed}/{path.name}").getrandbits(31) + 1
        trace_set = _trace_set(settings.trace) if settings.trace else None
        folder = virtual_run(
            settings, replace(engine, random_seed=launch_seed), speed, path, trace_set
        )
        launch.ready_s = self.launch_s
        launch.seconds += folder.state.now_ns / NS_PER_S
        if settings.calibrate:
            launch.seconds += read_json(path / CALIBRATION, dict)["seconds"]
        return folder
