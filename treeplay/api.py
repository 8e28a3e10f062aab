"""This module is the Python API.

Each keyword is the name of a flag, with underscores, and takes either the flag's text or the
equivalent Python value. Nothing is printed, no signal handler is set, and bad input raises
`InputError`.
"""

import asyncio
import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Generic, TypeVar, cast

from treeplay.errors import InputError as InputError
from treeplay.experiments import outputs, verdicts
from treeplay.experiments.config import read_table
from treeplay.experiments.execution.runner import execute
from treeplay.experiments.grid import read_options
from treeplay.experiments.options import EXPERIMENT_OPTIONS, GRID_OPTIONS, OPTIONS
from treeplay.metrics.run import Run as Run
from treeplay.metrics.run import load_runs
from treeplay.metrics.sweep import Sweep as Sweep
from treeplay.option import build, options_of, read_values
from treeplay.replay.interrupt import Interrupt
from treeplay.replay.view import ProgressView
from treeplay.settings import AcceptOptions, VerdictOptions
from treeplay.store.comparison import Comparison as Comparison
from treeplay.store.comparison import History as History
from treeplay.store.experiment import AbTest as AbTest
from treeplay.store.experiment import Bisection as Bisection
from treeplay.store.experiment import Experiment
from treeplay.store.experiment import Tuning as Tuning
from treeplay.store.kernels import KernelComparison as KernelComparison
from treeplay.store.result import Result as Result

PathArgument = str | os.PathLike[str]  # A Run and a Sweep are path-like too.
Outcome = TypeVar("Outcome", Run, Sweep, AbTest, Bisection, Tuning)

# A signal that another thread receives does not wake the main thread, so the main thread polls.
_SIGNAL_POLL_S = 0.1


def run(**options: object) -> Run:
    """Make one run. An invalid run is returned too, so check `result.valid`."""
    return _Job(Run, options).result()


async def run_async(**options: object) -> Run:
    """Make one run, as `run` does. If the task is cancelled, the run is saved as interrupted."""
    return await _Job(Run, options).result_async()


def sweep(**options: object) -> Sweep:
    """Make a run for each value of `conc`, `rate` and `vary`, or a `ramp`, or a `search`.

    The rows of a grid come from `config`, or from `point`, a list of dicts. If a grid compares two
    values of `vary`, the sweep has a `comparison`.
    """
    return _Job(Sweep, options).result()


async def sweep_async(**options: object) -> Sweep:
    return await _Job(Sweep, options).result_async()


def calibrate(**options: object) -> Run:
    """Run only the fixed-batch microbenchmarks. Their timings are in `result.calibration`."""
    return _Job(Run, options, only_calibrates=True).result()


async def calibrate_async(**options: object) -> Run:
    return await _Job(Run, options, only_calibrates=True).result_async()


def ab(**options: object) -> AbTest:
    """Launch `serve` with the two values of `vary` alternately, and test if the second is worse."""
    return _Job(AbTest, options).result()


async def ab_async(**options: object) -> AbTest:
    return await _Job(AbTest, options).result_async()


def bisect(**options: object) -> Bisection:
    """Find the first bad build among the ordered values of `vary`."""
    return _Job(Bisection, options).result()


async def bisect_async(**options: object) -> Bisection:
    return await _Job(Bisection, options).result_async()


def tune(**options: object) -> Tuning:
    """Find the combination of `vary` and the `conc` with the most output that meets `slo`."""
    return _Job(Tuning, options).result()


async def tune_async(**options: object) -> Tuning:
    return await _Job(Tuning, options).result_async()


def open_experiment(folder: PathArgument) -> AbTest | Bisection | Tuning:
    """Recompute the answer of `ab`, `bisect` or `tune` from its runs. Nothing is written."""
    experiment = outputs.open_experiment(Path(_path(folder)).expanduser())
    return cast(AbTest | Bisection | Tuning, experiment)


def open_run(folder: PathArgument) -> Run:
    """Read a run that any release of treeplay stored. Nothing is written."""
    runs = load_runs(Path(_path(folder)).expanduser())
    if len(runs) > 1:
        raise InputError(f"{os.fspath(folder)} holds {len(runs)} runs; name one, or use open_sweep")
    return runs[0]


def open_sweep(folder: PathArgument) -> Sweep:
    """Read a sweep, or any folder of runs. Nothing is written."""
    return outputs.open_sweep(Path(_path(folder)).expanduser())


def compare(
    base: PathArgument | Iterable[PathArgument], new: PathArgument, **options: object
) -> Comparison:
    """Return whether `new` regressed, and why. Several baselines measure the noise between runs."""
    baselines = list(base) if isinstance(base, Iterable) and not isinstance(base, str) else [base]
    if not baselines:
        raise InputError("there is no baseline; give a run, or several")
    base_paths = list(map(_path, baselines))
    return verdicts.compare(base_paths, _path(new), _verdict_options(options), ProgressView())


def history(folder: PathArgument, **options: object) -> History:
    """Return the trend of each point, from a folder that has a subfolder for each night."""
    declared = options_of(AcceptOptions)
    keywords = {name: options.pop(name) for name in declared if name in options}
    accept_options = build(AcceptOptions, read_values(declared, keywords))
    return verdicts.history(
        _path(folder), _verdict_options(options), accept_options, ProgressView()
    )


def kernels(base: PathArgument, new: PathArgument) -> KernelComparison:
    """Compare the GPU kernels of two runs that had `kernels=True`, or of two torch profiles."""
    return verdicts.kernels(_path(base), _path(new))


def _path(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"give one path, Run or Sweep, and not a {type(path).__name__}")
    return str(os.fspath(path))


def _verdict_options(keywords: dict[str, object]) -> VerdictOptions:
    keywords.pop("json", None)  # This flag only changes what the command line prints.
    return build(VerdictOptions, read_values(options_of(VerdictOptions), keywords))


class _Job(Generic[Outcome]):
    """A job runs on its own thread and event loop, so the caller's loop cannot delay the load."""

    def __init__(
        self, kind: type[Outcome], keywords: dict[str, object], only_calibrates: bool = False
    ) -> None:
        experiment = kind.kind if issubclass(kind, Experiment) else ""
        parsed = read_table(OPTIONS | EXPERIMENT_OPTIONS.get(experiment, GRID_OPTIONS), keywords)
        options = read_options(parsed, only_calibrates, experiment)
        if options.controls.dry_run:
            raise InputError("dry_run makes no run to return; use --dry-run --json")
        self._interrupt = Interrupt()
        self._future: Future[Outcome] = Future()
        self._future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                outcome = execute(options, ProgressView(), self._interrupt, expected=kind)
                self._future.set_result(cast(Outcome, outcome))
            except BaseException as error:
                self._future.set_exception(error)

        threading.Thread(target=work, name="treeplay", daemon=True).start()

    def result(self) -> Outcome:
        try:
            while not self._future.done():
                wait([self._future], _SIGNAL_POLL_S)
            return self._future.result()
        finally:
            # After Ctrl-C, wait while the run saves itself. A second Ctrl-C ends this wait.
            self._interrupt.set()
            wait([self._future])

    async def result_async(self) -> Outcome:
        try:
            return await asyncio.wrap_future(self._future)
        except asyncio.CancelledError:
            self._interrupt.set()
            stopping = asyncio.wrap_future(self._future)
            await asyncio.wait([stopping])
            stopping.exception()  # asyncio logs an exception that nobody has retrieved.
            raise
