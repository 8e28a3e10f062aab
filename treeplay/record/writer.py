"""The process that turns requests and replies into lines. It ends when the proxy's pipe does."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from treeplay.record.lines import LineMaker, PendingLine
from treeplay.record.notices import PLACE, RecordedCounts, RequestSeen, ResponseSeen
from treeplay.traces.read.rows import Malformed

_NO_USAGE = (
    "a reply gave no token counts, so they will be estimated; have the agent set "
    "stream_options.include_usage, or start SGLang with --stream-response-default-include-usage"
)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError, AttributeError):  # only Linux has it
        # It keeps its share of a busy machine, but never takes a core from the proxy by waking.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    file, memory, kept = sys.argv[1:]
    recorder = Recorder(int(file), LineMaker(keeps_text=kept == "text"))
    _report(recorder.tally)
    for notice in _notices(sys.stdin.buffer, int(memory)):
        recorder.take(notice)
        recorder.tally.notices += 1
        _report(recorder.tally)


class Recorder:
    def __init__(self, file: int, maker: LineMaker) -> None:
        self.tally = RecordedCounts()
        self._file, self._maker = file, maker
        self._pending: dict[int, PendingLine | None] = {}

    def take(self, notice: RequestSeen | ResponseSeen) -> None:
        try:
            if isinstance(notice, RequestSeen):
                self._pending[notice.number] = None
                self._pending[notice.number] = self._maker.begin(notice)
            else:
                self._write(self._pending.pop(notice.number), notice)
        except OSError as error:
            _report(f"the recording cannot be written ({error.strerror}); requests still pass")
        except Malformed as error:
            _report(f"a request passed but could not be recorded: {error.skipped.message}")
        except Exception as error:
            # Its words are not shown, as they may quote the request.
            _report(f"a request passed but could not be recorded ({type(error).__name__})")

    def _write(self, pending: PendingLine | None, answered: ResponseSeen) -> None:
        if pending is None:
            return
        line = self._maker.finish(pending, answered)
        data, size = self._maker.encode(pending), os.lseek(self._file, 0, os.SEEK_END)
        try:
            while data:
                data = data[os.write(self._file, data) :]
        except OSError:
            with contextlib.suppress(OSError):  # a full disk must not leave half a line
                os.ftruncate(self._file, size)
            raise
        self._maker.remember(pending)
        self.tally.recorded += 1
        self.tally.failed += line.failed
        if not line.failed and line.prompt_tokens is None:
            _report(_NO_USAGE)


def _notices(pipe: BinaryIO, memory: int) -> Iterator[RequestSeen | ResponseSeen]:
    decode = msgspec.msgpack.Decoder(RequestSeen | ResponseSeen).decode
    while len(place := pipe.read(PLACE.size)) == PLACE.size:
        offset, size = PLACE.unpack(place)
        yield decode(os.pread(memory, size, offset))


def _report(report: RecordedCounts | str) -> None:
    with contextlib.suppress(OSError):  # the proxy may have been killed
        os.write(sys.stdout.fileno(), msgspec.json.encode(report) + b"\n")


if __name__ == "__main__":
    main()
