"""The outline of a calibration: learn the server's pace, choose cells, and time them in passes.

The cells take turns, so that a server that drifts shows it in the spread of every one.
"""

import itertools
from collections.abc import Callable, Iterator

from treeplay.replay.calibration.asking import Asker, HeldRequest
from treeplay.replay.calibration.cells import RUNG, Bounds
from treeplay.replay.calibration.prefill_timer import PrefillTimer, ttft_ms
from treeplay.replay.calibration.repeats import FEWEST_REPEATS
from treeplay.replay.calibration.step_timer import NotHeld, StepTimer
from treeplay.store.calibration import Calibration
from treeplay.store.codes import Cell, Code, Notice
from treeplay.store.manifest import SCHEMA_VERSION
from treeplay.store.record import NS_PER_S

_MOST_PASSES = 12
_FIRST_REQUEST_S = 600.0  # a server may compile its kernels then
_SHORTEST_LIMIT_S = 20.0
# Shares of the time allowed.
_HOLD, _QUICK_PREFILLS, _LONGEST_PREFILL, _PRIMING = 1 / 80, 1 / 300, 1 / 30, 1 / 6
_TRACE_SHARE = 0.4  # of each pass, as the verdict rests mainly on that cell
_SHORTEST_HOLD_S = 0.25
_SMALL_PREFILL = 1024


