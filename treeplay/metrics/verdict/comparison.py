"""From two sets of runs to the verdict."""

from collections.abc import Sequence
from pathlib import Path

from treeplay.errors import InputError
from treeplay.metrics.catalogue import COMPARED
from treeplay.metrics.differences import differences
from treeplay.metrics.run import Run, load_runs
from treeplay.metrics.verdict.cause import explain
from treeplay.metrics.verdict.definitions import BY_TEXT, put_on_one_definition
from treeplay.metrics.verdict.estimate import ALPHA, CONFIDENCE, pool
from treeplay.metrics.verdict.judge import estimate_change, judge_change, thresholds_of
from treeplay.metrics.verdict.matching import Point, match_points
from treeplay.metrics.verdict.pair import Pair, Side, check_comparable
from treeplay.metrics.verdict.searches import compare_searches, search_in
from treeplay.metrics.verdict.usable import interrupted, is_lost, left_out, problem_of, usable
from treeplay.settings import VerdictOptions
from treeplay.store.comparison import (
    ComparedPoint,
    Comparison,
    Difference,
    Thresholds,
    TrendPoint,
    Verdict,
)
from treeplay.store.manifest import SCHEMA_VERSION


def compare(base_paths: Sequence[str], new_path: str, options: VerdictOptions) -> Comparison:
    found = {run.path.resolve(): run for path in base_paths for run in load_runs(Path(path))}
    base, new = list(found.values()), load_runs(Path(new_path))
    put_on_one_definition([*base, *new])
    matched = match_points([base, new], options.match)
    shared = _shared_points(matched)
    if len({run.result.simulated for run in [*base, *new] if run.has_begun}) > 1:
        raise InputError("simulated and real runs cannot be compared; leave one kind out")
    points = [_compare_point(each, new, options, ALPHA / len(shared)) for each in matched]
    searches = search_in(Path(base_paths[-1]), base), search_in(Path(new_path), new)
    if searched := compare_searches(*searches):
        # A search chooses its own points, so one that it lacks is no regression.
        points = [searched, *(point for point in points if point.metrics)]
    if not any(point.verdict for point in points):
        point = next((point for point in points if point.base and point.new), points[0])
        raise InputError(f"nothing can be compared: {point.name} is {point.problem}")
    notes = unused_waivers(matched, options)
    if any(len(p.base) == len(p.new) == 1 and p.metrics for p in points):
        notes.append(
            "Night-to-night noise is unknown, and the intervals leave it out: "
            "give several baseline runs of each point."
        )
    verdict, summary = overall(points)
    return Comparison(
        schema_version=SCHEMA_VERSION,
        verdict=verdict,
        summary=summary,
        simulated=any(run.result.simulated for run in [*base, *new]),
        notes=notes,
        base=", ".join(base_paths),
        new=new_path,
        confidence=CONFIDENCE,
        thresholds=thresholds_of(options),
        points=points,
    )


def _shared_points(points: list[Point]) -> list[Point]:
    shared = [point for point in points if all(point.runs)]
    if not shared:
        base, new = ("; ".join(p.name for p in points if p.runs[side]) for side in (0, 1))
        raise InputError(
            f"the workloads differ, with no point in common: BASE has {base} and NEW has {new}; "
            "run both at the same --conc, with the same labels"
        )
    for point in shared:
        check_alike([run for runs in point.runs for run in runs])
    return shared


def first_among(verdicts: Sequence[Verdict | None], *order: Verdict) -> Verdict:
    """The first of `order` that occurs, or else its last."""
    return next((verdict for verdict in order if verdict in verdicts), order[-1])


def overall(points: Sequence[ComparedPoint | TrendPoint]) -> tuple[Verdict, str]:
    """The verdict, and a sentence that says it."""
    verdicts = [point.verdict for point in points if not point.waived]
    verdict = first_among(verdicts, "regressed", "too_noisy", "improved", "unchanged")
    summary = "Too noisy to tell" if verdict == "too_noisy" else verdict.capitalize()
    if len(points) > 1:
        summary += f": {verdicts.count(verdict)} of {len(points)} points"
    if waived := len(points) - len(verdicts):
        summary += f" ({waived} waived)"
    return verdict, f"{summary}."


def check_alike(runs: Sequence[Run]) -> None:
    begun = [run for run in runs if run.has_begun]
    for run in begun[1:]:
        check_comparable(begun[0], run)


