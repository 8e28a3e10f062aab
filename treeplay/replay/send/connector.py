"""A connector builds the HTTP headers for one URL, and opens and reuses connections to it."""

import asyncio
import base64
import socket
import ssl
from collections import deque
from typing import Any

import aiohappyeyeballs
from yarl import URL

from treeplay.replay.send.connection import Connection
from treeplay.servers.endpoint import Endpoint
from treeplay.wire.reply import CANNOT_CONNECT

# A server may close an idle connection just as we reuse it, and a retry would hide a real fault.
# So a connection is reused only well within any server's keep-alive time. A TLS connection is kept
# longer, because it costs more to open.
_KEEPALIVE_S = 0.25
_TLS_KEEPALIVE_S = 0.75
_HAPPY_EYEBALLS_DELAY_S = 0.25


class Connector:
    def __init__(self, endpoint: Endpoint, route: str, reuses_connections: bool) -> None:
        url = self._url = endpoint.url(endpoint.route_for(route))
        peer = self._peer = URL(endpoint.proxy) if endpoint.proxy else url
        self._is_tunnel = bool(endpoint.proxy) and url.scheme == "https"
        self._target = str(url) if endpoint.proxy and not self._is_tunnel else url.raw_path_qs
        self._host = {"Host": url.host_port_subcomponent or ""}
        self._headers = endpoint.headers
        self._proxy_headers = {}
        if peer.user is not None or peer.password is not None:
            credentials = f"{peer.user or ''}:{peer.password or ''}".encode("latin-1")
            self._proxy_headers["Proxy-Authorization"] = (
                f"Basic {base64.b64encode(credentials).decode()}"
            )
        self._default_headers = {"Content-Type": "application/json"}
        if not self._is_tunnel:  # A tunnel gives the proxy its credentials in the CONNECT request.
            self._default_headers |= self._proxy_headers
        if not reuses_connections:
            self._default_headers["Connection"] = "close"
        user_headers = {name.lower(): value.lower() for name, value in endpoint.headers.items()}
        self._reuses_connections = reuses_connections and user_headers.get("connection") != "close"
        self._tls = None
        if "https" in (url.scheme, peer.scheme):
            self._tls = ssl.create_default_context(cafile=endpoint.ca_file)
            self._tls.set_alpn_protocols(["http/1.1"])
        self._idle: deque[tuple[Connection, asyncio.TimerHandle]] = deque()
        self._addresses: deque[Any] = deque()
        self._resolving = asyncio.Lock()
        self._loop = asyncio.get_running_loop()

    def request_head(self, headers: dict[str, str], body_bytes: int) -> bytes:
        """Return the request line and headers. A user's header replaces ours, ignoring case."""
        leading = self._host | {"Accept-Encoding": "identity", "User-Agent": "treeplay"}
        leading = leading | headers | self._headers
        trailing = {"Accept": "*/*", "Content-Length": str(body_bytes)} | self._default_headers
        by_lowercase = {name.lower(): (name, value) for name, value in leading.items()}
        for name, value in trailing.items():
            by_lowercase.setdefault(name.lower(), (name, value))
        return _encode_head(f"POST {self._target}", dict(by_lowercase.values()))

    async def acquire(self) -> Connection:
        """Return an idle connection if there is one, or else open a new one."""
        while self._idle:
            connection, expiry = self._idle.popleft()
            expiry.cancel()
            if not connection.transport.is_closing():
                return connection
        connection = Connection()
        if self._is_tunnel:
            await self._open_tunnel(connection)
        else:
            await self._open(connection)
        return connection

    def release(self, connection: Connection, is_reusable: bool) -> None:
        transport = connection.transport
        if transport.is_closing():
            return
        if self._reuses_connections and is_reusable and not transport.get_write_buffer_size():
            idle_s = _TLS_KEEPALIVE_S if self._tls else _KEEPALIVE_S
            self._idle.append((connection, self._loop.call_later(idle_s, transport.close)))
        else:
            transport.abort()  # Closing the socket makes the server stop work on the request.

    def close(self) -> None:
        for connection, _ in self._idle:
            connection.transport.abort()

    def describe_error(self, error: OSError | EOFError) -> tuple[str, str]:
        """Return a record's cause and message for an error that `acquire` raised."""
        why = getattr(error, "strerror", None) or str(error) or type(error).__name__
        message = f"Cannot connect to host {self._peer.host}:{self._peer.port} [{why}]"
        if isinstance(error, ssl.SSLError):
            return "TLS error", f"{message}; for a private CA, give --ca-cert"
        return CANNOT_CONNECT, message

    async def _open(self, protocol: asyncio.Protocol) -> asyncio.Transport:
        peer, addresses = self._peer, self._addresses
        async with self._resolving:
            if not addresses:
                addresses += await self._loop.getaddrinfo(
                    peer.raw_host, peer.port, type=socket.SOCK_STREAM
                )
        options: dict[str, Any]
        if len(addresses) == 1 and addresses[0][0] == socket.AF_INET:
            options = dict(zip(("host", "port"), addresses[0][4], strict=True))
        else:
            ordered_addresses = list(addresses)
            addresses.rotate(-1)  # This spreads the connections over all addresses of the name.
            sock = await aiohappyeyeballs.start_connection(
                ordered_addresses, happy_eyeballs_delay=_HAPPY_EYEBALLS_DELAY_S
            )
            options = {"sock": sock}
        if peer.scheme == "https":
            options |= {"ssl": self._tls, "server_hostname": _tls_name(peer)}
        transport, _ = await self._loop.create_connection(lambda: protocol, **options)
        return transport

    async def _open_tunnel(self, connection: Connection) -> None:
        assert self._tls
        url = self._url
        reader = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        transport = await self._open(protocol)
        try:
            start = f"CONNECT {url.host_subcomponent}:{url.port}"
            transport.write(_encode_head(start, self._host | self._proxy_headers))
            status_line = (await reader.readuntil(b"\r\n\r\n")).splitlines()[0]
            if status_line.split()[1:2] != [b"200"]:
                raise OSError(f"the proxy answered {status_line.decode(errors='replace')}")
            tls_transport = await self._loop.start_tls(
                transport, connection, self._tls, server_hostname=_tls_name(url)
            )
        except BaseException:
            transport.abort()
            raise
        connection.connection_made(tls_transport or transport)


def _encode_head(method_and_target: str, headers: dict[str, str]) -> bytes:
    lines = [f"{name}: {value}\r\n" for name, value in headers.items()]
    return f"{method_and_target} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()


def _tls_name(url: URL) -> str:
    return (url.raw_host or "").rstrip(".")
