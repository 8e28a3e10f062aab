"""The tables of `ab`, `bisect` and `tune` as rows of words, for the terminal and for the page."""

from collections.abc import Sequence
from itertools import groupby

from treeplay.reports.text import figure
from treeplay.reports.verdict.outline import THRESHOLDS_OF_A_CHANGE, Rows
from treeplay.reports.verdict.words import amount_text, change_text, lower
from treeplay.store.experiment import AbTest, Bisection, Candidate, Experiment, ServerStart

THRESHOLDS = (
    f"{THRESHOLDS_OF_A_CHANGE} Each start is one sample, and the intervals are over the starts. "
    "The metrics marked * decide whether the sides are the same."
)
SHORT = "A screening run may not have filled its cache, and so may flatter a small one."


def framed_lead(found: Experiment, lines: list[str], obstacle: str | None) -> list[str]:
    """Close the first line, and say how an experiment that has no answer yet goes on."""
    first = f"{lines[0].rstrip('.')}{' (simulated)' if found.simulated else ''}."
    if obstacle:
        last = [f"Unfinished: {obstacle}. Cure that, and give the same command with --resume."]
    elif not found.finished or (isinstance(found, AbTest) and found.verdict == "too_noisy"):
        last = ["Unfinished: the same command with --resume, and more --budget, goes on from here."]
    else:
        last = []
    return [first, *lines[1:], *last]


def metric_of(found: AbTest | Bisection) -> tuple[str, str]:
    """The title and the unit of the one that was followed."""
    rows = [*found.comparison.metrics, *found.comparison.cells] if found.comparison else []
    known = next((row for row in rows if row.name == found.metric), None)
    return (known.title, known.unit) if known else ("Change", "")


def labels_text(labels: dict[str, str]) -> str:
    return ", ".join(f"{name}={value or 'none'}" for name, value in labels.items())


def load_text(each: Candidate | ServerStart) -> str:
    loads = {"rate": each.rate, "conc": each.conc}
    return ", ".join(f"{name} {load:g}" for name, load in loads.items() if load)


def start_rows(found: Experiment) -> Rows:
    """Against the first start that ran."""
    title, unit = metric_of(found) if isinstance(found, AbTest | Bisection) else ("", "")
    rows = [["Start", "for", "seconds", lower(title or "--"), "run"]]
    for start in found.starts:
        state = (
            "valid" if start.valid else "invalid" if start.status == "complete" else start.status
        )
        change = change_text(start.change, unit)
        rows.append([start.path, start.purpose, f"{start.seconds:,.0f}", change, state])
    return rows if title else [[*row[:3], row[4]] for row in rows]


def build_rows(found: Bisection) -> Rows:
    """Neighbours that were not tested share a row."""
    title, unit = metric_of(found)
    rows = [[found.name, "standing", "starts", lower(title)]]
    for is_tested, group in groupby(found.builds, lambda build: bool(build.starts)):
        builds = list(group)
        for build in builds if is_tested else ():
            standing = "first bad" if build.value == found.first_bad else build.standing
            rows.append([build.value, standing, str(build.starts), change_text(build.change, unit)])
        if not is_tested:
            rows.append([f"({len(builds)} more)" if builds[1:] else builds[0].value, "", "", ""])
    return rows if found.metric else [row[:3] for row in rows]


def candidate_rows(candidates: Sequence[Candidate], per_gpu: bool) -> Rows:
    outputs = "screened", f"tok/s{' per GPU' * per_gpu} in full"
    rows = [["Combination", "load", *outputs, "per user p90", "TTFT p90 ms", "hit", "SLO"]]
    for each in candidates:
        output = each.output_tok_s_per_gpu if per_gpu else each.output_tok_s
        figures = (
            each.screened_output,
            None if each.is_short else output,
            each.interactivity_p90_tok_s,
            each.ttft_p90_ms,
        )
        rows.append(
            [
                labels_text(each.labels) or "-",
                load_text(each),
                *("-" if value is None else figure(value) for value in figures),
                amount_text(each.prefix_hit, "share"),
                {True: "met", False: "missed", None: "-"}[each.slo_met],
            ]
        )
    return rows
