"""`history`: each metric's levels over the nights, and the latest against the baseline.

The baseline is the first level since the accepted night, or a better one that held for two nights.
It never moves to a worse level by itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from treeplay.errors import InputError
from treeplay.metrics.run import Run
from treeplay.settings import VerdictOptions
from treeplay.store.codes import Code
from treeplay.store.comparison import (
    History,
    Remark,
    Thresholds,
    Topic,
    Trend,
    TrendEvent,
    TrendPoint,
)
from treeplay.store.manifest import SCHEMA_VERSION
from treeplay.verdict.attribute import attribute
from treeplay.verdict.changepoints import levels_of
from treeplay.verdict.compare import unused_waivers
from treeplay.verdict.constants import ALPHA
from treeplay.verdict.decide import Test, correct, thresholds_of, verdicts_of, worst_of
from treeplay.verdict.evidence import evidence
from treeplay.verdict.match import MatchedRuns, check_alike, match_points
from treeplay.verdict.measure.runs import Runs, read_files
from treeplay.verdict.metrics import TOKEN, Metric, metrics_of
from treeplay.verdict.model import Group, combined, contrast
from treeplay.verdict.nights import acceptances_in, first_since, nights_in
from treeplay.verdict.point import changes_between, conclude
from treeplay.verdict.releases import put_on_one_definition
from treeplay.verdict.usable import (
    compare_searches,
    left_out,
    problem_of,
    search_in,
    usable,
    verdict_on_loss,
)

Level = list[int]  # nights


def history(
    folder: Path, options: VerdictOptions, accept: tuple[str, str] | None = None
) -> History:
    """`accept` is a night and a reason. The caller saves it, once it has proved usable."""
    nights = nights_in(folder)
    names, runs = list(nights), [run for night in nights.values() for run in night]
    put_on_one_definition(runs)
    accepted = acceptances_in(folder, nights, accept)
    first = first_since(accepted[-1], nights) if accepted else 0
    matched = match_points(list(nights.values()), options.match)
    if names[1:] and all(sum(map(bool, each.runs)) < 2 for each in matched):
        raise InputError(f"no two nights in {folder} share a point; is it a single sweep?")
    matched = [each for each in matched if any(each.runs[first:])]
    series = [_PointNights(each, names, first, thresholds_of(options)) for each in matched]

    # Half of alpha is for the last night. A change point was sought on every night, so its test
    # gets a night's share of the other half.
    trends = [trend for each in series for trend in each.trends]
    correct((trend.tonight for trend in trends if trend.tonight), ALPHA / 2)
    correct((trend.level for trend in trends if trend.level), ALPHA / 2 / len(names))
    correct((test for trend in trends for *_, test in trend.shifts), ALPHA / 2 / len(names))

    points = [each.point(nights[names[-1]]) for each in series]
    for point, each in zip(points, matched, strict=True):
        point.waived = each.is_waived(options.waive)
    if nights[names[-1]] and (searched := _searched(folder, dict([*nights.items()][first:]))):
        points = [searched, *(p for p, each in zip(points, series, strict=True) if each.places[-1])]
    remarks = [remark for each in series for remark in each.remarks]
    remarks += left_out([run for run in runs if run.ended_early])
    if any(run.is_timed_by_text for run in runs):
        remarks.append(Remark(Topic.TIMED_BY_TEXT))
    return History(
        schema_version=SCHEMA_VERSION,
        verdict=worst_of(point.verdict for point in points if not point.waived),
        simulated=any(run.result.simulated for run in runs),
        remarks=unused_waivers(matched, options) + remarks,
        nights=names,
        thresholds=thresholds_of(options),
        points=points,
        accepted=accepted,
    )


def _searched(folder: Path, nights: dict[str, list[Run]]) -> TrendPoint | None:
    """Where the nights are searches, set the last one's answer against the first of its release."""
    *earlier, last = (search_in(folder / name, runs) for name, runs in nights.items())
    finished = (search for search in earlier if search and search.finished)
    compared = [compare_searches(search, last, list(nights)[-1]) for search in finished]
    if not (found := max(compared, key=lambda each: bool(each and each.verdict), default=None)):
        return None
    verdict = found.verdict or "too_noisy"
    return TrendPoint(name=found.name, verdict=verdict, problem_remark=found.problem_remark)


