"""Send requests straight to the simulator's engine, on a virtual clock."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from treeplay.replay.driver import Driver, Sender
from treeplay.replay.send.messages import Ending, Progress
from treeplay.replay.tracking.tracker import TrackedRequest
from treeplay.sim.cache import block_prompt
from treeplay.sim.engine import Engine, RequestRejected
from treeplay.sim.request import EngineRequest
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.store.record import NS_PER_S, Outcome, Record
from treeplay.traces.model import Request
from treeplay.wire.reply import ERROR_EVENT, OVERFLOW

# Each chunk costs a simulated event, so chunks are long. `report_progress` reads the exact token
# counts from the engine where they matter.
_TOKENS_PER_CHUNK = 250
# If the front end spends time on each token, a long chunk would delay other requests' first tokens.
_TOKENS_PER_FRONT_END_CHUNK = 10
# If a rejection took no time, a lane whose requests are all rejected would stop the clock.
_REJECTION_NS = NS_PER_S // 50


def templated_parts(request: Request) -> int:
    """Return the number of messages plus one, since a chat template also opens the reply."""
    return 1 + len(request.text.transcript if request.text else request.layout.roles)


class EngineSender(Sender):
    def __init__(
        self,
        driver: Driver,
        engine: EngineSettings,
        speed: Speed,
        on_record: Callable[[Record], None],
        tokens_per_chunk: int = _TOKENS_PER_CHUNK,
    ) -> None:
        self.driver = driver
        self.clock = driver.clock
        self.tracker = driver.tracker
        self.engine = Engine(self.clock, replace(engine, stream_interval=tokens_per_chunk), speed)
        self._on_record = on_record
        self._running: dict[int, EngineRequest] = {}  # by `TrackedRequest.id`

    async def cancel_rest(self) -> None:
        self.report_progress()
        for request_id, req in list(self._running.items()):
            self.engine.abort(req)
            self._end(self.tracker.in_flight[request_id], "cancelled")

    def send(self, tracked: TrackedRequest) -> None:
        dispatch = tracked.dispatch
        play = dispatch.play
        tree = play.tree
        request = tree.requests[dispatch.index]
        # Plays share cached blocks only if the trace's block ids are global, and only in one epoch.
        namespace = ("epoch", play.epoch) if tree.global_ids else play.number
        prompt = block_prompt(namespace, request.blocks, tree.block_size, request.input_tokens)
        key = tracked.record.routing_key if self.driver.settings.routing_header else None
        try:
            self._check(tracked)
            listener = partial(self._on_output, tracked)
            tokens = dispatch.output_tokens
            self._running[tracked.id] = self.engine.submit(prompt, tokens, listener, key)
        except RequestRejected as refusal:
            answered_ns = self.clock.now_ns() + _REJECTION_NS
            self.clock.call_at(answered_ns, partial(self._reject, tracked, refusal))

    def _check(self, tracked: TrackedRequest) -> None:
        """Let a subclass raise RequestRejected for a request that the engine would accept."""

    def _on_output(self, tracked: TrackedRequest, req: EngineRequest) -> None:
        if req.finish_reason:
            self._end(tracked, "ok")
        elif tracked.record.first_token_ns is None:
            self.tracker.advance(self._progress(tracked, req))

    def report_progress(self) -> None:
        """Record the tokens that each running request has generated up to now."""
        for rank in self.engine.ranks:
            rank.catch_up()
        for request_id, req in self._running.items():
            self.tracker.advance(self._progress(self.tracker.in_flight[request_id], req))

    def _progress(self, tracked: TrackedRequest, req: EngineRequest) -> Progress:
        progress = Progress(tracked.id, tracked.record.sent_ns)
        if req.generated_tokens:
            progress.prompt_tokens = req.prompt.tokens
            progress.cached_tokens = req.cached_tokens
            progress.output_tokens = req.generated_tokens
        if new_tokens := req.generated_tokens - (tracked.record.output_tokens or 0):
            progress.chunks = 1
            progress.first_chunk_ns = self.clock.now_ns()
            progress.chunk_buckets = [(progress.first_chunk_ns, new_tokens)]
        return progress

    def _end(self, tracked: TrackedRequest, outcome: Outcome) -> None:
        req = self._running.pop(tracked.id)
        ending = Ending(self._progress(tracked, req), self.clock.now_ns(), outcome)
        if outcome == "ok":
            ending.http_status = 200
            ending.finish_reason = req.finish_reason
            ending.verify_steps = req.steps if self.engine.speed.draft_tokens else None
        if req.generated_tokens and req.cached_tokens:
            ending.cached_by_tier = {"device": req.device_hit}
            if self.engine.settings.host_tokens:
                ending.cached_by_tier["host"] = req.host_hit
        self._close(tracked, ending)

    def _reject(self, tracked: TrackedRequest, refusal: RequestRejected) -> None:
        cause = OVERFLOW if refusal.status == 400 else ERROR_EVENT
        progress = Progress(tracked.id, tracked.record.sent_ns)
        self._close(tracked, Ending(progress, self.clock.now_ns(), "failed", cause, str(refusal)))

    def _close(self, tracked: TrackedRequest, ending: Ending) -> None:
        self._on_record(self.tracker.close(ending).record)
        self.driver.release(tracked)


class PlanSender(EngineSender):
    """This sender counts tokens exactly at the window's edges, and allows for the chat template."""

    def __init__(
        self,
        driver: Driver,
        engine: EngineSettings,
        speed: Speed,
        on_record: Callable[[Record], None],
        template_tokens: int,
    ) -> None:
        self._template_tokens = template_tokens
        chunk = _TOKENS_PER_FRONT_END_CHUNK if speed.front_us_per_token else _TOKENS_PER_CHUNK
        super().__init__(driver, engine, speed, on_record, chunk)

    def _check(self, tracked: TrackedRequest) -> None:
        # The template can push a request over the context limit. That matters, because the longest
        # requests slow every step.
        request = tracked.dispatch.play.tree.requests[tracked.dispatch.index]
        tokens = request.input_tokens + self._template_tokens * templated_parts(request)
        self.engine.check_context(tokens, tracked.dispatch.output_tokens)

    async def open_window(self) -> None:
        self.report_progress()

    async def close_window(self) -> None:
        self.report_progress()

    def report_progress(self) -> None:
        if self.engine.http_process:
            for rank in self.engine.ranks:
                rank.catch_up()
            self.engine.http_process.catch_up()
        super().report_progress()
