"""This module sends a calibration's requests from this process, with the workers' HTTP client."""

import asyncio
import contextlib
import os
import time
from array import array
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace

import msgspec

from treeplay.errors import InputError
from treeplay.replay.calibration.client import CalibrationReply, CalibrationRequest
from treeplay.replay.send.body import BodyFields
from treeplay.replay.send.client import Client, ClientSetup, Exchange
from treeplay.replay.send.jobs import JobMaker
from treeplay.replay.send.messages import Ending, Job, Progress
from treeplay.servers.discovery.server import Server
from treeplay.settings import Settings
from treeplay.store.sample import Sample
from treeplay.traces.model import Layout
from treeplay.traces.text import prompt
from treeplay.traces.text.pool import digest
from treeplay.wire.openai import RUNNING_USAGE

_MAX_MESSAGE_CHARS = 300
_POLL_S = 0.02


class HttpCalibrationClient:
    def __init__(self, settings: Settings, server: Server, setup: ClientSetup) -> None:
        facts = server.facts
        self._url_count = len(setup.endpoints)
        self._settings = settings
        self._server = server
        # On a reused connection, a server that leaves Nagle's algorithm on may answer 40 ms late.
        self._client = Client(replace(setup, reuses_connections=False))
        self._fields = BodyFields(settings, facts)
        self._trusts_cached_tokens = not server.dialect.replies_count_transfers(facts)
        # Behind a router, no rank is named. Any policy spreads distinct prompts evenly.
        self.is_pinning = server.nameable_ranks > 1
        # The salt differs from the run's, so that the run finds none of these prompts in the cache.
        self._salt = f"calibration-{os.urandom(6).hex()}"
        self._jobs = JobMaker(settings, facts, self._salt)
        self._sent = 0

    def now_ns(self) -> int:
        return time.monotonic_ns()

    def cpu_ns(self) -> int:
        return time.thread_time_ns()

    async def counters(self) -> Sample | None:
        return await self._server.sample(0) if self._server.reports_step_times else None

    async def send_batch(
        self, requests: Sequence[CalibrationRequest], timeout_s: float
    ) -> list[CalibrationReply]:
        reports: list[list[Progress]] = [[] for _ in requests]
        with self._in_flight(requests, reports) as tasks:
            await asyncio.wait(tasks, timeout=timeout_s)
        return list(map(self._reply, await asyncio.gather(*tasks), reports))

    @contextlib.asynccontextmanager
    async def holding(
        self, requests: Sequence[CalibrationRequest], timeout_s: float
    ) -> AsyncIterator[None]:
        """Run the block while all the requests are decoding, and then cancel them."""
        reports: list[list[Progress]] = [[] for _ in requests]
        deadline_s = time.monotonic() + timeout_s
        with self._in_flight(requests, reports) as tasks:
            while not all(any(r.chunks or r.token_times for r in own) for own in reports):
                if any(task.done() for task in tasks) or time.monotonic() > deadline_s:
                    raise InputError("the batch did not stay full for long enough")
                await asyncio.sleep(_POLL_S)
            yield
        await asyncio.gather(*tasks)

    @contextlib.contextmanager
    def _in_flight(
        self, requests: Sequence[CalibrationRequest], reports: list[list[Progress]]
    ) -> Iterator[list[asyncio.Task[Ending]]]:
        tasks = [
            asyncio.create_task(
                Exchange(self._client, self._job(request), own_reports.append).run()
            )
            for request, own_reports in zip(requests, reports, strict=True)
        ]
        try:
            yield tasks
        finally:
            for task in tasks:
                task.cancel()  # An exchange catches this, and returns a cancelled ending.

    def close(self) -> None:
        self._client.close()

    def _job(self, request: CalibrationRequest) -> Job:
        self._sent += 1
        slot_on_url, url = divmod(request.slot, self._url_count)
        headers = {"X-Request-ID": f"{self._salt}-{self._sent}"}
        if self.is_pinning:
            rank = slot_on_url % self._server.nameable_ranks
            headers[self._server.dialect.rank_header] = str(rank)
        # Other requests get no routing key, since a router would spread a batch unevenly by keys.
        if request.is_sticky:
            headers |= dict.fromkeys(self._settings.routing_header, f"calibration-{request.slot}")
        without = () if request.wants_running_usage else (RUNNING_USAGE,)
        text = None
        if trace_prompt := request.trace_prompt:
            text = trace_prompt.tree.requests[trace_prompt.request].text
        if text:  # A reply that stopped early would shrink the batch.
            text = msgspec.structs.replace(text, forces_output=True)
        fields = self._fields.encode(request.output_tokens, text, without=without)
        return Job(0, url, headers, fields, self._prompt(request), request.output_tokens)

    def _prompt(self, request: CalibrationRequest) -> prompt.PromptSpec | bytes:
        """Return the request's prompt.

        Acceptance length depends on the text, so only the marker differs between calibrations.
        """
        marker = prompt.marker(self._salt, f"{request.slot}/{request.marker_id}")
        if request.trace_prompt:
            return self._jobs.standalone_prompt(
                *request.trace_prompt, marker, request.output_tokens
            )
        blocks, leftover_tokens = divmod(request.context, prompt.USUAL_BLOCK_SIZE)
        text_key = digest(self._settings.seed, "calibration", request.slot)
        tail_id, tail_tokens = request.tail
        layout = Layout()
        return prompt.PromptSpec(
            marker=marker,
            text_key=text_key,
            block_size=prompt.USUAL_BLOCK_SIZE,
            blocks=((0, blocks),) if blocks else (),
            tail_key=digest(text_key, tail_id),
            tail_tokens=leftover_tokens + tail_tokens,
            starts=array("I", layout.starts).tobytes(),
            roles=layout.roles,
        )

    def _reply(self, ending: Ending, reports: list[Progress]) -> CalibrationReply:
        last = ending.progress
        reply = CalibrationReply(last.sent_ns, is_cut_off=ending.outcome == "cancelled")
        for progress in (*reports, last):
            if progress.raw_chunks:
                packed_times, packed_weights = progress.raw_chunks
                reply.times_ns += array("q", packed_times)
                reply.weights += array("q", packed_weights)
        if times := last.token_times:
            reply.first_ns = times.first_output_ns or next(iter(reply.times_ns), None)
            reply.last_ns = times.last_output_ns
        reply.prompt_tokens, reply.output_tokens = last.prompt_tokens, last.output_tokens
        reply.cached_tokens = last.cached_tokens if self._trusts_cached_tokens else None
        reply.verify_steps = ending.verify_steps
        if ending.outcome == "failed":
            message = self._server.secrets.scrub(ending.message or "")[:_MAX_MESSAGE_CHARS]
            reply.failure = f"{ending.cause}: {message}"
        return reply
