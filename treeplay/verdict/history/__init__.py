"""This package implements `treeplay history`, which judges a folder that has a folder per night.

`nights` finds and orders the nights, `changepoints` cuts each metric's nightly values into levels,
and `trend` tests those levels. This module joins them, point by point.

Every change that passes the decision rule is reported as an event, with its first night and its
cause. The verdict is about the latest level only. A dip that has ended stays an event but does not
fail the gate, and a loss fails every night until it is fixed or accepted.
"""

import shlex
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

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
from treeplay.verdict.constants import ALPHA
from treeplay.verdict.decide import (
    apply_holm_correction,
    metric_verdicts,
    thresholds_of,
    worst_verdict,
)
from treeplay.verdict.diagnostics import compare_diagnostics
from treeplay.verdict.history.nights import accepted_index, load_acceptances, load_nights
from treeplay.verdict.history.trend import LevelChange, MetricTrend, Nights
from treeplay.verdict.match import MatchedRuns, check_comparable, match_points, unused_waivers
from treeplay.verdict.measure.runs import ComparedRuns, read_files
from treeplay.verdict.metrics import metrics_to_test
from treeplay.verdict.point import changes_between, judge_point
from treeplay.verdict.releases import align_metrics_across_releases
from treeplay.verdict.usable import (
    compare_searches,
    first_problem,
    problems_of,
    read_search_answer,
    usable_runs,
    verdict_if_runs_failed,
)


def history(
    folder: Path, options: VerdictOptions, accept: tuple[str, str] | None = None
) -> History:
    """Return the trends, the events and the verdict of each point in a folder of nights.

    `accept` is a night to accept as the new baseline, and the reason. This function does not save
    the acceptance; the caller does, once the history has been judged without an error.
    """
    nights = load_nights(folder)
    names = list(nights)
    runs = [run for night in nights.values() for run in night]
    align_metrics_across_releases(runs)
    acceptances = load_acceptances(folder, nights, accept)
    accepted = accepted_index(acceptances[-1], nights) if acceptances else 0
    thresholds = thresholds_of(options)
    matches = match_points(list(nights.values()), options.match)
    if len(names) > 1 and all(sum(map(bool, matched.runs)) < 2 for matched in matches):
        raise InputError(f"no two nights in {folder} share a point; is it a single sweep?")
    ended_points = [matched.name for matched in matches if not any(matched.runs[accepted:])]
    matches = [matched for matched in matches if any(matched.runs[accepted:])]
    histories = [
        _PointHistory(matched, names, _accepted_night(matched, acceptances, nights), thresholds)
        for matched in matches
    ]

    # Half of alpha goes to the last night. A change point was sought on every night, so its test
    # gets the other half divided by the number of nights.
    trends = [trend for point_history in histories for trend in point_history.trends]
    change_point_alpha = ALPHA / 2 / len(names)
    apply_holm_correction((t.last_night_test for t in trends if t.last_night_test), ALPHA / 2)
    apply_holm_correction((t.level_test for t in trends if t.level_test), change_point_alpha)
    apply_holm_correction((c.test for t in trends for c in t.level_changes), change_point_alpha)

    last_night = nights[names[-1]]
    points = [point_history.judge(last_night) for point_history in histories]
    for point, matched in zip(points, matches, strict=True):
        point.waived = matched.is_waived(options.waive)
    since_accepted = {name: nights[name] for name in names[accepted:]}
    if last_night and (search_point := _compare_nightly_searches(folder, since_accepted)):
        # A search chooses its own points, so only those that the last night ran are followed.
        ran_last_night = [
            point
            for point, point_history in zip(points, histories, strict=True)
            if point_history.nights.run_indices[-1]
        ]
        points = [search_point, *ran_last_night]

    remarks = unused_waivers(matches, options.waive)
    remarks += [remark for point_history in histories for remark in point_history.remarks]
    remarks += [Remark(Topic.POINT_ENDED, {"point": name}) for name in ended_points]
    remarks += problems_of([run for run in runs if run.stopped_by])
    if any(run.was_switched_to_text_times for run in runs):
        remarks.append(Remark(Topic.TIMED_BY_TEXT))
    return History(
        schema_version=SCHEMA_VERSION,
        verdict=worst_verdict(point.verdict for point in points if not point.waived),
        simulated=any(run.result.simulated for run in runs),
        remarks=remarks,
        nights=names,
        thresholds=thresholds,
        points=points,
        accepted=acceptances,
    )


