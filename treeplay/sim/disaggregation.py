"""Simulate the decode side of prefill/decode (PD) disaggregation.

As in SGLang, a request first waits for KV space on a decode rank. It is then prefilled on the
prefill side, and joins the decode batch once its KV has been transferred.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from treeplay.sim.batch import BatchedRank, Stepper
from treeplay.sim.cache import TokenizedPrompt
from treeplay.sim.request import NS_PER_S, EngineClock, EngineRequest
from treeplay.sim.settings import EngineSettings, Speed


class PrefillEngine(Protocol):
    """A decode rank sends its prompts to this side."""

    def submit(
        self,
        prompt: TokenizedPrompt,
        output_tokens: int,
        on_output: Callable[[EngineRequest], None],
        routing_key: str | None,
    ) -> EngineRequest: ...

    def abort(self, req: EngineRequest) -> None: ...


class DecodeRank(BatchedRank):
    def __init__(
        self,
        clock: EngineClock,
        settings: EngineSettings,
        speed: Speed,
        stepper: Stepper,
        prefill: PrefillEngine,
    ) -> None:
        super().__init__(clock, settings, speed, stepper)
        self._prefill = prefill
        # This maps each request that waits for its KV to its request on the prefill side.
        self._prefill_requests: dict[EngineRequest, EngineRequest] = {}
        self._transferred: list[EngineRequest] = []

    @property
    def waiting(self) -> int:
        return len(self.queue) + len(self._prefill_requests)

    def plan_prefill(self) -> None:
        """Send admitted requests to the prefill side, and batch those whose KV has arrived."""
        while req := self._admit_next():
            transfer = partial(self._transfer, req)
            self._prefill_requests[req] = self._prefill.submit(
                req.prompt, 1, transfer, req.routing_key
            )
        while self._transferred:
            self._join_decode_batch(self._transferred.pop(0))

    def _transfer(self, req: EngineRequest, _: EngineRequest) -> None:
        transfer_ns = round(req.prompt.tokens / self.speed.transfer_tok_s * NS_PER_S)
        self.clock.call_at(self.clock.now_ns() + transfer_ns, partial(self._receive, req))

    def _receive(self, req: EngineRequest) -> None:
        if (prefill_req := self._prefill_requests.pop(req, None)) is None:
            return  # the request was aborted
        req.device_hit, req.host_hit = prefill_req.device_hit, prefill_req.host_hit
        req.advance_to(0)
        if req.total_steps:
            self._transferred.append(req)
        else:
            self._end(req, "length")
        self._reschedule(self.clock.now_ns())
        req.on_output(req)

    def _stop(self, req: EngineRequest) -> None:
        super()._stop(req)
        if prefill_req := self._prefill_requests.pop(req, None):
            self._prefill.abort(prefill_req)
        if req in self._transferred:
            self._transferred.remove(req)
