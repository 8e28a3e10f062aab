"""The proxy's side of the process that writes the recording.

Whatever that process does, be it slow, stuck or dead, no request waits for it.
"""

import asyncio
import contextlib
import fcntl
import itertools
import subprocess
from collections.abc import Callable
from typing import BinaryIO

import msgspec

from treeplay.child import start_module
from treeplay.errors import InputError
from treeplay.record.notices import RecordedCounts, RequestSeen, ResponseSeen, framed

_PIPE_BYTES = 2**20  # what is in the pipe is written even if the proxy is killed
_MOST_WAITING_BYTES = 128 * 2**20
_STOP_TIMEOUT_S = 30


class WriterLink:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self.next_number = itertools.count(1).__next__
        self._warn = warn
        self._warned: set[str] = set()
        self._dropped: set[int] = set()
        self._answered = self._missed = 0
        self._tally = RecordedCounts()

    async def start(self, file: BinaryIO, keeps_text: bool) -> None:
        # In a session of its own, it outlives a kill of the proxy's group and writes what it has.
        self._process = start_module(
            "treeplay.record.writer",
            *(str(file.fileno()), "text" if keeps_text else "hashes"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[file.fileno()],
            start_new_session=True,
        )
        assert self._process.stdin
        with contextlib.suppress(OSError, AttributeError):  # only Linux has it
            fcntl.fcntl(self._process.stdin, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        loop, reports = asyncio.get_running_loop(), asyncio.StreamReader()
        await loop.connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reports), self._process.stdout
        )
        self._pipe, _ = await loop.connect_write_pipe(asyncio.Protocol, self._process.stdin)
        if not await reports.readline():
            raise InputError("the process that writes the recording did not start")
        self._listening = asyncio.create_task(self._listen(reports))

    async def stop(self) -> RecordedCounts:
        self._pipe.close()
        await asyncio.wait([self._listening], timeout=_STOP_TIMEOUT_S)
        self._process.kill()
        self._process.wait()
        recorded = self._tally.recorded
        return RecordedCounts(
            recorded, self._tally.failed, self._answered - recorded + self._missed
        )

    def send(self, notice: RequestSeen | ResponseSeen) -> None:
        if isinstance(notice, ResponseSeen):
            self._answered += 1
            if notice.number in self._dropped:
                return self._dropped.remove(notice.number)
        if self._pipe.is_closing():
            self.warn("the process that writes the recording has ended; requests still pass")
        elif (
            isinstance(notice, RequestSeen)
            and self._pipe.get_write_buffer_size() > _MOST_WAITING_BYTES
        ):
            self._dropped.add(notice.number)
            self.warn("the recording is falling behind, so requests pass unrecorded")
        else:
            self._pipe.writelines(framed(notice))

    def miss(self, why: str) -> None:
        self._missed += 1
        self.warn(f"{why}, so it passes but is not recorded")

    def warn(self, message: str) -> None:
        """Once for each kind, as a day has many requests."""
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message)

    async def _listen(self, reports: asyncio.StreamReader) -> None:
        async for line in reports:
            report = msgspec.json.decode(line, type=RecordedCounts | str)
            if isinstance(report, str):
                self.warn(report)
            else:
                self._tally = report