def _accepted_night(
    point: MatchedRuns, acceptances: list[Acceptance], nights: dict[str, list[Run]]
) -> int:
    """Return the index of the last accepted night that measured this point, or else 0.

    Accepting a night that lacks the point leaves the point's earlier baseline in place.
    """
    indices = (accepted_index(acceptance, nights) for acceptance in reversed(acceptances))
    return next((index for index in indices if usable_runs(point.runs[index])), 0)


def _compare_nightly_searches(folder: Path, nights: dict[str, list[Run]]) -> TrendPoint | None:
    """Compare the last night's search with the first finished search of the same release.

    Return None if the nights are not searches.
    """
    *earlier, last = (read_search_answer(folder / name, runs) for name, runs in nights.items())
    finished = (search for search in earlier if search and search.finished)
    comparisons = [compare_searches(search, last, list(nights)[-1]) for search in finished]
    # This picks the first comparison that has a verdict, or else the first of all.
    compared = max(comparisons, key=lambda point: bool(point and point.verdict), default=None)
    if not compared:
        return None
    verdict = compared.verdict or "too_noisy"
    return TrendPoint(name=compared.name, verdict=verdict, problem_remark=compared.problem_remark)


class _DatedEvent(NamedTuple):
    first_night: int  # the first night off the old level
    last_night: int  # the first night on the new level
    event: TrendEvent


