"""Make one run that a strategy asked for: start its server if that is ours, replay, and stop it."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from treeplay.errors import ClientError, InputError
from treeplay.experiments.options import Load, Options
from treeplay.experiments.outputs import write_outputs
from treeplay.experiments.resume import check_scripts, check_unchanged, set_aside
from treeplay.experiments.strategies.next_run import NextRun
from treeplay.experiments.strategies.tune import short_of, warmup_of
from treeplay.metrics.run import Run, load_run, run_folders
from treeplay.replay import provenance
from treeplay.replay.interrupt import Interrupt
from treeplay.replay.replayer import NoServer, Replayer
from treeplay.replay.view import View
from treeplay.servers.launch.ports import PortTaken
from treeplay.servers.targets import target_of
from treeplay.settings import Settings
from treeplay.store.codes import Code, Notice
from treeplay.store.evidence import LAUNCH
from treeplay.store.folder import MANIFEST, RESULT, FolderWriter, RunFolder, replace_file, to_json
from treeplay.store.state import State

if TYPE_CHECKING:
    from treeplay.servers.launch.server import LaunchedServer


class RunMaker:
    def __init__(self, options: Options, view: View, interrupt: Interrupt) -> None:
        self.replayer = Replayer(options.first, options.credentials, view, interrupt)
        self._options, self._view, self._interrupt = options, view, interrupt
        self._target = target_of(options.first)
        self._urls: tuple[str, ...] = ()
        self._has_begun = False

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        with self._target.serve(self._options.first) as self._urls:
            yield

    def keep_workload_of(self, done: Sequence[Run]) -> None:
        """Or a server with a smaller context would be spared the longest traces."""
        contexts = (run.result.workload.max_context for run in done if run.has_begun)
        self.replayer.context_tokens = next(contexts, None)
        self._has_begun |= any(run.has_begun for run in done)

    def check_resumable(self, out: Path, is_sweep: bool) -> None:
        """A run may differ from today's options only in what they list several values of."""
        options = self._options
        is_tuning = options.experiment == "tune"
        has_own_load = is_tuning or (is_sweep and not options.experiment)
        is_grid = has_own_load and not (options.controls.search or options.controls.ramp)
        short_s = short_of(options.first.duration) if is_tuning else None

        def as_now(old: Settings) -> Settings:
            free = {k: v for k, v in old.vary.items() if is_grid or options.varied.get(k, [])[1:]}
            values = {name: free.get(name, own[0]) for name, own in options.varied.items()}
            load = Load(old.conc, old.rate) if has_own_load else options.loads[0]
            if short_s and old.duration == short_s:
                warmup = min(old.warmup, warmup_of(short_s))  # an earlier release gave it none
                return self._settings(NextRun("", load, values, short_s, warmup=warmup))
            return self._settings(NextRun("", load, values))

        folders = list(run_folders(out))
        check_unchanged(folders, as_now, self.replayer)
        if options.experiment:  # a sweep's points stand alone, so it only warns
            finished = (load_run(folder) for folder in folders if (folder / RESULT).exists())
            check_scripts([run for run in finished if run.has_begun], as_now)

    def make(self, wanted: NextRun, out: Path) -> Run:
        settings = replace(self._settings(wanted), url=self._urls)
        with set_aside(out, with_log=bool(settings.serve)) as attempts:
            if settings.cache_salt:  # or an earlier point or attempt would have warmed the cache
                parts = [settings.cache_salt, wanted.name, f"again-{attempts}" if attempts else ""]
                settings = replace(settings, cache_salt="-".join(filter(None, parts)))
            with self._server_for(settings, out) as launch:
                folder = self._replay(settings, out, launch)
        return write_outputs(folder, self._view)

    def _settings(self, wanted: NextRun) -> Settings:
        first = self.replayer.first_tree
        has_recorded_times = bool(first and first.arrival_s is not None)
        settings = self._options.settings(wanted.load, has_recorded_times, wanted.values)
        return wanted.applied_to(settings)

    @contextlib.contextmanager
    def _server_for(self, settings: Settings, out: Path) -> "Iterator[LaunchedServer | None]":
        self._interrupt.is_heeded |= bool(settings.serve)
        launch = self._target.start(settings, out, self.replayer.secrets, self._view.step)
        try:
            yield launch
        finally:
            if launch:
                _save_launch(launch, out)  # in case we are killed while it stops
                for trouble in launch.stop(is_hurried=lambda: self._interrupt.is_out_of_time):
                    self._view.note(f"treeplay: {trouble}")
                _save_launch(launch, out)

    def _replay(self, settings: Settings, out: Path, launch: "LaunchedServer | None") -> RunFolder:
        began, had_begun = time.monotonic(), self._has_begun
        try:
            folder = self.replayer.run(settings, out, launch)
        except PortTaken:
            raise
        except InputError as error:
            has_waited = 0 < settings.wait_ready <= time.monotonic() - began
            waited_in_vain = isinstance(error, NoServer) and has_waited
            code = Code.CLIENT_FAILED if isinstance(error, ClientError) else Code.NOT_STARTED
            why = Notice(code, str(error))
            if launch and (launch.has_died(is_suspect=not waited_in_vain) or waited_in_vain):
                where = f"nothing was ready at {settings.url[0]}" if waited_in_vain else ""
                why = launch.note_failure(where and f"{where} in {settings.wait_ready:g} s")
            elif not (had_begun or waited_in_vain):
                raise
            self._has_begun |= not launch
            return self._record_failure(settings, out, why)
        self._has_begun = True
        if launch and launch.has_died(is_suspect=folder.state.status == "aborted"):
            launch.note_failure()
        return folder

    def _record_failure(self, settings: Settings, out: Path, why: Notice) -> RunFolder:
        """A run folder with no requests, so that its result has every key, with null figures."""
        if not (out / MANIFEST).exists():
            manifest = provenance.manifest(settings, self.replayer.secrets)
            state = State(status="aborted")
            state.add_problem(why)
            FolderWriter(out, manifest).close(state)
        return RunFolder(out)


def _save_launch(launch: "LaunchedServer", out: Path) -> None:
    if (out / MANIFEST).exists():
        with contextlib.suppress(OSError):  # a full disk is named when the result is written
            replace_file(out / LAUNCH, to_json(launch.record))
