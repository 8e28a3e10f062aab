"""Relay one client connection over a connection of its own to the upstream.

A response goes back byte for byte. A request keeps its headers and body, and gets the upstream's
host and path. When either side closes, so does the other, so the client sees every fault of the
upstream as it would without a proxy. That is why this module is written on httptools: a library's
server and client would reframe the bytes and pool connections.

The proxy connects only to the upstream. It ignores `HTTPS_PROXY`, follows no redirect, and rejects
a request for another host. If the upstream cannot be reached, it answers 502. It speaks HTTP/1, and
drops a client's offer of HTTP/2. A WebSocket is relayed but not recorded.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any, cast

import httptools
import orjson

from treeplay.record.tap import Tap, api_of, is_unsupported_model_call
from treeplay.record.upstream import Upstream
from treeplay.record.writer_link import WriterLink

_CONNECT_TIMEOUT_S = 30
_MAX_HEAD_BYTES = 2**20
_HTTP2_OFFER_HEADERS = (b"upgrade", b"http2-settings", b"connection")
_UPGRADE_WARNING = (
    "a connection was upgraded (for example to a WebSocket), so it is forwarded but not recorded; "
    "have the agent use plain HTTP"
)
_UNSUPPORTED_API_WARNING = (
    "a call to a model was forwarded but not recorded, because its API is not supported; "
    "have the agent use chat completions, Messages or Responses"
)


class ProxyConnection(asyncio.Protocol):
    """This protocol serves one client. httptools calls its `on_*` methods as it parses."""

    def __init__(
        self, upstream: Upstream, link: WriterLink, connections: set["ProxyConnection"]
    ) -> None:
        self._upstream = upstream
        self._link = link
        self._connections = connections
        self._parser: httptools.HttpRequestParser | None = self._new_parser()  # None in a tunnel
        self._is_upgrading = False
        self._server: asyncio.Transport | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._unsent: list[bytes] = []
        self._tap: Tap | None = None
        self._target = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._head_bytes = 0
        self._is_in_body = self._is_chunked = self._is_pipelined = False

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_headers=True)
        return parser

    @property
    def is_busy(self) -> bool:
        return bool(self._tap and not self._tap.has_ended)

    def close(self) -> None:
        self._set_tap(None)
        self._client.close()
        if self._server:
            self._server.close()

    # From the client

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._client = cast(asyncio.Transport, transport)
        self._connections.add(self)

    def data_received(self, data: bytes) -> None:
        try:
            if self._parser:
                self._parser.feed_data(data)
            else:
                self._unsent.append(data)
        except httptools.HttpParserUpgrade as upgrade:
            rest = data[upgrade.args[0] :]
            if self._offers_http2:
                return self._parse_again_without_offer(rest)
            self._parser = None
            self._is_upgrading = True
            self._unsent.append(rest)
            self._set_tap(None)
        except httptools.HttpParserError:
            return self._send_error_and_close(
                b"400 Bad Request", "only HTTP/1 requests for a path are accepted"
            )
        if self._is_in_body or self._unsent:
            self._head_bytes = 0
        else:
            self._head_bytes += len(data)
        if self._head_bytes > _MAX_HEAD_BYTES:
            return self._send_error_and_close(
                b"431 Request Header Fields Too Large", "the request's headers are too large"
            )
        self._flush()

    @property
    def _offers_http2(self) -> bool:
        return any(
            (name.lower(), value.lower()) == (b"upgrade", b"h2c") for name, value in self._headers
        )

    def _parse_again_without_offer(self, rest: bytes) -> None:
        """Parse the request again without its offer to upgrade to HTTP/2.

        Some clients make that offer with every request, and the parser then skips the body.
        """
        headers = [
            b"%s: %s" % pair
            for pair in self._headers
            if pair[0].lower() not in _HTTP2_OFFER_HEADERS
        ]
        method = self._parser.get_method() if self._parser else b""
        head = b"\r\n".join([b"%s %s HTTP/1.1" % (method, self._target), *headers, b"", b""])
        self._parser = self._new_parser()
        self.data_received(head + rest)

    def eof_received(self) -> bool:
        """Pass a half-close on, so that the upstream decides whether to still answer."""
        if self._server and self._server.can_write_eof():
            self._server.write_eof()
            return True
        return False

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.discard(self)
        self._parser = None
        if self._connecting:
            self._connecting.cancel()
        self.close()

    def pause_writing(self) -> None:
        if self._server:
            self._server.pause_reading()

    def resume_writing(self) -> None:
        if self._server:
            self._server.resume_reading()

    def on_message_begin(self) -> None:
        self._target, self._headers = b"", []

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._is_in_body:
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        if not (self._parser and self._target.startswith(b"/")):
            raise ValueError("a request for another host")  # `data_received` then answers 400
        if self._offers_http2 and self._parser.should_upgrade():
            return
        method = self._parser.get_method()
        version = self._parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (method, self._upstream.target(self._target), version)]
        lines.append(b"Host: " + self._upstream.authority)
        lines += [b"%s: %s" % header for header in self._headers if header[0].lower() != b"host"]
        self._unsent.append(b"\r\n".join([*lines, b"", b""]))
        self._is_in_body = True
        self._is_chunked = any(name.lower() == b"transfer-encoding" for name, _ in self._headers)
        # Once a client pipelines, responses are not matched to requests, so recording stops.
        self._is_pipelined |= self.is_busy
        api = api_of(method, self._target, self._headers)
        if not api and is_unsupported_model_call(method, self._target):
            self._link.warn(_UNSUPPORTED_API_WARNING)
        if api and self._is_pipelined:
            self._link.miss("a client sent a request before its previous one was answered")
        elif not self._is_pipelined:
            self._set_tap(Tap(self._link, api, self._headers) if api else None)

    def on_body(self, body: bytes) -> None:
        if self._is_chunked:
            self._unsent += (b"%x\r\n" % len(body), body, b"\r\n")
        else:
            self._unsent.append(body)
        if self._tap and not self._is_pipelined:
            self._tap.add_to_request(body)

    def on_message_complete(self) -> None:
        if self._is_chunked and not (self._parser and self._parser.should_upgrade()):
            self._unsent.append(b"0\r\n\r\n")
        self._is_in_body = False

    def _send_error_and_close(self, status: bytes, reason: str) -> None:
        """Answer with an error that both OpenAI's and Anthropic's clients show to their user."""
        error = {"type": "api_error", "message": f"treeplay record: {reason}"}
        body = orjson.dumps({"type": "error", "error": error})
        head = b"HTTP/1.1 %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\n"
        if not (self._server and self.is_busy):
            self.send_to_client(head % (status, len(body)) + b"Connection: close\r\n\r\n" + body)
        self.close()

    def _set_tap(self, tap: Tap | None) -> None:
        if self._tap:
            self._tap.release()
        self._tap = tap

    # To the upstream

    def _flush(self) -> None:
        if self._server and not self._server.is_closing():
            self._server.writelines(self._unsent)
            self._unsent = []
        elif self._unsent and not self._connecting:
            self._client.pause_reading()
            self._connecting = asyncio.ensure_future(self._connect())

    async def _connect(self) -> None:
        upstream = self._upstream
        loop = asyncio.get_running_loop()
        protocol = _UpstreamProtocol(self._client, self.send_to_client, self.close)
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                self._server, _ = await loop.create_connection(
                    lambda: protocol, upstream.host, upstream.port, ssl=upstream.tls
                )
        except (OSError, UnicodeError) as error:
            reason = f"no connection to {upstream.url} ({str(error) or 'it timed out'})"
            self._link.warn(reason)
            await self._drain_request()
            return self._send_error_and_close(b"502 Bad Gateway", reason)
        self._client.resume_reading()
        self._flush()

    async def _drain_request(self) -> None:
        """Discard the rest of the request's body, for up to two seconds.

        Closing with a body unread would reset the connection, and the client would lose the error.
        """
        self._client.resume_reading()
        for _ in range(200):
            if not self._is_in_body:
                return
            self._unsent = []
            await asyncio.sleep(0.01)

    def send_to_client(self, data: bytes) -> None:
        read_s = time.monotonic()
        if not self._client.is_closing():
            self._client.write(data)
        if self._is_upgrading:
            self._is_upgrading = False
            if data.partition(b" ")[2].startswith(b"101"):
                self._link.warn(_UPGRADE_WARNING)
            else:
                self._parser = self._new_parser()
        if self._tap and not self._tap.has_ended:
            self._tap.add_to_response(data, read_s)


class _UpstreamProtocol(asyncio.Protocol):
    """This protocol passes the upstream's bytes, backpressure and close on to the client."""

    def __init__(
        self,
        client: asyncio.Transport,
        send_to_client: Callable[[bytes], None],
        close: Callable[[], Any],
    ) -> None:
        self._client = client
        self._send_to_client = send_to_client
        self._close = close

    def data_received(self, data: bytes) -> None:
        self._send_to_client(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._close()

    def pause_writing(self) -> None:
        self._client.pause_reading()

    def resume_writing(self) -> None:
        self._client.resume_reading()
