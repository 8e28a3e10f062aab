"""The trend of each point over a folder of nights."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from treeplay.errors import InputError
from treeplay.metrics.catalogue import COMPARED, JUDGED, Metric
from treeplay.metrics.run import Run
from treeplay.metrics.table import Floats
from treeplay.metrics.verdict.comparison import (
    changes_between,
    check_alike,
    compare_runs,
    first_among,
    overall,
    unused_waivers,
)
from treeplay.metrics.verdict.definitions import BY_TEXT, put_on_one_definition
from treeplay.metrics.verdict.estimate import ALPHA
from treeplay.metrics.verdict.judge import thresholds_of
from treeplay.metrics.verdict.matching import Point, match_points
from treeplay.metrics.verdict.nights import nights_in
from treeplay.metrics.verdict.searches import compare_searches, search_in
from treeplay.metrics.verdict.trend import Slope, fit_trend
from treeplay.metrics.verdict.usable import is_lost, left_out, problem_of, usable
from treeplay.settings import VerdictOptions
from treeplay.store.comparison import ComparedPoint, History, Trend, TrendEvent, TrendPoint, Verdict
from treeplay.store.manifest import SCHEMA_VERSION

_ENOUGH_NIGHTS = 7
_LOOSE_ALPHA = 0.05


def history(folder: Path, options: VerdictOptions) -> History:
    nights = nights_in(folder)
    runs = [run for night in nights.values() for run in night]
    put_on_one_definition(runs)
    matches = match_points(list(nights.values()), options.match)
    series = [_PointHistory(m, list(nights), options, ALPHA / len(matches)) for m in matches]
    notes = [each.note for each in series if each.note]
    if len(nights) > 1 and all(sum(map(bool, each.found.runs)) < 2 for each in series):
        raise InputError(f"no two nights in {folder} share a point; is it a single sweep?")
    if notes and all(sum(map(bool, each.runs)) < 2 for each in series):
        raise InputError(notes[0])
    has_last_night = any(each.runs[-1] for each in series)
    points = [each.point(has_last_night, list(nights.values())[-1]) for each in series]
    if has_last_night and (searched := _searched(folder, nights)):
        tried = (point for point, each in zip(points, series, strict=True) if each.runs[-1])
        points = [searched, *tried]
    notes += left_out([run for run in runs if run.ended_early])
    notes += [BY_TEXT] * any(run.is_timed_by_text for run in runs)
    notes += dict.fromkeys(note for each in series for note in each.unpaired)
    verdict, summary = overall(points)
    return History(
        schema_version=SCHEMA_VERSION,
        verdict=verdict,
        summary=summary,
        simulated=any(run.result.simulated for run in runs),
        notes=notes + unused_waivers(matches, options),
        nights=list(nights),
        points=points,
    )


def _searched(folder: Path, nights: dict[str, list[Run]]) -> TrendPoint | None:
    """Where the nights are searches: the last one's answer against the first of its release."""
    *earlier, last = (search_in(folder / name, runs) for name, runs in nights.items())
    compared = [compare_searches(search, last) for search in earlier if search and search.finished]
    if not (found := max(compared, key=lambda each: bool(each and each.verdict), default=None)):
        return None
    problem = found.problem if last and last.finished else f"not finished on {list(nights)[-1]}"
    return TrendPoint(found.name, found.verdict or "too_noisy", problem, [], [], waived=False)


