"""The first lines and the notes of `ab` and `bisect`."""

from collections.abc import Sequence

from treeplay.reports.verdict.cause import cause_text
from treeplay.reports.verdict.lead import bad_request_lines, closing, findings, ruled_out
from treeplay.reports.verdict.words import change_text, listed, lower
from treeplay.store.comparison import ComparedPoint, JudgedMetric
from treeplay.store.experiment import Bisection

SIDES_LOOK_ALIKE = (
    "The servers of the two sides report the same version and flags. If that is a surprise, check "
    "that the command uses the value."
)


def ab_lead(point: ComparedPoint | None, cost: str, failures: Sequence[str]) -> list[str]:
    """`cost` says what the launches took, and `failures` how each side's launches failed."""
    if not point:
        return [f"Not compared: {'; '.join(failures) or 'each side needs a whole run'}"]
    if point.verdict == "unchanged":
        first = [f"Unchanged: {ruled_out([point])}"]
    elif point.verdict == "too_noisy":
        first = _undecided(point)
    else:
        first = [f"{str(point.verdict).capitalize()}: {findings(point)}"]
    is_measured = point.noise and point.noise.source == "repeats"
    noise = f"; they vary by {point.noise.deviation:.2%}" if point.noise and is_measured else ""
    failed = [f"Failed: {each}." for each in failures if each != point.problem]
    return [*first, f"Compared: {point.name}, {cost}{noise}.", *failed, *_why_and_what(point)]


def _undecided(point: ComparedPoint) -> list[str]:
    if len(point.new) > 1 or point.problem:
        bounds = ruled_out([point]).replace("nothing", "anything", 1)
        first = f"Too noisy to tell: {findings(point, with_remedy=False)}"
        return [first, f"Ruled out: {bounds}."] if point.metrics else [first]
    why = "one start of each side cannot tell a change from the variation between starts"
    losses = sorted((row for row in point.metrics if row.is_loss), key=lambda r: not r.is_primary)
    seen = [f"Seen so far: {listed(list(map(_moved, losses[:3])))}."] if losses else []
    return [f"Too noisy to tell: {why}", "Ruled out: nothing yet.", *seen]


def bisect_lead(
    found: Bisection, is_confirmed: bool, cost: str, failures: Sequence[str]
) -> list[str]:
    """`failures` are those of an end that does not run."""
    point, suspects = found.comparison, found.range
    skipped = [each.value for each in found.builds if each.standing == "skipped"]
    tested = f"{sum(bool(each.starts) for each in found.builds)} of {len(found.builds)} builds"
    last = f"Tested: {tested}, with {cost}" + (f"; skipped {listed(skipped)}." if skipped else ".")
    if not (suspects and point):
        is_clean = point and found.finished and point.verdict in ("unchanged", "improved")
        why = "; ".join(failures) or _why_none(found)
        return [f"{'No bad build' if is_clean else 'Not found'}: {why}", last]
    if found.first_bad is not None:
        first = f"First bad: {found.name}={found.first_bad}"
    elif suspects[1:]:
        span = f"{suspects[0]} to {suspects[-1]} ({len(suspects)} builds)"
        first = f"Range: {found.name}={span}; {_why_unsure(found, is_confirmed)}"
    else:
        first = f"Likely: {found.name}={suspects[0]}; {_why_unsure(found, is_confirmed)}"
    moved = findings(point) + ("" if point.problem else f", for {point.name}")
    return [first, f"Regressed: {moved}.", *_why_and_what(point), last]


def _why_unsure(found: Bisection, is_confirmed: bool) -> str:
    if is_confirmed:
        return "the builds before the last of these could not be judged"
    if not found.finished:
        return "the search is not done" if found.range[1:] else "its retest is not done"
    if found.hunt == "failure":
        return "the retest did not agree, so the fault may come and go"
    return "the retest did not agree, so the change may be spread over several builds"


def _why_none(found: Bisection) -> str:
    if not (point := found.comparison):
        return "the two ends have not both been run"
    if found.hunt == "failure":
        return f"{found.name}={found.builds[-1].value} did not fail in {len(point.new)} starts"
    if point.verdict == "unchanged":
        return f"the ends are the same, with {ruled_out([point])}"
    if point.verdict == "improved":
        return f"the last is better than the first, with {findings(point)}; list the oldest first"
    return f"the ends cannot be told apart: {findings(point, with_remedy=False)}"


def later_build_note(point: ComparedPoint) -> str:
    return f"A later build is worse again: {findings(point)}, for {point.name}."


def earlier_build_note(base: str, new: str, is_sure: bool) -> str:
    return f"{new} {'is' if is_sure else 'may be'} worse than {base} already; bisect up to it."


def slower_while_running_note(row: JudgedMetric) -> str:
    return (
        "Here a build is good if it runs. The last good one seems slower than the first, with "
        f"{_moved(row)}; --hunt slowdown finds out since when."
    )


def unexplained_note(ends: JudgedMetric, pair: JudgedMetric) -> str:
    return (
        f"The ends differ by {change_text(ends.change, ends.unit)} in {lower(ends.title)}, and "
        f"this pair by {change_text(pair.change, pair.unit)}. Another build has a part in it; "
        "bisect the builds on either side."
    )


def _moved(row: JudgedMetric) -> str:
    return f"{lower(row.title)} {change_text(row.change, row.unit)}"


def _why_and_what(point: ComparedPoint) -> list[str]:
    why = [f"Why: {cause_text(point.cause)}"] if point.cause else []
    what = closing(point.changes, point.evidence) if point.metrics or point.changes else []
    return [*why, *what, *bad_request_lines([point])]
