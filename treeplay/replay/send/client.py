"""This module sends a request and times its reply. It never retries, as that would hide faults."""

import asyncio
import time
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from operator import sub

from treeplay.replay.send.chunk_buckets import bucket_by_second
from treeplay.replay.send.connection import Connection
from treeplay.replay.send.connector import Connector
from treeplay.replay.send.messages import REPORT_EVERY_S, Ending, Job, Progress
from treeplay.servers.endpoint import Endpoint
from treeplay.servers.redaction.text import redact_text
from treeplay.store.histogram import log_buckets
from treeplay.store.record import NS_PER_S, Outcome
from treeplay.store.state import Window, save_interval_s
from treeplay.traces.text.pool import Pool
from treeplay.traces.text.prompt import Renderer
from treeplay.wire.apis import APIS
from treeplay.wire.http import HttpResponse
from treeplay.wire.reply import TIMEOUT


@dataclass(frozen=True)
class ClientSetup:
    endpoints: list[Endpoint]
    pool: Pool | None  # None when every job brings its own prompt
    api: str
    timeout_s: float
    block_size: int = 64
    reuses_connections: bool = True
    conc: int | None = None  # the whole run's concurrency, and not this worker's share
    opens_at_first_output: bool = False  # whether the server opens a stream only with a token


class Client:
    """A client holds what all requests of one process share, such as connections and text."""

    def __init__(self, setup: ClientSetup) -> None:
        self.timeout_s = setup.timeout_s
        self.check_every_s = save_interval_s(setup.conc) - REPORT_EVERY_S
        self.api = APIS[setup.api]
        self.opens_at_first_output = setup.opens_at_first_output
        self.window = Window()
        self.chunk_gaps: Counter[int] = Counter()  # inter-token latencies, by `log_buckets`
        self.connectors = [
            Connector(endpoint, self.api.route, setup.reuses_connections)
            for endpoint in setup.endpoints
        ]
        if setup.pool:
            self._renderer = Renderer(setup.pool)
            self._renderer.prepare(setup.block_size)

    def encode_request(self, job: Job) -> list[bytes]:
        """Return the whole HTTP request in pieces, so that a long prompt is never copied."""
        prompt = job.prompt
        pieces = [prompt] if isinstance(prompt, bytes) else self.api.render(self._renderer, prompt)
        body = [job.fields, *pieces, b"}"]
        return [self.connectors[job.url].request_head(job.headers, sum(map(len, body))), *body]

    def close(self) -> None:
        for connector in self.connectors:
            connector.close()


