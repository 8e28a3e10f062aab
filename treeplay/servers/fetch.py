"""Send small requests to a server. They are limited in time and size, and follow no redirect."""

import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

import aiohttp
import orjson

from treeplay.servers.endpoint import Endpoint

MAX_PAGE_BYTES = 64 << 20
TIMEOUT_S = 10.0
SLOW_TIMEOUT_S = 60.0  # for routes that make the server do real work
_CONNECT_TIMEOUT_S = 4.0
_KEEP_ALIVE_S = 3  # SGLang and vLLM close an idle connection after 5 s

Failure = Literal["unreachable", "tls", "timeout", "broken"]


@dataclass(frozen=True, slots=True)
class Page:
    """A page is a server's reply, or the reason why there was none."""

    status: int  # 0 if there was no reply; `text` then says why
    text: str
    failure: Failure | None = None
    location: str = ""

    @property
    def problem(self) -> str:
        return f"HTTP {self.status}" if self.status else self.text

    def json(self) -> dict[str, Any]:
        """Return the JSON object in a 200 reply, or an empty one for any other reply."""
        try:
            data = orjson.loads(self.text) if self.status == 200 else None
        except orjson.JSONDecodeError:
            return {}
        return data if isinstance(data, dict) else {}


class Fetcher:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            # Compressing replies would cost the server under test CPU time.
            headers={"Accept-Encoding": "identity"},
        )
        self._tls: dict[str | None, ssl.SSLContext | bool] = {}

    async def close(self) -> None:
        await self._session.close()

    def getter(self, endpoint: Endpoint) -> Callable[[str], Awaitable[dict[str, Any]]]:
        """Return a function that gives the JSON at a route, which is empty if there is none."""

        async def get(route: str) -> dict[str, Any]:
            return (await self.fetch(endpoint, route)).json()

        return get

    async def fetch(
        self, endpoint: Endpoint, route: str, body: object = None, timeout_s: float = TIMEOUT_S
    ) -> Page:
        """Send a GET, or a POST if there is a body. A failure is returned and not raised."""
        if endpoint.ca_file not in self._tls:
            self._tls[endpoint.ca_file] = endpoint.tls()
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                endpoint.url(route),
                json=body,
                headers=endpoint.headers,
                proxy=endpoint.proxy,
                ssl=self._tls[endpoint.ca_file],
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout_s, connect=_CONNECT_TIMEOUT_S),
            ) as response:
                return await _read(response)
        # An error's own text may quote the URL with its query, so only its cause is kept.
        except aiohttp.ClientSSLError as error:
            cause = error.__cause__
            reason = getattr(cause, "verify_message", None) or getattr(cause, "reason", None)
            return Page(0, str(reason or "handshake failed"), "tls")
        except aiohttp.ClientConnectorError as error:
            if isinstance(error.os_error, ConnectionRefusedError):
                return Page(0, "connection refused", "unreachable")
            return Page(0, error.strerror or "no connection", "unreachable")
        except aiohttp.ConnectionTimeoutError:
            return Page(0, f"no connection in {_CONNECT_TIMEOUT_S:g} s", "unreachable")
        except TimeoutError:
            return Page(0, f"no answer in {timeout_s:g} s", "timeout")
        except aiohttp.ClientHttpProxyError as error:
            return Page(0, f"the proxy answered HTTP {error.status}", "unreachable")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return Page(0, f"no valid HTTP reply ({type(error).__name__})", "broken")


async def _read(response: aiohttp.ClientResponse) -> Page:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > MAX_PAGE_BYTES:
            return Page(0, f"a reply of over {MAX_PAGE_BYTES >> 20} MB", "broken")
    location = response.headers.get("Location", "")
    return Page(response.status, body.decode(errors="replace"), location=location)
