"""`compare`: one contrast for each point and metric, all corrected together."""

from collections.abc import Sequence
from pathlib import Path

from treeplay.errors import InputError
from treeplay.metrics.run import Run, load_runs
from treeplay.settings import VerdictOptions
from treeplay.store.codes import Code
from treeplay.store.comparison import ComparedPoint, Comparison, Remark, Topic
from treeplay.store.manifest import SCHEMA_VERSION
from treeplay.verdict.constants import CONFIDENCE
from treeplay.verdict.decide import correct, thresholds_of, worst_of
from treeplay.verdict.match import MatchedRuns, check_alike, match_points
from treeplay.verdict.measure.runs import Runs
from treeplay.verdict.point import changes_between, conclude, tests_between
from treeplay.verdict.releases import put_on_one_definition
from treeplay.verdict.usable import (
    compare_searches,
    interrupted,
    left_out,
    problem_of,
    search_in,
    usable,
    verdict_on_loss,
)


def compare(base_paths: Sequence[str], new_path: str, options: VerdictOptions) -> Comparison:
    found = {run.path.resolve(): run for path in base_paths for run in load_runs(Path(path))}
    base, new = list(found.values()), load_runs(Path(new_path))
    put_on_one_definition([*base, *new])
    matched, limits = match_points([base, new], options.match), thresholds_of(options)
    _check_workloads(matched)
    if len({run.result.simulated for run in [*base, *new] if run.has_begun}) > 1:
        raise InputError("simulated and real runs cannot be compared; leave one kind out")

    sides = [_sides(each, new) for each in matched]
    tests = [tests_between(*each, limits) if each else [] for each in sides]
    correct(test for own in tests for test in own)
    points = []
    for each, own_sides, own_tests in zip(matched, sides, tests, strict=True):
        if own_sides and own_tests:
            point = conclude(*own_sides, own_tests, limits)
            used = own_sides[0].runs
            point.remarks += left_out([r for runs in each.runs for r in runs if r not in used])
            point.remarks += [Remark(Topic.ONLY_A_PART, r.facts) for r in left_out(used[:1])]
        else:
            point = _without_figures(each, new, has_runs=bool(own_sides))
        point.name, point.conc, point.rate = each.name, each.conc, each.rate
        point.base, point.new = ([str(run.path) for run in runs] for runs in each.runs)
        point.waived = each.is_waived(options.waive)
        points.append(point)

    searches = search_in(Path(base_paths[-1]), base), search_in(Path(new_path), new)
    if searched := compare_searches(*searches):
        # A search chooses its own points, so one that it lacks is no regression.
        points = [searched, *(point for point in points if point.metrics)]
    remarks = unused_waivers(matched, options)
    if noise := next((p.noise for p in points if p.noise and p.noise.starts == 2), None):
        remarks.append(Remark(Topic.ONE_BASELINE, {"is_other_machine": noise.is_other_machine}))
    return Comparison(
        schema_version=SCHEMA_VERSION,
        verdict=worst_of(point.verdict for point in points if not point.waived),
        simulated=any(run.result.simulated for run in [*base, *new]),
        remarks=remarks,
        base=", ".join(base_paths),
        new=new_path,
        confidence=CONFIDENCE,
        thresholds=limits,
        points=points,
    )


def unused_waivers(points: Sequence[MatchedRuns], options: VerdictOptions) -> list[Remark]:
    unused = [w for w in options.waive if not any(point.is_waived([w]) for point in points)]
    return [Remark(Topic.UNUSED_WAIVER, {"waiver": waiver}) for waiver in unused]


def _check_workloads(points: list[MatchedRuns]) -> None:
    shared = [point for point in points if all(point.runs)]
    if not shared:
        base, new = ("; ".join(p.name for p in points if p.runs[side]) for side in (0, 1))
        raise InputError(
            f"the workloads differ, with no point in common: BASE has {base} and NEW has {new}; "
            "run both at the same --conc, with the same labels"
        )
    for point in shared:
        check_alike([run for runs in point.runs for run in runs])


def _sides(point: MatchedRuns, all_new: Sequence[Run]) -> tuple[Runs, range, range] | None:
    """Return the runs to measure, and the places of BASE and of NEW among them."""
    base, new = point.runs
    before, after = usable(base), usable(new)
    if not before and interrupted(base) and (after or interrupted(new)):
        before, after = interrupted(base), after or interrupted(new)
    elif verdict_on_loss(base, new, all_new) or not (before and after):
        return None
    by_time = (
        sorted(side, key=lambda run: run.result.window.start_unix) for side in (before, after)
    )
    runs = Runs([run for side in by_time for run in side])
    runs.check_requests()
    return runs, range(len(before)), range(len(before), len(runs.runs))


def _without_figures(point: MatchedRuns, all_new: Sequence[Run], has_runs: bool) -> ComparedPoint:
    base, new = point.runs
    verdict = None if has_runs else verdict_on_loss(base, new, all_new)
    problem: Remark | None
    if has_runs:
        problem = Remark(Topic.NOTHING_SHARED, code=Code.NOTHING_SHARED)
    elif verdict or (new and not usable(new)):
        problem = problem_of(new, "NEW")
    elif usable(base):
        problem = Remark(Topic.ENDED_BY_OTHER_RULES, code=Code.RUN_MISSING)
    else:
        problem = problem_of(base, "BASE")
    return ComparedPoint(
        verdict=verdict,
        problem_remark=problem,
        needs_rerun=verdict == "too_noisy",
        changes=changes_between(base, new),
    )
