"""This module builds the tables and notes of `ab`, `bisect` and `tune`, for terminal and page."""

from collections.abc import Sequence
from itertools import groupby

from treeplay.reports.text import Rows, load_text, number_text
from treeplay.reports.verdict.document import THRESHOLDS_NOTE
from treeplay.reports.verdict.phrases import amount_text, change_text, lowercase_first
from treeplay.store.experiment import AbTest, Bisection, Candidate, Experiment

EXPERIMENT_THRESHOLDS_NOTE = (
    f"{THRESHOLDS_NOTE} Each server launch is one sample, so the intervals include the noise "
    "between launches. "
    "The verdict is unchanged only if every metric marked * is unchanged."
)
SCREENING_NOTE = (
    "A screening run may be too short to fill the cache, so a small cache may look too good."
)


def finish_lead(experiment: Experiment, lines: list[str], obstacle: str | None) -> list[str]:
    """End the first line with a full stop, and add how to continue an unfinished experiment."""
    simulated = " (simulated)" if experiment.simulated else ""
    lead = [f"{lines[0].rstrip('.')}{simulated}.", *lines[1:]]
    is_inconclusive = isinstance(experiment, AbTest) and experiment.verdict == "too_noisy"
    if obstacle:
        lead.append(f"Unfinished: {obstacle}. Fix that, and repeat the command with --resume.")
    elif not experiment.finished or is_inconclusive:
        lead.append("Unfinished: to continue, repeat the command with --resume and more --budget.")
    return lead


def followed_metric(experiment: AbTest | Bisection) -> tuple[str, str]:
    """Return the title and the unit of the metric that the experiment followed."""
    if point := experiment.comparison:
        for row in (*point.metrics, *point.cells):
            if row.name == experiment.metric:
                return row.title, row.unit
    return "Change", ""


def labels_text(labels: dict[str, str]) -> str:
    return ", ".join(f"{name}={value or 'none'}" for name, value in labels.items())


def launch_rows(experiment: Experiment) -> Rows:
    """Return a row for each server launch.

    For `ab` and `bisect`, a column gives the change in the followed metric since the first launch.
    """
    title, unit = "", ""
    if isinstance(experiment, AbTest | Bisection):
        title, unit = followed_metric(experiment)
    change_heading = [lowercase_first(title)] if title else []
    rows = [["Launch", "purpose", "seconds", *change_heading, "status"]]
    for launch in experiment.starts:
        if launch.valid:
            status = "valid"
        elif launch.status == "complete":
            status = "invalid"
        else:
            status = launch.status
        change = [change_text(launch.change, unit)] if title else []
        rows.append([launch.path, launch.purpose, f"{launch.seconds:,.0f}", *change, status])
    return rows


def build_rows(bisection: Bisection) -> Rows:
    """Return a row for each tested build, and one for each stretch of untested builds."""
    title, unit = followed_metric(bisection)
    rows = [[bisection.name, "result", "launches", lowercase_first(title)]]
    for is_tested, group in groupby(bisection.builds, lambda build: bool(build.starts)):
        builds = list(group)
        if not is_tested:
            name = f"({len(builds)} builds)" if len(builds) > 1 else builds[0].value
            rows.append([name, "untested", "", ""])
            continue
        for build in builds:
            result = "first bad" if build.value == bisection.first_bad else build.standing
            rows.append([build.value, result, str(build.starts), change_text(build.change, unit)])
    return rows if bisection.metric else [row[:3] for row in rows]


def candidate_rows(candidates: Sequence[Candidate], per_gpu: bool) -> Rows:
    """Return a row for each of `tune`'s candidates."""
    unit = "tok/s/GPU" if per_gpu else "tok/s"
    outputs = f"screening {unit}", f"full run {unit}"
    rows = [["Combination", "load", *outputs, "per user p90", "TTFT p90 ms", "prefix hit", "SLO"]]
    for candidate in candidates:
        output = candidate.output_tok_s_per_gpu if per_gpu else candidate.output_tok_s
        values = (
            candidate.screened_output,
            None if candidate.is_short else output,
            candidate.interactivity_p90_tok_s,
            candidate.ttft_p90_ms,
        )
        rows.append(
            [
                labels_text(candidate.labels) or "-",
                load_text(candidate.conc, candidate.rate),
                *("-" if value is None else number_text(value) for value in values),
                amount_text(candidate.prefix_hit, "share"),
                {True: "met", False: "missed", None: "-"}[candidate.slo_met],
            ]
        )
    return rows
