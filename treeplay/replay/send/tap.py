"""Stamp each read from a socket at once, and parse later. The only use of aiohttp's internals.

Waking a task for every chunk costs three times what reading it does. Here a read is stamped and
held; held reads are parsed together, while the CPU's caches are warm. A read
that is not plainly the middle of a stream is parsed at once, so no ending is noticed late.

If a release of aiohttp stops calling these hooks, no tap is attached, and `Tap.read` falls back
to the public interface.
"""

import asyncio
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler

_WHOLE_EVENT = b"\n\n\r\n"  # how an HTTP chunk ends that ends with an event
_MOST_HELD_READS = 32

_current_tap: ContextVar["Tap"] = ContextVar("tap")


class Tap:
    """Takes the body of the next request that the current task makes."""

    def __init__(self, sink: Callable[[bytes, int], None], is_decided: Callable[[], bool]) -> None:
        self.sink = sink
        self.is_decided = is_decided  # true when the rest of the body is not wanted
        self.handler: _Handler | None = None
        self.body: aiohttp.StreamReader | None = None
        self.ended = asyncio.Event()
        _current_tap.set(self)

    def catch_up(self) -> None:
        if self.handler is not None and self.handler.tap is self:
            self.handler.parse_held()

    def detach(self) -> None:
        self.catch_up()
        if self.handler is not None and self.handler.tap is self:
            self.handler.tap = None
        self.handler = None

    async def read(self, response: aiohttp.ClientResponse) -> None:
        """Until the body ends or the reply is decided. Raises what broke the body, if anything."""
        if self.body is response.content:
            await self.ended.wait()
            if error := response.content.exception():
                raise error
            return
        async for data in response.content.iter_any():
            self.sink(data, time.monotonic_ns())
            if self.is_decided():
                return


class _Handler(ResponseHandler):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self.tap: Tap | None = None
        self._held: list[tuple[int, bytes]] = []
        self._may_hold = self._is_between_chunks = False

    def set_response_params(self, **params: Any) -> None:
        self.tap = _current_tap.get(None)
        self._may_hold = self._is_between_chunks = False
        if self.tap:
            self.tap.handler, self.tap.body = self, None
        super().set_response_params(**params)

    def feed_data(self, data: Any, size: int = 0) -> None:
        head, body = data
        if self.tap and head.code >= 200:
            self.tap.body, self._may_hold = body, bool(head.chunked)
        super().feed_data(data, size)

    def data_received(self, data: bytes) -> None:
        if not data:  # aiohttp resuming its own parser
            return super().data_received(data)
        held = self._held
        held.append((time.monotonic_ns(), data))
        is_ordinary = self._may_hold and data[-4:] == _WHOLE_EVENT
        if not is_ordinary or len(held) >= _MOST_HELD_READS:
            self.parse_held()

    def connection_lost(self, exc: BaseException | None) -> None:
        self.parse_held()
        super().connection_lost(exc)
        if self.tap:
            self.tap.ended.set()

    def parse_held(self) -> None:
        held, self._held = self._held, []
        tap = self.tap
        if tap is None:
            for _, data in held:
                super().data_received(data)
            return
        for arrived_ns, data in held:
            size, _, chunk = data.partition(b"\r\n")
            payload = chunk[:-2]
            is_one_chunk = size.lower() == b"%x" % len(payload) and data[-4:] == _WHOLE_EVENT
            if is_one_chunk and self._is_between_chunks:
                tap.sink(payload, arrived_ns)  # it would leave aiohttp's parser as it is now
                continue
            super().data_received(data)
            piece = b""
            while tap.body and not tap.body.exception() and (more := tap.body.read_nowait()):
                piece = more
                tap.sink(piece, arrived_ns)
            self._is_between_chunks = self._may_hold and is_one_chunk and piece == payload
        if tap.body and (tap.body.is_eof() or tap.body.exception() or tap.is_decided()):
            tap.ended.set()


def attach(connector: aiohttp.BaseConnector) -> None:
    factory: Any = partial(_Handler, loop=asyncio.get_running_loop())
    connector._factory = factory
