"""From settings to a finished run folder. Everything that can be refused is, before any load.

One replayer serves all the points of a sweep, so that they share the corpus and the text pool.
"""

import asyncio
import contextlib
import gc
import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import uvloop

from treeplay.errors import InputError
from treeplay.replay import provenance
from treeplay.replay.coordinator import Coordinator
from treeplay.replay.driver import Driver
from treeplay.replay.schedule.clock import LoopClock
from treeplay.replay.send.client import ClientSetup
from treeplay.replay.send.jobs import JobMaker
from treeplay.replay.send.workers import Link, choose_count, local_links, start_workers
from treeplay.replay.supply import Supply, read_options
from treeplay.replay.text_source import SizedText, size_text
from treeplay.replay.view import View
from treeplay.servers.discovery import Server
from treeplay.servers.endpoint import Endpoint, parse_endpoint
from treeplay.servers.facts import ServerFacts
from treeplay.servers.secrets import Secrets
from treeplay.settings import Settings
from treeplay.store.folder import FolderWriter, RunFolder
from treeplay.store.state import State
from treeplay.traces.corpus import Corpus
from treeplay.traces.model import Tree
from treeplay.wire.apis import APIS

_DRAIN_S = 600.0
_SAME_SIGNAL_S = 0.1  # `timeout` signals a process, and then its whole group
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class NoServer(InputError):
    pass


