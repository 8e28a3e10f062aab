"""One step cell: find a reply length that keeps its batch whole, then time it again and again."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from treeplay.replay.calibration.asking import Asker, HeldReply, HeldRequest
from treeplay.replay.calibration.cells import Bounds
from treeplay.replay.calibration.holding import Hold, most_at_once, time_hold
from treeplay.replay.calibration.repeats import FEWEST_REPEATS, median_of, rounded, spread_of
from treeplay.store.calibration import StepCell
from treeplay.store.codes import Cell
from treeplay.store.record import NS_PER_MS
from treeplay.store.sample import Sample

_FEWEST_OUTPUT, _MOST_OUTPUT, _OUTPUT_RUNG = 64, 2048, 32
_LENGTH_TRIES = 3
_LATEST_START_NS = 250 * NS_PER_MS  # shorter replies may miss each other on a server with no limit
_LEAD_MARGIN = 1.25
_WATCHED = 16  # a count in every chunk costs SGLang's HTTP process a tenth more
_BEHIND = 1.25  # times the server's own step
_CROWDED = 1.25
_BUSY_CLIENT = 0.8  # of a core


class NotHeld(Exception):
    def __init__(self, why: str, most_at_once: int | None = None) -> None:
        super().__init__(why)
        self.most_at_once = most_at_once


class StepTimer:
    def __init__(
        self, asker: Asker, bounds: Bounds, batch: Sequence[HeldRequest], speculative: bool | None
    ) -> None:
        contexts = [request.context for request in batch]
        self.batch, self.context = len(batch), round(statistics.mean(contexts))
        self.code = Cell.of_step(self.batch, self.context, bool(batch[0].of_trace))
        self._requests = batch
        self._asker, self._bounds, self._speculative = asker, bounds, speculative
        self._watched = max(_WATCHED, bounds.ranks)
        self._most_output = max(min(_MOST_OUTPUT, (bounds.context - max(contexts)) // 2), 1)
        self._output = min(_FEWEST_OUTPUT, self._most_output)
        self.last_failure: str | None = None
        self._holds: list[Hold | None] = []
        self._server_steps_ms: list[float] = []
        self._signs: Counter[str] = Counter()

    async def prepare(self, hold_s: float, limit_s: float) -> None:
        """Raises NotHeld."""
        await self._round(1, limit_s)  # so that the prompts are cached, and soon all under way
        at_once = 0
        for tries_left in reversed(range(_LENGTH_TRIES)):
            replies = await self._round(self._output, limit_s)
            if failure := next((reply.failure for reply in replies if reply.failure), None):
                self.last_failure = failure
                raise NotHeld(failure)
            if hold := time_hold(replies, self._watched, self._speculative):
                wanted = _LEAD_MARGIN * hold.lead_tokens + 1000 * hold_s / hold.token_ms
                tokens = math.ceil(wanted / _OUTPUT_RUNG) * _OUTPUT_RUNG
                self._output = min(max(tokens, _FEWEST_OUTPUT), self._most_output)
                return
            at_once, before = most_at_once(replies), at_once
            is_cut_off = any(reply.is_cut_off for reply in replies)
            is_long = any((r.last_ns or 0) - (r.first_ns or 0) > _LATEST_START_NS for r in replies)
            is_settled = at_once == before and (is_long or not tries_left)
            if 0 < at_once < self.batch and (is_settled or is_cut_off):
                raise NotHeld(f"the server ran only {at_once} requests at once", at_once)
            if is_cut_off:
                raise NotHeld(f"a round took more than {limit_s:g} s")
            if any(0 < (r.output_tokens or 0) < self._output / 2 for r in replies):
                raise NotHeld("replies end early, as the server does not take ignore_eos")
            if not all(reply.output_tokens for reply in replies):
                raise NotHeld("the replies have no token counts")
            self._output = min(4 * self._output, self._most_output)
        raise NotHeld("the streams did not flow side by side; is a proxy buffering them?")

    async def time(self, limit_s: float) -> None:
        asker, before = self._asker, await self._asker.counters()
        began_ns, cpu_ns = asker.now_ns(), asker.cpu_ns()
        replies = await self._round(self._output, limit_s)
        self._signs["client"] += asker.cpu_ns() - cpu_ns > _BUSY_CLIENT * (
            asker.now_ns() - began_ns
        )
        self.last_failure = next((r.failure for r in replies if r.failure), self.last_failure)
        has_ended_well = not any(reply.failure or reply.is_cut_off for reply in replies)
        hold = time_hold(replies, self._watched, self._speculative) if has_ended_well else None
        self._holds.append(hold)
        if has_ended_well and not hold:
            self._output = min(2 * self._output, self._most_output)
        if before and (after := await asker.counters()):
            self._note_counters(before, after)

    def cell(self) -> StepCell | None:
        """None with too few repeats."""
        holds = [hold for hold in self._holds if hold]
        if len(holds) < FEWEST_REPEATS:
            return None
        source = statistics.mode(hold.steps_from for hold in holds)
        tokens_ms = [hold.token_ms if hold else None for hold in self._holds]
        steps_ms = [h.step_ms if h and h.steps_from == source else None for h in self._holds]
        token_ms, step_ms = median_of(tokens_ms) or 0.0, median_of(steps_ms)
        server_ms = median_of([*self._server_steps_ms])
        return StepCell(
            batch=self.batch,
            context=self.context,
            is_of_trace=self.code.is_of_trace,
            output_tokens=self._output,
            step_ms=step_ms,
            token_ms=token_ms,
            accept_length=step_ms and round(step_ms / token_ms, 4),
            steps_from=source,
            spread=spread_of(steps_ms if step_ms else tokens_ms),
            server_step_ms=server_ms,
            limited_by=self._limited_by(step_ms, server_ms),
            token_repeats_ms=rounded(tokens_ms),
            step_repeats_ms=rounded(steps_ms),
        )

    def is_usually(self, sign: Literal["client", "uneven", "shared"]) -> bool:
        return 2 * self._signs[sign] > len(self._holds)

    def _limited_by(
        self, step_ms: float | None, server_ms: float | None
    ) -> Literal["front end", "client"] | None:
        if self.is_usually("client"):
            return "client"
        return "front end" if step_ms and server_ms and step_ms > _BEHIND * server_ms else None

    async def _round(self, output_tokens: int, limit_s: float) -> list[HeldReply]:
        requests = [
            replace(request, output_tokens=output_tokens, is_watched=request.slot < self._watched)
            for request in self._requests
        ]
        return await self._asker.ask(requests, limit_s)

    def _note_counters(self, before: Sample, after: Sample) -> None:
        def rise(field: str) -> list[float]:
            return [
                (getattr(rank, field) or 0) - (getattr(was, field) or 0)
                for source, reading in after.sources.items()
                if reading.role != "prefill" and source in before.sources
                for name, rank in reading.ranks.items()
                if (was := before.sources[source].ranks.get(name))
            ]

        loads, steps = rise("timed_batch"), rise("timed_steps")
        if sum(loads) <= 0 or min(loads + steps) < 0:
            return
        self._server_steps_ms.append(1000 * sum(rise("timed_batch_by_s")) / sum(loads))
        if self.batch >= len(loads):
            self._signs["uneven"] += max(loads) > _CROWDED * statistics.mean(loads)
        self._signs["shared"] += sum(loads) > _CROWDED * self.batch * max(steps)
