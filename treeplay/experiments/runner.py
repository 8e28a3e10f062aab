"""Make the runs that the options ask for: one, or those that a strategy chooses."""

import time
from dataclasses import replace
from pathlib import Path

from treeplay.errors import InputError
from treeplay.experiments import folders, strategies
from treeplay.experiments.options import Load, Options
from treeplay.experiments.outputs import complete_outputs, write_outputs, write_sweep
from treeplay.experiments.resume import check_unchanged, is_done, set_aside
from treeplay.experiments.strategies import Strategy
from treeplay.metrics.run import Run, load_runs, run_folders
from treeplay.metrics.sweep import Sweep
from treeplay.replay import provenance
from treeplay.replay.interrupt import Interrupt
from treeplay.replay.replayer import NoServer, Replayer
from treeplay.replay.view import View
from treeplay.reports.terminal.sweep import point_line
from treeplay.servers.targets import target_of
from treeplay.settings import Settings
from treeplay.store.folder import MANIFEST, SWEEP, FolderWriter, RunFolder
from treeplay.store.state import State


def perform(
    options: Options, view: View, interrupt: Interrupt, wants: type[Run | Sweep] | None = None
) -> Run | Sweep:
    """The options decide between a run and a sweep, unless the caller `wants` one of them."""
    controls, strategy = options.controls, strategies.choose(options)
    out = Path(controls.out).expanduser() if controls.out is not None else folders.new_folder()
    is_sweep = wants is Sweep or options.has_points or (out / SWEEP).exists()
    if is_sweep and wants is Run:
        why = "these options make" if options.has_points else f"{out} holds"
        raise InputError(f"{why} a sweep; use treeplay.sweep")
    folders.check_out(out, is_sweep, controls.resume)
    runner = Runner(options, view, interrupt)
    if controls.resume:
        runner.check_resumable(out, None if is_sweep else options.loads[0])
    made = runner.sweep(strategy, out) if is_sweep else runner.single(out)
    if runner.replayer.is_key_refused and not interrupt.is_set:
        raise InputError("the server refuses the key; check --api-key")
    return made


class Runner:
    def __init__(self, options: Options, view: View, interrupt: Interrupt) -> None:
        first = options.settings(options.loads[0], has_recorded_times=True)
        self.replayer = Replayer(first, options.credentials, view, interrupt)
        self._options, self._view, self._interrupt = options, view, interrupt
        self._serve = target_of(first).serve(first)
        self._has_begun = False
        self._done: list[Run] = []

    def single(self, out: Path) -> Run:
        with self._serve as urls:
            if is_done(out):
                run = complete_outputs(out, self._view)
            else:
                run = self._run(self._options.loads[0], urls, out)
        self._view.show(run)
        return run

    def sweep(self, strategy: Strategy, out: Path) -> Sweep:
        """Whatever ends it, the points that have run are assembled."""
        try:
            with self._serve as urls:
                self._run_points(strategy, urls, out)
        finally:
            if any(run_folders(out)):
                sweep = write_sweep(out, self._runs_in(out), strategy, self._view)
                self._view.show(sweep)
            else:
                folders.leave_no_trace(out)
        return sweep

    def check_resumable(self, out: Path, only_load: Load | None) -> None:
        check_unchanged(list(run_folders(out)), only_load, self._settings, self.replayer)

    def _run_points(self, strategy: Strategy, urls: tuple[str, ...], out: Path) -> None:
        done = self._done
        while point := strategy.next_point(self._options.loads, done):
            name, load = point
            if is_done(out / name):
                run = complete_outputs(out / name, self._view)
            else:
                write_sweep(out, done, strategy, self._view)  # so that a killed one can be resumed
                self._view.note(f"point {len(done) + 1}: {name}")
                run = self._run(load, urls, out / name, f"-{name}")
            done.append(run)
            self._view.note(point_line(name, run))
            if self._interrupt.is_set or self.replayer.is_key_refused:
                return

    def _runs_in(self, out: Path) -> list[Run]:
        """A point whose result the disk would not take stays invalid."""
        results = {run.path: run.result for run in self._done}
        return [replace(run, result=results.get(run.path, run.result)) for run in load_runs(out)]

    def _settings(self, load: Load) -> Settings:
        first = self.replayer.first_tree
        return self._options.settings(load, bool(first and first.arrival_s is not None))

    def _run(self, load: Load, urls: tuple[str, ...], out: Path, salt_suffix: str = "") -> Run:
        settings = replace(self._settings(load), url=urls)
        with set_aside(out) as attempts:
            if settings.cache_salt:  # or an earlier point or attempt would have warmed the cache
                suffix = salt_suffix + (f"-again-{attempts}" if attempts else "")
                settings = replace(settings, cache_salt=settings.cache_salt + suffix)
            began = time.monotonic()
            try:
                folder = self.replayer.run(settings, out)
            except InputError as error:
                waited_in_vain = 0 < settings.wait_ready <= time.monotonic() - began
                if not (self._has_begun or (isinstance(error, NoServer) and waited_in_vain)):
                    raise
                folder = self._record_failure(settings, out, str(error))
        self._has_begun = True
        return write_outputs(folder, self._view)

    def _record_failure(self, settings: Settings, out: Path, why: str) -> RunFolder:
        """A run folder with no requests, so that its result has every key, with null figures."""
        if not (out / MANIFEST).exists():
            manifest = provenance.manifest(settings, self.replayer.secrets)
            FolderWriter(out, manifest).close(State(status="aborted", problems=[why]))
        return RunFolder(out)
