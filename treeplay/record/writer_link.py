"""The proxy's side of the process that writes the recording.

Whatever that process does, be it slow, stuck or dead, no request waits for it.
"""

import asyncio
import itertools
import os
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable
from typing import BinaryIO

import msgspec

from treeplay.child import start_module
from treeplay.errors import InputError
from treeplay.record.notices import PLACE, RecordedCounts, RequestSeen, ResponseSeen

_MOST_WAITING_BYTES = 256 * 2**20
_MOST_WAITING_NOTICES = 2000  # well within what a pipe holds
_MOST_WARNINGS = 50
_STOP_TIMEOUT_S = 30


class _SharedMemory:
    """Holds notices until they are read. It outlives the proxy, so a kill loses none of them."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self.file: BinaryIO = os.fdopen(os.memfd_create("treeplay"), "r+b", buffering=0)
        else:
            self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._unread: deque[tuple[int, int]] = deque()  # offsets and sizes, the oldest first
        self._read = self._size = 0

    @property
    def is_full(self) -> bool:
        is_large = sum(size for _, size in self._unread) > _MOST_WAITING_BYTES
        return is_large or len(self._unread) > _MOST_WAITING_NOTICES

    def put(self, data: bytes) -> bytes:
        """Into the first gap, which keeps the memory small. Returns its place."""
        offset = 0
        for start, size in sorted(self._unread):
            if start - offset >= len(data):
                break
            offset = start + size
        if os.pwrite(self.file.fileno(), data, offset) < len(data):
            raise OSError("out of memory")
        self._unread.append((offset, len(data)))
        self._size = max(self._size, offset + len(data))
        return PLACE.pack(offset, len(data))

    def free(self, read: int) -> None:
        for _ in range(read - self._read):
            self._unread.popleft()
        self._read = read
        if not self._unread and self._size > _MOST_WAITING_BYTES // 16:
            self._size = self.file.truncate(0)


class WriterLink:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self.next_number = itertools.count(1).__next__
        self._warn = warn
        self._warned: set[str] = set()
        self._dropped: set[int] = set()
        self._answered = self._missed = 0
        self._tally, self._memory = RecordedCounts(), _SharedMemory()

    async def start(self, file: BinaryIO, keeps_text: bool) -> None:
        shared = [file.fileno(), self._memory.file.fileno()]
        # In a session of its own, it outlives a kill of the proxy's group and writes what it has.
        self._process = start_module(
            "treeplay.record.writer",
            *map(str, shared),
            "text" if keeps_text else "hashes",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=shared,
            start_new_session=True,
        )
        assert self._process.stdin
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
        self._memory.file.close()
        self._tally.missed = self._answered - self._tally.recorded + self._missed
        return self._tally

    def send(self, notice: RequestSeen | ResponseSeen) -> None:
        if isinstance(notice, ResponseSeen):
            self._answered += 1
            if notice.number in self._dropped:
                return self._dropped.remove(notice.number)
        if self._pipe.is_closing():
            self.warn("the process that writes the recording has ended; requests still pass")
        elif not self._hand_over(notice):
            if isinstance(notice, RequestSeen):
                self._dropped.add(notice.number)
            self.warn("the recording is falling behind, so requests pass unrecorded")

    def _hand_over(self, notice: RequestSeen | ResponseSeen) -> bool:
        if isinstance(notice, RequestSeen) and self._memory.is_full:
            return False
        try:
            self._pipe.write(self._memory.put(msgspec.msgpack.encode(notice)))
        except (OSError, MemoryError):
            return False
        return True

    def miss(self, why: str) -> None:
        self._missed += 1
        self.warn(f"{why}, so it passes but is not recorded")

    def warn(self, message: str) -> None:
        """Once for each kind, as a day has many requests."""
        if message not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            self._warn(message)

    async def _listen(self, reports: asyncio.StreamReader) -> None:
        async for line in reports:
            report = msgspec.json.decode(line, type=RecordedCounts | str)
            if isinstance(report, str):
                self.warn(report)
            else:
                self._tally = report
                self._memory.free(report.notices)
