"""Print a command's answer, as text or as JSON, and print no note or warning twice.

The reports of verdicts are imported where they are printed, since a plain run does not need them.
"""

import contextlib
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from treeplay.cli.terminal import screen
from treeplay.errors import InputError
from treeplay.metrics.run import Run, load_run
from treeplay.metrics.sweep import Sweep
from treeplay.replay.view import ProgressView
from treeplay.reports.blocks import blocks_text
from treeplay.reports.sweep import note_lines, sweep_text, wrapped
from treeplay.reports.terminal.run import summary_text
from treeplay.servers.redaction.variables import redact_stored_env
from treeplay.store.codes import Notice
from treeplay.store.comparison import Comparison, History
from treeplay.store.experiment import Experiment
from treeplay.store.folder import RESULT
from treeplay.store.result import Result


class AnswerView(ProgressView):
    """This view prints notes and answers, but no progress."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._printed_notes: set[str] = set()
        self._printed_warnings: set[Notice] = set()

    def note(self, text: str) -> None:
        """Print a line that stays on the screen, unless the same line has been printed before."""
        if text not in self._printed_notes:
            self._printed_notes.add(text)
            self.close()
            screen.note(text)

    def warn_invalid(self, reason: Notice) -> None:
        """Warn, before the load, that the run will be invalid."""
        self._printed_warnings.add(reason)
        self.note(f"warning: the run will be invalid: {reason.text}")

    def show(self, answer: object) -> None:
        self.close()
        # A summary that goes to a file of its own must be complete without stderr.
        already_printed = self._printed_warnings if screen.streams_are_merged() else set()
        match answer:
            case Run():
                as_summary = partial(summary_text, already_printed=already_printed)
                screen.show_answer(self._as_json, _redacted(answer.result), as_summary)
                screen.note("", f"run folder: {answer.path}")
            case Sweep(comparison=Comparison() as comparison):
                screen.show_answer(self._as_json, comparison, lambda _: _grid_text(answer))
                screen.note("", f"grid folder: {answer.path}", _grid_files_text(answer.path))
            case Sweep():
                screen.show_answer(
                    self._as_json, answer.as_json(), lambda _: sweep_text(answer, already_printed)
                )
                screen.note("", f"sweep folder: {answer.path}")
            case Experiment():
                screen.show_answer(self._as_json, answer, _experiment_text_with_warnings)
                screen.note("", f"folder: {answer.folder}")
            case Comparison() | History():
                from treeplay.reports.verdict.render import as_text

                screen.show_answer(self._as_json, answer, as_text)

    def close(self) -> None:
        """Erase any live progress, so that a permanent line can be printed."""


def exit_code_of(answer: Run | Sweep | Experiment) -> int:
    if isinstance(answer, Run):
        return 0 if answer.valid else 1
    return answer.exit_code()


def _grid_text(sweep: Sweep) -> str:
    """Return the answer of a grid's comparison, without its details, and the runs' warnings."""
    from treeplay.reports.verdict.document import answer_blocks

    assert sweep.comparison
    notes = wrapped(note_lines(sweep))
    return "\n\n".join(filter(None, [blocks_text(answer_blocks(sweep.comparison)), notes]))


def _grid_files_text(folder: Path) -> str:
    uses = {"md": "to paste", "png": "to post", "html": "for the details"}
    files = [(f"comparison.{suffix}", use) for suffix, use in uses.items()]
    return "  " + ", ".join(f"{name} {use}" for name, use in files if (folder / name).exists())


def _redacted(result: Result) -> Result:
    env = redact_stored_env(result.server.env, result.settings.show_env)
    return replace(result, server=replace(result.server, env=env))


def _experiment_text_with_warnings(experiment: Experiment) -> str:
    from treeplay.reports.terminal.experiment import experiment_text

    warnings_by_launch = {}
    for launch in experiment.starts:
        # A result that is missing or damaged costs only its warnings.
        result_path = Path(experiment.folder, launch.path, RESULT)
        if result_path.is_file():
            with contextlib.suppress(InputError):
                warnings_by_launch[launch.path] = load_run(result_path).result.other_warnings
    return experiment_text(experiment, warnings_by_launch)