class _PointNights:
    """One point's runs, night by night."""

    def __init__(self, matched: MatchedRuns, names: list[str], first: int, limits: Thresholds):
        """`first` is the accepted night."""
        self.matched, self.names, self.first, self.limits = matched, names, first, limits
        self.remarks: list[Remark] = []
        nights = self._of_one_workload()
        for run in (run for night in nights for run in night):
            try:
                read_files(run)
            except InputError as error:
                self.remarks.append(Remark(Topic.DAMAGED_RECORDS, {"reason": str(error)}))
        self.runs = Runs([run for night in nights for run in night])
        ends = np.cumsum([0, *map(len, nights)]).tolist()
        self.places = [range(*each) for each in pairwise(ends)]  # of each night's runs
        self.among = self.group(range(first, len(names)))
        metrics = metrics_of(self.runs, self.among) if self.among else []
        self.trends = [each for metric in metrics if (each := _Trend(metric, self)).values]

    def group(self, nights: Sequence[int]) -> Group:
        return [at for night in nights for at in self.places[night]]

    def _of_one_workload(self) -> list[list[Run]]:
        """Return the usable runs of the nights whose workload is the latest one's."""
        nights, latest = [usable(runs) for runs in self.matched.runs], list[Run]()
        baseline = next((at for at in range(self.first, len(nights)) if nights[at]), None)
        since = ""
        for at, runs in reversed([*enumerate(nights)]):
            try:
                check_alike([*runs, *latest])
            except InputError as error:
                if at == baseline and since:
                    raise InputError(
                        f"the latest night cannot be compared with the baseline: {error}, or start "
                        f'a new baseline with --accept {since} --reason "..."'
                    ) from None
                nights[at] = []
                facts = {"point": self.matched.name, "night": self.names[at], "reason": str(error)}
                self.remarks[:] = self.remarks or [Remark(Topic.OTHER_WORKLOAD, facts)]
            since = self.names[at] if nights[at] else since
            if all(run.result.settings.only_calibrates for run in latest):
                latest += nights[at]  # until one has a load, which a calibration cannot vouch for
        return nights

    def point(self, all_last: Sequence[Run]) -> TrendPoint:
        """`all_last` are the last night's runs of every point."""
        point = TrendPoint(name=self.matched.name, events=self._events())
        tested = [trend for trend in self.trends if trend.tonight]
        if tested:
            # Metrics may differ in their baseline. The cause is sought against the leading one's.
            leading = min(tested, key=lambda trend: trend.rank)
            sides = self.runs, self.group(leading.baseline), self.places[-1]
            point.latest = conclude(*sides, [t.tonight for t in tested if t.tonight], self.limits)
            point.needs_rerun = point.latest.needs_rerun
            point.problem_remark = point.latest.problem_remark
        point.metrics = self._rows()
        verdicts = {row.verdict for row in point.metrics}
        point.verdict = point.latest.verdict if point.latest else "too_noisy"
        if "regressed" in verdicts:
            point.verdict = "regressed"
        elif "improved" in verdicts and point.verdict != "regressed" and not point.needs_rerun:
            point.verdict = "improved"

        *earlier, last = self.matched.runs[self.first :]
        before = [run for runs in earlier for run in runs]
        if lost := verdict_on_loss(before, last, all_last) or (None if all_last else "regressed"):
            point.verdict = worst_of([lost, point.verdict])
            point.problem_remark = problem_of(last, self.names[-1])
            point.needs_rerun = lost == "too_noisy"
        elif not self.places[-1]:  # a step beyond the limit that a ramp or a search looks for
            point.verdict = "regressed" if "regressed" in verdicts else None
            point.problem_remark = problem_of(last, self.names[-1])
        elif not tested:
            is_accepted = 0 < self.first == len(self.names) - 1
            point.verdict = "unchanged" if is_accepted else "too_noisy"
            facts = {"night": self.names[-1]}
            point.problem_remark = Remark(Topic.ONLY_ONE_NIGHT, facts, Code.RUN_MISSING)
        return point

    def _rows(self) -> list[Trend]:
        """A cell is shown only if it has moved."""
        judged = [(trend, test) for trend in self.trends if (test := trend.standing)]
        verdicts = verdicts_of([test for _, test in judged])
        found = {trend: verdict for (trend, _), verdict in zip(judged, verdicts, strict=True)}
        rows = []
        for trend in self.trends:
            metric, verdict = trend.metric, found.get(trend)
            has_shifted = any(
                test.verdict in ("regressed", "improved") for *_, test in trend.shifts
            )
            if not metric.cell or has_shifted or verdict in ("regressed", "improved"):
                values = [
                    trend.series.unscaled(v) if (v := trend.values.get(at)) is not None else None
                    for at in range(len(self.names))
                ]
                row = Trend(
                    metric.name, metric.title, metric.unit, values, trend.fitted(), 0.0, verdict
                )
                row.is_primary, row.new = metric.decides, values[max(trend.values)]
                if test := trend.standing:
                    row.base, row.new, row.change = (
                        test.contrast.base,
                        test.contrast.new,
                        test.contrast.change,
                    )
                rows.append(row)
        return rows

    def _events(self) -> list[TrendEvent]:
        """Return each change once, by the foremost metric that shows it."""
        told: list[tuple[int, int, TrendEvent]] = []
        for trend in sorted(self.trends, key=lambda trend: trend.rank[1:]):
            for before, after, test in () if trend.metric.explains_token_time else trend.changes:
                begin = min(night for night in trend.values if night > before[-1])
                is_told = any(
                    a <= after[0] and begin <= b and e.verdict == test.verdict for a, b, e in told
                )
                if not is_told:
                    told.append((begin, after[0], self._event(before, begin, after, test)))
        return [event for *_, event in sorted(told, key=lambda each: each[0])]

    def _event(self, before: Level, begin: int, after: Level, test: Test) -> TrendEvent:
        base, new = self.group(before), self.group(after)
        direction = 1 if test.verdict == "regressed" else -1
        cause = attribute(self.runs, base, new, self.limits, direction)
        ends = (self.places[before[-1]], self.places[after[0]])
        return TrendEvent(
            night=self.names[begin],
            until=self.names[after[0]],
            kind="shift" if begin == after[0] else "drift",
            metric=test.metric.name,
            change=test.contrast.change,
            verdict=test.verdict,
            changes=changes_between(*([self.runs.runs[at] for at in each] for each in ends)),
            blamed=cause.blamed,
            attribution=cause,
            evidence=evidence(*([self.runs.runs[at] for at in each] for each in (base, new))),
            is_accepted=after[0] <= self.first,
        )


