"""This module defines how a run reports its progress."""

from typing import TYPE_CHECKING

from treeplay.store.codes import Notice

if TYPE_CHECKING:  # Commands that send no load use this module, and need not import the scheduler.
    from treeplay.replay.driver import Driver
    from treeplay.replay.tracking.live_metrics import LiveMetrics


class ProgressView:
    """This base class shows nothing, as the Python API needs. The command line subclasses it."""

    def step(self, text: str) -> None:
        """Show what is being done before or after the load. The next step may replace it."""

    def update(self, driver: "Driver", metrics: "LiveMetrics") -> None:
        """Show the state of the load. The coordinator calls this twice a second."""

    def note(self, text: str) -> None:
        """Show a line that stays on the screen."""

    def warn_invalid(self, reason: Notice) -> None:
        """Warn, before the load, that the run will be invalid."""

    def show(self, answer: object) -> None:
        """Show a run, a sweep or a verdict as soon as it is ready. An error may still follow."""
