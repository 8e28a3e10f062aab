"""Reading from a pipe, whose writer may keep us waiting for ever."""

import os
import select
import tempfile
import threading
from collections.abc import Callable
from io import BufferedReader, RawIOBase
from typing import Any, BinaryIO

from treeplay import traces
from treeplay.errors import InputError

_LOOK_FOR_SIGNALS_S = 0.1


def rereadable(pipe: BinaryIO) -> Callable[[], BufferedReader]:
    """What has come through the pipe so far waits in a temporary file."""
    copy, lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115

    class FromStart(RawIOBase):
        offset = 0

        def readable(self) -> bool:
            return True

        def readinto(self, buffer: Any) -> int:
            with lock:
                copy.seek(self.offset)
                if not (chunk := copy.read(len(buffer))):
                    copy.write(chunk := read_pipe(pipe.fileno(), len(buffer)))
            buffer[: len(chunk)] = chunk
            self.offset += len(chunk)
            return len(chunk)

    return lambda: BufferedReader(FromStart())


def read_pipe(pipe: int, size: int) -> bytes:
    """Fewer bytes only at its end."""
    chunk = b""
    while len(chunk) < size:
        if not traces.waits_for_pipes:
            raise InputError("the run was interrupted while it read a pipe")
        if select.select([pipe], [], [], _LOOK_FOR_SIGNALS_S)[0]:
            if not (more := os.read(pipe, size - len(chunk))):
                break
            chunk += more
    return chunk
