"""The driver takes a run through its phases, for a real run, for the planner and for `--dry-run`.

Its clock decides how time passes, and its sender decides what happens to each request.
"""

from collections.abc import Iterator
from typing import Protocol

from treeplay.errors import InputError
from treeplay.replay.schedule.clock import Clock
from treeplay.replay.schedule.phases import Deadlines, Phases, WarmupTimeout
from treeplay.replay.schedule.scheduler import Dispatch, Scheduler
from treeplay.replay.schedule.shapes.shape import SampledTree
from treeplay.replay.tracking.tracker import RequestTracker, TrackedRequest
from treeplay.settings import Settings
from treeplay.store.codes import Code, Notice
from treeplay.store.state import State, Status
from treeplay.wire.reply import OVERFLOW


class Sender(Protocol):
    """A sender delivers requests to a real or simulated server."""

    def send(self, tracked: TrackedRequest) -> None:
        """Start a request. When it ends, close it in the tracker and call `Driver.release`.

        Neither may happen before this method has returned.
        """

    async def open_window(self) -> None:
        """Prepare for the measurement window, which opens when this method returns."""
        return

    async def close_window(self) -> None:
        """Note that the measurement window has closed, and the grace period begins."""
        return

    async def cancel_rest(self) -> None:
        """End every request that is still in flight."""
        return


class Driver:
    def __init__(
        self, clock: Clock, settings: Settings, trees: Iterator[SampledTree], state: State
    ):
        self.clock = clock
        self.settings = settings
        self.state = state
        self.scheduler = Scheduler(clock, settings, trees, self._send)
        self.phases = Phases(self.scheduler, state.window)
        self.tracker = RequestTracker(clock, settings.seed, state.window)
        self.stopped_as: Status | None = None  # the run's status, if it was ended early
        self._last_ended_ns = 0

    async def run(self, sender: Sender) -> None:
        self._sender = sender
        try:
            await self._run_phase(self.phases.warm_up())
            if not self.stopped_as:
                await sender.open_window()
            await self._run_phase(self.phases.measure())
            self.phases.close_window()
            if not self.stopped_as:
                await sender.close_window()
            await self._run_phase(self.phases.grace())
        except WarmupTimeout as error:
            self.stop("aborted", Notice(Code.WARMUP_TIMEOUT, str(error)))
        except InputError as error:
            self.stop("aborted", Notice(Code.TRACES_UNPLAYED, str(error)))
        await sender.cancel_rest()
        self._end_window()

    def stop(self, status: Status, problem: Notice | None = None) -> None:
        if not self.stopped_as:
            self.stopped_as = status
            if problem:
                self.state.add_problem(problem)
            self.phases.close_window()
            self.clock.wake()

    def release(self, tracked: TrackedRequest) -> None:
        """Tell the scheduler that a request has ended, so that its successors can be sent."""
        record = tracked.record
        self._last_ended_ns = max(self._last_ended_ns, record.ended_ns)
        self.scheduler.on_ended(tracked.dispatch, record.ended_ns, record.cause == OVERFLOW)
        if not self.tracker.in_flight:
            self.clock.wake()

    def _send(self, dispatch: Dispatch) -> None:
        self._sender.send(self.tracker.open(dispatch))

    async def _run_phase(self, deadlines: Deadlines) -> None:
        def is_over() -> bool:
            return self.stopped_as is not None or self.scheduler.is_drained

        if self.stopped_as:
            return
        for deadline_ns in deadlines:
            await self.clock.wait_until(is_over, deadline_ns)
            if self.stopped_as:
                return

    def _end_window(self) -> None:
        """Set the window's end if the run had no set duration, or was stopped early."""
        window = self.state.window
        if window.start_ns is not None and window.end_ns is None:
            end_ns = self.clock.now_ns() if self.stopped_as else self._last_ended_ns
            window.end_ns = max(end_ns, window.start_ns + 1)