@dataclass(eq=False)
class _Trend:
    """One metric of one point: its levels, and the tests between them."""

    metric: Metric
    nights: _PointNights

    def __post_init__(self) -> None:
        nights, self.series = self.nights, self.metric.series(self.nights.runs, self.nights.among)
        by_night = {at: self.series.known(places) for at, places in enumerate(nights.places)}
        self.values = {
            at: float(np.mean([self.series.scaled(each.value) for each in known.values()]))
            for at, known in by_night.items()
            if known
        }
        since = self._levels([night for night in self.values if night >= nights.first])
        self.levels = self._levels([night for night in self.values if night < nights.first]) + since
        pairs = ((a, b, self._test(a, b)) for a, b in pairwise(self.levels))
        self.shifts = [(before, after, test) for before, after, test in pairs if test]

        last = len(nights.names) - 1
        self.baseline = self._best([[night for night in level if night != last] for level in since])
        self.tonight = self._test(self.baseline, [last])
        self.level = None
        if since[1:]:
            # A loss counts from the best level that held, and a gain from the first.
            self.level = self._test(self._best(since[:-1]), since[-1])
            if not (self.level and self.level.is_past_threshold and self.level.contrast.harm > 0):
                self.level = self._test(since[0], since[-1])

    @property
    def standing(self) -> Test | None:
        """Return the test of the latest level, unless the last night alone says more."""
        tests = list(filter(None, [self.level, self.tonight]))
        return min(tests, key=lambda test: test.verdict != "regressed", default=None)

    @property
    def rank(self) -> tuple[bool, bool, bool]:
        has_regressed = self.tonight and self.tonight.verdict == "regressed"
        return not has_regressed, self.metric.name != TOKEN.name, not self.metric.decides

    @property
    def changes(self) -> list[tuple[Level, Level, Test]]:
        """Return the shifts and drifts that pass the rule, and a loss that only the last night shows."""
        found = [each for each in self.shifts if each[2].verdict in ("regressed", "improved")]
        is_new = not (self.level and self.level.verdict == "regressed")
        if is_new and self.tonight and self.tonight.verdict == "regressed":
            last = max(self.values)
            before = [*self.baseline, max(night for night in self.values if night < last)]
            if not any(after == [last] for _, after, _ in found):
                found.append((sorted(set(before)), [last], self.tonight))
        return found

    def fitted(self) -> list[float | None]:
        nights = [night for level in self.levels for night in level]
        means = [self._mean(level) for level in self.levels for _ in level]
        return [
            self.series.unscaled(float(np.interp(at, nights, means))) if at in self.values else None
            for at in range(len(self.nights.names))
        ]

    def _levels(self, nights: Level) -> list[Level]:
        if not nights:
            return []
        group, series = self.nights.group(nights), self.series
        expected = combined(series.launch_error(group), series.within_error(group))
        values = np.array([self.values[night] for night in nights])
        return [nights[e.start : e.stop] for e in levels_of(values, expected, series.is_share)]

    def _mean(self, level: Level) -> float:
        return float(np.mean([self.values[night] for night in level]))

    def _best(self, levels: list[Level]) -> Level:
        held = [level for at, level in enumerate(levels) if level and (not at or level[1:])]
        return min(held, key=lambda level: self.metric.worse * self._mean(level), default=[])

    def _test(self, base: Level, new: Level) -> Test | None:
        others = [[n for n in level if n not in base and n not in new] for level in self.levels]
        before, after, *rest = map(self.nights.group, (base, new, *others))
        found = contrast(self.series, before, after, rest)
        return Test.of(self.metric, found, self.nights.limits) if found else None
