"""Measures from the calibrations, where the load is the same whatever the server's speed.

A cell's figure is the median of its repeats, because a GPU now and then runs a whole repeat a few
percent faster. The time that slow repeats add to the mean is a figure of its own, `stall_share`.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from treeplay.metrics.table import Floats
from treeplay.store.calibration import PrefillCell, Repeats, StepCell
from treeplay.store.codes import Cell
from treeplay.store.comparison import Source
from treeplay.store.result import Result
from treeplay.verdict import bootstrap
from treeplay.verdict.bootstrap import Error
from treeplay.verdict.constants import CELL_SD, SAME_MACHINE, STRAY_PAUSE_S
from treeplay.verdict.measure.runs import (
    Measurements,
    Runs,
    calibration_of,
    host_ms,
    host_share_of_step,
)
from treeplay.verdict.model import Measurement, combined

StepCells = dict[Cell, StepCell]
CellChoice = Callable[[Cell], bool]


def cells_of(result: Result) -> dict[Cell, StepCell | PrefillCell]:
    """Return the cells that timed the server, and not the client."""
    if not (found := calibration_of(result)):
        return {}
    steps = [cell for cell in found.all_steps if cell.limited_by != "client"]
    cells: list[StepCell | PrefillCell] = [*steps, *found.prefills]
    return {cell.code: cell for cell in cells}


def is_front_end_limited(runs: Runs, code: Cell) -> bool:
    cells = (cells_of(result).get(code) for result in runs.results)
    return any(isinstance(cell, StepCell) and cell.limited_by for cell in cells)


def held_ms(is_chosen: CellChoice, of_steps: bool, runs: Runs) -> Measurements:
    """Return the time of a step, or else of a token, over the chosen cells of the latest run."""
    shared = _shared_steps(runs, is_chosen)
    repeats = [[_known(_repeats(cell, of_steps)) for cell in own.values()] for own in shared]
    known = [own for own in repeats if own and all(len(cell) > 1 for cell in own)]
    if not known:
        return [None] * len(shared)
    # Cells differ in their level. Each is scaled to the mean level, so that their repeats pool.
    levels = np.mean([[np.log(np.median(cell)) for cell in own] for own in known], axis=0)
    scales = np.exp(levels.mean() - levels)

    def of_run(cells: list[Floats], codes: StepCells) -> Measurement | None:
        if not (cells and all(len(cell) > 1 for cell in cells)):
            return None
        pooled = np.concatenate([cell * scale for cell, scale in zip(cells, scales, strict=True)])
        is_of_trace = next(iter(codes)).is_of_trace
        source = Source.TRACE_BATCH if is_of_trace else Source.CALIBRATION
        host_share = host_share_of_step(float(np.median(pooled)))
        return _median(pooled, source if of_steps else Source.CALIBRATED_TOKENS, host_share)

    return list(map(of_run, repeats, shared))


def cell_ms(code: Cell, runs: Runs) -> Measurements:
    """Return one cell's step, or its time of a token, or its prefill's whole TTFT."""
    cells = [cells_of(result).get(code) for result in runs.results]
    of_steps = all(cell.step_ms for cell in cells if isinstance(cell, StepCell))
    is_limited = is_front_end_limited(runs, code)
    resent_ms = [c.resent_ms for c in cells if isinstance(c, PrefillCell) and c.prefill_ms]

    def of_run(cell: StepCell | PrefillCell | None, result: Result) -> Measurement | None:
        if isinstance(cell, PrefillCell):
            repeats = cell.ttft_repeats_ms
            host_share = min(_doubtful_host_ms(cell, result, resent_ms) / cell.ttft_ms, 1)
        elif cell:
            repeats = _repeats(cell, of_steps)
            host_share = 1 if is_limited else host_share_of_step(cell.step_ms or cell.token_ms)
        else:
            return None
        is_tokens = isinstance(cell, StepCell) and not of_steps
        source = Source.CALIBRATED_TOKENS if is_tokens else Source.CALIBRATION_CELL
        found = _median(_known(repeats), source, host_share)
        return found and found._replace(stray=CELL_SD)

    return list(map(of_run, cells, runs.results))


def _doubtful_host_ms(cell: PrefillCell, result: Result, all_resent_ms: list[float]) -> float:
    """Return the host's time in a prefill's TTFT, as far as it may differ between the runs.

    The prompt's second sending timed the host at the same moment. If that shows the hosts to be
    closer than the prior expects, the prior is scaled down to what it shows.
    """
    whole_ms = host_ms(result, cell.cached + cell.new)
    if not (cell.prefill_ms and all_resent_ms[1:]):
        return whole_ms
    error_ms = bootstrap.median_error(_known(cell.resent_repeats_ms)).size * cell.resent_ms
    return min(whole_ms, math.hypot(np.std(all_resent_ms, ddof=1), error_ms) / SAME_MACHINE.host)


def stall_share(runs: Runs) -> Measurements:
    """Return the share of the held batches' time that slow repeats add to the typical one."""

    def of_run(cells: StepCells) -> Measurement | None:
        if not cells:
            return None
        took_s = [
            _known(_repeats(cell, bool(cell.step_ms)))
            * (cell.output_tokens / (cell.accept_length or 1) / 1000)
            for cell in cells.values()
        ]
        lost_s = np.concatenate([np.maximum(each - np.median(each), 0) for each in took_s])
        share = bootstrap.ratio(lost_s, whole_s := np.concatenate(took_s))
        error = bootstrap.own_error(share, np.arange(len(lost_s)), is_share=True)
        stray = STRAY_PAUSE_S / whole_s.sum()
        return error and Measurement(share.value(), error, Source.CALIBRATION, stray=stray)

    return list(map(of_run, _shared_steps(runs, lambda _: True)))


