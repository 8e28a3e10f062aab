"""The coordinator sends a real run's requests to workers, and writes their reports to disk.

It shares one event loop with the run's only scheduler, so nothing here may block. Three background
tasks run beside the load. One pings the workers, saves the state and applies the abort rules, one
scrapes the server's metrics, and one checks whether a failing server has died. With
--check-answers, a fourth asks its questions.
"""

import asyncio
import contextlib
import itertools

from treeplay.errors import InputError
from treeplay.replay.answers.check import AnswerCheck
from treeplay.replay.driver import Driver, Sender
from treeplay.replay.schedule.clock import LoopClock, to_ns
from treeplay.replay.send.health_meter import HealthMeter
from treeplay.replay.send.jobs import JobMaker
from treeplay.replay.send.messages import (
    CancelAll,
    ChunkGaps,
    Ending,
    FromWorker,
    HealthReport,
    Progress,
    WindowOpened,
)
from treeplay.replay.send.process_health import ClientHealth
from treeplay.replay.send.workers import WorkerHandle, ping_all
from treeplay.replay.tracking.abort_rules import AbortRules
from treeplay.replay.tracking.live_metrics import LiveMetrics
from treeplay.replay.tracking.throttle import OverheadThrottle
from treeplay.replay.tracking.tracker import TrackedRequest
from treeplay.replay.view import ProgressView
from treeplay.servers.discovery.server import Server
from treeplay.store.codes import Code, Notice
from treeplay.store.folder import FolderWriter
from treeplay.store.histogram import Histogram
from treeplay.store.record import NS_PER_S, Outcome
from treeplay.store.state import save_interval_s
from treeplay.values import count_of
from treeplay.wire.reply import NO_OUTPUT, WORKER_DIED

_TICK_S = 0.5
_WORKER_TIMEOUT_S = 5.0
_FINAL_PING_TIMEOUT_S = 1.0
_FINAL_SCRAPE_TIMEOUT_S = 3.0
_MAX_MESSAGE_CHARS = 400
_FAILED_CHECKS_UNTIL_DEAD = 3
_SILENT_WORKER = Notice(
    Code.CLIENT_FAILED,
    "a client worker stopped answering; give treeplay more cores, or check its host",
)