class _PointHistory:
    """A point's history holds its runs night by night, and the trend of each of its metrics."""

    def __init__(
        self, matched: MatchedRuns, names: list[str], accepted: int, thresholds: Thresholds
    ) -> None:
        """`names` are the names of all nights, and `accepted` is the accepted night's index."""
        self.matched = matched
        self.names = names
        self.accepted = accepted
        self.thresholds = thresholds
        self.remarks: list[Remark] = []
        self._read_records()
        runs_by_night = self._runs_of_latest_workload()
        self.runs = ComparedRuns([run for night in runs_by_night for run in night])
        ends = np.cumsum([0, *map(len, runs_by_night)]).tolist()
        run_indices = [range(start, stop) for start, stop in pairwise(ends)]
        self.nights = Nights(self.runs, run_indices, accepted, thresholds)
        self.trends = self._metric_trends()

    def _read_records(self) -> None:
        """Read each run's records. A run with damaged records is judged by its result alone."""
        for night in self.matched.runs:
            for run in usable_runs(night):
                try:
                    read_files(run)
                except InputError as error:
                    self.remarks.append(Remark(Topic.DAMAGED_RECORDS, {"reason": str(error)}))

    def _runs_of_latest_workload(self) -> list[list[Run]]:
        """Return each night's usable runs, or none for a night with another workload than the last.

        Raise an error if the baseline is such a night, because the user must then accept a new one.
        """
        nights = [usable_runs(runs) for runs in self.matched.runs]
        baseline = next((i for i in range(self.accepted, len(nights)) if nights[i]), None)
        reference: list[Run] = []
        earliest_match = ""
        for index in reversed(range(len(nights))):
            try:
                check_comparable([*nights[index], *reference])
                ComparedRuns([*nights[index], *reference]).check_same_requests()
            except InputError as error:
                if index == baseline and earliest_match:
                    raise InputError(
                        f"the latest night cannot be compared with the baseline: {error}, or start "
                        f'a new baseline with --accept {shlex.quote(earliest_match)} --reason "..."'
                    ) from None
                nights[index] = []
                if all(remark.topic != Topic.OTHER_WORKLOAD for remark in self.remarks):
                    night = self.names[index]
                    facts = {"point": self.matched.name, "night": night, "reason": str(error)}
                    self.remarks.append(Remark(Topic.OTHER_WORKLOAD, facts))
            if nights[index]:
                earliest_match = self.names[index]
            # A calibration matches almost any workload, so the reference grows until it has a
            # run that replayed one.
            if all(run.result.settings.only_calibrates for run in reference):
                reference += nights[index]
        return nights

    def _metric_trends(self) -> list[MetricTrend]:
        group = self.nights.since_accepted
        if not group:
            return []
        metrics = metrics_to_test(self.runs, group[:-1], group[-1:])
        main = next((MetricTrend(m, self.nights) for m in metrics if m.is_main_decode_metric), None)
        slow_nights = main.worse_nights if main else []
        trends = [
            main
            if main and metric.is_main_decode_metric
            else MetricTrend(metric, self.nights, slow_nights)
            for metric in metrics
        ]
        return [trend for trend in trends if trend.values]

    def judge(self, all_last_runs: Sequence[Run]) -> TrendPoint:
        """Return the point's report. `all_last_runs` holds the last night's runs of every point."""
        point = TrendPoint(name=self.matched.name, events=self._events())
        last_indices = self.nights.run_indices[-1]
        tests = {trend: trend.last_night_test for trend in self.trends if trend.last_night_test}
        if tests:
            # Metrics may have different baselines. The cause is sought against the baseline of the
            # most important metric that regressed.
            regressed = [trend for trend, test in tests.items() if test.verdict == "regressed"]
            leading = min(regressed or tests, key=lambda trend: trend.priority)
            baseline = self.nights.group(leading.baseline)
            point.latest = judge_point(
                self.runs, baseline, last_indices, list(tests.values()), self.thresholds
            )
            point.needs_rerun = point.latest.needs_rerun
            point.problem_remark = point.latest.problem_remark

        point.metrics = self._rows()
        point.verdict = point.latest.verdict if point.latest else "too_noisy"
        has_regressed = any(row.verdict == "regressed" for row in point.metrics)
        gains = [row for row in point.metrics if row.verdict == "improved"]
        has_improved = any(row.is_primary or point.verdict == "unchanged" for row in gains)
        if has_regressed:
            point.verdict = "regressed"
        elif has_improved and point.verdict != "regressed" and not point.needs_rerun:
            point.verdict = "improved"

        *earlier_nights, last_runs = self.matched.runs[self.accepted :]
        earlier_runs = [run for runs in earlier_nights for run in runs]
        failure_verdict = verdict_if_runs_failed(earlier_runs, last_runs, all_last_runs)
        if not all_last_runs:  # The last night's job died before it made any run.
            failure_verdict = "regressed"
        if failure_verdict:
            point.verdict = worst_verdict([failure_verdict, point.verdict])
            point.problem_remark = first_problem(last_runs, self.names[-1])
            point.needs_rerun = failure_verdict == "too_noisy"
        elif not last_indices:  # The point lies beyond the limit that a ramp or a search found.
            point.verdict = "regressed" if has_regressed else None
            point.problem_remark = first_problem(last_runs, self.names[-1])
        elif not tests:
            is_last_night_accepted = 0 < self.accepted == len(self.names) - 1
            point.verdict = "unchanged" if is_last_night_accepted else "too_noisy"
            facts = {"night": self.names[-1]}
            point.problem_remark = Remark(Topic.ONLY_ONE_NIGHT, facts, Code.RUN_MISSING)
        return point

    def _rows(self) -> list[Trend]:
        """Return a row for each metric, and for each microbenchmark that has changed."""
        tests = {trend: test for trend in self.trends if (test := trend.current_test)}
        verdicts = dict(zip(tests, metric_verdicts(list(tests.values())), strict=True))
        rows = []
        for trend in self.trends:
            verdict = verdicts.get(trend)
            if not trend.metric.microbenchmark or trend.changes or verdict == "regressed":
                rows.append(trend.as_row(verdict))
        return rows

    def _events(self) -> list[TrendEvent]:
        """Return each change once, in order of time, by the most important metric that shows it."""
        events: list[_DatedEvent] = []
        for trend in sorted(self.trends, key=lambda trend: trend.priority):
            if trend.metric.explains_token_time:
                continue
            for change in trend.changes:
                first_night = min(night for night in trend.values if night > change.before[-1])
                last_night = change.after[0]
                is_duplicate = any(
                    other.first_night <= last_night
                    and first_night <= other.last_night
                    and other.event.verdict == change.test.verdict
                    for other in events
                )
                if not is_duplicate:
                    event = self._event(change, first_night)
                    event.is_standing = last_night >= trend.changed_since and not event.is_accepted
                    events.append(_DatedEvent(first_night, last_night, event))
        return [dated.event for dated in sorted(events, key=lambda dated: dated.first_night)]

    def _event(self, change: LevelChange, first_night: int) -> TrendEvent:
        before, after, test = change
        base, new = self.nights.group(before), self.nights.group(after)
        direction = 1 if test.verdict == "regressed" else -1
        cause = attribute(self.runs, base, new, self.thresholds, direction)
        runs_just_before = self.runs.of_group(self.nights.run_indices[before[-1]])
        runs_just_after = self.runs.of_group(self.nights.run_indices[after[0]])
        return TrendEvent(
            night=self.names[first_night],
            until=self.names[after[0]],
            kind="shift" if first_night == after[0] else "drift",
            metric=test.metric.name,
            change=test.contrast.change,
            verdict=test.verdict,
            changes=changes_between(runs_just_before, runs_just_after),
            blamed=cause.blamed,
            attribution=cause,
            evidence=compare_diagnostics(self.runs.of_group(base), self.runs.of_group(new)),
            is_accepted=after[0] <= self.accepted,
        )