def accept_length(runs: Runs) -> Measurements:
    def of_run(cells: StepCells, result: Result) -> Measurement | None:
        drafting = [cell for cell in cells.values() if cell.step_ms and cell.steps_from != "tokens"]
        if not drafting or result.server.speculation_was_warm:
            return None
        accepted = [_floats(c.step_repeats_ms) / _floats(c.token_repeats_ms) for c in drafting]
        return _median(_known(np.concatenate(accepted)), Source.CALIBRATION)

    return list(map(of_run, _shared_steps(runs, lambda _: True), runs.results))


def prefill_tok_s(runs: Runs) -> Measurements:
    """Return the longest shared cold prompt's tokens over its whole TTFT."""
    cold = [code for code in _shared_codes(runs) if code.kind == "prefill" and not code.context]
    if not cold:
        return [None] * len(runs.results)
    code = max(cold, key=lambda each: each.new)
    return [
        each
        and each._replace(value=1000 * code.new / each.value, source=Source.CALIBRATION, stray=0)
        for each in cell_ms(code, runs)
    ]


def cell_tok_s(code: Cell, runs: Runs) -> Measurements:
    """Return a prefill cell's speed without the front end's time, which is a factor of its own.

    A pass's fixed cost stays in, since a short prefill hides behind it and cannot be told from it.
    """

    def of_run(whole: Measurement | None, result: Result) -> Measurement | None:
        if not whole or _missed_its_prefix(cells_of(result)[code]):
            return None
        tokens = code.context + code.new
        front_ms = host_ms(result, tokens) - host_ms(result, 0) if front_end_ms(result) else 0
        if (own_ms := whole.value - front_ms) <= 0:
            return None
        error = Error(whole.error.size * whole.value / own_ms, whole.error.degrees)
        host_share = min(min(host_ms(result, 0), whole.host_share * whole.value) / own_ms, 1)
        return whole._replace(value=1000 * code.new / own_ms, error=error, host_share=host_share)

    return list(map(of_run, cell_ms(code, runs), runs.results))


def _missed_its_prefix(cell: StepCell | PrefillCell) -> bool:
    """Such a cell prefilled more tokens than it meant to, so its time is no speed."""
    if not isinstance(cell, PrefillCell) or cell.hit is None:
        return False
    return cell.hit * (cell.cached + cell.new) < cell.cached


