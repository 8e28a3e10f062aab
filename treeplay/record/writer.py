"""Run the writer process, which turns the proxy's events into lines of the recording.

A line is written when its request ends. The process ignores signals and exits when the proxy's pipe
closes, so it records every finished request even if the proxy is killed. It reports counts and
warnings to the proxy as JSON lines on stdout.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from treeplay.record.events import EVENT_LOCATION, RecordedCounts, RequestEvent, ResponseEvent
from treeplay.record.lines import LineBuilder, PendingLine
from treeplay.traces.read.rows import Malformed

_NO_USAGE_WARNING = (
    "a reply gave no token counts, so they will be estimated; have the agent set "
    "stream_options.include_usage, or start SGLang with --stream-response-default-include-usage"
)


def main() -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    with contextlib.suppress(OSError, AttributeError):  # only Linux has SCHED_BATCH
        # A batch process keeps its CPU share, but never preempts the proxy when it wakes.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    file_fd, memory_fd, mode = sys.argv[1:]
    recorder = Recorder(int(file_fd), LineBuilder(keeps_text=mode == "text"))
    _report(recorder.counts)
    for event in _read_events(sys.stdin.buffer, int(memory_fd)):
        recorder.handle(event)
        recorder.counts.events_read += 1
        _report(recorder.counts)


class Recorder:
    """A recorder pairs each request with its response, and appends their line to the file."""

    def __init__(self, file_fd: int, builder: LineBuilder) -> None:
        self.counts = RecordedCounts()
        self._file_fd = file_fd
        self._builder = builder
        self._pending: dict[int, PendingLine | None] = {}

    def handle(self, event: RequestEvent | ResponseEvent) -> None:
        try:
            if isinstance(event, RequestEvent):
                self._pending[event.number] = None  # stays None if `begin` raises
                self._pending[event.number] = self._builder.begin(event)
            else:
                self._write(self._pending.pop(event.number), event)
        except OSError as error:
            _report(
                f"the recording cannot be written ({error.strerror}); requests are still forwarded"
            )
        except Malformed as error:
            _report(f"a forwarded request could not be recorded: {error.skipped.message}")
        except Exception as error:
            # The error's text is not shown, as it may quote the request.
            _report(f"a forwarded request could not be recorded ({type(error).__name__})")

    def _write(self, pending: PendingLine | None, response: ResponseEvent) -> None:
        if pending is None:
            return
        line = self._builder.finish(pending, response)
        data = self._builder.encode(pending)
        previous_size = os.lseek(self._file_fd, 0, os.SEEK_END)
        try:
            while data:
                data = data[os.write(self._file_fd, data) :]
        except OSError:
            with contextlib.suppress(OSError):  # a full disk must not leave half a line
                os.ftruncate(self._file_fd, previous_size)
            raise
        self._builder.remember(pending)
        self.counts.recorded += 1
        if line.failed:
            self.counts.failed += 1
        elif line.prompt_tokens is None:
            _report(_NO_USAGE_WARNING)


def _read_events(pipe: BinaryIO, memory_fd: int) -> Iterator[RequestEvent | ResponseEvent]:
    decode = msgspec.msgpack.Decoder(RequestEvent | ResponseEvent).decode
    while len(location := pipe.read(EVENT_LOCATION.size)) == EVENT_LOCATION.size:
        offset, size = EVENT_LOCATION.unpack(location)
        yield decode(os.pread(memory_fd, size, offset))


def _report(report: RecordedCounts | str) -> None:
    with contextlib.suppress(OSError):  # the proxy may have been killed
        os.write(sys.stdout.fileno(), msgspec.json.encode(report) + b"\n")


if __name__ == "__main__":
    main()
