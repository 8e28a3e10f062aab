"""One socket to the server. Each read is stamped at once, and parsed later.

Held reads are parsed together, while the CPU's caches are warm. A read that is not plainly the
middle of a stream is parsed at once, so no ending is noticed late.
"""

import asyncio
from time import monotonic_ns
from typing import cast

from treeplay.wire.http import HttpResponse

_WHOLE_EVENT = b"\n\n\r\n"  # how an HTTP chunk ends that ends with an event
_MOST_HELD_READS = 64


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._response: HttpResponse | None = None
        self._held: list[tuple[int, bytes]] = []
        self._most_held = self._origin_ns = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    async def exchange(self, request: list[bytes], response: HttpResponse, origin_ns: int) -> None:
        """Until the response is over, or the reply has failed. Stamps count from `origin_ns`."""
        if self.transport.is_closing():
            return response.end(None)
        self._response, self._origin_ns = response, origin_ns
        self._decided = asyncio.get_running_loop().create_future()
        try:
            self.transport.writelines(request)
            request.clear()  # so that a request in flight holds no copy of its prompt
            await self._decided
        finally:
            self.catch_up()
            self._response, self._most_held = None, 0

    def data_received(self, data: bytes) -> None:
        self._held.append((monotonic_ns() - self._origin_ns, data))
        if len(self._held) > self._most_held or data[-4:] != _WHOLE_EVENT:
            self.catch_up()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._response:
            self.catch_up()
            self._response.end(exc)
            self.catch_up()

    def catch_up(self) -> None:
        held, self._held = self._held, []
        if (response := self._response) is None:
            return self.transport.abort() if held else None  # nothing was asked
        response.feed(held)
        self._most_held = _MOST_HELD_READS if response.is_chunked else 0
        if (response.is_over or response.reply.failure) and not self._decided.done():
            self._decided.set_result(None)