def front_end_ms(result: Result) -> Measurement | None:
    """Return what 10,000 more tokens add to the TTFT of a prompt that is in the cache."""
    cells = [c for c in cells_of(result).values() if isinstance(c, PrefillCell) and c.prefill_ms]
    cells.sort(key=lambda cell: cell.cached + cell.new)
    if not cells or not (
        tokens := cells[-1].cached + cells[-1].new - cells[0].cached - cells[0].new
    ):
        return None
    short, long = (_known(cell.resent_repeats_ms) for cell in (cells[0], cells[-1]))
    if min(len(short), len(long)) < 2 or (added_ms := np.median(long) - np.median(short)) <= 0:
        return None
    errors = [(bootstrap.median_error(each), np.median(each) / added_ms) for each in (short, long)]
    error = combined(*(Error(each.size * weight, each.degrees) for each, weight in errors))
    return Measurement(float(added_ms * 10_000 / tokens), error, Source.CALIBRATION, host_share=1.0)


def prefix_hit(result: Result) -> Measurement | None:
    """Return the hit of the longest prompt that was sent twice."""
    cells = [c for c in cells_of(result).values() if isinstance(c, PrefillCell)]
    cell = max(cells, key=lambda each: each.cached + each.new, default=None)
    if not cell or cell.hit is None:
        return None
    # Markers differ in length, so the prompt's last page is whole on one night and not the next.
    stray = (result.server.page_size or 1) / 2 / (cell.cached + cell.new)
    return Measurement(cell.hit, Error(), Source.CALIBRATION, stray=stray)


def held_batch(runs: Runs) -> Measurements:
    """Return the largest batch held, if some server ran fewer requests at once than it was sent."""
    found = list(map(calibration_of, runs.results))
    if not any(each and each.batch_limit for each in found):
        return [None] * len(found)
    sizes = (each and (each.batch_limit or max(c.batch for c in each.steps)) for each in found)
    return [Measurement(size, Error(), Source.CALIBRATION) if size else None for size in sizes]


trace_step_ms = partial(held_ms, lambda code: code.is_of_trace, True)
trace_token_ms = partial(held_ms, lambda code: code.is_of_trace, False)
fixed_step_ms = partial(held_ms, lambda code: not code.is_of_trace, True)
fixed_token_ms = partial(held_ms, lambda code: not code.is_of_trace, False)


def _shared_codes(runs: Runs, is_chosen: CellChoice = lambda _: True) -> list[Cell]:
    """Return the chosen cells of the latest calibration that most of the calibrations have."""
    each_run = [cells for result in runs.results if (cells := cells_of(result))]
    latest = filter(is_chosen, each_run[-1]) if each_run else ()
    counts = {code: sum(code in cells for cells in each_run) for code in latest}
    return [code for code, count in counts.items() if count == max(counts.values())]


def _shared_steps(runs: Runs, is_chosen: CellChoice) -> list[StepCells]:
    """Return each run's shared step cells, or none if it lacks one of them."""

    def is_wanted(code: Cell) -> bool:
        return code.kind == "step" and is_chosen(code) and not is_front_end_limited(runs, code)

    codes, found = _shared_codes(runs, is_wanted), []
    for cells in map(cells_of, runs.results):
        own = {code: cell for code in codes if isinstance(cell := cells.get(code), StepCell)}
        found.append(own if len(own) == len(codes) else {})
    return found


def _median(repeats: Floats, source: Source, host_share: float = 0.0) -> Measurement | None:
    if len(repeats) < 2:
        return None
    return Measurement(
        float(np.median(repeats)), bootstrap.median_error(repeats), source, host_share
    )


def _repeats(cell: StepCell, of_steps: bool) -> Repeats:
    return cell.step_repeats_ms if of_steps else cell.token_repeats_ms


def _floats(repeats: Iterable[float | None]) -> Floats:
    return np.array(list(repeats), np.float64)


def _known(repeats: Iterable[float | None]) -> Floats:
    values = _floats(repeats)
    return values[values > 0]
