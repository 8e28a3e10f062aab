"""Where a run's progress is shown. The library shows nothing; the command line overrides this."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treeplay.replay.driver import Driver
    from treeplay.replay.live_figures import LiveFigures


class View:
    def step(self, text: str) -> None:
        """What is being done before or after the load."""

    def update(self, driver: "Driver", figures: "LiveFigures") -> None:
        """Twice a second during the load."""

    def note(self, text: str) -> None:
        """A line that stays."""

    def show(self, answer: object) -> None:
        """A run, a sweep or a verdict, as soon as it stands: an error may still follow."""
