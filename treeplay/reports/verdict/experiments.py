"""This module writes the opening lines and the notes of `ab` and `bisect`."""

from collections.abc import Sequence

from treeplay.reports.verdict.cause import cause_text
from treeplay.reports.verdict.phrases import (
    change_text,
    join_list,
    lowercase_first,
    metric_change_text,
)
from treeplay.reports.verdict.summary import (
    bad_request_lines,
    changes_and_diagnostics_lines,
    finding_text,
    ruled_out_slowdown,
    unchanged_text,
)
from treeplay.store.comparison import ComparedPoint, JudgedMetric
from treeplay.store.experiment import Bisection
from treeplay.values import count_of

SIDES_LOOK_ALIKE = (
    "The servers of the two sides report the same version and flags. If that is a surprise, check "
    "that the --serve command uses the varied value."
)


def ab_lead(point: ComparedPoint | None, cost: str, failures: Sequence[str]) -> list[str]:
    """Return the opening lines of `ab`.

    `cost` gives the number of launches and their time. `failures` says how launches failed.
    """
    if not point:
        return [f"Not compared: {'; '.join(failures) or 'each side needs one complete run'}"]
    if point.verdict == "unchanged":
        lines = [f"Unchanged: {unchanged_text([point])}"]
    elif point.verdict == "too_noisy":
        lines = _too_noisy_lines(point)
    else:
        lines = [f"{str(point.verdict).capitalize()}: {finding_text(point)}"]
    noise = ""
    if point.noise and point.noise.source == "repeats":
        noise = f"; decode time varies by {point.noise.deviation:.2%} between launches"
    lines.append(f"Compared: {point.name}, using {cost}{noise}.")
    lines += [f"Failed: {failure}." for failure in failures if failure != point.problem]
    return lines + _explanation_lines(point)


def _too_noisy_lines(point: ComparedPoint) -> list[str]:
    if len(point.new) > 1 or point.problem:
        lines = [f"Too noisy to tell: {finding_text(point, with_remedy=False)}"]
        if point.metrics:
            slowdown = ruled_out_slowdown([point])
            lines.append(f"Ruled out: any {slowdown}." if slowdown else "Ruled out: nothing yet.")
        return lines
    lines = [
        "Too noisy to tell: one launch of each side cannot separate a change from the noise "
        "between launches",
        "Ruled out: nothing yet.",
    ]
    losses = [row for row in point.metrics if row.is_loss]
    losses.sort(key=lambda row: not row.is_primary)
    if losses:
        lines.append(f"Seen so far: {join_list([metric_change_text(row) for row in losses[:3]])}.")
    return lines


def bisect_lead(
    bisection: Bisection, is_confirmed: bool, cost: str, failures: Sequence[str]
) -> list[str]:
    """Return the opening lines of `bisect`. `failures` says why a first or last build fails."""
    tested_count = sum(bool(build.starts) for build in bisection.builds)
    tested = f"Tested: {tested_count} of {len(bisection.builds)} builds, using {cost}"
    skipped = [
        f"{bisection.name}={build.value or 'none'}"
        for build in bisection.builds
        if build.standing == "skipped"
    ]
    tested += f"; skipped {join_list(skipped)}." if skipped else "."

    point, suspects = bisection.comparison, bisection.range
    if not (suspects and point):
        is_clean = point and bisection.finished and point.verdict in ("unchanged", "improved")
        label = "No bad build" if is_clean else "Not found"
        return [f"{label}: {'; '.join(failures) or _why_no_bad_build(bisection)}", tested]
    if bisection.first_bad is not None:
        first = f"First bad: {bisection.name}={bisection.first_bad}"
    elif len(suspects) > 1:
        span = f"{suspects[0]} to {suspects[-1]} ({len(suspects)} builds)"
        first = f"Range: {bisection.name}={span}; {_why_uncertain(bisection, is_confirmed)}"
    else:
        first = f"Likely: {bisection.name}={suspects[0]}; {_why_uncertain(bisection, is_confirmed)}"
    finding = finding_text(point)
    if not point.problem:
        finding += f", for {point.name}"
    return [first, f"Regressed: {finding}.", *_explanation_lines(point), tested]


def _why_uncertain(bisection: Bisection, is_confirmed: bool) -> str:
    if is_confirmed:
        return "the last of these is bad, and those before it could not be judged"
    if not bisection.finished:
        return "the search is not done" if len(bisection.range) > 1 else "its retest is not done"
    if bisection.hunt == "failure":
        return "the retest did not confirm it, so the failure may be intermittent"
    return "the retest did not confirm it, so the change may be spread over several builds"


def _why_no_bad_build(bisection: Bisection) -> str:
    point = bisection.comparison
    if not point:
        return "the first and the last build have not both been run"
    if bisection.hunt == "failure":
        last_build = f"{bisection.name}={bisection.builds[-1].value}"
        return f"{last_build} did not fail in {count_of(len(point.new), 'launch')}"
    if point.verdict == "unchanged":
        return f"the last build performs like the first, with {unchanged_text([point])}"
    if point.verdict == "improved":
        return (
            f"the last build is better than the first, with {finding_text(point)}; "
            "list the oldest first"
        )
    finding = finding_text(point, with_remedy=False)
    return f"the first and the last build cannot be told apart: {finding}"


def later_build_note(point: ComparedPoint) -> str:
    return f"A later build is worse again: {finding_text(point)}, for {point.name}."


def earlier_build_note(base: str, new: str, is_significant: bool) -> str:
    verb = "is already" if is_significant else "may already be"
    return f"{new} {verb} worse than {base}; bisect the builds up to it."


def slower_while_running_note(row: JudgedMetric) -> str:
    return (
        "This search counts a build as good if it runs. The last good build seems slower than the "
        f"first, with {metric_change_text(row)}; use --hunt slowdown to find where that began."
    )


def unexplained_note(ends: JudgedMetric, pair: JudgedMetric) -> str:
    """Say that the first bad build accounts for only part of the change over all the builds."""
    return (
        f"The first and the last build differ by {change_text(ends.change, ends.unit)} in "
        f"{lowercase_first(ends.title)}, but this pair by {change_text(pair.change, pair.unit)}. "
        "Another build contributes too; bisect the builds on either side."
    )


def _explanation_lines(point: ComparedPoint) -> list[str]:
    """Return the lines on the cause, on what differs between the sides, and on bad requests."""
    lines = []
    if point.cause:
        lines.append(f"Why: {cause_text(point.cause)}")
    if point.metrics or point.changes:
        lines += changes_and_diagnostics_lines(point.changes, point.evidence)
    return lines + bad_request_lines([point])
