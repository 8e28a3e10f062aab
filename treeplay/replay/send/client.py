"""Send one request and time its reply. Nothing is ever retried."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import aiohttp
from aiohttp.abc import AbstractStreamWriter

from treeplay.replay.send import tap
from treeplay.replay.send.messages import Ending, Job, Progress
from treeplay.servers.endpoint import Endpoint
from treeplay.store.record import NS_PER_S, Outcome
from treeplay.traces.text.pool import Pool
from treeplay.traces.text.prompt import Renderer
from treeplay.wire.apis import APIS
from treeplay.wire.reply import CLIENT_ERROR, CUT_SHORT, MALFORMED

CHECK_EVERY_S = 0.4

# A server may close an idle connection just as we reuse it, and a retry would hide a real fault.
# So a connection is reused only well within any server's limit. TLS costs more to set up again.
_KEEPALIVE_S = 0.25
_TLS_KEEPALIVE_S = 0.75
_WRITE_BYTES = 1 << 19

Pieces = list[bytes]


@dataclass(frozen=True)
class ClientSetup:
    endpoints: list[Endpoint]
    pool: Pool | None  # None when every job brings its own prompt
    api: str
    timeout_s: float
    block_size: int = 64
    reuses_connections: bool = True


class _Body(aiohttp.Payload):
    """Joined as it is written, so that a request in flight holds no copy of its prompt."""

    def __init__(self, pieces: Pieces) -> None:
        super().__init__(pieces, content_type="application/json")
        self._size = sum(map(len, pieces))

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return b"".join(self._value).decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        pieces, self._value = self._value, []
        step = max(len(pieces) * _WRITE_BYTES // (self._size or 1), 1)
        for start in range(0, len(pieces), step):
            await writer.write(b"".join(pieces[start : start + step]))


class Client:
    def __init__(self, setup: ClientSetup) -> None:
        self.timeout_s = setup.timeout_s
        self.api = APIS[setup.api]
        if setup.pool:
            renderer = Renderer(setup.pool)
            renderer.prepare(setup.block_size)
            self._render = partial(self.api.render, renderer)
        self._targets = [(end.url(self.api.route), end) for end in setup.endpoints]
        uses_tls = any(end.base.startswith("https") for end in setup.endpoints)
        keepalive_s = _TLS_KEEPALIVE_S if uses_tls else _KEEPALIVE_S
        headers = {
            name.lower(): value.lower() for name, value in setup.endpoints[0].headers.items()
        }
        reuses = setup.reuses_connections and headers.get("connection") != "close"
        connector = aiohttp.TCPConnector(
            limit=0,
            force_close=not reuses,
            keepalive_timeout=keepalive_s if reuses else None,
            ssl=setup.endpoints[0].tls(),
            ttl_dns_cache=None,
        )
        tap.attach(connector)
        self._session = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(),  # none: the limit is on silence, not on length
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept-Encoding": "identity", "User-Agent": "treeplay"},
        )

    def body(self, job: Job) -> _Body:
        prompt = [job.prompt] if isinstance(job.prompt, bytes) else self._render(job.prompt)
        return _Body([job.fields, *prompt, b"}"])

    async def post(self, job: Job, body: _Body) -> aiohttp.ClientResponse:
        url, endpoint = self._targets[job.url]
        return await self._session.post(
            url,
            data=body,
            headers=job.headers | endpoint.headers,
            proxy=endpoint.proxy,
            allow_redirects=False,
        )

    async def close(self) -> None:
        await self._session.close()


class Exchange:
    """One request in flight. `run` always returns an Ending, cancelled or not."""

    def __init__(self, client: Client, job: Job, report: Callable[[Progress], None]) -> None:
        self._client = client
        self._job = job
        self._report = report
        self._reply = client.api.reply(job.output_tokens, job.keep_text)
        self._status: int | None = None
        self._sent_ns = self._heard_ns = time.monotonic_ns()

    async def run(self) -> Ending:
        reply, loop, cancelled = self._reply, asyncio.get_running_loop(), False
        self._task = asyncio.current_task()
        self._tap = tap.Tap(reply.feed, lambda: reply.failure is not None)
        self._alarm = loop.call_later(min(CHECK_EVERY_S, self._client.timeout_s), self._check)
        try:
            await self._exchange()
        except asyncio.CancelledError:
            cancelled = True
        except Exception as error:  # whatever went wrong, the request gets its one record
            if reply.done_ns is None:
                reply.fail(*_explain(error, reply.chunks))
        self._alarm.cancel()
        self._tap.detach()
        ended_ns = reply.done_ns or time.monotonic_ns()
        cancelled = cancelled and reply.done_ns is None
        if not reply.failure and not cancelled:
            reply.close(ended_ns)
        return self._ending(
            "failed" if reply.failure else "cancelled" if cancelled else "ok", ended_ns
        )

    async def _exchange(self) -> None:
        body = self._client.body(self._job)
        self._sent_ns = self._heard_ns = time.monotonic_ns()
        response = await self._client.post(self._job, body)
        self._status = response.status
        try:
            await self._tap.read(response)
        finally:
            self._tap.catch_up()
            if response.content.is_eof():
                response.release()
            else:
                response.close()  # so that the server stops working on it
            if response.status != 200:
                self._reply.refuse(response.status, response.reason or "no explanation")

    def _check(self) -> None:
        """Report progress, and end a request that is silent for too long, or done but held open."""
        reply = self._reply
        self._tap.catch_up()
        if reply.times_ns:
            self._heard_ns = reply.times_ns[-1]
            self._report(self._progress())
        left_s = self._client.timeout_s - (time.monotonic_ns() - self._heard_ns) / NS_PER_S
        if left_s <= 0 and reply.done_ns is None:
            wanted = "next token" if reply.chunks else "first token"
            reply.fail(
                "timeout", f"no {wanted} in {self._client.timeout_s:g} s (--request-timeout)"
            )
        if self._task and (reply.failure or reply.done_ns is not None):
            self._task.cancel()
        else:
            wait_s = min(CHECK_EVERY_S, left_s + 0.001)
            self._alarm = asyncio.get_running_loop().call_later(wait_s, self._check)

    def _progress(self) -> Progress:
        reply = self._reply
        times, weights = reply.times_ns.tobytes(), reply.weights.tobytes()
        del reply.times_ns[:], reply.weights[:]
        progress = Progress(self._job.id, self._sent_ns, times, weights, reply.text_chars)
        if not reply.failure:  # the usage that comes with an error is made up
            progress.prompt_tokens = reply.prompt_tokens or None  # no prompt is empty
            progress.output_tokens = reply.output_tokens
            progress.cached_tokens = reply.cached_tokens
        return progress

    def _ending(self, outcome: Outcome, ended_ns: int) -> Ending:
        reply = self._reply
        ending = Ending(self._progress(), ended_ns, outcome)
        ending.http_status, ending.finish_reason = self._status, reply.finish_reason
        if reply.failure:
            ending.cause, ending.message = reply.failure
        else:
            ending.cached_by_tier, ending.verify_steps = reply.cached_by_tier, reply.verify_steps
        if reply.texts is not None and outcome == "ok":
            # Joins a surrogate pair that came in two chunks.
            joined = "".join(reply.texts).encode("utf-16", "surrogatepass")
            ending.text = joined.decode("utf-16", "replace")
        return ending


def _explain(error: Exception, chunks: int) -> tuple[str, str]:
    words = (str(error) or type(error).__name__).encode(errors="replace").decode()
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS error", f"{words}; for a private CA, give --ca-cert"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "cannot connect", words
    if isinstance(error, aiohttp.ClientPayloadError):
        return CUT_SHORT, f"the connection closed after {chunks} chunks"
    if isinstance(error, aiohttp.ClientResponseError):
        return MALFORMED, f"not HTTP: {error.message}"
    if isinstance(error, aiohttp.ClientError | OSError):
        return "connection lost", words
    return CLIENT_ERROR, f"{type(error).__name__}: {words}"
