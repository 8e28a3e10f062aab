"""Runs of different releases are put on one definition, so that an upgrade is no change."""

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from treeplay.errors import InputError
from treeplay.metrics.run import Run
from treeplay.metrics.summary import per_user, summarize
from treeplay.metrics.table import Table
from treeplay.store.folder import RunFolder


def put_on_one_definition(runs: Sequence[Run]) -> None:
    """Replaces the runs' results, in memory only."""
    begun = [run for run in runs if run.has_begun]
    of_today = [run.result for run in begun if run.result.stalled is not None]
    is_stricter = any(not result.valid for result in of_today)
    hit_sources = {result.prefix_hit.source for result in of_today}
    for run in begun if of_today else ():
        is_hit_suspect = run.result.prefix_hit.source not in hit_sources
        if run.result.stalled is None and (is_stricter or is_hit_suspect):
            _judge_again(run, is_hit_suspect)
    if any(run.has_only_text_times for run in begun):
        for run in begun:
            _time_by_text(run)


def is_one_release(run: Run, other: Run) -> bool:
    """As far as their rules go, once they are on one definition."""
    return run.is_timed_by_text == other.is_timed_by_text


def _judge_again(run: Run, is_hit_suspect: bool) -> None:
    with contextlib.suppress(InputError):
        run.result = summarize(folder := RunFolder(run.path), Table(folder))
        return
    if is_hit_suspect:  # without its records, there is no telling
        run.result = replace(run.result, prefix_hit=replace(run.result.prefix_hit, rate=None))


def _time_by_text(run: Run) -> None:
    if text := run.result.by_text:
        run.is_timed_by_text = True
        run.result = replace(
            run.result,
            output_tok_s=text.output_tok_s,
            tpot_ms=text.tpot_ms,
            e2e_ms=text.e2e_ms,
            interactivity_tok_s=per_user(text.tpot_ms),
        )