def unused_waivers(points: Sequence[Point], options: VerdictOptions) -> list[str]:
    unused = [w for w in options.waive if not any(point.is_waived([w]) for point in points)]
    return [f"--waive {waiver} names no point." for waiver in unused]


def _compare_point(
    point: Point, all_new: Sequence[Run], options: VerdictOptions, alpha: float
) -> ComparedPoint:
    base, new = point.runs
    parts = [] if usable(base) else interrupted(base)
    if parts and (others := usable(new) or interrupted(new)):
        compared = compare_runs(parts, others, thresholds_of(options), alpha)
        compared.notes += [f"Only a part is compared: {problem_of(base, ' in BASE')}."]
    elif is_lost(base, new, all_new):
        compared = ComparedPoint(verdict="regressed", problem=problem_of(new, " in NEW"))
    elif usable(base) and usable(new):
        compared = compare_runs(usable(base), usable(new), thresholds_of(options), alpha)
        compared.notes += left_out([*base, *new])
    elif usable(base) and not new:
        compared = ComparedPoint(problem="missing in NEW, which ended by another release's rules")
    elif base and new and not usable(new):
        compared = ComparedPoint(problem=problem_of(new, " on both sides"))
    else:
        compared = ComparedPoint(problem=problem_of(base, " in BASE"))
    compared.name, compared.conc, compared.rate = point.name, point.conc, point.rate
    compared.base, compared.new = ([str(run.path) for run in runs] for runs in point.runs)
    compared.waived, compared.changes = point.is_waived(options.waive), changes_between(base, new)
    return compared


def changes_between(base: Sequence[Run], new: Sequence[Run]) -> list[Difference]:
    """From the latest run of each side."""
    sides = [[run.result for run in runs if run.has_begun] for runs in (base, new)]
    if not all(sides):
        return []
    return differences(*(max(side, key=lambda r: r.window.start_unix) for side in sides))


def compare_runs(
    base: Sequence[Run],
    new: Sequence[Run],
    limits: Thresholds,
    alpha: float = ALPHA,
    with_records: bool = True,
) -> ComparedPoint:
    """Valid runs of one point."""
    base_sides, new_sides = ([Side(run, with_records) for run in runs] for runs in (base, new))
    pairs = [[Pair(before, after) for after in new_sides] for before in base_sides]
    metrics = []
    for metric in COMPARED:
        if estimate := pool([[estimate_change(metric, pair) for pair in row] for row in pairs]):
            judged = judge_change(metric, estimate, limits, alpha, new[0].result.window.seconds)
            if not (metric.over_time or (metric.by_pairs and pairs[0][0].count)):
                judged.verdict = None  # it has no interval, however long the run
            metrics.append(judged)
    verdicts = [metric.verdict for metric in metrics]
    verdict = first_among(verdicts, "regressed", "improved", "too_noisy", "unchanged")
    return ComparedPoint(
        verdict=verdict,
        paired_requests=pairs[0][0].count if pairs[0][0].tables else None,
        metrics=metrics,
        cause=explain(pairs, verdict),
        notes=_notes(pairs, base, new),
    )


def _notes(pairs: list[list[Pair]], base: Sequence[Run], new: Sequence[Run]) -> list[str]:
    notes = [BY_TEXT] if any(run.is_timed_by_text for run in (*base, *new)) else []
    if not all(pair.count for row in pairs for pair in row):
        notes.append(
            "Requests could not be paired (a run has no records, or none in common), so these "
            "figures are of whole runs, which may have reached different requests."
        )
    for side, runs in (("BASE", base), ("NEW", new)):
        found = [change for run in runs[1:] for change in changes_between(runs[:1], [run])]
        if keys := sorted({change.key for change in found if change.kind != "label"}):
            notes.append(
                f"The {len(runs)} runs in {side} count as repeats, yet differ in "
                f"{', '.join(keys[:5])}; if they are configurations, give each a --label."
            )
    before, after = base[0].result.server, new[0].result.server
    for what, old, now in (
        ("environment (--server-env)", before.env, after.env),
        ("flags", before.flags, after.flags),
    ):
        if bool(old) != bool(now):
            notes.append(f"Only one side has the server's {what}, so no change is listed.")
    return notes
