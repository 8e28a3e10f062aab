"""The answer of `ab`, `bisect` or `tune` as text."""

from collections.abc import Iterator
from itertools import groupby

from treeplay.reports import experiment as rows
from treeplay.reports.verdict.formats import blocks_text
from treeplay.reports.verdict.outline import Block, point_blocks
from treeplay.store.experiment import AbTest, Bisection, Experiment, Tuning


def experiment_text(found: Experiment) -> str:
    return blocks_text(_blocks(found))


def _blocks(found: Experiment) -> Iterator[Block]:
    yield "title", found.lead[0]
    yield "lead", found.lead[1:]
    if isinstance(found, AbTest | Bisection):
        yield from _compared(found)
    elif isinstance(found, Tuning):
        yield from _tuned(found)
    for note in found.notes:
        yield "text", note


def _compared(found: AbTest | Bisection) -> Iterator[Block]:
    yield "table", rows.start_rows(found) if isinstance(found, AbTest) else rows.build_rows(found)
    if failures := [f"{start.path}: {start.reason}" for start in found.starts if start.reason]:
        yield "text", "Starts that do not count:"
        yield "list", failures
    if (point := found.comparison) and point.metrics:
        yield "heading", point.name
        yield from point_blocks(point, [], is_led=True)
        yield "text", rows.THRESHOLDS.format(limits=found.thresholds)


def _tuned(found: Tuning) -> Iterator[Block]:
    if found.frontier:
        yield "heading", "The frontier of output against tok/s per user"
        yield "table", rows.candidate_rows(found.frontier, found.per_gpu)
    if any(each.is_short for each in found.frontier):
        yield "text", rows.SHORT
    if found.dropped:
        yield "heading", "Dropped"
    for labels, group in groupby(found.dropped, lambda each: rows.labels_text(each.labels)):
        reasons = [": ".join(filter(None, [rows.load_text(e), e.reason])) for e in group]
        yield "list", [f"{labels or 'the only combination'}: {reasons[0]}"]
        yield "list", [f"{' ' * len(labels)}  {reason}" for reason in reasons[1:]]
