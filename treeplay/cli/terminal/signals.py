"""Handle signals. The first ends a run in good order, and a second ends the process at once."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treeplay import traces
from treeplay.replay.interrupt import Interrupt

# `timeout` signals a process and then its whole group, so two signals this close count as one.
_DUPLICATE_WITHIN_S = 0.1


def stop_signals() -> list[signal.Signals]:
    """Return the signals that stop a command. SIGHUP is left out if `nohup` has it ignored."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers


class SignalInterrupt(Interrupt):
    def __init__(self, before_exit: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._before_exit = before_exit
        self.signal = 0  # the number of the first signal, once there is one
        traces.waits_for_pipes = True
        self._signalled_at = 0.0
        for number in stop_signals():
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        if not self.is_armed:
            raise SystemExit(128 + number)
        if not self.signal:
            self.signal = number
            self._signalled_at = time.monotonic()
            self.set()
            traces.waits_for_pipes = False
        elif (
            number != signal.SIGHUP and time.monotonic() - self._signalled_at > _DUPLICATE_WITHIN_S
        ):
            try:
                self._before_exit()
            finally:
                os._exit(128 + number)  # The workers exit when their sockets close.


@contextmanager
def unwind_on_termination() -> Iterator[None]:
    """Turn SIGTERM into SystemExit, so that a half-written file is removed on the way out."""
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
