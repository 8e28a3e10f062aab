"""The real scheduler's requests, served by the engine model on a virtual clock."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from treeplay.replay.ledger import Flight, Ledger
from treeplay.replay.schedule.arrivals import Draw
from treeplay.replay.schedule.phases import Phases, Steps
from treeplay.replay.schedule.scheduler import Dispatch, Scheduler
from treeplay.replay.schedule.virtual_clock import VirtualClock
from treeplay.replay.send.messages import Ending, Progress
from treeplay.settings import Settings
from treeplay.sim.cache import block_prompt
from treeplay.sim.engine import Engine, Refused
from treeplay.sim.request import EngineRequest
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.store.record import NS_PER_S, Outcome, Record
from treeplay.store.state import Window
from treeplay.wire.reply import OVERFLOW

# Each chunk costs an event. `drive` reads the progress of requests instead, when asked to.
_TOKENS_PER_CHUNK = 250
_REFUSAL_NS = NS_PER_S // 50  # were it instant, a lane of refusals would stop the clock
_INT64 = struct.Struct("q").pack


class Load:
    def __init__(
        self,
        settings: Settings,
        engine: EngineSettings,
        speed: Speed,
        draws: Iterator[Draw],
        on_record: Callable[[Record], None],
    ) -> None:
        self.clock, self.window = VirtualClock(), Window()
        self.engine = Engine(self.clock, replace(engine, stream_interval=_TOKENS_PER_CHUNK), speed)
        self.scheduler = Scheduler(self.clock, settings, draws, self._send)
        self.phases = Phases(self.scheduler, settings, self.window)
        self.ledger = Ledger(self.clock, settings.seed, self.window)
        self._settings = settings
        self._on_record = on_record
        self._jobs: dict[int, EngineRequest] = {}  # by flight

    def drive(self, steps: Steps, each_second: Callable[[], None] | None = None) -> None:
        """With `each_second`, tokens are also recorded in the second in which they came."""
        clock, scheduler = self.clock, self.scheduler

        def is_quiet() -> bool:
            return not scheduler.in_flight and scheduler.is_quiet

        for deadline_ns in steps:
            while each_second and not is_quiet() and clock.now_ns() != deadline_ns:
                tick_ns = clock.now_ns() + NS_PER_S
                clock.run_until(is_quiet, min(tick_ns, deadline_ns or tick_ns))
                self._note_progress()
                each_second()
            clock.run_until(is_quiet, deadline_ns)

    def finish(self) -> None:
        """Cancel what is still in flight."""
        self.phases.close_window()
        self._note_progress()
        for flight_id, job in list(self._jobs.items()):
            self.engine.abort(job)
            self._end(self.ledger.flights[flight_id], "cancelled")
        if self.window.start_ns is not None and self.window.end_ns is None:
            self.window.end_ns = max(self.clock.now_ns(), self.window.start_ns + 1)

    def _send(self, dispatch: Dispatch) -> None:
        flight, play = self.ledger.open(dispatch), dispatch.play
        tree, request = play.tree, play.tree.requests[dispatch.index]
        namespace = ("lap", play.lap) if tree.global_ids else play.number
        prompt = block_prompt(namespace, request.blocks, tree.block_size, request.input_tokens)
        key = flight.record.routing_key if self._settings.routing_header else None
        try:
            listener = partial(self._on_output, flight)
            self._jobs[flight.id] = self.engine.submit(
                prompt, dispatch.output_tokens, listener, key
            )
        except Refused as refusal:
            answered_ns = self.clock.now_ns() + _REFUSAL_NS
            self.clock.call_at(answered_ns, partial(self._refuse, flight, refusal))

    def _on_output(self, flight: Flight, job: EngineRequest) -> None:
        if job.finish_reason:
            self._end(flight, "ok")
        elif flight.record.first_token_ns is None:
            self.ledger.advance(self._progress(flight, job), 0)

    def _note_progress(self) -> None:
        for rank in self.engine.ranks:
            rank.catch_up()
        for flight_id, job in self._jobs.items():
            self.ledger.advance(self._progress(self.ledger.flights[flight_id], job), 0)

    def _progress(self, flight: Flight, job: EngineRequest) -> Progress:
        progress = Progress(flight.id, flight.record.sent_ns)
        if job.generated_tokens:
            progress.prompt_tokens, progress.cached_tokens = job.prompt.tokens, job.cached_tokens
            progress.output_tokens = job.generated_tokens
        if new_tokens := job.generated_tokens - (flight.record.output_tokens or 0):
            progress.times, progress.weights = _INT64(self.clock.now_ns()), _INT64(new_tokens)
        return progress

    def _end(self, flight: Flight, outcome: Outcome) -> None:
        job = self._jobs.pop(flight.id)
        ending = Ending(self._progress(flight, job), self.clock.now_ns(), outcome)
        if outcome == "ok":
            ending.http_status, ending.finish_reason = 200, job.finish_reason
            ending.verify_steps = job.steps if self.engine.speed.draft_tokens else None
        if job.generated_tokens and job.cached_tokens:
            ending.cached_by_tier = {"device": job.device_hit}
            if self.engine.settings.host_tokens:
                ending.cached_by_tier["host"] = job.host_hit
        self._close(flight, ending)

    def _refuse(self, flight: Flight, refusal: Refused) -> None:
        cause = OVERFLOW if refusal.status == 400 else "error event"
        progress = Progress(flight.id, flight.record.sent_ns)
        self._close(flight, Ending(progress, self.clock.now_ns(), "failed", cause, str(refusal)))

    def _close(self, flight: Flight, ending: Ending) -> None:
        self._on_record(self.ledger.close(ending, 0).record)
        self.scheduler.note_ended(flight.dispatch, ending.ended_ns, ending.cause == OVERFLOW)
