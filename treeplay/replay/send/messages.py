"""What the coordinator and a worker say to each other, and how it is framed.

The times of a request count from the start of the run, which each job gives on its worker's clock.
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

REPORT_EVERY_S = 0.1  # a worker sends what it has queued
_LENGTH = struct.Struct("!I")


class Setup(msgspec.Struct, tag=True, array_like=True):
    pickled: bytes  # of a ClientSetup, which holds the text pool


class Job(msgspec.Struct, tag=True, array_like=True):
    id: int
    url: int
    headers: dict[str, str]
    fields: bytes  # the body's JSON, up to where the prompt goes
    prompt: PromptSpec | bytes
    output_tokens: int
    keep_text: bool = False
    is_measured: bool = False
    origin_ns: int = 0


class WindowOpened(msgspec.Struct, tag=True, array_like=True):
    window: Window


class CancelAll(msgspec.Struct, tag=True, array_like=True):
    pass


class Ping(msgspec.Struct, tag=True, array_like=True):
    sent_ns: int
    worker_ns: int = 0


class Progress(msgspec.Struct, tag=True, array_like=True, gc=False):
    """What a request has yielded since its last Progress, and its counts so far."""

    id: int
    sent_ns: int
    text_chars: int = 0
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    chunks: int = 0  # this and what follows are of the new chunks only
    first_chunk_ns: int = 0
    arrivals: Sequence[tuple[int, int]] = ()
    # Their times and weights as int64, from a worker that has not heard of the window. It may have
    # opened meanwhile, and they must then be summed again.
    unsummed: tuple[bytes, bytes] | None = None
    token_times: TokenTimes | None = None  # of the whole reply so far


class Ending(msgspec.Struct, tag=True, array_like=True, gc=False):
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


class ProcessUsage(msgspec.Struct, tag=True, array_like=True):
    """A process's own health since its last ProcessUsage."""

    seconds: float
    cpu_s: float
    lags_ns: list[int]
    peak_rss_mb: float


class ChunkGaps(msgspec.Struct, tag=True, array_like=True):
    """Between the chunks of measured requests, since the worker's last ChunkGaps."""

    counts: dict[int, int]  # by `histogram.steps_of`


ToWorker = Setup | Job | WindowOpened | CancelAll | Ping
FromWorker = Progress | Ending | ProcessUsage | ChunkGaps | Ping


class Channel(asyncio.Protocol):
    """Batches of messages over a stream socket."""

    def __init__(
        self, kind: Any, on_message: Callable[[Any], None], on_close: Callable[[], None]
    ) -> None:
        self._decode = msgspec.msgpack.Decoder(list[kind]).decode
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
        while len(inbox) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(inbox)[0]
            if len(inbox) < end:
                return
            batch = self._decode(inbox[_LENGTH.size : end])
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
            self.transport.write(_LENGTH.pack(len(batch)) + batch)
        self._outbox.clear()
