"""The Python API. Keywords are the flags' names, with underscores, and take a flag's text or the
value that it stands for. Nothing is printed, no signal handler is set, and bad input raises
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
from treeplay.experiments.options import OPTIONS, OWN_OPTIONS, Options
from treeplay.experiments.runner import perform
from treeplay.metrics.run import Run as Run
from treeplay.metrics.run import load_runs
from treeplay.metrics.sweep import Sweep as Sweep
from treeplay.option import build, options_of, read_values
from treeplay.replay.interrupt import Interrupt
from treeplay.replay.view import View
from treeplay.settings import AcceptOptions, VerdictOptions
from treeplay.store.comparison import Comparison as Comparison
from treeplay.store.comparison import History as History
from treeplay.store.experiment import AbTest as AbTest
from treeplay.store.experiment import Bisection as Bisection
from treeplay.store.experiment import Experiment
from treeplay.store.experiment import Tuning as Tuning
from treeplay.store.result import Result as Result

Place = str | os.PathLike[str]  # a Run or a Sweep is one too
Made = TypeVar("Made", Run, Sweep, AbTest, Bisection, Tuning)

_LOOK_FOR_SIGNALS_S = 0.1  # one that another thread received does not wake the main thread


def run(**options: object) -> Run:
    """Make one run. One that turns out invalid is returned too: see `result.valid`."""
    return _Work(Run, options).result()


async def run_async(**options: object) -> Run:
    """Like `run`. If it is cancelled, the run is saved as interrupted."""
    return await _Work(Run, options).awaited()


def sweep(**options: object) -> Sweep:
    """Make a run for each value of `conc`, `rate` and `vary`, or a `ramp`, or a `search`."""
    return _Work(Sweep, options).result()


async def sweep_async(**options: object) -> Sweep:
    return await _Work(Sweep, options).awaited()


def calibrate(**options: object) -> Run:
    """Time the server with its batch held still, and send no load: see `result.calibration`."""
    return _Work(Run, options, only_calibrates=True).result()


async def calibrate_async(**options: object) -> Run:
    return await _Work(Run, options, only_calibrates=True).awaited()


def ab(**options: object) -> AbTest:
    """Start `serve` with each of the two values of `vary` in turn: is the second worse?"""
    return _Work(AbTest, options).result()


async def ab_async(**options: object) -> AbTest:
    return await _Work(AbTest, options).awaited()


def bisect(**options: object) -> Bisection:
    """Find the first bad one among the ordered values of `vary`."""
    return _Work(Bisection, options).result()


async def bisect_async(**options: object) -> Bisection:
    return await _Work(Bisection, options).awaited()


def tune(**options: object) -> Tuning:
    """Find the combination of `vary` and the `conc` with the most output that meets `slo`."""
    return _Work(Tuning, options).result()


async def tune_async(**options: object) -> Tuning:
    return await _Work(Tuning, options).awaited()


def open_experiment(folder: Place) -> AbTest | Bisection | Tuning:
    """Work out the answer of `ab`, `bisect` or `tune` again from its runs. Nothing is written."""
    found = outputs.open_experiment(Path(_path(folder)).expanduser())
    return cast(AbTest | Bisection | Tuning, found)


def open_run(folder: Place) -> Run:
    """Read a run of any release. Nothing is written."""
    runs = load_runs(Path(_path(folder)).expanduser())
    if len(runs) > 1:
        raise InputError(f"{os.fspath(folder)} holds {len(runs)} runs; name one, or use open_sweep")
    return runs[0]


def open_sweep(folder: Place) -> Sweep:
    """Read a sweep, or any folder of runs. Nothing is written."""
    return outputs.open_sweep(Path(_path(folder)).expanduser())


def compare(base: Place | Iterable[Place], new: Place, **options: object) -> Comparison:
    """Say whether `new` regressed, and why. Several baselines give the night-to-night noise."""
    places = list(base) if isinstance(base, Iterable) and not isinstance(base, str) else [base]
    if not places:
        raise InputError("there is no baseline; give a run, or several")
    return verdicts.compare(list(map(_path, places)), _path(new), _verdict_options(options), View())


def history(folder: Place, **options: object) -> History:
    """The trend of each point over a folder that holds a folder for each night."""
    own = {name: options.pop(name) for name in options_of(AcceptOptions) if name in options}
    accepting = build(AcceptOptions, read_values(options_of(AcceptOptions), own))
    return verdicts.history(_path(folder), _verdict_options(options), accepting, View())


def _path(place: object) -> str:
    if not isinstance(place, str | os.PathLike):
        raise InputError(f"give one path, Run or Sweep, and not a {type(place).__name__}")
    return str(os.fspath(place))


def _verdict_options(keywords: dict[str, object]) -> VerdictOptions:
    keywords.pop("json", None)  # it only chooses what the command prints
    return build(VerdictOptions, read_values(options_of(VerdictOptions), keywords))


class _Work(Generic[Made]):
    """Runs on a thread with an event loop of its own, which the caller's loop cannot delay."""

    def __init__(
        self, kind: type[Made], keywords: dict[str, object], only_calibrates: bool = False
    ) -> None:
        experiment = kind.kind if issubclass(kind, Experiment) else ""
        given = read_values(OPTIONS | OWN_OPTIONS.get(experiment, {}), keywords)
        options = Options(given, only_calibrates, experiment)
        if options.controls.dry_run:
            raise InputError("dry_run makes no run to return; use --dry-run --json")
        self._interrupt = Interrupt()
        self._future: Future[Made] = Future()
        self._future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                made = perform(options, View(), self._interrupt, wants=kind)
                self._future.set_result(cast(Made, made))
            except BaseException as error:
                self._future.set_exception(error)

        threading.Thread(target=work, name="treeplay", daemon=True).start()

    def result(self) -> Made:
        try:
            while not self._future.done():
                wait([self._future], _LOOK_FOR_SIGNALS_S)
            return self._future.result()
        finally:  # after Ctrl-C, let the run save itself; a second one gives that up
            self._interrupt.set()
            wait([self._future])

    async def awaited(self) -> Made:
        try:
            return await asyncio.wrap_future(self._future)
        except asyncio.CancelledError:
            self._interrupt.set()
            await asyncio.wait([ended := asyncio.wrap_future(self._future)])
            ended.exception()  # seen, so that asyncio does not log it
            raise
