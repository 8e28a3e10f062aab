"""This module lets another thread, a signal handler or a time limit stop a run."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial


class Interrupted(Exception):
    """The interrupt came before the load began, so there is no result."""


class Interrupt:
    """Once set, an interrupt ends the current run cleanly, or keeps the next one from starting."""

    def __init__(self) -> None:
        self.is_set = False
        self.is_out_of_time = False  # whether a time limit set it, rather than the user
        self.is_armed = False  # False until the first run begins; a signal then exits at once
        self._action: Callable[[], object] = lambda: None
        self._schedule_action: Callable[[], object] = lambda: None

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            with contextlib.suppress(RuntimeError):  # The event loop is closed between runs.
                self._schedule_action()

    @contextlib.contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """Set the interrupt if the block is still running after this many seconds."""

        def expire() -> None:
            self.is_out_of_time = not self.is_set
            self.set()

        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), expire)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def on_set(self, action: Callable[[], object]) -> None:
        """Make `action` the one callback that the running loop calls when the interrupt is set."""
        self._action = action
        loop = asyncio.get_running_loop()
        self._schedule_action = partial(loop.call_soon_threadsafe, lambda: self._action())

    def cancel_task_on_set(self) -> None:
        """Cancel the current task when the interrupt is set, or at once if it is set already."""
        task = asyncio.current_task()
        assert task
        self.on_set(task.cancel)
        self.is_armed = True
        if self.is_set:
            raise asyncio.CancelledError
