"""One run in real time: the scheduler's requests go to workers, and their reports to the folder."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from treeplay.errors import InputError
from treeplay.replay.ledger import Ledger
from treeplay.replay.schedule.arrivals import Draw
from treeplay.replay.schedule.clock import LoopClock
from treeplay.replay.schedule.phases import Phases, Steps, WarmupTimeout
from treeplay.replay.schedule.scheduler import Dispatch, Scheduler
from treeplay.replay.send.jobs import JobMaker
from treeplay.replay.send.messages import CancelAll, Ending, FromWorker, ProcessUsage, Progress
from treeplay.replay.send.process_health import Health
from treeplay.replay.send.usage_meter import UsageMeter
from treeplay.replay.send.workers import WorkerHandle, ping_all
from treeplay.replay.watch import Watch
from treeplay.servers.discovery import Server
from treeplay.servers.facts import ServerFacts
from treeplay.servers.secrets import Secrets
from treeplay.settings import Settings
from treeplay.store.folder import FolderWriter
from treeplay.store.record import NS_PER_S, Outcome
from treeplay.store.state import State, Status
from treeplay.wire.reply import OVERFLOW

_TICK_S = 0.5
_SCRAPE_S = 1.0
_WORKER_TIMEOUT_S = 5.0
_SETTLE_S = 3.0
_MESSAGE_CHARS = 400
_SILENT_WORKER = "a client worker stopped answering; give treeplay more cores, or check its host"


class View(Protocol):
    def step(self, text: str) -> None:
        """What is being done before or after the load."""

    def update(self, run: "Coordinator") -> None: ...


@dataclass
class Parts:
    """What has been made ready before a run."""

    settings: Settings
    run_id: str
    clock: LoopClock
    server: Server
    facts: ServerFacts
    secrets: Secrets
    draws: Iterator[Draw]
    workers: list[WorkerHandle]
    folder: FolderWriter
    state: State
    view: View


class Coordinator:
    def __init__(self, parts: Parts) -> None:
        self.settings, self.clock, self.state = parts.settings, parts.clock, parts.state
        self.scheduler = Scheduler(self.clock, self.settings, parts.draws, self._send)
        self.phases = Phases(self.scheduler, self.settings, self.state.window)
        self.watch = Watch(self.clock, self.settings)
        self._parts = parts
        self._ledger = Ledger(self.clock, self.settings.seed, self.state.window)
        self._jobs = JobMaker(self.settings, parts.facts, self._ledger, parts.run_id)
        self._health = Health(parts.workers)
        self._meter = UsageMeter()
        self._changed = asyncio.Event()
        self._scraping = asyncio.Lock()
        self._ending: Status | None = None
        self._last_ended_ns = 0
        for worker in parts.workers:
            worker.on_message, worker.on_death = self._on_message, self._on_death

    async def run(self) -> None:
        """However it ends, the folder is left with a final state."""
        asyncio.get_running_loop().set_exception_handler(self._on_error)
        chores = [asyncio.create_task(chore()) for chore in (self._tick, self._scrape, self._poll)]
        for chore in chores:
            chore.add_done_callback(lambda task: task.cancelled() or task.result())
        try:
            await self._drive(self.phases.warm_up())
            if not self._ending:
                await self._sample("start")
                await self._count_health(True)
            if not self._ending:
                self.watch.note_window_opened()
                await self._drive(self.phases.measure())
        except (WarmupTimeout, InputError) as error:
            self.stop("aborted", str(error))
        await self._cancel_rest()
        for chore in chores:
            chore.cancel()
        await self._finish()

    def stop(self, status: Status, problem: str | None = None) -> None:
        if not self._ending:
            self._ending = status
            self.state.problems += [self._parts.secrets.scrub(problem)] if problem else []
            self.phases.close_window()
            self._changed.set()

    async def _drive(self, steps: Steps) -> None:
        for deadline_ns in steps:
            if self.state.window.is_closed:
                await self._count_health(False)
            while not self._ending and not self.scheduler.is_quiet:
                if deadline_ns is not None and self.clock.now_ns() >= deadline_ns:
                    break
                await self._next_change(deadline_ns)
            if self._ending:
                return

    async def _next_change(self, deadline_ns: int | None) -> None:
        wait_s = _TICK_S if deadline_ns is None else (deadline_ns - self.clock.now_ns()) / NS_PER_S
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), min(max(wait_s, 0.001), _TICK_S))

    async def _cancel_rest(self) -> None:
        self.phases.close_window()
        self.state.last_silence_ns = self.watch.silence_ns if self._ledger.flights else 0
        for worker in self._parts.workers:
            worker.channel.send(CancelAll())
        deadline_ns = self.clock.now_ns() + round(_WORKER_TIMEOUT_S * NS_PER_S)
        while self._ledger.flights and self.clock.now_ns() < deadline_ns:
            await self._next_change(deadline_ns)
        for worker in self._parts.workers:
            self._write_off(worker, "cancelled")
        window = self.state.window
        if window.start_ns is not None and window.end_ns is None:
            end_ns = self.clock.now_ns() if self._ending else self._last_ended_ns
            window.end_ns = max(end_ns, window.start_ns + 1)

    async def _finish(self) -> None:
        await self._count_health(False)  # for a run that ended inside its window
        self._meter.stop()
        for worker in self._parts.workers:
            worker.on_message, worker.on_death = lambda *_: None, lambda _: None
        self.state.status = self._ending or "complete"
        self._save()
        # SGLang counts a request only once it has noticed that the request is over.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_S * (1 if self._ending else 10)):
                if self.watch.outcomes["cancelled"]:
                    await self._parts.server.wait_until_idle(_SETTLE_S / 2)
                await self._sample("end")
        if error := self._parts.folder.error:
            self.state.problems.insert(0, f"cannot write the run folder: {error.strerror}")
            self.state.status = "aborted"
        self._parts.folder.close(self.state)

    def _send(self, dispatch: Dispatch) -> None:
        if not self._ledger.flights:
            self.watch.note_first_in_flight()
        flight = self._ledger.open(dispatch)
        worker = self._parts.workers[dispatch.play.lane % len(self._parts.workers)]
        flight.record.worker = worker.number
        worker.channel.send(self._jobs.make(flight))

    def _on_message(self, worker: WorkerHandle, message: FromWorker) -> None:
        if isinstance(message, ProcessUsage):
            return self._health.add(message, worker)
        progress = message.progress if isinstance(message, Ending) else message
        if not isinstance(progress, Progress) or progress.id not in self._ledger.flights:
            return
        record = self._ledger.flights[progress.id].record
        counted_before, origin_ns = (
            record.output_tokens,
            self.clock.origin_ns + worker.clock_offset_ns,
        )
        if isinstance(message, Ending):
            self._close(message, origin_ns)
        else:
            self._ledger.advance(progress, origin_ns)
        if progress.times and record.outcome != "failed":
            self.watch.note_output(record, len(progress.times) // 8, counted_before)

    def _close(self, ending: Ending, origin_ns: int) -> None:
        if ending.message:
            ending.message = self._parts.secrets.scrub(ending.message)[:_MESSAGE_CHARS]
        flight = self._ledger.close(ending, origin_ns)
        record = flight.record
        self._last_ended_ns = max(self._last_ended_ns, record.ended_ns)
        if ending.text is not None:
            self._jobs.note_reply(flight, ending.text)
        self._parts.folder.add_record(record)
        self.watch.note_ended(record)
        self.scheduler.note_ended(flight.dispatch, record.ended_ns, record.cause == OVERFLOW)
        if not self._ledger.flights:
            self._changed.set()

    def _on_death(self, worker: WorkerHandle) -> None:
        hint = f"is {host} still up?" if (host := worker.link.host) else "was it out of memory?"
        self.stop("aborted", f"client worker {worker.number} died; {hint}")
        self._write_off(worker, "failed")

    def _write_off(self, worker: WorkerHandle, outcome: Outcome) -> None:
        """Close the records of a worker that will not report again."""
        for flight in list(self._ledger.flights.values()):
            record, origin_ns = flight.record, flight.origin_ns or 0
            if record.worker == worker.number:
                progress = Progress(
                    flight.id, origin_ns + record.sent_ns, text_chars=record.text_chars
                )
                ending = Ending(progress, origin_ns + self.clock.now_ns(), outcome)
                if outcome == "failed":
                    ending.cause, ending.message = "worker died", "its client process ended"
                self._close(ending, origin_ns)

    def _on_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        """An error in a callback would otherwise leave a lane hanging."""
        error = context.get("exception")
        if error is None:
            return
        if not isinstance(error, InputError):
            loop.default_exception_handler(context)
        self.stop("aborted", str(error) if isinstance(error, InputError) else f"a bug: {error!r}")

    async def _count_health(self, is_counting: bool) -> None:
        if self._health.is_counting != is_counting:
            if not await ping_all(self._parts.workers, _WORKER_TIMEOUT_S):
                self.stop("aborted", _SILENT_WORKER)
            self._health.add(self._meter.take())
            self._health.is_counting = is_counting

    async def _tick(self) -> None:
        while True:
            self._health.add(self._meter.take())
            for worker in self._parts.workers:
                worker.ping()
                if worker.unanswered * _TICK_S > 2 * _WORKER_TIMEOUT_S:
                    self.stop("aborted", _SILENT_WORKER)
            self._save()
            oldest = next(iter(self._ledger.flights.values()), None)
            if reason := self.watch.reason_to_abort(oldest.record.sent_ns if oldest else None):
                self.stop("aborted", reason)
            if self._parts.folder.error:
                self.stop("aborted")
            self._parts.view.update(self)
            await asyncio.sleep(_TICK_S)

    def _save(self) -> None:
        state = self.state
        state.now_ns = self.clock.now_ns()
        self.phases.count_trees()
        state.plays = self.scheduler.plays_started
        missing_s = state.now_ns // NS_PER_S + 1 - len(state.live_trees)
        state.live_trees += [len(self.scheduler.plays)] * missing_s
        state.longest_silence_ns = self.watch.longest_silence_ns
        state.chunk_gap_us = self._ledger.chunk_gaps()
        state.processes = self._health.processes()
        state.in_flight = [flight.record for flight in self._ledger.flights.values()]
        for record in state.in_flight:
            record.ended_ns = state.now_ns
        self._parts.folder.save_state(state)

    async def _scrape(self) -> None:
        while True:
            await self._sample()
            await asyncio.sleep(_SCRAPE_S)

    async def _sample(self, mark: str | None = None) -> None:
        async with self._scraping:  # in order, or a counter would seem to fall
            if sample := await self._parts.server.sample(self.clock.now_ns(), mark):
                self._parts.folder.add_sample(sample)

    async def _poll(self) -> None:
        """Ask a server that has begun to fail whether it is there at all."""
        misses = 0
        while misses < 3:
            await asyncio.sleep(_TICK_S)
            failure = self.watch.last_failure if self.watch.failures_in_a_row else None
            misses = misses + 1 if failure and not await self._parts.server.is_listening() else 0
        self.stop("aborted", "the server died: it no longer answers at its address")