class Exchange:
    """An exchange sends one request and reads its reply."""

    def __init__(self, client: Client, job: Job, report: Callable[[Progress], None]) -> None:
        self._client = client
        self._job = job
        self._report = report
        self._reply = client.api.reply(
            job.output_tokens, job.keep_text, client.opens_at_first_output
        )
        self._response = HttpResponse(self._reply)
        self._connection: Connection | None = None
        self._last_chunk_ns: int | None = None
        self._sent_ns = self._last_activity_ns = self._now_ns()

    @property
    def is_sent(self) -> bool:
        return self._connection is not None

    async def run(self) -> Ending:
        """Return how the request ended. Errors and cancellation are returned, and never raised."""
        reply, response = self._reply, self._response
        cancelled = False
        self._task = asyncio.current_task()
        self._schedule_check(self._client.timeout_s)
        try:
            await self._exchange(self._client.connectors[self._job.url])
        except asyncio.CancelledError:
            cancelled = reply.done_ns is None
        except Exception as error:  # The request must get its record, whatever went wrong.
            reply.fail_with_bug(error)
        self._alarm.cancel()
        response.release()
        if response.status and response.status != 200:
            reply.fail_with_status(response.status, response.reason.decode(errors="replace"))
        ended_ns = reply.done_ns or self._now_ns()
        if not reply.failure and not cancelled:
            reply.close(ended_ns)  # This may find that the reply is incomplete, and fail it.
        if reply.failure:
            return self._ending("failed", ended_ns)
        return self._ending("cancelled" if cancelled else "ok", ended_ns)

    async def _exchange(self, connector: Connector) -> None:
        request = self._client.encode_request(self._job)
        self._sent_ns = self._last_activity_ns = self._now_ns()
        try:
            self._connection = await connector.acquire()
        except (OSError, EOFError) as error:
            self._reply.fail(*connector.describe_error(error))
            return
        try:
            await self._connection.exchange(request, self._response, self._job.origin_ns)
        finally:
            connector.release(self._connection, self._response.leaves_connection_open)

    def _now_ns(self) -> int:
        return time.monotonic_ns() - self._job.origin_ns

    def _schedule_check(self, max_wait_s: float) -> None:
        wait_s = min(self._client.check_every_s, max_wait_s)
        self._alarm = asyncio.get_running_loop().call_later(wait_s, self._check)

    def _check(self) -> None:
        """Report progress, and end the request if it timed out, or finished but stays open."""
        reply = self._reply
        if self._connection:
            self._connection.parse_buffered()
        if reply.times_ns or reply.observed.last_activity_ns > self._last_activity_ns:
            self._last_activity_ns = reply.observed.last_activity_ns
            self._report(self._progress())
        timeout_left_s = (
            self._client.timeout_s - (self._now_ns() - self._last_activity_ns) / NS_PER_S
        )
        if timeout_left_s <= 0 and reply.done_ns is None:
            awaited = "next token" if reply.observed.last_activity_ns else "first token"
            reply.fail(TIMEOUT, f"no {awaited} in {self._client.timeout_s:g} s (--request-timeout)")
        if self._task and (reply.failure or reply.done_ns is not None):
            self._task.cancel()
        else:
            self._schedule_check(timeout_left_s + 0.001)

    def _progress(self) -> Progress:
        reply = self._reply
        progress = Progress(self._job.id, self._sent_ns, reply.text_chars)
        if reply.times_ns:
            self._take_chunks(progress)
        if not reply.failure:  # The usage that comes with an error is not real.
            progress.prompt_tokens = reply.prompt_tokens or None  # No prompt really has 0 tokens.
            progress.output_tokens = reply.output_tokens
            progress.cached_tokens = reply.cached_tokens
            progress.token_times = reply.observed.token_times(self._sent_ns, reply.output_tokens)
        return progress

    def _take_chunks(self, progress: Progress) -> None:
        """Move the chunks that arrived since the last report from the reply into `progress`."""
        times_ns, weights = self._reply.times_ns, self._reply.weights
        window = self._client.window
        progress.chunks = len(times_ns)
        progress.first_chunk_ns = times_ns[0]
        progress.chunk_buckets = bucket_by_second(window, times_ns, weights)
        if window.start_ns is None:
            progress.raw_chunks = array("q", times_ns).tobytes(), array("q", weights).tobytes()
        if self._last_chunk_ns is not None:
            times_ns.insert(0, self._last_chunk_ns)
        if self._job.is_measured:
            self._client.chunk_gaps.update(log_buckets(map(sub, times_ns[1:], times_ns)))
        self._last_chunk_ns = times_ns[-1]
        del times_ns[:], weights[:]

    def _ending(self, outcome: Outcome, ended_ns: int) -> Ending:
        reply = self._reply
        ending = Ending(self._progress(), ended_ns, outcome)
        ending.http_status = self._response.status
        ending.finish_reason = reply.finish_reason
        # Redaction is slow, so the usual finish reasons skip it.
        if reply.finish_reason not in (None, "length", "stop"):
            ending.finish_reason = redact_text(str(reply.finish_reason))
        if reply.failure:
            ending.cause, message = reply.failure
            ending.message = redact_text(message)
        else:
            ending.cached_by_tier = reply.cached_by_tier
            ending.verify_steps = reply.verify_steps
        if reply.texts is not None and outcome == "ok":
            # The round trip through UTF-16 joins a surrogate pair that came in two chunks.
            joined = "".join(reply.texts).encode("utf-16", "surrogatepass")
            ending.text = joined.decode("utf-16", "replace")
        return ending
