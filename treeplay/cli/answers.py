"""Print what a command arrives at: as text, or with `--json`."""

from msgspec.structs import replace

from treeplay.cli import screen
from treeplay.metrics.run import Run
from treeplay.metrics.sweep import Sweep
from treeplay.replay.view import View
from treeplay.reports.terminal.experiment import experiment_text
from treeplay.reports.terminal.run import summary_text
from treeplay.reports.terminal.sweep import sweep_text
from treeplay.reports.verdict.formats import as_text
from treeplay.servers.concealment import stored_concealed
from treeplay.store.comparison import Comparison, History
from treeplay.store.experiment import Experiment
from treeplay.store.result import Result


class AnswerView(View):
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json

    def note(self, text: str) -> None:
        self.close()
        screen.note(text)

    def show(self, answer: object) -> None:
        self.close()
        match answer:
            case Run():
                screen.answer(self._as_json, _concealed(answer.result), summary_text)
                screen.note("", f"run folder: {answer.path}")
            case Sweep():
                screen.answer(self._as_json, answer.as_json(), lambda _: sweep_text(answer))
                screen.note("", f"sweep folder: {answer.path}")
            case Experiment():
                screen.answer(self._as_json, answer, experiment_text)
                screen.note("", f"folder: {answer.folder}")
            case Comparison() | History():
                screen.answer(self._as_json, answer, as_text)

    def close(self) -> None:
        """Leave the terminal ready for a line that stays."""


def exit_code_of(made: Run | Sweep | Experiment) -> int:
    return made.exit_code() if isinstance(made, Experiment) else int(not made.valid)


def _concealed(result: Result) -> Result:
    env = stored_concealed(result.server.env, result.settings.show_env)
    return replace(result, server=replace(result.server, env=env))