class Coordinator(Sender):
    def __init__(
        self,
        driver: Driver,
        clock: LoopClock,
        server: Server,
        workers: list[WorkerHandle],
        jobs: JobMaker,
        folder: FolderWriter,
        view: ProgressView,
        answer_check: AnswerCheck | None = None,
    ) -> None:
        self._answer_check = answer_check
        self._has_load_ended = False
        self.abort_rules = AbortRules(clock, driver.settings)
        self._driver = driver
        self._clock = clock
        self._tracker = driver.tracker
        self._server = server
        self._workers = workers
        self._jobs = jobs
        self._folder = folder
        self._view = view
        # Some PD decode workers report transferred tokens as cached, which would be a 100% hit.
        trusts_cached_tokens = not server.dialect.replies_count_transfers(server.facts)
        self._live_metrics = LiveMetrics(clock, trusts_cached_tokens)
        self._throttle = OverheadThrottle(
            clock, driver.settings, driver.state.window, server.dialect.front_end_costs
        )
        self._health = ClientHealth(workers)
        self._chunk_gaps = Histogram()
        self._meter = HealthMeter()
        self._scrape_lock = asyncio.Lock()
        for worker in workers:
            worker.on_message = self._on_message
            worker.on_death = self._on_worker_death

    async def run(self) -> None:
        """Send the load. However the run ends, its folder is left with a final state."""
        asyncio.get_running_loop().set_exception_handler(self._on_loop_error)
        asking = asyncio.create_task(self._ask_questions())
        asking.add_done_callback(lambda _: self._clock.wake())
        background_tasks = [
            asking,
            asyncio.create_task(self._tick()),
            asyncio.create_task(self._scrape_periodically()),
            asyncio.create_task(self._watch_for_dead_server()),
        ]
        for task in background_tasks:
            task.add_done_callback(_raise_if_failed)
        try:
            await self._driver.run(self)
            self._has_load_ended = True
            # A question must end before the last scrape, so that it can be subtracted from it.
            await self._clock.wait_until(
                lambda: asking.done() or bool(self._driver.stopped_as), None
            )
        except Exception as error:
            self._abort(_internal_error(error))
            raise
        finally:
            for task in background_tasks:
                task.cancel()
            await self._finish()

    def send(self, tracked: TrackedRequest) -> None:
        if len(self._tracker.in_flight) == 1:
            self.abort_rules.on_first_in_flight()
        worker = self._workers[tracked.record.lane % len(self._workers)]
        tracked.record.worker = worker.number
        self._throttle.on_sent(tracked.record)
        wants_usage = self._throttle.wants_running_usage(
            tracked.record, len(self._tracker.in_flight)
        )
        job = self._jobs.make(tracked, wants_usage)
        job.origin_ns = self._clock.origin_ns + worker.clock_offset_ns
        worker.channel.send(job)

    async def open_window(self) -> None:
        await self._scrape("start")
        await self._set_health_counting(True)
        self._live_metrics.on_window_opened()
        # The driver sets the window's start and end right after this returns. So the message is
        # sent on the event loop's next iteration, when it holds them.
        for worker in self._workers:
            opened = WindowOpened(self._driver.state.window)
            asyncio.get_running_loop().call_soon(worker.channel.send, opened)

    async def close_window(self) -> None:
        await self._set_health_counting(False)

    async def cancel_rest(self) -> None:
        in_flight = self._tracker.in_flight
        self._driver.state.last_silence_ns = self.abort_rules.silence_ns if in_flight else 0
        for worker in self._workers:
            worker.channel.send(CancelAll())
        deadline_ns = self._clock.now_ns() + to_ns(_WORKER_TIMEOUT_S)
        await self._clock.wait_until(lambda: not in_flight, deadline_ns)
        for worker in self._workers:
            self._close_requests_of(worker, "cancelled")

    async def _finish(self) -> None:
        state = self._driver.state
        await self._set_health_counting(False)  # The run may have ended inside its window.
        await ping_all(self._workers, _FINAL_PING_TIMEOUT_S)  # This collects the last ITL counts.
        self._health.add(self._meter.take())
        self._meter.stop()
        for worker in self._workers:
            worker.on_message = lambda *_: None
            worker.on_death = lambda _: None
        state.status = self._driver.stopped_as or "complete"
        if cut_prompts := self._jobs.cut_prompts:
            state.add_notes(
                Notice(
                    Code.PROMPTS_CUT,
                    f"{count_of(cut_prompts, 'prompt')} had to be cut by up to "
                    f"{count_of(self._jobs.max_cut_tokens, 'token')}, so that the chat template "
                    "fits in the server's context",
                )
            )
        self._save()
        # The last scrape gets less time if the run was stopped, as the server may be dead.
        timeout_s = _FINAL_SCRAPE_TIMEOUT_S * (1 if self._driver.stopped_as else 10)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                # SGLang counts a cancelled request only once it has noticed the cancellation.
                if self._live_metrics.outcomes["cancelled"]:
                    await self._server.wait_until_idle(_FINAL_SCRAPE_TIMEOUT_S / 2)
                await self._scrape("end")
        if error := self._folder.error:
            state.add_problem(
                Notice(Code.CANNOT_WRITE, f"cannot write the run folder: {error.strerror}")
            )
            state.status = "aborted"
        self._folder.close(state)

    def _abort(self, problem: Notice | None = None) -> None:
        self._driver.stop("aborted", problem)

    def _on_message(self, worker: WorkerHandle, message: FromWorker) -> None:
        if isinstance(message, Progress):
            self._on_progress(message, None)
        elif isinstance(message, Ending):
            self._on_progress(message.progress, message)
        elif isinstance(message, HealthReport):
            self._health.add(message, worker)
        elif isinstance(message, ChunkGaps):
            self._chunk_gaps.pending_buckets.update(message.counts)

    def _on_progress(self, progress: Progress, ending: Ending | None) -> None:
        tracked = self._tracker.in_flight.get(progress.id)
        if tracked is None:
            return  # `_close_requests_of` has closed this request already.
        record = tracked.record
        tokens_before = record.output_tokens
        if ending:
            self._close(ending)
        else:
            self._tracker.advance(progress)
        if (progress.chunks or progress.token_times) and record.outcome != "failed":
            self.abort_rules.on_output(record)
            self._throttle.on_chunks(progress.chunks)
            self._live_metrics.on_output(record, progress.chunks, tokens_before)

    def _close(self, ending: Ending) -> None:
        if ending.cause == NO_OUTPUT and (flag := self._server.dialect.truncation_flag):
            ending.message = f"{ending.message} (see {flag})"
        if ending.message:
            ending.message = self._server.secrets.scrub(ending.message)[:_MAX_MESSAGE_CHARS]
        tracked = self._tracker.close(ending)
        record = tracked.record
        if ending.text is not None:
            self._jobs.on_reply(tracked, ending.text)
        self._folder.add_record(record)
        self.abort_rules.on_ended(record)
        self._throttle.on_ended(record)
        self._live_metrics.on_ended(record)
        self._driver.release(tracked)

    def _on_worker_death(self, worker: WorkerHandle) -> None:
        host = worker.link.host
        hint = f"is {host} still up?" if host else "was it out of memory?"
        self._abort(Notice(Code.CLIENT_FAILED, f"client worker {worker.number} died; {hint}"))
        self._close_requests_of(worker, "failed")

    def _close_requests_of(self, worker: WorkerHandle, outcome: Outcome) -> None:
        """Close the records of a worker that will not report again."""
        for tracked in list(self._tracker.in_flight.values()):
            record = tracked.record
            if record.worker == worker.number:
                progress = Progress(tracked.id, record.sent_ns, record.text_chars)
                ending = Ending(progress, self._clock.now_ns(), outcome)
                if outcome == "failed":
                    ending.cause = WORKER_DIED
                    ending.message = "its client process ended"
                self._close(ending)

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        """Abort the run on an error in a callback, which would otherwise leave a lane hanging."""
        error = context.get("exception")
        if error is None:
            return
        if isinstance(error, InputError):
            self._abort(Notice(Code.CLIENT_FAILED, str(error)))
        else:
            loop.default_exception_handler(context)
            self._abort(_internal_error(error))

    async def _set_health_counting(self, is_counting: bool) -> None:
        """Start or stop counting the client's CPU time, after collecting the usage so far."""
        if self._health.is_counting != is_counting:
            if not await ping_all(self._workers, _WORKER_TIMEOUT_S):
                self._abort(_SILENT_WORKER)
            self._health.add(self._meter.take())
            self._health.is_counting = is_counting

    async def _tick(self) -> None:
        ticks_per_save = round(save_interval_s(self._driver.settings.conc) / _TICK_S)
        for tick in itertools.count():
            self._health.add(self._meter.take())
            for worker in self._workers:
                worker.ping()
                if len(worker.unanswered_pings) * _TICK_S > 2 * _WORKER_TIMEOUT_S:
                    self._abort(_SILENT_WORKER)
            if tick % ticks_per_save == 0:
                self._save()
            oldest = next(iter(self._tracker.in_flight.values()), None)
            oldest_sent_ns = oldest.record.sent_ns if oldest else None
            if reason := self.abort_rules.reason_to_abort(oldest_sent_ns):
                self._abort(reason)
            if self._folder.error:
                self._abort()
            self._view.update(self._driver, self._live_metrics)
            await asyncio.sleep(_TICK_S)

    def _save(self) -> None:
        state, scheduler = self._driver.state, self._driver.scheduler
        state.problems = list(map(self._server.secrets.scrub, state.problems))
        state.now_ns = self._clock.now_ns()
        self._driver.phases.update_mean_trees()
        state.plays = scheduler.plays_started
        missing_seconds = state.now_ns // NS_PER_S + 1 - len(state.live_trees)
        state.live_trees += [len(scheduler.plays)] * missing_seconds
        state.longest_silence_ns = self.abort_rules.longest_silence_ns
        state.chunk_gap_us = self._chunk_gaps.encode()
        state.processes = self._health.processes()
        state.in_flight = [tracked.record for tracked in self._tracker.in_flight.values()]
        for record in state.in_flight:
            record.ended_ns = state.now_ns
        self._folder.save_state(state)

    async def _ask_questions(self) -> None:
        if self._answer_check:
            await self._answer_check.ask_during_load(self._driver, lambda: self._has_load_ended)

    async def _scrape_periodically(self) -> None:
        while True:
            began_ns = self._clock.now_ns()
            await self._scrape()
            interval_s = self._throttle.scrape_interval_s(self._server.largest_page_bytes)
            took_s = (self._clock.now_ns() - began_ns) / NS_PER_S
            await asyncio.sleep(max(interval_s - took_s, interval_s / 2))

    async def _scrape(self, mark: str | None = None) -> None:
        # Scrapes must be saved in order, or a counter would seem to fall.
        async with self._scrape_lock:
            if sample := await self._server.sample(self._clock.now_ns(), mark):
                self._folder.add_sample(sample)

    async def _watch_for_dead_server(self) -> None:
        """While requests fail, check that the server still listens, and abort if it does not."""
        failed_checks = 0
        while failed_checks < _FAILED_CHECKS_UNTIL_DEAD:
            await asyncio.sleep(_TICK_S)
            if self.abort_rules.failures_in_a_row and not await self._server.is_listening():
                failed_checks += 1
            else:
                failed_checks = 0
        self._abort(
            Notice(Code.SERVER_DIED, "the server died: it no longer answers at its address")
        )


def _raise_if_failed(task: asyncio.Task[None]) -> None:
    """Pass a background task's error to the event loop's exception handler."""
    if not task.cancelled():
        task.result()


def _internal_error(error: object) -> Notice:
    return Notice(Code.CLIENT_FAILED, f"a bug in treeplay ended the run: {error!r}")
