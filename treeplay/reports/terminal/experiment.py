"""Format the answer of `ab`, `bisect` or `tune` for the terminal."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from treeplay.reports import experiment_tables as rows
from treeplay.reports.blocks import Block, blocks_text
from treeplay.reports.terminal.notices import shared_reasons, shared_warnings
from treeplay.reports.text import load_text
from treeplay.reports.verdict.document import point_blocks
from treeplay.store.codes import Notice
from treeplay.store.experiment import AbTest, Bisection, Experiment, Tuning


def experiment_text(
    experiment: Experiment, warnings_by_launch: Mapping[str, list[Notice]] | None = None
) -> str:
    return blocks_text(_blocks(experiment, warnings_by_launch or {}))


def _blocks(
    experiment: Experiment, warnings_by_launch: Mapping[str, list[Notice]]
) -> Iterator[Block]:
    yield "title", experiment.lead[0]
    yield "lead", experiment.lead[1:]
    if isinstance(experiment, AbTest | Bisection):
        yield from _comparison_blocks(experiment)
    elif isinstance(experiment, Tuning):
        yield from _tuning_blocks(experiment)
    for note in experiment.notes:
        yield "text", note
    if warnings := list(shared_warnings(warnings_by_launch, "launches")):
        yield "heading", "Warnings"
        yield "list", warnings


def _comparison_blocks(experiment: AbTest | Bisection) -> Iterator[Block]:
    if isinstance(experiment, AbTest):
        yield "table", rows.launch_rows(experiment)
    else:
        yield "table", rows.build_rows(experiment)
    reasons = [(launch.path, launch.reason) for launch in experiment.starts if launch.reason]
    if reasons:
        yield "text", "These launches do not count:"
        yield "list", [f"{names}: {reason}" for names, reason in shared_reasons(reasons)]
    point = experiment.comparison
    if point and point.metrics:
        yield "heading", point.name
        yield from point_blocks(point, [], is_led=True)
        yield "text", rows.EXPERIMENT_THRESHOLDS_NOTE.format(limits=experiment.thresholds)


def _tuning_blocks(tuning: Tuning) -> Iterator[Block]:
    if tuning.frontier:
        yield "heading", "The Pareto frontier of output tok/s against tok/s per user"
        yield "table", rows.candidate_rows(tuning.frontier, tuning.per_gpu)
    if any(candidate.is_short for candidate in tuning.frontier):
        yield "text", rows.SCREENING_NOTE
    if tuning.dropped:
        yield "heading", "Dropped"
    for labels, candidates in groupby(tuning.dropped, lambda c: rows.labels_text(c.labels)):
        prefix = f"{labels or 'the only combination'}: "
        for candidate in candidates:
            load = load_text(candidate.conc, candidate.rate)
            reason = ": ".join(filter(None, [load, candidate.reason]))
            yield "list", [prefix + reason]
            prefix = " " * len(prefix)  # Only a combination's first line shows its labels.