class _PointHistory:
    """One point over the nights."""

    def __init__(
        self, found: Point, names: list[str], options: VerdictOptions, alpha: float
    ) -> None:
        self.found, self.names, self.alpha = found, names, alpha
        self.limits, self.is_waived = thresholds_of(options), found.is_waived(options.waive)
        self.runs = [usable(runs) for runs in found.runs]
        self.note: str | None = None
        self.unpaired: list[str] = []
        self.events: list[TrendEvent] = []
        self._told: list[tuple[int, int, str]] = []  # each event's nights and verdict
        self._comparisons: dict[tuple[int, int], ComparedPoint] = {}
        latest = next((runs for runs in reversed(self.runs) if runs), [])
        for night, runs in enumerate(self.runs):
            try:
                check_alike([*runs, *latest])
            except InputError as error:
                self.runs[night] = []
                self.note = f"{found.name}: nights such as {names[night]} are left out: {error}"

    def point(self, has_last_night: bool, latest: Sequence[Run]) -> TrendPoint:
        """`has_last_night`: some point has a usable run then, as the steps below a knee have."""
        metrics = [trend for metric in COMPARED if (trend := self._trend(metric))]
        verdicts = [metric.verdict for metric in metrics if metric.verdict] or ["too_noisy"]
        verdict = first_among(verdicts, "regressed", "improved", "too_noisy", "unchanged")
        *earlier, last = self.found.runs
        if problem := problem_of(last):
            before = [run for runs in earlier for run in runs]
            if is_lost(before, last, latest) or not has_last_night:
                verdict = "regressed"
            elif not any(self.runs):
                verdict, problem = "unchanged", f"{problem}; no night has a valid run of it"
            problem = f"on {self.names[-1]}, {problem}"
        elif sum(map(bool, self.runs)) < 2:
            problem = "only one night"
        events = sorted(self.events, key=lambda event: self.names.index(event.night))
        return TrendPoint(self.found.name, verdict, problem, metrics, events, self.is_waived)

    def _trend(self, metric: Metric) -> Trend | None:
        is_share = metric.unit == "share"
        values = np.array([_mean(runs, metric) for runs in self.runs])
        nights = np.flatnonzero(values >= 0 if is_share else values > 0).tolist()
        if not len(nights):
            return None
        scaled = values[nights] if is_share else np.log(values[nights])
        # A few nights say little of the noise: the test is loose, and the requests must agree.
        are_few = len(nights) < _ENOUGH_NIGHTS and metric in JUDGED
        slopes, fitted = fit_trend(scaled, _LOOSE_ALPHA if are_few else self.alpha / len(JUDGED))
        levels = np.full(len(values), np.nan)
        levels[nights] = fitted if is_share else np.exp(fitted)
        change, verdict = self._latest(metric, levels[nights])
        if are_few and not all(self._is_confirmed(metric, slope, nights) for slope in slopes):
            slopes, verdict = [], "unchanged" if verdict == "unchanged" else "too_noisy"
        last_night = np.array([levels[nights[-1]], values[nights[-1]]])
        if verdict == "unchanged" and self._latest(metric, last_night)[1] == "regressed":
            verdict = "too_noisy"
        for slope in slopes if metric in JUDGED else ():
            self._add_event(metric, slope, nights, levels[nights[slope.first - 1]], verdict)
        return Trend(
            name=metric.name,
            title=metric.title,
            unit=metric.unit,
            values=[None if np.isnan(value) else value for value in values.tolist()],
            levels=[None if np.isnan(level) else level for level in levels.tolist()],
            change=change,
            verdict=verdict if metric in JUDGED and len(nights) > 1 else None,
        )

    def _latest(self, metric: Metric, levels: Floats) -> tuple[float, Verdict]:
        """Regressed against the best level that held for two nights; else against the first."""
        held = [levels[0], *levels[1:][np.isclose(levels[1:], levels[:-1])]]
        for base in (min(held, key=lambda level: metric.worse * level), levels[0]):
            change = float(levels[-1] - base if metric.unit == "share" else levels[-1] / base - 1)
            if metric.worse * change > self._threshold(metric, base):
                return change, "regressed"
        is_better = -metric.worse * change > self._threshold(metric, base)
        return change, "improved" if is_better else "unchanged"

    def _threshold(self, metric: Metric, base: float) -> float:
        return metric.threshold(self.limits, base) if metric.threshold else np.inf

    def _is_confirmed(self, metric: Metric, slope: Slope, nights: Sequence[int]) -> bool:
        rows = self._compare(nights[slope.first - 1], nights[slope.last]).metrics
        wanted = "regressed" if metric.worse * slope.size > 0 else "improved"
        return any(row.name == metric.name and row.verdict == wanted for row in rows)

    def _compare(self, before: int, after: int) -> ComparedPoint:
        if (before, after) not in self._comparisons:
            runs = self.runs[before], self.runs[after]
            try:
                compared = compare_runs(*runs, self.limits, self.alpha)
            except InputError as error:
                compared = compare_runs(*runs, self.limits, self.alpha, with_records=False)
                self.unpaired.append(
                    f"Requests are not paired, and results alone are used: {error}"
                )
            self._comparisons[before, after] = compared
        return self._comparisons[before, after]

    def _add_event(
        self, metric: Metric, slope: Slope, nights: Sequence[int], base: float, latest: str
    ) -> None:
        before, first, last = (nights[at] for at in (slope.first - 1, slope.first, slope.last))
        change = slope.size if metric.unit == "share" else float(np.expm1(slope.size))
        verdict: Verdict = "regressed" if metric.worse * change > 0 else "improved"
        is_small = abs(change) <= self._threshold(metric, base) and verdict != latest
        if is_small or any(a <= last and first <= b and v == verdict for a, b, v in self._told):
            return
        self._told.append((first, last, verdict))
        size = f"{abs(change) * 100:.1f} points" if metric.unit == "share" else f"{abs(change):.1%}"
        when = f"on {self.names[first]}"
        around = before, first
        if first != last:
            around = nights[max(slope.first - 2, 0)], nights[slope.first + 1]  # its start is unsure
            when = f"in a slow drift that began about {self.names[first]}, up to {self.names[last]}"
        cause = self._compare(before, last).cause
        self.events.append(
            TrendEvent(
                night=self.names[first],
                kind="shift" if first == last else "drift",
                metric=metric.name,
                change=change,
                verdict=verdict,
                summary=f"{metric.title} {'rose' if change > 0 else 'fell'} by {size} {when}.",
                changes=changes_between(*(self.runs[night] for night in around)),
                cause=cause.summary if cause else None,
            )
        )


def _mean(runs: Sequence[Run], metric: Metric) -> float:
    known = [value for run in runs if (value := metric.of(run.result)) is not None]
    return float(np.mean(known)) if known else np.nan
