"""This module reduces runs to operating points, and sizes a deployment from those."""

import math
import statistics
from collections.abc import Callable, Sequence

from treeplay.metrics.figures.cost import cost_of, sessions_of
from treeplay.metrics.run import Run
from treeplay.metrics.stats import ratio
from treeplay.store.codes import OVERLOAD_CODES
from treeplay.store.frontier import OperatingPoint, Sizing
from treeplay.store.result import Result


def operating_point(runs: Sequence[Run]) -> OperatingPoint:
    """Combine the runs of one configuration at one load.

    The mean is geometric, as in the verdict's model, so that the two give the same tok/s.
    """
    latest = max(runs, key=lambda run: run.result.window.start_unix)
    settings = latest.result.settings
    judged = [run for run in runs if run.reached_server and not run.why_uninformative]
    valid = [run.result for run in judged if run.valid]

    def mean(figure_of: Callable[[Result], float | None]) -> float | None:
        figures = [figure for result in valid if (figure := figure_of(result))]
        if len(figures) < 2:
            return next(iter(figures), None)
        return statistics.geometric_mean(figures)

    point = OperatingPoint(
        run=str(latest.path),
        conc=settings.conc,
        rate=settings.rate,
        slo=settings.slo,
        slo_met=_meets_slo([run for run in judged if run.result.settings.slo == settings.slo]),
        gpus=next((result.per_gpu.gpus for result in reversed(valid)), None),
        sessions=mean(sessions_of) if all(map(sessions_of, valid)) else None,
        user_tok_s=mean(lambda result: result.interactivity_tok_s.p90),
        output_tok_s=mean(lambda result: result.output_tok_s),
        total_tok_s=mean(lambda result: result.total_tok_s),
    )
    if settings.gpu_price and valid:
        rates = point.output_tok_s, point.total_tok_s
        point.cost = cost_of(settings.gpu_price, point.gpus, *rates, point.sessions)
    return point


def _meets_slo(runs: Sequence[Run]) -> bool | None:
    if not (runs and runs[0].result.settings.slo):
        return None
    results = [run.result for run in runs]
    if any(OVERLOAD_CODES & {*result.invalid_reason_codes} for result in results):
        return False
    outcomes = {result.slo and result.slo.met for result in results}
    if False in outcomes:
        return False
    return True if outcomes == {True} and all(run.valid for run in runs) else None


def sizing_of(config: str, points: Sequence[OperatingPoint]) -> Sizing | None:
    """Size one configuration from its loads, or return None if none was judged by an SLO.

    A load that met the SLO above one that missed it does not count, since it may have been lucky.
    """
    judged = [point for point in points if point.slo_met is not None]
    if not judged:
        return None
    slo = judged[-1].slo
    misses = [point for point in judged if point.slo == slo and not point.slo_met]
    passes = [
        point
        for point in judged
        if point.slo == slo and point.slo_met and not any(_is_within(m, point) for m in misses)
    ]
    met = max(passes, key=lambda p: ((p.sessions or 0) / (p.gpus or 1), load_of(p)), default=None)
    return Sizing(
        config=config,
        slo=slo,
        sessions_per_gpu=ratio(met.sessions, met.gpus) if met else None,
        met=met,
        missed=min(misses, key=load_of, default=None),
    )


def load_of(point: OperatingPoint) -> tuple[float, float]:
    """Return the arrival rate and the concurrency. One that is not given sets no limit."""
    return point.rate or math.inf, point.conc or math.inf


def _is_within(lower: OperatingPoint, upper: OperatingPoint) -> bool:
    """Return whether the first load is in no way higher than the second."""
    return all(low <= high for low, high in zip(load_of(lower), load_of(upper), strict=True))
