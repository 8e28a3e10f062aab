"""From two sets of runs to the verdict. docs/compare.md describes the keys."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from treeplay.errors import InputError
from treeplay.metrics.collection import Point, load_points
from treeplay.metrics.sweep import SWEEP
from treeplay.metrics.verdict.cause import explain
from treeplay.metrics.verdict.changes import changes
from treeplay.metrics.verdict.estimate import ALPHA, CONFIDENCE, pool
from treeplay.metrics.verdict.matching import Match, match
from treeplay.metrics.verdict.measures import (
    IMPROVED,
    METRICS,
    REGRESSED,
    TOO_NOISY,
    UNCHANGED,
    Thresholds,
    judge,
)
from treeplay.metrics.verdict.pair import Pair, Run, check_comparable, look_up
from treeplay.store.folder import read_json

SCHEMA_VERSION = 1

Json = dict[str, Any]


@dataclass(frozen=True)
class Rules:
    thresholds: Thresholds = field(default_factory=Thresholds)
    waivers: Sequence[str] = ()
    match_keys: Sequence[str] | None = None  # None: found from the labels


def compare(base_paths: Sequence[str], new_path: str, rules: Rules) -> Json:
    found = {point.path.resolve(): point for path in base_paths for point in load_points(path)}
    base, new = list(found.values()), load_points(new_path)
    matches = match([base, new], rules.match_keys)
    shared = [each for each in matches if all(each.runs)]
    if not shared:
        names = ("; ".join(m.name for m in matches if m.runs[side]) for side in (0, 1))
        raise InputError(
            "the workloads differ, with no point in common: BASE has {} and NEW has {}; "
            "run both at the same --conc, with the same labels".format(*names)
        )
    for each in shared:
        check_alike([point for points in each.runs for point in points])
    if len({point.result["simulated"] for point in [*base, *new] if point.result}) > 1:
        raise InputError("simulated and real runs cannot be compared; leave one kind out")
    points = [_point(each, rules, ALPHA / len(shared)) for each in matches]
    if all(searches := [_search_in(path) for path in (base_paths[-1], new_path)]):
        # A search chooses its own points, so one that it lacks is no regression.
        points = [_search_point(*searches), *(point for point in points if point["metrics"])]
    if not any(point["verdict"] for point in points):
        raise InputError(f"nothing can be compared: {shared[0].name} is {points[0]['problem']}")
    notes = unused_waivers(matches, rules)
    if any(len(p["base"]) == len(p["new"]) == 1 and p["metrics"] for p in points):
        notes.append(
            "Night-to-night noise is unknown, and the intervals leave it out: "
            "give several baseline runs of each point."
        )
    return overall(points, [*base, *new]) | {
        "base": ", ".join(base_paths),
        "new": new_path,
        "confidence": CONFIDENCE,
        "thresholds": asdict(rules.thresholds),
        "notes": notes,
        "points": points,
    }


def _search_in(path: str) -> Any:
    file = Path(path) / SWEEP
    search = read_json(file).get("search") if file.is_file() else None
    return search if search and search["finished"] else None


def _search_point(base: Json, new: Json) -> Json:
    """It moved only if one search met the SLO where the other missed it."""
    is_worse = (new["missed_at"] or math.inf) <= (base["conc"] or 0)
    is_better = (base["missed_at"] or math.inf) <= (new["conc"] or 0)
    return _empty_point(Match(None, None, {}, [[], []]), Rules()) | {
        "name": "highest conc that meets the SLO",
        "verdict": REGRESSED if is_worse else IMPROVED if is_better else UNCHANGED,
        "problem": f"{base['conc'] or 'none'} -> {new['conc'] or 'none'}",
    }


def overall(points: list[Json], runs: Sequence[Point]) -> Json:
    verdicts = [point["verdict"] for point in points if point["verdict"] and not point["waived"]]
    verdict = next((v for v in (REGRESSED, TOO_NOISY, IMPROVED) if v in verdicts), UNCHANGED)
    words = "Too noisy to tell" if verdict == TOO_NOISY else verdict.capitalize()
    count = f": {verdicts.count(verdict)} of {len(points)} points" * (len(points) > 1)
    waived = sum(point["waived"] for point in points)
    return {
        "schema_version": SCHEMA_VERSION,
        "verdict": verdict,
        "summary": f"{words}{count}{f' ({waived} waived)' * bool(waived)}.",
        "simulated": any(look_up(run.result, "simulated") for run in runs),
    }


def check_alike(points: Sequence[Point]) -> None:
    finished = [point for point in points if point.result]
    for point in finished[1:]:
        check_comparable(finished[0], point)


def unused_waivers(matches: Sequence[Match], rules: Rules) -> list[str]:
    unused = [w for w in rules.waivers if not any(each.is_waived([w]) for each in matches)]
    return [f"--waive {waiver} names no point." for waiver in unused]


def problem_of(points: Sequence[Point]) -> str | None:
    """Why these runs of one point cannot be used."""
    for point in points:
        if not point.result:
            return f"failed: {point.failure}"
        if not point.result["valid"]:
            return (
                f"invalid: {'; '.join(point.result.get('invalid_reasons') or ['see its result'])}"
            )
    return None if points else "missing"


def valid(points: Sequence[Point]) -> list[Point]:
    return [point for point in points if not problem_of([point])]


def _empty_point(found: Match, rules: Rules) -> Json:
    base, new = found.runs
    return {
        "name": found.name,
        "conc": found.conc,
        "rate": found.rate,
        "base": [str(run.path) for run in base],
        "new": [str(run.path) for run in new],
        "verdict": None,
        "problem": None,
        "waived": found.is_waived(rules.waivers),
        "paired_requests": None,
        "metrics": [],
        "changes": changes_between(base, new),
        "cause": None,
        "notes": [],
    }


def _point(found: Match, rules: Rules, alpha: float) -> Json:
    (base, new), point = found.runs, _empty_point(found, rules)
    if (problem := problem_of(new)) and (new or valid(base)):
        return point | {"verdict": REGRESSED, "problem": _placed(problem, "NEW")}
    if not valid(base):
        return point | {"problem": _placed(str(problem_of(base)), "BASE")}
    return point | compare_runs(valid(base), new, rules.thresholds, alpha)


def _placed(problem: str, side: str) -> str:
    state, colon, why = problem.partition(":")
    return f"{state} in {side}{colon}{why}"


def changes_between(base: Sequence[Point], new: Sequence[Point]) -> list[Json]:
    """From the latest run of each side."""
    sides = [[point.result for point in points if point.result] for points in (base, new)]
    if not all(sides):
        return []
    return changes(*(max(side, key=lambda r: r["window"]["start_unix"]) for side in sides))


def compare_runs(
    base: Sequence[Point], new: Sequence[Point], limits: Thresholds, alpha: float = ALPHA
) -> Json:
    """Valid runs of one point."""
    new_runs = [Run(point) for point in new]
    pairs = [[Pair(before, after) for after in new_runs] for before in map(Run, base)]
    seconds = new_runs[0].figure("window.seconds")
    metrics = []
    for metric in METRICS:
        estimate = pool([[metric.estimate(pair) for pair in row] for row in pairs])
        if estimate:
            metrics.append(judge(metric, estimate, limits, alpha, seconds))
            if not pairs[0][0].count and not metric.column:  # no interval, however long the run
                metrics[-1]["verdict"] = None
    verdicts = {metric["verdict"] for metric in metrics}
    verdict = next((v for v in (REGRESSED, IMPROVED, TOO_NOISY) if v in verdicts), UNCHANGED)
    return {
        "verdict": verdict,
        "paired_requests": pairs[0][0].count if pairs[0][0].tables else None,
        "metrics": metrics,
        "cause": explain(pairs, verdict),
        "notes": _notes(pairs, base, new),
    }


def _notes(pairs: list[list[Pair]], base: Sequence[Point], new: Sequence[Point]) -> list[str]:
    notes = []
    if not all(pair.count for row in pairs for pair in row):
        notes.append(
            "Requests could not be paired (a run has no records, or none in common), so these "
            "figures are of whole runs, which may have reached different requests."
        )
    for side, points in (("BASE", base), ("NEW", new)):
        found = [c for point in points[1:] for c in changes_between(points[:1], [point])]
        if keys := sorted({change["key"] for change in found if change["kind"] != "label"}):
            notes.append(
                f"The {len(points)} runs in {side} count as repeats, yet differ in "
                f"{', '.join(keys[:5])}; if they are configurations, give each a --label."
            )
    for key, what in (("server.env", "environment (--server-env)"), ("server.flags", "flags")):
        if len({not run.figure(key) for run in pairs[0][0].runs}) > 1:
            notes.append(f"Only one side has the server's {what}, so no change is listed.")
    return notes
