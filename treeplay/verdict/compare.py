"""This module implements `treeplay compare`.

It makes one contrast for each point and metric, and applies the Holm correction to all together.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from treeplay.errors import InputError
from treeplay.metrics.frontier import operating_point, sizing_of
from treeplay.metrics.run import Run, load_runs
from treeplay.settings import VerdictOptions
from treeplay.store.codes import Code
from treeplay.store.comparison import ComparedPoint, ComparedSizing, Comparison, Remark, Topic
from treeplay.store.frontier import OperatingPoint
from treeplay.store.manifest import SCHEMA_VERSION
from treeplay.verdict.constants import CONFIDENCE
from treeplay.verdict.decide import apply_holm_correction, thresholds_of, worst_verdict
from treeplay.verdict.match import MatchedRuns, check_comparable, match_points, unused_waivers
from treeplay.verdict.measure.runs import ComparedRuns
from treeplay.verdict.point import changes_between, judge_point, tests_between
from treeplay.verdict.releases import align_metrics_across_releases
from treeplay.verdict.scope import find_scope
from treeplay.verdict.usable import (
    compare_searches,
    first_problem,
    interrupted_runs,
    problems_of,
    read_search_answer,
    usable_runs,
    verdict_if_runs_failed,
)


class _UsableRuns(NamedTuple):
    """These are the runs to measure at one point, and the indices of BASE and NEW among them."""

    runs: ComparedRuns
    base: range
    new: range


def compare(base_paths: Sequence[str], new_path: str, options: VerdictOptions) -> Comparison:
    """Compare the runs under `new_path` with those under `base_paths`, point by point."""
    base_by_path = {run.path.resolve(): run for path in base_paths for run in load_runs(Path(path))}
    base = list(base_by_path.values())
    return compare_runs(base, load_runs(Path(new_path)), base_paths, new_path, options)


def compare_runs(
    base: list[Run],
    new: list[Run],
    base_paths: Sequence[str],
    new_path: str,
    options: VerdictOptions,
) -> Comparison:
    """Compare runs that were loaded from these paths."""
    align_metrics_across_releases([*base, *new])
    matches = match_points([base, new], options.match)
    thresholds = thresholds_of(options)
    _check_workloads(matches)
    if len({run.result.simulated for run in [*base, *new] if run.reached_server}) > 1:
        raise InputError("simulated and real runs cannot be compared; leave one kind out")

    usable_by_point = [_usable_at(matched, new) for matched in matches]
    tests_by_point = [
        tests_between(usable.runs, usable.base, usable.new, thresholds) if usable else []
        for usable in usable_by_point
    ]
    apply_holm_correction(test for tests in tests_by_point for test in tests)
    points = []
    for matched, usable, tests in zip(matches, usable_by_point, tests_by_point, strict=True):
        if usable and tests:
            point = judge_point(usable.runs, usable.base, usable.new, tests, thresholds)
            used = usable.runs.all
            unused = [run for runs in matched.runs for run in runs if run not in used]
            point.remarks += problems_of(unused)
            # A run that is used in spite of a problem is an interrupted baseline.
            if problem := first_problem([used[usable.base[0]]]):
                point.remarks.append(Remark(Topic.ONLY_A_PART, problem.facts))
        else:
            point = _point_without_metrics(matched, new, has_usable_runs=bool(usable))
        point.name = matched.name
        point.config = matched.config
        point.conc = matched.conc
        point.rate = matched.rate
        point.base, point.new = ([str(run.path) for run in runs] for runs in matched.runs)
        point.base_figures, point.new_figures = _figures_of(matched)
        point.waived = matched.is_waived(options.waive)
        points.append(point)

    sizing = _compare_sizing(points)
    results = {str(run.path): run.result for run in (*base, *new) if run.reached_server}
    scope = find_scope(points, results)
    base_search = read_search_answer(Path(base_paths[-1]), base)
    new_search = read_search_answer(Path(new_path), new)
    if search_point := compare_searches(base_search, new_search):
        # A search chooses its own points, so a point that it did not run is not a regression.
        points = [search_point, *(point for point in points if point.metrics)]
    remarks = unused_waivers(matches, options.waive)
    for point in points:
        if point.noise and point.noise.has_one_baseline:
            facts = {"is_other_machine": point.noise.is_other_machine}
            remarks.append(Remark(Topic.ONE_BASELINE, facts))
            break
    return Comparison(
        schema_version=SCHEMA_VERSION,
        verdict=worst_verdict(point.verdict for point in points if not point.waived),
        simulated=any(run.result.simulated for run in [*base, *new]),
        remarks=remarks,
        base=", ".join(base_paths),
        new=new_path,
        confidence=CONFIDENCE,
        thresholds=thresholds,
        points=points,
        scope=scope,
        sizing=sizing,
    )


def _figures_of(matched: MatchedRuns) -> tuple[OperatingPoint | None, OperatingPoint | None]:
    base, new = (operating_point(runs) if runs else None for runs in matched.runs)
    if base and new and base.slo != new.slo:  # To meet another SLO is not to meet this one.
        base.slo, base.slo_met = new.slo, None
    return base, new


def _compare_sizing(points: Sequence[ComparedPoint]) -> list[ComparedSizing]:
    compared = []
    for config in dict.fromkeys(point.config for point in points):
        own = [point for point in points if point.config == config]
        base = sizing_of(config, [point.base_figures for point in own if point.base_figures])
        new = sizing_of(config, [point.new_figures for point in own if point.new_figures])
        if base or new:
            compared.append(ComparedSizing(config, base, new))
    return compared


def _check_workloads(matches: list[MatchedRuns]) -> None:
    """Raise an error unless the sides share a point, and each shared point has one workload."""
    shared = [matched for matched in matches if all(matched.runs)]
    if matches and not shared:
        base = "; ".join(matched.name for matched in matches if matched.runs[0])
        new = "; ".join(matched.name for matched in matches if matched.runs[1])
        raise InputError(
            f"the workloads differ, with no point in common: BASE has {base} and NEW has {new}; "
            "run both at the same --conc, with the same labels"
        )
    for matched in shared:
        check_comparable([run for runs in matched.runs for run in runs])


def _usable_at(matched: MatchedRuns, all_new: Sequence[Run]) -> _UsableRuns | None:
    """Return the runs to measure, or None if the point has no metrics to compare."""
    base, new = matched.runs
    before, after = usable_runs(base), usable_runs(new)
    if not before and interrupted_runs(base) and (after or interrupted_runs(new)):
        # An interrupted baseline is better than none, and NEW may then be interrupted too.
        before = interrupted_runs(base)
        after = after or interrupted_runs(new)
    elif verdict_if_runs_failed(base, new, all_new) or not (before and after):
        return None
    runs = ComparedRuns([*sorted(before, key=_start_unix), *sorted(after, key=_start_unix)])
    runs.check_same_requests()
    return _UsableRuns(runs, range(len(before)), range(len(before), len(runs.all)))


def _start_unix(run: Run) -> float:
    return run.result.window.start_unix


def _point_without_metrics(
    matched: MatchedRuns, all_new: Sequence[Run], has_usable_runs: bool
) -> ComparedPoint:
    """Return a point that says why its metrics were not compared."""
    base, new = matched.runs
    verdict = None if has_usable_runs else verdict_if_runs_failed(base, new, all_new)
    problem: Remark | None
    if has_usable_runs:
        problem = Remark(Topic.NOTHING_SHARED, code=Code.NOTHING_SHARED)
    elif verdict or (new and not usable_runs(new)):
        problem = first_problem(new, "NEW")
    elif usable_runs(base):
        problem = Remark(Topic.ENDED_BY_OTHER_RULES, code=Code.RUN_MISSING)
    else:
        problem = first_problem(base, "BASE")
    return ComparedPoint(
        verdict=verdict,
        problem_remark=problem,
        needs_rerun=verdict == "too_noisy",
        changes=changes_between(base, new),
    )
