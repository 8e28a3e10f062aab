"""A connection timestamps each read from its socket at once, and parses it later.

Reads are buffered and then parsed together, which keeps the CPU's caches warm. A read that may be
the end of a stream is parsed at once, so that no ending is noticed late.

This client is written by hand because a general one costs more for each chunk, and stands between
the socket and the timestamp.
"""

import asyncio
from time import monotonic_ns
from typing import cast

from treeplay.wire.http import HttpResponse

_EVENT_END = b"\n\n\r\n"  # the end of a server-sent event, and then of its HTTP chunk
_MAX_BUFFERED_READS = 64


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._response: HttpResponse | None = None
        self._buffered_reads: list[tuple[int, bytes]] = []  # (arrival time, bytes)
        self._max_buffered = 0
        self._origin_ns = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    async def exchange(self, request: list[bytes], response: HttpResponse, origin_ns: int) -> None:
        """Send the request, and wait until the response ends or fails.

        Timestamps count from `origin_ns`.
        """
        if self.transport.is_closing():
            return response.end(None)
        self._response = response
        self._origin_ns = origin_ns
        self._finished = asyncio.get_running_loop().create_future()
        try:
            self.transport.writelines(request)
            request.clear()  # A request in flight must not keep its prompt in memory.
            await self._finished
        finally:
            self.parse_buffered()
            self._response = None
            self._max_buffered = 0

    def data_received(self, data: bytes) -> None:
        self._buffered_reads.append((monotonic_ns() - self._origin_ns, data))
        if len(self._buffered_reads) > self._max_buffered or data[-4:] != _EVENT_END:
            self.parse_buffered()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._response:
            self.parse_buffered()
            self._response.end(exc)
            self.parse_buffered()

    def parse_buffered(self) -> None:
        reads, self._buffered_reads = self._buffered_reads, []
        response = self._response
        if response is None:
            if reads:  # The server sent bytes while no request was open.
                self.transport.abort()
            return
        response.feed(reads)
        self._max_buffered = _MAX_BUFFERED_READS if response.is_chunked else 0
        if (response.is_over or response.reply.failure) and not self._finished.done():
            self._finished.set_result(None)
