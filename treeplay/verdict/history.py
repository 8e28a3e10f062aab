"""`history`: each point's trends over a folder of nights, and whether its latest level is worse."""

import shlex
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from treeplay.errors import InputError
from treeplay.metrics.run import Run
from treeplay.settings import VerdictOptions
from treeplay.store.codes import Code
from treeplay.store.comparison import (
    Acceptance,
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
from treeplay.verdict.compare import unused_waivers
from treeplay.verdict.constants import ALPHA
from treeplay.verdict.decide import Test, correct, thresholds_of, verdicts_of, worst_of
from treeplay.verdict.evidence import evidence
from treeplay.verdict.match import MatchedRuns, check_alike, match_points
from treeplay.verdict.measure.runs import Runs, read_files
from treeplay.verdict.metrics import metrics_of
from treeplay.verdict.nights import acceptances_in, first_since, nights_in
from treeplay.verdict.point import changes_between, conclude
from treeplay.verdict.releases import put_on_one_definition
from treeplay.verdict.trend import Level, MetricTrend, Nights
from treeplay.verdict.usable import (
    compare_searches,
    left_out,
    problem_of,
    search_in,
    usable,
    verdict_on_loss,
)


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
    ended = [each.name for each in matched if not any(each.runs[first:])]
    matched = [each for each in matched if any(each.runs[first:])]
    series = [
        _PointNights(each, names, _accepted_night(each, accepted, nights), thresholds_of(options))
        for each in matched
    ]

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
    remarks += [Remark(Topic.POINT_ENDED, {"point": name}) for name in ended]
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


def _accepted_night(
    point: MatchedRuns, accepted: list[Acceptance], nights: dict[str, list[Run]]
) -> int:
    """A night that did not measure a point accepts nothing of it, so an earlier baseline stays."""
    places = (first_since(each, nights) for each in reversed(accepted))
    return next((at for at in places if usable(point.runs[at])), 0)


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
        for run in (run for night in matched.runs for run in usable(night)):
            try:
                read_files(run)
            except InputError as error:
                self.remarks.append(Remark(Topic.DAMAGED_RECORDS, {"reason": str(error)}))
        nights = self._of_one_workload()
        self.runs = Runs([run for night in nights for run in night])
        ends = np.cumsum([0, *map(len, nights)]).tolist()
        self.places = [range(*each) for each in pairwise(ends)]
        self.nights = Nights(self.runs, self.places, first, limits)
        among = self.nights.since_accepted
        metrics = metrics_of(self.runs, among[:-1], among[-1:]) if among else ()
        main = next((MetricTrend(m, self.nights) for m in metrics if m.is_main), None)
        slow_nights = main.worse_nights if main else []
        trends = (
            main if main and metric.is_main else MetricTrend(metric, self.nights, slow_nights)
            for metric in metrics
        )
        self.trends = [trend for trend in trends if trend.values]

    def _of_one_workload(self) -> list[list[Run]]:
        """Return the usable runs of the nights whose workload is the latest one's."""
        nights, latest = [usable(runs) for runs in self.matched.runs], list[Run]()
        baseline = next((at for at in range(self.first, len(nights)) if nights[at]), None)
        since = ""
        for at, runs in reversed([*enumerate(nights)]):
            try:
                check_alike([*runs, *latest])
                Runs([*runs, *latest]).check_requests()
            except InputError as error:
                if at == baseline and since:
                    raise InputError(
                        f"the latest night cannot be compared with the baseline: {error}, or start "
                        f'a new baseline with --accept {shlex.quote(since)} --reason "..."'
                    ) from None
                nights[at] = []
                facts = {"point": self.matched.name, "night": self.names[at], "reason": str(error)}
                if all(each.topic != Topic.OTHER_WORKLOAD for each in self.remarks):
                    self.remarks.append(Remark(Topic.OTHER_WORKLOAD, facts))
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
            losses = [t for t in tested if t.tonight and t.tonight.verdict == "regressed"]
            leading = min(losses or tested, key=lambda trend: trend.rank)
            sides = self.runs, self.nights.group(leading.baseline), self.places[-1]
            point.latest = conclude(*sides, [t.tonight for t in tested if t.tonight], self.limits)
            point.needs_rerun = point.latest.needs_rerun
            point.problem_remark = point.latest.problem_remark
        point.metrics = self._rows()
        verdicts = {row.verdict for row in point.metrics}
        point.verdict = point.latest.verdict if point.latest else "too_noisy"
        gains = [row for row in point.metrics if row.verdict == "improved"]
        has_gained = any(row.is_primary or point.verdict == "unchanged" for row in gains)
        if "regressed" in verdicts:
            point.verdict = "regressed"
        elif has_gained and point.verdict != "regressed" and not point.needs_rerun:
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
        return [
            trend.as_row(found.get(trend))
            for trend in self.trends
            if not trend.metric.cell or trend.changes or found.get(trend) == "regressed"
        ]

    def _events(self) -> list[TrendEvent]:
        """Return each change once, by the foremost metric that shows it."""
        told: list[tuple[int, int, TrendEvent]] = []
        for trend in sorted(self.trends, key=lambda trend: trend.rank):
            for before, after, test in () if trend.metric.explains_token_time else trend.changes:
                begin = min(night for night in trend.values if night > before[-1])
                is_told = any(
                    a <= after[0] and begin <= b and e.verdict == test.verdict for a, b, e in told
                )
                if not is_told:
                    event = self._event(before, begin, after, test)
                    event.is_standing = after[0] >= trend.standing_since and not event.is_accepted
                    told.append((begin, after[0], event))
        return [event for *_, event in sorted(told, key=lambda each: each[0])]

    def _event(self, before: Level, begin: int, after: Level, test: Test) -> TrendEvent:
        base, new = self.nights.group(before), self.nights.group(after)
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
