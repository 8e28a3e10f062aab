"""Start the writer process from the proxy, and send it events.

No request ever waits for the writer, even if it is slow, stuck or dead. When it is too far behind,
requests are relayed without being recorded, and are counted as missed.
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
from treeplay.record.events import EVENT_LOCATION, RecordedCounts, RequestEvent, ResponseEvent

_MAX_UNREAD_BYTES = 256 * 2**20
_MAX_UNREAD_EVENTS = 2000  # two per request; their locations easily fit in a pipe's buffer
_MAX_WARNINGS = 50
_STOP_TIMEOUT_S = 30


class _SharedMemory:
    """This memory holds events until the writer reads them, even if the proxy is killed."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self.file: BinaryIO = os.fdopen(os.memfd_create("treeplay"), "r+b", buffering=0)
        else:
            self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._unread: deque[tuple[int, int]] = deque()  # offsets and sizes, the oldest first
        self._events_read = self._size_bytes = 0

    @property
    def is_full(self) -> bool:
        is_large = sum(size for _, size in self._unread) > _MAX_UNREAD_BYTES
        return is_large or len(self._unread) > _MAX_UNREAD_EVENTS

    def put(self, data: bytes) -> bytes:
        """Store an event in the first gap that fits, which saves memory. Return its location."""
        offset = 0
        for start, size in sorted(self._unread):
            if start - offset >= len(data):
                break
            offset = start + size
        if os.pwrite(self.file.fileno(), data, offset) < len(data):
            raise OSError("out of memory")
        self._unread.append((offset, len(data)))
        self._size_bytes = max(self._size_bytes, offset + len(data))
        return EVENT_LOCATION.pack(offset, len(data))

    def free(self, events_read: int) -> None:
        """Release the memory of the events that the writer has read."""
        for _ in range(events_read - self._events_read):
            self._unread.popleft()
        self._events_read = events_read
        if not self._unread and self._size_bytes > _MAX_UNREAD_BYTES // 16:
            self._size_bytes = self.file.truncate(0)


class WriterLink:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self.next_number = itertools.count(1).__next__
        self._warn = warn
        self._warned: set[str] = set()
        self._dropped_numbers: set[int] = set()
        self._response_count = self._missed_count = 0
        self._counts = RecordedCounts()
        self._memory = _SharedMemory()

    async def start(self, file: BinaryIO, keeps_text: bool) -> None:
        shared_fds = [file.fileno(), self._memory.file.fileno()]
        # In its own session, the writer survives a kill of the proxy's process group.
        self._process = start_module(
            "treeplay.record.writer",
            *map(str, shared_fds),
            "text" if keeps_text else "hashes",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=shared_fds,
            start_new_session=True,
        )
        assert self._process.stdin
        loop = asyncio.get_running_loop()
        reports = asyncio.StreamReader()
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
        self._counts.missed = self._response_count - self._counts.recorded + self._missed_count
        return self._counts

    def send(self, event: RequestEvent | ResponseEvent) -> None:
        if isinstance(event, ResponseEvent):
            self._response_count += 1
            if event.number in self._dropped_numbers:
                self._dropped_numbers.remove(event.number)
                return
        if self._pipe.is_closing():
            self.warn(
                "the process that writes the recording has ended; requests are still forwarded"
            )
        elif not self._try_send(event):
            if isinstance(event, RequestEvent):
                self._dropped_numbers.add(event.number)
            self.warn("the recording is falling behind, so requests are forwarded but not recorded")

    def _try_send(self, event: RequestEvent | ResponseEvent) -> bool:
        if isinstance(event, RequestEvent) and self._memory.is_full:
            return False
        try:
            self._pipe.write(self._memory.put(msgspec.msgpack.encode(event)))
        except (OSError, MemoryError):
            return False
        return True

    def miss(self, reason: str) -> None:
        """Count a request that cannot be recorded, and warn with the reason."""
        self._missed_count += 1
        self.warn(f"{reason}, so it is forwarded but not recorded")

    def warn(self, message: str) -> None:
        """Show each distinct warning once, since a long recording would repeat it often."""
        if message not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(message)
            self._warn(message)

    async def _listen(self, reports: asyncio.StreamReader) -> None:
        async for line in reports:
            report = msgspec.json.decode(line, type=RecordedCounts | str)
            if isinstance(report, str):
                self.warn(report)
            else:
                self._counts = report
                self._memory.free(report.events_read)
