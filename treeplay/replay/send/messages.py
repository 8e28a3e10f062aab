"""This module defines the messages between the coordinator and a worker, and their framing.

All times of a request count from the start of the run. A worker may be on another machine, so each
job gives that start on the worker's own clock.
"""

import asyncio
import struct
from collections.abc import Callable, Sequence
from typing import Any, cast

import msgspec

from treeplay.store.record import Outcome
from treeplay.store.state import Window
from treeplay.traces.text.prompt import PromptSpec
from treeplay.wire.timing import TokenTimes

REPORT_EVERY_S = 0.1  # how often a worker sends the messages that it has queued
_LENGTH_PREFIX = struct.Struct("!I")


class Setup(msgspec.Struct, tag=True, array_like=True):
    pickled: bytes  # a pickled ClientSetup, which holds the text pool


class Job(msgspec.Struct, tag=True, array_like=True):
    id: int
    url: int  # an index into the client's endpoints
    headers: dict[str, str]
    fields: bytes  # the body's JSON, up to where the prompt goes
    prompt: PromptSpec | bytes
    output_tokens: int
    keep_text: bool = False
    is_measured: bool = False
    origin_ns: int = 0  # the start of the run, on the worker's clock


class WindowOpened(msgspec.Struct, tag=True, array_like=True):
    window: Window


class CancelAll(msgspec.Struct, tag=True, array_like=True):
    pass


class Ping(msgspec.Struct, tag=True, array_like=True):
    sent_ns: int  # on the coordinator's clock
    worker_ns: int = 0  # the worker's clock when it answered


class Progress(msgspec.Struct, tag=True, array_like=True, gc=False):
    """A progress report has a request's counts so far, and its chunks since the last report."""

    id: int
    sent_ns: int
    text_chars: int = 0
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    # The next four fields cover only the new chunks.
    chunks: int = 0
    first_chunk_ns: int = 0
    chunk_buckets: Sequence[tuple[int, int]] = ()  # for `Record.arrivals`
    # A worker that does not know the window yet also sends each chunk's time and weight, as int64
    # arrays. The window may have opened meanwhile, and the coordinator then groups them again.
    raw_chunks: tuple[bytes, bytes] | None = None
    token_times: TokenTimes | None = None  # for the whole reply so far


class Ending(msgspec.Struct, tag=True, array_like=True, gc=False):
    """An ending is the last message about a request, and gives its outcome."""

    progress: Progress
    ended_ns: int
    outcome: Outcome
    cause: str | None = None
    message: str | None = None
    http_status: int | None = None
    finish_reason: str | None = None
    cached_by_tier: dict[str, int] | None = None
    verify_steps: int | None = None
    text: str | None = None


class HealthReport(msgspec.Struct, tag=True, array_like=True):
    """A process reports its CPU time and its event loop's lag since its last such report."""

    seconds: float
    cpu_s: float
    lags_ns: list[int]
    peak_rss_mb: float


class ChunkGaps(msgspec.Struct, tag=True, array_like=True):
    """A worker reports the inter-token latencies of measured requests since its last report."""

    counts: dict[int, int]  # by `histogram.log_buckets`


ToWorker = Setup | Job | WindowOpened | CancelAll | Ping
FromWorker = Progress | Ending | HealthReport | ChunkGaps | Ping


class Channel(asyncio.Protocol):
    """A channel carries batches of messages over a stream socket, each with a length prefix."""

    def __init__(
        self, message_type: Any, on_message: Callable[[Any], None], on_close: Callable[[], None]
    ) -> None:
        self._decode = msgspec.msgpack.Decoder(list[message_type]).decode
        self._encode = msgspec.msgpack.Encoder().encode
        self._on_message = on_message
        self._on_close = on_close
        self._inbox = bytearray()
        self._outbox: list[ToWorker | FromWorker] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()

    def data_received(self, data: bytes) -> None:
        inbox = self._inbox
        inbox += data
        while len(inbox) >= _LENGTH_PREFIX.size:
            end = _LENGTH_PREFIX.size + _LENGTH_PREFIX.unpack_from(inbox)[0]
            if len(inbox) < end:
                return
            batch = self._decode(inbox[_LENGTH_PREFIX.size : end])
            del inbox[:end]
            for message in batch:
                self._on_message(message)

    def queue(self, message: ToWorker | FromWorker) -> None:
        self._outbox.append(message)

    def send(self, message: ToWorker | FromWorker) -> None:
        self._outbox.append(message)
        self.flush()

    def flush(self) -> None:
        if self._outbox and not self.transport.is_closing():
            batch = self._encode(self._outbox)
            self.transport.write(_LENGTH_PREFIX.pack(len(batch)) + batch)
        self._outbox.clear()
