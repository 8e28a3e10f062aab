"""A rank that only decodes. As in SGLang, a request waits for room on it, is then prefilled on the
other side, and joins the batch once its KV has come over."""

from functools import partial
from typing import TYPE_CHECKING

from treeplay.sim.batch import BatchedRank
from treeplay.sim.request import NS_PER_S, EngineClock, EngineRequest
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.sim.stepper import Stepper

if TYPE_CHECKING:
    from treeplay.sim.engine import Engine


class DecodeRank(BatchedRank):
    def __init__(
        self,
        clock: EngineClock,
        settings: EngineSettings,
        speed: Speed,
        stepper: Stepper,
        prefill: "Engine",
    ) -> None:
        super().__init__(clock, settings, speed, stepper)
        self._prefill = prefill
        self._awaited: dict[EngineRequest, EngineRequest] = {}  # each with its twin over there
        self._transferred: list[EngineRequest] = []

    @property
    def waiting(self) -> int:
        return len(self.queue) + len(self._awaited)

    def plan_prefill(self) -> None:
        while req := self._admit_next():
            transfer = partial(self._transfer, req)
            self._awaited[req] = self._prefill.submit(req.prompt, 1, transfer, req.routing_key)
        while self._transferred:
            self._join(self._transferred.pop(0))

    def _transfer(self, req: EngineRequest, _: EngineRequest) -> None:
        takes_ns = round(req.prompt.tokens / self.speed.transfer_tok_s * NS_PER_S)
        self.clock.call_at(self.clock.now_ns() + takes_ns, partial(self._receive, req))

    def _receive(self, req: EngineRequest) -> None:
        if (twin := self._awaited.pop(req, None)) is None:
            return  # it was aborted
        req.device_hit, req.host_hit = twin.device_hit, twin.host_hit
        req.advance_to(0)
        if req.total_steps:
            self._transferred.append(req)
        else:
            self._end(req, "length")
        self._reschedule(self.clock.now_ns())
        req.on_output(req)

    def _stop(self, req: EngineRequest) -> None:
        super()._stop(req)
        if twin := self._awaited.pop(req, None):
            self._prefill.abort(twin)
        if req in self._transferred:
            self._transferred.remove(req)
