"""The replayer is the outline of a run. Every check that can fail is made before any load is sent.

A run connects to the server, reads the first traces, runs the preflight, sizes the prompt text,
starts the workers, calibrates if asked to, clears the server's caches, and then sends the load.
The questions of --check-answers come just before, during and after the load.

A calibration needs replies of a forced length, and the questions need logprobs. Both therefore go
over chat when the load goes over Messages or Responses.

One replayer serves all the points of a sweep, so that they share the trace set and the sized text.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop

from treeplay.errors import ClientError, InputError
from treeplay.replay import provenance
from treeplay.replay.answers.check import AnswerCheck
from treeplay.replay.calibration import live
from treeplay.replay.coordinator import Coordinator
from treeplay.replay.diagnostics import Diagnostics, open_diagnostics
from treeplay.replay.digests import calibration_workload
from treeplay.replay.driver import Driver
from treeplay.replay.interpreter import tuned_for_timing
from treeplay.replay.interrupt import Interrupt, Interrupted
from treeplay.replay.prepare.cold_start import clear_draft_history, flush_if_asked
from treeplay.replay.prepare.preflight import preflight
from treeplay.replay.prepare.text_sizing import SizedPool, size_text
from treeplay.replay.sampling.sampler import TraceSampler, first_tree, open_trace_set
from treeplay.replay.schedule.clock import LoopClock
from treeplay.replay.send.client import ClientSetup
from treeplay.replay.send.jobs import JobMaker
from treeplay.replay.send.workers import (
    WorkerHandle,
    choose_worker_count,
    local_links,
    start_workers,
)
from treeplay.replay.view import ProgressView
from treeplay.servers.discovery.server import Server
from treeplay.servers.endpoint import endpoints_of
from treeplay.servers.environment import add_env_and_check_requirements, read_server_env
from treeplay.servers.launch.ports import PortTaken
from treeplay.servers.profiler import Profiler
from treeplay.servers.redaction.secrets import Secrets
from treeplay.settings import Credentials, Settings
from treeplay.store.calibration import Calibration
from treeplay.store.codes import Code, Notice
from treeplay.store.folder import FolderWriter, RunFolder
from treeplay.store.kernels import Kernels
from treeplay.store.manifest import PromptSizing
from treeplay.store.pages import MetricsPageWriter
from treeplay.store.state import State
from treeplay.traces.model import Tree
from treeplay.traces.text.prompt import USUAL_BLOCK_SIZE
from treeplay.wire.apis import APIS

if TYPE_CHECKING:
    from treeplay.servers.launch.server import LaunchedServer

_DRAIN_TIMEOUT_S = 600.0


class NoServer(InputError):
    """No usable server answered at `--url`."""


class Replayer:
    def __init__(
        self, settings: Settings, credentials: Credentials, view: ProgressView, interrupt: Interrupt
    ):
        self.secrets = Secrets.of(settings, credentials)
        self.is_key_rejected = False
        self.trace_set = open_trace_set(settings)
        self.first_tree = first_tree(self.trace_set)
        self._server_env = read_server_env(settings.server_env) if settings.server_env else None
        self._credentials = credentials
        self._view = view
        self._interrupt = interrupt
        # If set, this replaces the server's context length, so all servers get the same traces.
        self.context_tokens: int | None = None
        # The key is the server's model and tokenizer.
        self._sized_pools: dict[tuple[str | None, str | None], SizedPool] = {}
        self.follows_a_run = False  # If true, the server may still be working on that run.
        is_mixed = bool(self.first_tree and self.first_tree.is_in_mixed_set)
        has_text = bool(self.first_tree and self.first_tree.requests[0].text)
        self._has_only_real_text = has_text and not is_mixed
        if (has_text or is_mixed) and not APIS[settings.api].carries_messages:
            raise InputError(f"{settings.trace} holds chat messages; leave out --api")

    def run(
        self, settings: Settings, out: Path, launch: "LaunchedServer | None" = None
    ) -> RunFolder:
        try:
            return uvloop.run(self._run(settings, out, launch))
        except asyncio.CancelledError:
            raise Interrupted from None
        except InputError as error:
            # Callers tell only these subclasses apart.
            keeps_type = isinstance(error, NoServer | PortTaken | ClientError)
            error_type = type(error) if keeps_type else InputError
            raise error_type(self.secrets.scrub(str(error))) from None

    async def _run(
        self, settings: Settings, out: Path, launch: "LaunchedServer | None"
    ) -> RunFolder:
        self._interrupt.cancel_task_on_set()
        worker_count = choose_worker_count(settings)
        async with (
            self._connect(settings, launch) as server,
            self._open_diagnostics(settings, launch) as diagnostics,
        ):
            if settings.kernels:
                await self._check_profiler(settings, server)
            if settings.only_calibrates:
                return await self._only_calibrate(settings, out, server, diagnostics, bool(launch))
            sampler = await self._read_traces(settings, server)
            await preflight(settings, server, has_turns=not settings.isl)
            side = await _side_requests(settings, server)
            sized_pool = await self._size_text(settings, server)
            async with self._start_workers(
                worker_count, settings, server, sampler, sized_pool
            ) as workers:
                notes = [] if launch else await self._drain(server)
                if settings.calibrate:
                    await clear_draft_history(settings, server, is_server_fresh=bool(launch))
                    diagnostics.calibration = await self._calibrate(*side, sampler)
                state = await self._start_cold(settings, server, bool(launch))
                state.add_notes(*notes)
                diagnostics.answer_check = await self._ask_before_load(*side)
                await self._send_load(
                    settings, out, server, sampler, sized_pool, workers, state, diagnostics
                )
        return RunFolder(out, state)

    async def _only_calibrate(
        self,
        settings: Settings,
        out: Path,
        server: Server,
        diagnostics: Diagnostics,
        is_server_fresh: bool,
    ) -> RunFolder:
        sampler = await self._read_any_traces(settings, server)
        await preflight(settings, server, has_turns=False)
        side = await _side_requests(settings, server)
        if APIS[settings.api].is_translated:
            text = f"a calibration goes over chat, so this one does not time --api {settings.api}"
            server.facts.add_notes(Notice(Code.CALIBRATED_OVER_CHAT, text))
        sized_pool = await self._size_pool(settings, server)
        server.facts.add_notes(*await clear_draft_history(settings, server, is_server_fresh))
        diagnostics.answer_check = await self._ask_before_load(*side)
        clock = LoopClock()
        workload = calibration_workload(settings, sized_pool.words_digest)
        manifest = provenance.manifest(
            settings, self.secrets, server.facts, workload, sized_pool.sizing, clock.origin_unix
        )
        folder = FolderWriter(out, manifest)

        async def calibrate_and_flush() -> Calibration:
            calibration = await self._calibrate(*side, sampler)
            calibration.add_notes(*await flush_if_asked(settings, server))
            return calibration

        async with diagnostics.collect_into(folder, clock):
            state = await live.write_calibration_folder(
                calibrate_and_flush(), server, clock, folder
            )
        await self._ask_after_load(diagnostics, folder, state)
        return RunFolder(out, state)

    def profile_kernels(self, settings: Settings, out: Path, calibration: Calibration) -> Kernels:
        """Profile the server after its run. A failure costs only the tables."""
        try:
            kernels = uvloop.run(self._profile_kernels(settings, out, calibration))
        except asyncio.CancelledError:
            raise Interrupted from None
        except InputError as error:
            kernels = Kernels(reason_code=Code.KERNELS_PARTIAL, reason=str(error))
        kernels.reason = kernels.reason and self.secrets.scrub(kernels.reason)
        return kernels

    async def _profile_kernels(
        self, settings: Settings, out: Path, calibration: Calibration
    ) -> Kernels:
        self._interrupt.cancel_task_on_set()
        async with self._connect(replace(settings, wait_ready=0), None) as server:
            sampler = await self._read_any_traces(settings, server)
            await preflight(settings, server, has_turns=bool(sampler and not settings.isl))
            settings, server = await _side_requests(settings, server)
            setup = _client_setup(settings, server, await self._size_pool(settings, server))
            self._view.step("profiling the GPU's kernels")
            return await live.profile_kernels(
                settings, server, setup, _initial_trees(sampler), calibration, out
            )

    async def _check_profiler(self, settings: Settings, server: Server) -> None:
        self._view.step("checking that the server can be profiled")
        try:
            await Profiler(server, settings.profile_dir).check()
        except InputError as error:
            # As a client's fault, this cannot make a build count as bad.
            raise ClientError(f"--kernels: {error}") from None

    async def _ask_before_load(self, settings: Settings, server: Server) -> AnswerCheck | None:
        if not settings.check_answers:
            return None
        self._view.step("checking answers")
        check = AnswerCheck(settings, server, self._server_env or {})
        await check.ask_before_load()
        if problem := check.answers.problem:
            self._view.warn_invalid(problem)
        return check

    async def _ask_after_load(
        self, diagnostics: Diagnostics, folder: FolderWriter, state: State
    ) -> None:
        if diagnostics.answer_check and state.status == "complete" and not self._interrupt.is_set:
            self._view.step("checking answers")
            self._interrupt.cancel_task_on_set()
            with contextlib.suppress(asyncio.CancelledError):  # The run must still get its result.
                await diagnostics.answer_check.ask_after_load()
            diagnostics.save_answers(folder)

    def _open_diagnostics(
        self, settings: Settings, launch: "LaunchedServer | None"
    ) -> contextlib.AbstractAsyncContextManager[Diagnostics]:
        environment = self._server_env or {}
        if launch and not settings.server_log:
            settings = replace(settings, server_log=str(launch.log.absolute()))
            return open_diagnostics(settings, self.secrets, environment, launch.has_lost_lines)
        return open_diagnostics(settings, self.secrets, environment)

    @contextlib.asynccontextmanager
    async def _connect(
        self, settings: Settings, launch: "LaunchedServer | None"
    ) -> AsyncIterator[Server]:
        endpoints = endpoints_of(settings.url, settings, self._credentials)
        metrics_endpoints = endpoints_of(settings.metrics_url, settings, self._credentials)
        server = Server(
            endpoints, metrics_endpoints, self.secrets, APIS[settings.api], settings.model
        )
        async with server:
            self._view.step(
                "waiting for the server" if settings.wait_ready else "connecting to the server"
            )
            watch = launch.while_waiting if launch else lambda: None
            try:
                facts = await server.discover(settings.wait_ready, settings.metrics_optional, watch)
            except InputError as error:
                raise NoServer(str(error)) from None
            if launch:
                launch.record_ready()
            add_env_and_check_requirements(facts, self._server_env, settings, self.secrets)
            yield server

    async def _read_traces(self, settings: Settings, server: Server) -> TraceSampler:
        self._view.step("reading traces")
        context_tokens = self.context_tokens or server.facts.context_tokens
        return await asyncio.to_thread(TraceSampler, settings, self.trace_set, context_tokens)

    async def _read_any_traces(self, settings: Settings, server: Server) -> TraceSampler | None:
        has_traces = settings.trace or settings.workload or settings.isl
        return await self._read_traces(settings, server) if has_traces else None

    async def _size_text(self, settings: Settings, server: Server) -> SizedPool:
        if self._has_only_real_text:
            return SizedPool(None, PromptSizing("real text"))
        return await self._size_pool(settings, server)

    async def _size_pool(self, settings: Settings, server: Server) -> SizedPool:
        key = server.facts.model, server.facts.tokenizer
        if key not in self._sized_pools:
            self._view.step("sizing prompt text")
            self._sized_pools[key] = await size_text(settings, server, self._view.step)
        return self._sized_pools[key]

    async def _calibrate(
        self, settings: Settings, server: Server, sampler: TraceSampler | None
    ) -> Calibration:
        setup = _client_setup(settings, server, await self._size_pool(settings, server))
        return await live.calibrate(settings, server, setup, _initial_trees(sampler), self._view)

    @contextlib.asynccontextmanager
    async def _start_workers(
        self,
        count: int,
        settings: Settings,
        server: Server,
        sampler: TraceSampler,
        sized_pool: SizedPool,
    ) -> AsyncIterator[list[WorkerHandle]]:
        self._view.step("starting workers")
        _, tree = sampler.initial_trees[0]
        setup = _client_setup(settings, server, sized_pool, tree.block_size)
        if settings.ray:
            from treeplay.replay.send.ray_links import ray_links

            async with ray_links(settings.ray, settings.workers, server.endpoints) as links:
                yield await start_workers(links, setup)
        else:
            with local_links(count) as links:
                yield await start_workers(links, setup)

    async def _send_load(
        self,
        settings: Settings,
        out: Path,
        server: Server,
        sampler: TraceSampler,
        sized_pool: SizedPool,
        workers: list[WorkerHandle],
        state: State,
        diagnostics: Diagnostics,
    ) -> None:
        sampler.report_to(state)
        run_id = os.urandom(6).hex()
        clock = LoopClock()
        if settings.cache_salt is None:
            settings = replace(settings, cache_salt=run_id)
        workload = sampler.workload(sized_pool.words_digest)
        manifest = provenance.manifest(
            settings, self.secrets, server.facts, workload, sized_pool.sizing, clock.origin_unix
        )
        folder = FolderWriter(out, manifest)
        with (
            contextlib.closing(sampler.sample_with_read_ahead()) as trees,
            contextlib.closing(MetricsPageWriter(out, self.secrets.scrub)) as pages,
            tuned_for_timing(),
        ):
            server.on_metrics_page(pages.add)
            driver = Driver(clock, settings, trees, state)
            jobs = JobMaker(settings, server.facts, run_id, sized_pool.sizing_error)
            coordinator = Coordinator(
                driver, clock, server, workers, jobs, folder, self._view, diagnostics.answer_check
            )
            self._interrupt.on_set(lambda: driver.stop("interrupted"))
            async with diagnostics.collect_into(folder, clock):
                await coordinator.run()
        await self._ask_after_load(diagnostics, folder, state)
        self.is_key_rejected = coordinator.abort_rules.is_key_rejected
        self.follows_a_run = True

    async def _drain(self, server: Server) -> list[Notice]:
        """Wait for the previous run's requests to leave the server, and warn if they do not."""
        if not self.follows_a_run:
            return []
        self._view.step("waiting for the server to drain")
        if await server.wait_until_idle(_DRAIN_TIMEOUT_S):
            return []
        text = f"the server was still busy {_DRAIN_TIMEOUT_S:g} s after the last point"
        return [Notice(Code.NOT_DRAINED, text)]

    async def _start_cold(self, settings: Settings, server: Server, is_launched: bool) -> State:
        """Clear the server's caches, and return a new state. A failed flush makes it invalid."""
        state = State()
        for refusal in await flush_if_asked(settings, server):
            self._view.warn_invalid(refusal)
            state.add_problem(refusal)
        is_server_fresh = is_launched and not settings.calibrate
        server.facts.add_notes(*await clear_draft_history(settings, server, is_server_fresh))
        return state


async def _side_requests(settings: Settings, server: Server) -> tuple[Settings, Server]:
    """Return the settings and the server with which to calibrate and to check answers."""
    is_needed = settings.calibrate or settings.check_answers
    if not (is_needed and APIS[settings.api].is_translated):
        return settings, server
    chat_settings = replace(settings, api="chat")
    try:
        chat_server = server.over_chat()
        await preflight(chat_settings, chat_server, has_turns=False)
    except InputError as error:
        raise InputError(f"a calibration and --check-answers go over chat, but {error}") from None
    chat_server.facts.template = server.facts.template
    return chat_settings, chat_server


def _initial_trees(sampler: TraceSampler | None) -> list[Tree]:
    return [tree for _, tree in sampler.initial_trees] if sampler else []


def _client_setup(
    settings: Settings, server: Server, sized_pool: SizedPool, block_size: int = USUAL_BLOCK_SIZE
) -> ClientSetup:
    return ClientSetup(
        server.endpoints,
        sized_pool.pool,
        settings.api,
        settings.request_timeout,
        block_size=block_size,
        reuses_connections=server.dialect.reuses_connections,
        conc=settings.conc,
        opens_at_first_output=settings.api in server.dialect.opens_at_first_output,
    )