class Calibrator:
    def __init__(
        self,
        asker: Asker,
        bounds: Bounds,
        speculative: bool | None,
        allowed_s: float,
        show: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._asker, self._bounds, self._speculative = asker, bounds, speculative
        self._allowed_s, self._show = allowed_s, show
        self._limit_s = max(allowed_s / 2, _SHORTEST_LIMIT_S)
        self._numbers: Iterator[int] = itertools.count(1)
        self._found = Calibration(schema_version=SCHEMA_VERSION, ranks=bounds.ranks)
        self._problem: str | None = None
        self._began_ns = asker.now_ns()
        self._untimed: list[str] = []  # why, for each cell that was given up
        self._steps: list[StepTimer] = []
        self._trace_step: StepTimer | None = None
        self._prefills: list[PrefillTimer] = []

    async def run(self) -> Calibration:
        self._show("calibrating: choosing the cells")
        try:
            await self._choose_cells()
            await self._time_passes()
        except NotHeld as error:
            self._problem = str(error)
        return self._result()

    @property
    def _elapsed_s(self) -> float:
        return (self._asker.now_ns() - self._began_ns) / NS_PER_S

    @property
    def _hold_s(self) -> float:
        return max(self._allowed_s * _HOLD, _SHORTEST_HOLD_S)

    async def _choose_cells(self) -> None:
        bounds = self._bounds
        await self._greet()
        cold, tok_s = await self._climb_prefills()
        primable = tok_s * self._allowed_s * _PRIMING
        for batch in bounds.batches():
            if self._steps and batch * bounds.short_context > primable * bounds.ranks:
                cell = Cell.of_step(batch, bounds.short_context)
                self._skip(cell, "its prompts would take too long")
            elif not self._found.batch_limit:
                await self._add_steps(batch, bounds.short_context)
        if not self._steps:
            raise NotHeld(self._untimed.pop(0))
        batch, context = bounds.long_cell(primable)
        if context > bounds.short_context:
            await self._add_steps(min(batch, self._steps[-1].batch), context)
        await self._add_trace_step(primable)
        # The smaller cold cell is still shared with a server that is too slow for the larger.
        smaller = _SMALL_PREFILL if cold[-1] > _SMALL_PREFILL else cold[-2:][0]
        on_cached = min(cold[-2:][0], bounds.longest_prompt // 2)
        cells = {(0, smaller), (0, cold[-1]), (context, on_cached)}
        # On a quick server, the host's work is much of a short prefill's time, and blurs it.
        longer, most = RUNG * cold[-1], min(bounds.typical_prompt, bounds.longest_prompt)
        if longer <= min(most, tok_s * self._allowed_s * _LONGEST_PREFILL):
            cells.add((0, longer))
        self._prefills = [
            PrefillTimer(self._asker, bounds.ranks, *cell, self._numbers) for cell in sorted(cells)
        ]

    async def _greet(self) -> None:
        """On the last rank, in case the server has fewer than it seems to."""
        request = HeldRequest(self._bounds.ranks - 1, self._bounds.prefill_ladder()[0])
        [reply] = await self._asker.ask([request], _FIRST_REQUEST_S)
        if reply.failure and self._asker.is_pinning:
            self._asker.is_pinning = False
            [reply] = await self._asker.ask([request], _FIRST_REQUEST_S)
        if ttft_ms(reply) is None:
            raise NotHeld(f"a request failed: {reply.failure or 'it had no answer'}")

    async def _climb_prefills(self) -> tuple[list[int], float]:
        """The cold sizes that are quick enough, and the speed of the last."""
        sizes: list[int] = []
        tok_s, most_s = 0.0, self._allowed_s * _LONGEST_PREFILL
        for tokens in self._bounds.prefill_ladder():
            quickest_s = float("inf")
            for _ in range(2):  # a size may be slow the first time only
                request = HeldRequest(0, tokens, edition=next(self._numbers))
                [reply] = await self._asker.ask([request], self._limit_s)
                quickest_s = min((ttft_ms(reply) or quickest_s * 1000) / 1000, quickest_s)
                if quickest_s * RUNG <= most_s:
                    break
            if sizes and quickest_s == float("inf"):
                self._found.failed_cells += [Cell.of_prefill(0, tokens)] if reply.failure else []
                break
            sizes, tok_s = [*sizes, tokens], tokens / quickest_s
            if quickest_s * RUNG > most_s and len(sizes) > 1:
                break
        return sizes, tok_s

    async def _add_steps(self, batch: int, context: int) -> None:
        requests = [HeldRequest(slot, context) for slot in range(batch)]
        timer = StepTimer(self._asker, self._bounds, requests, self._speculative)
        try:
            await timer.prepare(self._hold_s, self._limit_s)
            self._steps.append(timer)
        except NotHeld as error:
            self._give_up(timer, str(error))
            if error.most_at_once and context == self._bounds.short_context:
                self._found.batch_limit = error.most_at_once
                fewer = self._bounds.even(error.most_at_once)
                if all(timer.batch < fewer for timer in self._steps):
                    await self._add_steps(fewer, context)

    async def _add_trace_step(self, primable_tokens: float) -> None:
        most = self._found.batch_limit or self._bounds.conc
        if not (prompts := self._bounds.trace_batch(primable_tokens, most)):
            return
        edition = next(self._numbers)  # so that these share no prefix with the fixed cells
        requests = [
            HeldRequest(slot, prompt.tokens, edition=edition, of_trace=prompt)
            for slot, prompt in enumerate(prompts)
        ]
        timer = StepTimer(self._asker, self._bounds, requests, self._speculative)
        try:
            await timer.prepare(self._hold_s, self._limit_s)
            self._trace_step = timer
        except NotHeld as error:
            self._give_up(timer, str(error))

    def _give_up(self, timer: StepTimer, why: str) -> None:
        self._skip(timer.code, why)
        if timer.last_failure:
            self._found.failed_cells.append(timer.code)

    def _skip(self, cell: Cell, why: str) -> None:
        kind = "from the trace" if cell.is_of_trace else "tokens"
        size = f"{cell.batch} x {cell.context:,} {kind}"
        self._untimed.append(f"a batch of {size} was not timed: {why}")

    async def _time_passes(self) -> None:
        found, pass_s = self._found, 0.0
        while found.passes < _MOST_PASSES and (
            found.passes < FEWEST_REPEATS or self._elapsed_s + pass_s <= self._allowed_s
        ):
            began_s, found.passes = self._elapsed_s, found.passes + 1
            self._show(
                f"calibrating: pass {found.passes}, at {began_s:.0f} s of about {self._allowed_s:g}"
            )
            for steps in self._steps:
                await steps.time(self._limit_s)
            for prefills in self._prefills:
                await prefills.time(self._allowed_s * _QUICK_PREFILLS, self._limit_s)
            until_s = began_s + (self._elapsed_s - began_s) / (1 - _TRACE_SHARE)
            while self._trace_step:
                await self._trace_step.time(self._limit_s)
                if self._elapsed_s >= min(until_s, self._pass_end_s(found.passes, began_s)):
                    break
            pass_s = self._elapsed_s - began_s

    def _pass_end_s(self, number: int, began_s: float) -> float:
        """Return when a pass must end for the fewest passes to fit the time allowed."""
        return began_s + (self._allowed_s - began_s) / max(FEWEST_REPEATS - number + 1, 1)

    def _result(self) -> Calibration:
        found = self._found
        found.seconds, found.is_pinned = round(self._elapsed_s, 3), self._asker.is_pinning
        found.prefills = list(filter(None, (timer.cell() for timer in self._prefills)))
        timers = [*self._steps, *filter(None, [self._trace_step])]
        for timer in timers:
            if not (cell := timer.cell()):
                self._give_up(timer, timer.last_failure or "it fell apart in most passes")
            elif cell.is_of_trace:
                found.trace_step = cell
            else:
                found.steps.append(cell)
        problem, untimed = self._problem, self._untimed
        if sum(cell.kind == "step" for cell in found.failed_cells) > len(found.steps) > 0:
            problem = problem or f"most batches failed: {untimed[-1]}"
        for prefills in (timer for timer in self._prefills if not timer.cell()):
            why = prefills.last_failure or "it had no answer in most passes"
            found.failed_cells.append(prefills.code)
            untimed.append(f"a {prefills.code.title.lower()} was not timed: {why}")
        if any(timer.is_usually("shared") for timer in timers):
            problem = "the server had other traffic, so its batch could not be held"
        if not found.steps:
            problem = problem or untimed.pop()
        found.failed = [cell.title for cell in found.failed_cells]
        found.add_notes(*(Notice(Code.CELL_NOT_TIMED, why) for why in untimed))
        if any(timer.is_usually("uneven") for timer in timers):
            uneven = "the server spread a batch unevenly over its ranks"
            found.add_notes(Notice(Code.UNEVEN_RANKS, uneven))
        if problem:
            found.problem_code, found.problem = Code.CALIBRATION_FAILED, problem
        return found
