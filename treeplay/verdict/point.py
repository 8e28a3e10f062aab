"""Two groups of runs of one point: their tests, and then their verdict, cause and evidence."""

from collections.abc import Iterator, Sequence

from treeplay.metrics.differences import differences
from treeplay.metrics.run import Run
from treeplay.store.codes import Cell, Code
from treeplay.store.comparison import (
    ComparedPoint,
    Difference,
    Noise,
    Remark,
    Thresholds,
    Topic,
    Verdict,
)
from treeplay.verdict.attribute import attribute
from treeplay.verdict.constants import OTHER_MACHINE
from treeplay.verdict.decide import Test, point_verdict, rows_of
from treeplay.verdict.evidence import evidence
from treeplay.verdict.measure.calibration import cells_of
from treeplay.verdict.measure.records import bad_requests
from treeplay.verdict.measure.runs import Runs
from treeplay.verdict.metrics import metrics_of
from treeplay.verdict.model import Group, contrast


def tests_between(
    runs: Runs,
    base: Group,
    new: Group,
    limits: Thresholds,
    others: Sequence[Group] = (),
    detrend: bool = False,
) -> list[Test]:
    """Return a test of each metric that both groups have, yet to be corrected."""
    among = [*base, *new]
    return [
        Test.of(metric, found, limits)
        for metric in metrics_of(runs, base, new)
        if (found := contrast(metric.series(runs, among), base, new, others, detrend))
    ]


def conclude(
    runs: Runs,
    base: Group,
    new: Group,
    tests: Sequence[Test],
    limits: Thresholds,
    with_cause: bool = True,
) -> ComparedPoint:
    """Return the point that these corrected tests make."""
    before, after = ([runs.runs[at] for at in group] for group in (base, new))
    rows = rows_of(tests, after[-1].result.window.seconds)
    verdict, needs_rerun = point_verdict(rows)
    is_paired = all(at in runs.paired for at in (*base, *new))
    point = ComparedPoint(
        verdict=verdict,
        needs_rerun=needs_rerun,
        conc=after[-1].result.settings.conc,
        rate=after[-1].result.settings.rate,
        base=[str(run.path) for run in before],
        new=[str(run.path) for run in after],
        paired_requests=len(runs.paired[new[-1]][1]) if is_paired else None,
        metrics=[row for row in rows if not row.cell],
        cells=[row for row in rows if row.cell],
        changes=changes_between(before, after),
        remarks=list(_remarks(before, after, is_paired)),
        noise=_noise(tests, [*base, *new]),
        evidence=evidence(before, after),
        last_base=str(before[-1].path),
        since=str(after[0].path),
    )
    if with_cause:
        direction = -1 if verdict == "improved" else int(verdict == "regressed")
        point.cause = attribute(runs, base, new, limits, direction)
    lost = [_lost_cells(before, run) for run in after]
    if all(lost) and (last := lost[-1]) and verdict != "regressed":
        point.verdict, point.problem_remark = last
    if point.problem_remark and point.verdict == "too_noisy":
        point.needs_rerun = True
    return point


def changes_between(base: Sequence[Run], new: Sequence[Run]) -> list[Difference]:
    """Return what differs between the latest run of each side."""
    sides = [[run.result for run in runs if run.has_begun] for runs in (base, new)]
    if not all(sides):
        return []
    return differences(*(max(side, key=lambda r: r.window.start_unix) for side in sides))


def _noise(tests: Sequence[Test], among: Group) -> Noise | None:
    if not (found := next((test.contrast for test in tests if test.metric.is_main), None)):
        return None
    return Noise(
        is_restart=found.series.is_restart(among),
        deviation=found.run_sd,
        source="repeats" if found.is_sd_measured else "floor",
        starts=found.samples,
        is_other_machine=found.series.prior(among) is OTHER_MACHINE,
    )


def _lost_cells(base: Sequence[Run], new: Run) -> tuple[Verdict, Remark] | None:
    """Return the best verdict that NEW can get for what its calibration did not time, and why."""
    if not (own := new.result.calibration):
        return None
    known = {cell for run in base for cell in cells_of(run.result)}
    if failed := [cell.title for cell in own.failed_cells if cell in known]:
        return "regressed", Remark(Topic.CELLS_FAILED, {"cells": failed}, Code.REQUESTS_FAILED)
    before, after = max(map(_fixed_steps, reversed(base)), key=len), _fixed_steps(new)
    if before and own.problem:
        facts = {"run": str(new.path), "reason": own.problem}
        return "too_noisy", Remark(Topic.CALIBRATION_FAILED, facts, Code.CALIBRATION_FAILED)
    if len(after) < len(before):
        missing = {"cells": [cell.title for cell in before if cell not in after]}
        return "too_noisy", Remark(Topic.CELLS_NOT_TIMED, missing, Code.CELL_NOT_TIMED)
    return None


def _fixed_steps(run: Run) -> list[Cell]:
    """The other cells are fewer on a slower server, as they are fitted to the time allowed."""
    return [cell for cell in cells_of(run.result) if cell.kind == "step" and not cell.is_of_trace]


def _remarks(base: Sequence[Run], new: Sequence[Run], is_paired: bool) -> Iterator[Remark]:
    both, (before, after) = [*base, *new], (base[-1].result, new[-1].result)
    worst = max((run.result for run in new), key=bad_requests)
    if bad_requests(worst) > (usual := max(bad_requests(run.result) for run in base)):
        counts = {
            "failed": worst.requests.failed,
            "stalled": worst.stalled.count if worst.stalled else 0,
            "short": worst.tokens.short_replies,
        }
        facts = {"counts": counts, "total": worst.requests.total, "base": usual}
        yield Remark(Topic.MORE_BAD_REQUESTS, facts)
    if any(run.is_timed_by_text for run in both):
        yield Remark(Topic.TIMED_BY_TEXT)
    if not (is_paired or any(run.result.settings.only_calibrates for run in both)):
        yield Remark(Topic.NOT_PAIRED)
    for run in (base[-1], new[-1]):
        if (found := run.result.calibration) and found.problem:
            yield Remark(Topic.CALIBRATION_FAILED, {"run": str(run.path), "reason": found.problem})
    cells = cells_of(before), cells_of(after)
    if alone := [cell.title for cell in cells[0] | cells[1] if not all(cell in c for c in cells)]:
        yield Remark(Topic.CELLS_ON_ONE_SIDE, {"cells": alone})
    for side, runs in (("BASE", base), ("NEW", new)):
        changes = [change for run in runs[1:] for change in changes_between(runs[:1], [run])]
        if keys := sorted({change.key for change in changes if change.kind != "label"}):
            yield Remark(Topic.REPEATS_DIFFER, {"side": side, "count": len(runs), "keys": keys[:5]})
    for what in ("env", "flags"):
        if bool(getattr(before.server, what)) != bool(getattr(after.server, what)):
            yield Remark(Topic.FACTS_ON_ONE_SIDE, {"what": what})
