"""Make the runs that the options ask for: a single run, or those that a strategy chooses."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from treeplay.errors import InputError
from treeplay.experiments import strategies
from treeplay.experiments.config import errors_from
from treeplay.experiments.execution import folders
from treeplay.experiments.execution.resume import (
    finished_launches,
    is_done,
    row_of,
    wait_for_servers,
)
from treeplay.experiments.execution.run_maker import RunMaker
from treeplay.experiments.grid import Grid, warnings_about
from treeplay.experiments.options import Options
from treeplay.experiments.outputs import (
    complete_outputs,
    finish_sweep,
    write_experiment,
    write_sweep,
)
from treeplay.experiments.strategies import ExperimentStrategy, Strategy, SweepStrategy
from treeplay.experiments.strategies.next_run import NextRun
from treeplay.experiments.strategies.rows import Rows
from treeplay.experiments.strategies.timing import TimeBudget, time_text
from treeplay.metrics.run import Run, load_run, load_runs, run_folders
from treeplay.metrics.sweep import Sweep
from treeplay.replay.interrupt import Interrupt, Interrupted
from treeplay.replay.view import ProgressView
from treeplay.reports.sweep import point_line
from treeplay.settings import ROW_LABEL
from treeplay.store.diagnostics import LAUNCH_LOG
from treeplay.store.experiment import Experiment
from treeplay.store.folder import SWEEP

# This much of --budget is reserved for stopping the server and writing the answer.
_RESERVED_SHARE = 0.15
_MAX_RESERVED_S = 10.0


def execute(
    options: Options, view: ProgressView, interrupt: Interrupt, expected: type | None = None
) -> Run | Sweep | Experiment:
    """Make the run, sweep or experiment that the options describe.

    The options choose between a run and a sweep, unless `expected` is the type of one of them.
    """
    controls = options.controls
    sweep_strategy = strategies.choose(options)
    experiment = strategies.choose_experiment(options) if options.experiment else None
    out = Path(controls.out).expanduser() if controls.out is not None else folders.new_folder()
    is_sweep = expected is Sweep or options.is_sweep or (out / SWEEP).exists()
    if is_sweep and expected is Run:
        subject = "these options make" if options.is_sweep else f"{out} holds"
        raise InputError(f"{subject} a sweep; use treeplay.sweep")
    folders.check_out(out, is_sweep, controls.resume, options.experiment)
    runner = Runner(options, view, interrupt)
    if controls.resume:
        wait_for_servers(out, view)
        runner.check_resumable(out, is_sweep)
        if isinstance(options, Grid) and options.is_a_part and isinstance(sweep_strategy, Rows):
            sweep_strategy = sweep_strategy.including(strategies.saved_sweep(out))
        earlier = strategies.saved_experiment(out) if any(run_folders(out)) else None
        if experiment and earlier and not experiment.may_resume(earlier):
            remedy = "Give the earlier ones, or another --out"
            raise InputError(f"cannot resume {out}: --vary had other values. {remedy}")
    for warning in warnings_about(options):
        view.note(f"treeplay: {warning}")
    outcome: Run | Sweep | Experiment
    if experiment:
        outcome = runner.experiment(experiment, out)
    elif is_sweep:
        outcome = runner.sweep(sweep_strategy, out)
    else:
        outcome = runner.single(out)
    if runner.is_key_rejected and not interrupt.is_set:
        raise InputError("the server rejects the API key; check --api-key")
    return outcome


class _PendingRun(NamedTuple):
    name: str
    began_at_s: float  # on the monotonic clock


class Runner:
    """The runner loops over the runs of a command, and has a `RunMaker` make each one."""

    def __init__(self, options: Options, view: ProgressView, interrupt: Interrupt) -> None:
        budget_s = options.experiment_options.budget or math.inf
        reserved_s = min(_RESERVED_SHARE * budget_s, _MAX_RESERVED_S)
        self._deadline_s = time.monotonic() + budget_s - reserved_s
        self._makers: dict[str, RunMaker] = {}  # by the name of their row
        for row in options.rows:
            with errors_from(row.origin):
                self._makers[row.row] = RunMaker(row, view, interrupt)
                if row.row:
                    self._makers[row.row].check_inputs()
        self._options = options
        self._view = view
        self._interrupt = interrupt
        self._done: list[Run] = []
        self._pending: _PendingRun | None = None  # the run that has begun but has no result yet

    @property
    def is_key_rejected(self) -> bool:
        return any(maker.replayer.is_key_rejected for maker in self._makers.values())

    def check_resumable(self, out: Path, is_sweep: bool) -> None:
        stored = list(run_folders(out))
        for row in self._options.rows:
            own = stored
            if row.row:  # A row that measured nothing may be corrected.
                own = [folder for folder in stored if row_of(folder) == row.row and is_done(folder)]
            with errors_from(row.origin):
                self._makers[row.row].check_resumable(own, is_sweep)

    def single(self, out: Path) -> Run:
        with self._serving():
            if is_done(out):
                run = complete_outputs(out, self._view)
            else:
                run = self._makers[""].make(NextRun("", self._options.loads[0]), out)
        self._view.show(run)
        return run

    def sweep(self, strategy: SweepStrategy, out: Path) -> Sweep:
        """Run a sweep. However it ends, the points that have run are saved as a sweep."""
        try:
            self._follow(strategy, out, lambda: write_sweep(out, self._done, strategy, self._view))
        finally:
            if has_runs := any(run_folders(out)):
                markdown = self._options.verdict.markdown
                sweep = finish_sweep(out, self._runs_in(out), strategy, self._view, markdown)
                self._view.show(sweep)
            else:
                folders.remove_unused(out)
        if not has_runs:
            raise self._budget_error(out, "the first point")
        return sweep

    def experiment(self, strategy: ExperimentStrategy, out: Path) -> Experiment:
        """Run ab, bisect or tune. However it ends, the answer so far is saved and shown."""
        self._done = finished_launches(out, self._view)

        def save(is_final: bool = False) -> Experiment:
            answer = strategy.answer(out, self._done, is_final)
            if is_final:
                answer.notes += self._cut_off_notes(out)
            return write_experiment(out, answer, self._view)

        try:
            self._follow(strategy, out, save)
        finally:
            if self._done:
                self._view.step("working out the answer")
                final_answer = save(is_final=True)
                self._view.show(final_answer)
            else:
                folders.remove_unused(out)
        if not self._done:
            raise self._budget_error(out, "one server launch and its run")
        return final_answer

    def _budget_error(self, out: Path, needed: str) -> InputError:
        budget = f"--budget {time_text(self._options.experiment_options.budget or 0)}"
        problem = f"{budget} is too short for {needed}; give more time"
        return InputError(". ".join([problem, *self._cut_off_notes(out)]))

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for row in self._options.rows:
                with errors_from(row.origin):
                    stack.enter_context(self._makers[row.row].serving())
            yield

    @property
    def _left_s(self) -> float:
        return self._deadline_s - time.monotonic()

    def _follow(self, strategy: Strategy, out: Path, save: Callable[[], object]) -> None:
        """Make each run that the strategy asks for, until it is done or the time is up."""
        try:
            with self._interrupt.time_limit(self._left_s), self._serving():
                self._make_runs(strategy, out, save)
            if self._interrupt.is_set and not self._done:
                raise Interrupted
        except Interrupted:
            if not self._interrupt.is_out_of_time:
                raise

    def _make_runs(self, strategy: Strategy, out: Path, save: Callable[[], object]) -> None:
        options = self._options
        made: list[tuple[NextRun, Run]] = []
        while not (self._interrupt.is_set or self.is_key_rejected):
            budget = TimeBudget.of(self._done, options.first_settings, self._left_s)
            if not (next_run := strategy.next_run(options, self._done, budget)):
                break
            folder = out / next_run.name
            if is_done(folder) and not self._would_straddle_an_edit(next_run, out, made):
                run = self._reuse(next_run, folder)
            elif budget.fits(next_run.runs_needed * budget.run_s(next_run.duration)):
                save()  # --resume needs the saved plan if this process is killed.
                self._view.note(self._progress_line(next_run, budget))
                if any(earlier.row != next_run.row for earlier, _ in made):
                    self._makers[next_run.row].follow_another_row()
                run = self._make(next_run, folder)
                made.append((next_run, run))  # A reused run may be of another server launch.
            else:
                break
            self._done.append(run)
            self._view.note(point_line(next_run.name, run))
        for next_run, run in made:
            self._makers[next_run.row].add_kernels(next_run, run)

    def _would_straddle_an_edit(
        self, next_run: NextRun, out: Path, made: list[tuple[NextRun, Run]]
    ) -> bool:
        """Return whether this finished run would be compared with one from an edited script."""
        other_side = next_run.other_side
        is_other_new = other_side in (each.name for each, _ in made)
        if not other_side or (is_done(out / other_side) and not is_other_new):
            return False
        return self._makers[next_run.row].has_edited_script(next_run, load_run(out / next_run.name))

    def _reuse(self, next_run: NextRun, folder: Path) -> Run:
        run = complete_outputs(folder, self._view)
        if next_run.values and run.result.settings.vary != next_run.values:
            problem = f"{run.path} holds a run with other values of --vary"
            raise InputError(f"cannot resume: {problem}; choose another --out")
        return run

    def _make(self, next_run: NextRun, folder: Path) -> Run:
        options, maker = self._options, self._makers[next_run.row]
        if options.experiment:
            maker.keep_workload_of(self._done)
        elif isinstance(options, Grid) and options.sides:
            of_row = [run for run in self._done if run.result.labels.get(ROW_LABEL) == next_run.row]
            maker.keep_workload_of(of_row)
        self._pending = _PendingRun(next_run.name, time.monotonic())
        run = maker.make(next_run, folder, has_later_runs=True)
        self._pending = None
        return run

    def _cut_off_notes(self, out: Path) -> list[str]:
        """Name the launch that the budget cut off, so that a hanging server does not go unseen."""
        if not (self._pending and self._interrupt.is_out_of_time):
            return []
        name = self._pending.name
        waited = time_text(self._deadline_s - self._pending.began_at_s)
        return [
            f"When the budget ended, {name} had not reached its load after {waited}. If its server "
            f"hangs, see {out / name / LAUNCH_LOG}, and give a shorter --wait-ready, so that the "
            "launch counts as failed."
        ]

    def _progress_line(self, next_run: NextRun, budget: TimeBudget) -> str:
        noun = "launch" if self._options.experiment else "run" if next_run.row else "point"
        of_all = f" of {next_run.run_count}" if next_run.run_count else ""
        parts = [f"{noun} {len(self._done) + 1}{of_all}: {next_run.name}", next_run.purpose]
        if budget.is_measured and next_run.later_runs_s is not None:
            likely_s = min(budget.run_s(next_run.duration) + next_run.later_runs_s, budget.left_s)
            parts.append(f"about {time_text(likely_s)} left")
        if budget.left_s < math.inf:
            parts.append(f"the budget ends in {time_text(budget.left_s)}")
        return "; ".join(filter(None, parts))

    def _runs_in(self, out: Path) -> list[Run]:
        """Load the runs, but prefer results in memory: one that was not saved must stay invalid."""
        results = {run.path: run.result for run in self._done}
        return [replace(run, result=results.get(run.path, run.result)) for run in load_runs(out)]
