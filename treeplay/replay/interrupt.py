"""A request to stop, from another thread or from a signal handler."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial


class Interrupted(Exception):
    """The request came before the load began, so there is no run."""


class Interrupt:
    """It ends the run in good order, or keeps the next from starting."""

    def __init__(self) -> None:
        self.is_set = False
        self.is_out_of_time = False  # and not asked for
        self.is_heeded = False  # from when the first run begins
        self._action: Callable[[], object] = lambda: None
        self._wake: Callable[[], object] = lambda: None

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            with contextlib.suppress(RuntimeError):  # between runs, the loop is closed
                self._wake()

    @contextlib.contextmanager
    def after(self, seconds: float) -> Iterator[None]:
        """It sets itself then, unless the context has ended."""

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

    def calls(self, action: Callable[[], object]) -> None:
        """From now on, and on the running loop."""
        self._action = action
        loop = asyncio.get_running_loop()
        self._wake = partial(loop.call_soon_threadsafe, lambda: self._action())

    def cancels_this_task(self) -> None:
        task = asyncio.current_task()
        assert task
        self.calls(task.cancel)
        self.is_heeded = True
        if self.is_set:
            raise asyncio.CancelledError
