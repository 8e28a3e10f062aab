"""Make one run: launch its server if --serve is given, replay the load, and stop the server.

The command of --after and then the profiling of --kernels come between the load and the stop.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from treeplay.errors import ClientError, InputError
from treeplay.experiments.execution.resume import check_scripts, check_unchanged, new_attempt
from treeplay.experiments.options import Load, Options
from treeplay.experiments.outputs import write_outputs
from treeplay.experiments.strategies.next_run import NextRun
from treeplay.metrics.run import Run, load_run
from treeplay.replay import provenance
from treeplay.replay.interrupt import Interrupt, Interrupted
from treeplay.replay.replayer import NoServer, Replayer
from treeplay.replay.sampling.sampler import TraceSampler
from treeplay.replay.view import ProgressView
from treeplay.servers.endpoint import endpoints_of
from treeplay.servers.launch.command import script_digests
from treeplay.servers.launch.ports import PortTaken
from treeplay.servers.targets import target_of
from treeplay.settings import Settings
from treeplay.store.calibration import Calibration
from treeplay.store.codes import Code, Notice
from treeplay.store.diagnostics import AFTER, AFTER_LOG, LAUNCH
from treeplay.store.encoding import to_json
from treeplay.store.folder import (
    CALIBRATION,
    MANIFEST,
    RESULT,
    FolderWriter,
    RunFolder,
    replace_file,
)
from treeplay.store.kernels import KERNELS, Kernels
from treeplay.store.state import State
from treeplay.traces.text.source import source_text
from treeplay.traces.trace_set import is_on_disk

if TYPE_CHECKING:  # This module loads psutil, which only --serve needs.
    from treeplay.servers.launch.server import LaunchedServer


class RunMaker:
    """This wraps the replay of one run with its server's launch and the writing of its result."""

    def __init__(self, options: Options, view: ProgressView, interrupt: Interrupt) -> None:
        self.replayer = Replayer(options.first_settings, options.credentials, view, interrupt)
        self._options = options
        self._view = view
        self._interrupt = interrupt
        self._target = target_of(options.first_settings)
        self._urls: tuple[str, ...] = ()
        # Before the first run, an InputError ends the command. After it, it only fails its run.
        self._is_past_first_run = False

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Provide a server that all runs share, such as the simulator of --sim."""
        with self._target.serve(self._options.first_settings) as self._urls:
            yield

    def check_inputs(self) -> None:
        """Raise now the errors that would otherwise wait until this row's server is up."""
        for combination, load in self._options.points:
            settings = self._settings(NextRun("", load, combination))
        endpoints_of((*settings.url, *settings.metrics_url), settings, self._options.credentials)
        TraceSampler(replace(settings, conc=1), self.replayer.trace_set, None)
        if settings.corpus and is_on_disk(settings.corpus):
            source_text(settings.seed, Path(settings.corpus))

    def follow_another_row(self) -> None:
        """Treat the next run as a later one, although it is the first of its own row."""
        self._is_past_first_run = self.replayer.follows_a_run = True

    def keep_workload_of(self, done: Sequence[Run]) -> None:
        """Make later runs replay the traces that fit the first server's context.

        Otherwise a server with a smaller context would be spared the longest traces.
        """
        started = [run for run in done if run.reached_server]
        self.replayer.context_tokens = started[0].result.workload.max_context if started else None
        if started:
            self._is_past_first_run = True

    def check_resumable(self, folders: list[Path], is_sweep: bool) -> None:
        """Refuse to resume unless earlier runs differ only in what the sweep or search varies."""
        from treeplay.experiments.strategies.tune import screening_warmup_s, screening_window_s

        options = self._options
        is_tuning = options.experiment == "tune"
        may_load_differ = is_tuning or (is_sweep and not options.experiment)
        # The names of a row's folders leave out a name of --vary that has only one value.
        is_one_config = options.controls.search or options.controls.ramp or options.row
        may_values_differ = may_load_differ and not is_one_config
        screening_s = screening_window_s(options.first_settings.duration) if is_tuning else None

        def current_settings(old: Settings) -> Settings:
            combination = {}
            for name, values in options.varied.items():
                may_differ = may_values_differ or len(values) > 1
                combination[name] = old.vary.get(name, values[0]) if may_differ else values[0]
            load = Load(old.conc, old.rate) if may_load_differ else options.loads[0]
            if screening_s and old.duration == screening_s:
                # The screening runs that an earlier release stored have no warm-up.
                warmup_s = min(old.warmup, screening_warmup_s(screening_s))
                screening = NextRun("", load, combination, screening_s, min_warmup_s=warmup_s)
                return self._settings(screening)
            return self._settings(NextRun("", load, combination))

        check_unchanged(folders, current_settings, self.replayer)
        # The points of a sweep are not pooled, so there an edited script only gets a warning.
        if options.experiment:
            finished = (load_run(folder) for folder in folders if (folder / RESULT).exists())
            check_scripts([run for run in finished if run.reached_server], current_settings)

    def has_edited_script(self, next_run: NextRun, earlier: Run) -> bool:
        """Return whether a script that launched the earlier run's server has changed since."""
        launch = earlier.result.launch
        return bool(launch and launch.scripts != script_digests(self._settings(next_run)))

    def make(self, next_run: NextRun, out: Path, has_later_runs: bool = False) -> Run:
        """Make a run. If later runs may share its server, `add_kernels` must follow them."""
        settings = replace(self._settings(next_run), url=self._urls)
        with new_attempt(out, includes_log=bool(settings.serve)) as attempts:
            if settings.cache_salt:
                # With the same salt, an earlier point or attempt would have warmed the cache.
                retry = f"again-{attempts}" if attempts else ""
                salt = "-".join(filter(None, [settings.cache_salt, next_run.name, retry]))
                settings = replace(settings, cache_salt=salt)
            with self._launched_server(settings, out) as launch:
                folder = self._replay(settings, out, launch)
                self._run_after(settings, folder)
                if launch or not has_later_runs:
                    self._profile_kernels(settings, folder)
        return write_outputs(folder, self._view)

    def add_kernels(self, next_run: NextRun, run: Run) -> None:
        """Profile a shared server for one of its runs, and update that run's result.

        A server stays slower once it has been profiled, so this must follow the last run on it.
        """
        settings = replace(self._settings(next_run), url=self._urls)
        if settings.kernels and not settings.serve:
            folder = RunFolder(run.path)
            if self._profile_kernels(settings, folder):
                run.result = write_outputs(folder, self._view).result

    def _run_after(self, settings: Settings, folder: RunFolder) -> None:
        if settings.after and folder.state.status == "complete" and not self._interrupt.is_set:
            from treeplay.servers.launch.after import run_after  # It loads psutil.

            self._view.step(f"running --after, with its output in {folder.path / AFTER_LOG}")
            secrets = self.replayer.secrets
            if ending := run_after(settings, folder.path, secrets, lambda: self._interrupt.is_set):
                _save(folder.path / AFTER, ending)

    def _profile_kernels(self, settings: Settings, folder: RunFolder) -> bool:
        """Save the run's kernel tables if it should have them, and return whether it now does."""
        if not settings.kernels or folder.state.status != "complete":
            return False
        calibration = folder.optional(CALIBRATION, Calibration)
        if not calibration or calibration.problem:
            kernels = Kernels(reason_code=Code.KERNELS_PARTIAL, reason="the calibration failed")
        else:
            try:
                kernels = self.replayer.profile_kernels(settings, folder.path, calibration)
            except Interrupted:  # The run itself is complete, and must still get its result.
                return False
        _save(folder.path / KERNELS, kernels)
        return True

    def _settings(self, next_run: NextRun) -> Settings:
        first_tree = self.replayer.first_tree
        has_recorded_times = bool(first_tree and first_tree.arrival_s is not None)
        settings = self._options.settings(next_run.load, has_recorded_times, next_run.values)
        return next_run.applied_to(settings)

    @contextlib.contextmanager
    def _launched_server(self, settings: Settings, out: Path) -> "Iterator[LaunchedServer | None]":
        """Launch the server of --serve and stop it afterwards. Yield None without --serve."""
        if settings.serve:
            self._interrupt.is_armed = True
        launch = self._target.start(settings, out, self.replayer.secrets, self._view.step)
        try:
            yield launch
        finally:
            if launch:
                _save_launch(launch, out)  # This process may be killed while the server stops.
                for problem in launch.stop(is_urgent=lambda: self._interrupt.is_out_of_time):
                    self._view.note(f"treeplay: {problem}")
                _save_launch(launch, out)

    def _replay(self, settings: Settings, out: Path, launch: "LaunchedServer | None") -> RunFolder:
        """Replay the load. A server that does not come up gives a failed run, not an error."""
        began_at_s = time.monotonic()
        try:
            folder = self.replayer.run(settings, out, launch)
        except PortTaken:
            raise
        except InputError as error:
            has_waited = 0 < settings.wait_ready <= time.monotonic() - began_at_s
            has_timed_out = isinstance(error, NoServer) and has_waited
            code = Code.CLIENT_FAILED if isinstance(error, ClientError) else Code.NOT_STARTED
            problem = Notice(code, str(error))
            if launch and (launch.has_died(after_error=not has_timed_out) or has_timed_out):
                detail = ""
                if has_timed_out:
                    detail = f"nothing was ready at {settings.url[0]} in {settings.wait_ready:g} s"
                problem = launch.record_failure(detail)
            elif not (self._is_past_first_run or has_timed_out):
                raise
            if not launch:
                self._is_past_first_run = True
            return self._record_failure(settings, out, problem)
        self._is_past_first_run = True
        if launch and launch.has_died(after_error=folder.state.status == "aborted"):
            launch.record_failure()
        return folder

    def _record_failure(self, settings: Settings, out: Path, problem: Notice) -> RunFolder:
        """Write a run folder with no requests, so that its result has every key, with nulls."""
        if not (out / MANIFEST).exists():
            manifest = provenance.manifest(settings, self.replayer.secrets)
            state = State(status="aborted")
            state.add_problem(problem)
            FolderWriter(out, manifest).close(state)
        return RunFolder(out)


def _save_launch(launch: "LaunchedServer", out: Path) -> None:
    if (out / MANIFEST).exists():
        _save(out / LAUNCH, launch.record)


def _save(path: Path, value: object) -> None:
    with contextlib.suppress(OSError):  # A full disk is reported when the result is written.
        replace_file(path, to_json(value))
