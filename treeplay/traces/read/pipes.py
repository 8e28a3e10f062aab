"""This module reads from a pipe in a way that a signal can interrupt, as its writer may hang."""

import os
import select
import tempfile
import threading
from collections.abc import Callable
from io import BufferedReader, RawIOBase
from typing import Any, BinaryIO

from treeplay import traces
from treeplay.errors import InputError

_SIGNAL_POLL_S = 0.1


def rereadable(pipe: BinaryIO) -> Callable[[], BufferedReader]:
    """Return a function that opens the pipe's content from the start, any number of times.

    Everything that has been read from the pipe is kept in a temporary file.
    """
    copy, lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115

    class FromStart(RawIOBase):
        offset = 0

        def readable(self) -> bool:
            return True

        def readinto(self, buffer: Any) -> int:
            with lock:
                copy.seek(self.offset)
                chunk = copy.read(len(buffer))
                if not chunk:
                    chunk = read_pipe(pipe.fileno(), len(buffer))
                    copy.write(chunk)
            buffer[: len(chunk)] = chunk
            self.offset += len(chunk)
            return len(chunk)

    return lambda: BufferedReader(FromStart())


def read_pipe(pipe: int, size: int) -> bytes:
    """Read `size` bytes, or fewer if the pipe ends first."""
    chunk = b""
    while len(chunk) < size:
        if not traces.waits_for_pipes:
            raise InputError("the run was interrupted while it read a pipe")
        if select.select([pipe], [], [], _SIGNAL_POLL_S)[0]:
            if not (more := os.read(pipe, size - len(chunk))):
                break
            chunk += more
    return chunk
