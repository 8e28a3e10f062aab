"""The verdict on each calibrated cell, and on the cells that NEW lacks."""

from collections.abc import Sequence
from functools import cache, partial

from treeplay.metrics.catalogue import HIGHER, METRICS, Measure, Metric
from treeplay.metrics.run import Run
from treeplay.metrics.verdict import calibrated
from treeplay.metrics.verdict.pair import Pair
from treeplay.metrics.verdict.words import listed, lower
from treeplay.store.comparison import Thresholds, Verdict

_CELL_THRESHOLD = 2  # times that of the steps as a whole


def cell_metrics(pair: Pair) -> list[Metric]:
    return [_cell_metric(*cell) for cell in calibrated.shared_cells(pair)]


@cache
def cell_measure(title: str) -> Measure:
    return partial(calibrated.of_cell, title)


def lost_cells(base: Sequence[Run], new: Run) -> tuple[Verdict, str] | None:
    """The best verdict that NEW can get for what it did not time, and why."""
    own, last = new.result.calibration, calibrated.calibration_of(base[-1].result)
    if not own:
        return None
    known = {title for run in base for title in _titles(run)}
    if failed := [lower(title) for title in own.failed if title in known]:
        return "regressed", f"NEW's requests fail in the calibration's {listed(failed)}"
    if last and own.problem:
        return "too_noisy", f"NEW's calibration failed: {own.problem}"
    before, after = _titles(base[-1]), _titles(new)
    if len(after) < len(before):
        missing = [lower(title) for title in before if title not in after]
        return "too_noisy", f"NEW's calibration could not time the {listed(missing)}"
    return None


def cell_notes(base: Run, new: Run) -> list[str]:
    if not (base.result.calibration or new.result.calibration):
        return []
    failures = [
        f"The calibration of {run.path} failed: {run.result.calibration.problem}."
        for run in (base, new)
        if run.result.calibration and run.result.calibration.problem
    ]
    if failures:
        return failures
    before, after = _titles(base), _titles(new)
    if not set(before) & set(after):
        return ["The two sides share no calibrated cell; calibrate both, with one --conc."]
    alone = [lower(t) for t in dict.fromkeys(before + after) if (t in before) != (t in after)]
    if not alone:
        return []
    own = new.result.calibration.notes if new.result.calibration else []
    whys = [f"In NEW, {note.rstrip('.')}." for note in own if "was not timed" in note]
    return [f"Timed on one side only, and not compared: the {listed(alone)}.", *whys]


def _titles(run: Run) -> list[str]:
    if not (found := calibrated.calibration_of(run.result)):
        return []
    steps = [cell.title for cell in found.steps if cell.limited_by != "client"]
    return steps + [cell.title for cell in found.prefills]


def _step_threshold(limits: Thresholds, base_ms: float) -> float:
    return _CELL_THRESHOLD * limits.step


@cache
def _cell_metric(title: str, is_limited: bool) -> Metric:
    is_step = title.startswith("Step") and not is_limited
    as_latency = METRICS["tpot_p50_ms" if is_limited else "ttft_p50_ms"].threshold
    return Metric(
        name=title.lower().replace(",", "").replace(" ", "_"),
        title=title,
        unit="ms",
        of=lambda _: None,
        worse=HIGHER,
        threshold=_step_threshold if is_step else as_latency,
        instruments=(cell_measure(title),),
    )
