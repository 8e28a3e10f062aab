"""The first signal ends a run in good order, and a second ends the process."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treeplay import traces
from treeplay.replay.interrupt import Interrupt

_SAME_SIGNAL_S = 0.1  # `timeout` signals a process, and then its whole group


class SignalInterrupt(Interrupt):
    def __init__(self, before_exit: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._before_exit = before_exit
        self.signal = 0
        traces.waits_for_pipes = True
        self._signalled_at = 0.0
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        if not self.is_heeded:
            raise SystemExit(128 + number)
        if not self.signal:
            self.signal, self._signalled_at = number, time.monotonic()
            self.set()
            traces.waits_for_pipes = False
        elif number != signal.SIGHUP and time.monotonic() - self._signalled_at > _SAME_SIGNAL_S:
            try:
                self._before_exit()
            finally:
                os._exit(128 + number)  # the workers follow when their sockets close


@contextmanager
def unwind_on_termination() -> Iterator[None]:
    """So that a file that is half written is removed."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