class Replayer:
    def __init__(self, settings: Settings, view: View) -> None:
        self.secrets = Secrets()
        self.signal: int | None = None  # the one that interrupted a run
        self.is_key_refused = False
        self.corpus = Corpus(settings.trace, read_options(settings)) if settings.trace else None
        self.first_tree = self._peek()
        self._server_env = provenance.read_server_env(e) if (e := settings.server_env) else None
        self._view = view
        self._text: SizedText | None = None
        self._runs = 0
        self._signalled_at = 0.0
        self._task: asyncio.Task[RunFolder] | None = None
        self._driver: Driver | None = None
        if self.first_tree and self.first_tree.requests[0].text:
            if not APIS[settings.api].carries_messages:
                raise InputError(f"{settings.trace} holds chat messages; leave out --api")
            self._text = SizedText(None, "real text")

    def run(self, settings: Settings, out: Path) -> RunFolder:
        sys.setswitchinterval(0.001)  # the thread that reads traces must not hold up the scheduler
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)
        try:
            return uvloop.run(self._run(settings, out))
        except asyncio.CancelledError:
            raise SystemExit(128 + (self.signal or signal.SIGINT)) from None
        except InputError as error:
            kind = NoServer if isinstance(error, NoServer) else InputError
            raise kind(self.secrets.scrub(str(error))) from None
        finally:
            self._driver = self._task = None

    def _peek(self) -> Tree | None:
        """A wrong file is reported at once, and not after a wait for the server."""
        for item in self.corpus.trees() if self.corpus else ():
            if isinstance(item, Tree):
                return item
            if item.reason == "malformed":
                raise InputError(f"{item.origin}: {item.message}")
        return None

    async def _run(self, settings: Settings, out: Path) -> RunFolder:
        self._task = asyncio.current_task()
        if self.signal:
            raise asyncio.CancelledError
        run_id = os.urandom(6).hex()
        if settings.cache_salt is None:
            settings = replace(settings, cache_salt=run_id)
        endpoints, metrics_endpoints = self._endpoints(settings)
        count = choose_count(settings)
        async with contextlib.AsyncExitStack() as stack:
            server = await stack.enter_async_context(
                Server(endpoints, metrics_endpoints, self.secrets)
            )
            facts = await self._discover(server, settings)
            manifest = provenance.manifest(settings, facts, self.secrets, self._server_env)
            provenance.check_requirements(settings.require, manifest)
            self._view.step("reading traces")
            supply = await asyncio.to_thread(Supply, settings, self.corpus, facts.context_tokens)
            self._view.step("sizing prompt text")
            self._text = text = self._text or await size_text(
                settings, facts, server, endpoints[0], self._view.step
            )
            links = await self._links(stack, settings, count, endpoints)
            block_size = supply.first[0][1].block_size
            reuses = facts.kind != "llama.cpp"  # it closes after a stream, though it says otherwise
            setup = ClientSetup(
                endpoints, text.pool, settings.api, settings.request_timeout, block_size, reuses
            )
            workers = await start_workers(links, setup)
            state = State(left_out=supply.left_out, notes=await self._settle(server, settings))
            clock = LoopClock()
            folder = FolderWriter(out, manifest | self._about(settings, supply, text, clock))
            draws = stack.enter_context(contextlib.closing(supply.draws_read_ahead()))
            self._driver = driver = Driver(clock, settings, draws, state)
            jobs = JobMaker(settings, facts, run_id)
            coordinator = Coordinator(
                driver,
                clock,
                server=server,
                workers=workers,
                jobs=jobs,
                folder=folder,
                view=self._view,
            )
            gc.freeze()  # a full collection of the trees would make requests late
            stack.callback(gc.unfreeze)
            await coordinator.run()
            self.is_key_refused = coordinator.abort_rules.is_key_refused
        self._runs += 1
        return RunFolder(out, state)

    def _endpoints(self, settings: Settings) -> tuple[list[Endpoint], list[Endpoint]]:
        headers = dict(settings.header)
        self.secrets.add(settings.api_key)
        if settings.api_key and "authorization" not in map(str.lower, headers):
            headers["Authorization"] = f"Bearer {settings.api_key}"
        for url in settings.url + settings.metrics_url:
            self.secrets.add_url(url)
        return (
            [parse_endpoint(url, headers, settings.ca_cert) for url in settings.url],
            [parse_endpoint(url, headers, settings.ca_cert) for url in settings.metrics_url],
        )

    async def _discover(self, server: Server, settings: Settings) -> ServerFacts:
        self._view.step("waiting for the server" if settings.wait_ready else "asking the server")
        try:
            return await server.discover(settings.wait_ready)
        except InputError as error:
            raise NoServer(str(error)) from None

    async def _links(
        self, stack: contextlib.AsyncExitStack, settings: Settings, count: int, ends: list[Endpoint]
    ) -> list[Link]:
        self._view.step("starting workers")
        if settings.ray:
            from treeplay.replay.send.ray_links import ray_links

            return await stack.enter_async_context(ray_links(settings.ray, settings.workers, ends))
        return stack.enter_context(local_links(count))

    async def _settle(self, server: Server, settings: Settings) -> list[str]:
        notes = []
        if self._runs:
            self._view.step("waiting for the server to drain")
            if not await server.wait_until_idle(_DRAIN_S):
                notes.append(f"the server was still busy {_DRAIN_S:g} s after the last point")
        if settings.flush_cache and not await server.flush_cache():
            notes.append("the server did not flush its cache, so the cache may have been warm")
        return notes

    def _about(
        self, settings: Settings, supply: Supply, text: SizedText, clock: LoopClock
    ) -> dict[str, Any]:
        corpus_digest = provenance.text_digest(text.pool) if settings.corpus else None
        prompts = {"sized_by": text.method, "tokenizer": text.tokenizer, "why": text.why_not_better}
        return {
            "origin_unix": clock.origin_unix,
            "workload": self.secrets.redact(supply.describe(corpus_digest)),
            "prompts": self.secrets.redact(prompts),
        }

    def _on_signal(self, number: int, frame: object) -> None:
        """The first ends the run in good order, or keeps the next from starting."""
        if self.signal is None:
            self.signal, self._signalled_at = number, time.monotonic()
            if self._task and not self._task.done():
                self._task.get_loop().call_soon_threadsafe(self._interrupt)
        elif number != signal.SIGHUP and time.monotonic() - self._signalled_at > _SAME_SIGNAL_S:
            os._exit(128 + number)  # the workers follow when their sockets close

    def _interrupt(self) -> None:
        if self._driver:
            self._driver.stop("interrupted")
        elif self._task:
            self._task.cancel()
