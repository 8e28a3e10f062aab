"""Calibration's requests, sent from this process as a run's are sent from its workers."""

import asyncio
import os
import time
from array import array
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from treeplay.replay.calibration.asking import HeldReply, HeldRequest
from treeplay.replay.send.body import BodyFields
from treeplay.replay.send.client import Client, ClientSetup, Exchange
from treeplay.replay.send.jobs import JobMaker
from treeplay.replay.send.messages import Ending, Job, Progress
from treeplay.servers.discovery import Server
from treeplay.settings import Settings
from treeplay.store.sample import Sample
from treeplay.traces.model import Layout
from treeplay.traces.text import prompt
from treeplay.traces.text.pool import digest
from treeplay.wire.openai import RUNNING_USAGE

_MESSAGE_CHARS = 300


class HttpAsker:
    def __init__(self, settings: Settings, server: Server, setup: ClientSetup) -> None:
        facts, self._urls = server.facts, len(setup.endpoints)
        self._settings, self._server = settings, server
        # On a used connection, a server that leaves Nagle's rule on answers 40 ms late at times.
        self._client = Client(replace(setup, reuses_connections=False))
        self._fields = BodyFields(settings, facts)
        self._ranks_a_url = (facts.ranks or 1) // self._urls
        self._has_hits = not server.dialect.replies_count_transfers(facts)
        self.is_pinning = bool(server.dialect.rank_header) and self._ranks_a_url > 1
        self.is_pinning &= not (facts.workers or facts.is_split)
        # Never the run's salt, so that the run finds nothing of this in the cache.
        self._salt = f"calibration-{os.urandom(6).hex()}"
        self._jobs = JobMaker(settings, facts, self._salt)
        self._sent = 0

    def now_ns(self) -> int:
        return time.monotonic_ns()

    def cpu_ns(self) -> int:
        return time.thread_time_ns()

    async def counters(self) -> Sample | None:
        return await self._server.sample(0) if self._server.times_its_steps else None

    async def ask(self, requests: Sequence[HeldRequest], limit_s: float) -> list[HeldReply]:
        reports: list[list[Progress]] = [[] for _ in requests]
        tasks = [
            asyncio.create_task(Exchange(self._client, self._job(request), told.append).run())
            for request, told in zip(requests, reports, strict=True)
        ]
        try:
            await asyncio.wait(tasks, timeout=limit_s)
        finally:
            for task in tasks:
                task.cancel()  # an exchange absorbs this, and ends as cancelled
        return list(map(self._reply, await asyncio.gather(*tasks), reports))

    def close(self) -> None:
        self._client.close()

    def _job(self, request: HeldRequest) -> Job:
        self._sent += 1
        place, url = divmod(request.slot, self._urls)
        headers = {"X-Request-ID": f"{self._salt}-{self._sent}"}
        if self.is_pinning:
            headers[self._server.dialect.rank_header] = str(place % self._ranks_a_url)
        if request.is_sticky:  # a router would spread a whole batch unevenly by such keys
            headers |= dict.fromkeys(self._settings.routing_header, f"calibration-{request.slot}")
        without = () if request.is_watched else (RUNNING_USAGE,)
        text = request.of_trace and request.of_trace.tree.requests[request.of_trace.request].text
        forced = msgspec.structs.replace(text, forces_output=True) if text else None
        fields = self._fields.encode(request.output_tokens, forced, without=without)
        return Job(0, url, headers, fields, self._prompt(request), request.output_tokens)

    def _prompt(self, request: HeldRequest) -> prompt.PromptSpec | bytes:
        """The same text every night, as acceptance depends on it. Only the marker is fresh."""
        marker = prompt.marker(self._salt, f"{request.slot}/{request.edition}")
        if request.of_trace:
            return self._jobs.prompt_alone(*request.of_trace, marker, request.output_tokens)
        blocks, rest = divmod(request.context, prompt.USUAL_BLOCK_SIZE)
        text_key, layout = digest(self._settings.seed, "calibration", request.slot), Layout()
        return prompt.PromptSpec(
            marker=marker,
            text_key=text_key,
            block_size=prompt.USUAL_BLOCK_SIZE,
            blocks=((0, blocks),) if blocks else (),
            tail_key=digest(text_key, request.tail[0]),
            tail_tokens=rest + request.tail[1],
            starts=array("I", layout.starts).tobytes(),
            roles=layout.roles,
        )

    def _reply(self, ending: Ending, reports: list[Progress]) -> HeldReply:
        last = ending.progress
        reply = HeldReply(last.sent_ns, is_cut_off=ending.outcome == "cancelled")
        for progress in (*reports, last):
            if progress.unsummed:
                reply.times_ns += array("q", progress.unsummed[0])
                reply.weights += array("q", progress.unsummed[1])
        if times := last.token_times:
            reply.first_ns = times.first_output_ns or next(iter(reply.times_ns), None)
            reply.last_ns = times.last_output_ns
        reply.prompt_tokens, reply.output_tokens = last.prompt_tokens, last.output_tokens
        reply.cached_tokens = last.cached_tokens if self._has_hits else None
        reply.verify_steps = ending.verify_steps
        if ending.outcome == "failed":
            words = self._server.secrets.scrub(ending.message or "")[:_MESSAGE_CHARS]
            reply.failure = f"{ending.cause}: {words}"
        return reply
