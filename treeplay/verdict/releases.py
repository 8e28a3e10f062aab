"""This module makes runs of different treeplay releases comparable.

An upgrade of treeplay must not look like a change in the server. "The first release" is the one
whose results have no `by_text`. Two rules apply:

- The first release timed replies by their text. If any run has only those times, all runs are
  compared by them.
- If a current run is invalid, or takes its prefix hit rate from another source, the first
  release's runs are summarized again under the current rules.

Both rules change results in memory only. Nothing is written to a run folder.
"""

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from treeplay.errors import InputError
from treeplay.metrics.run import Run
from treeplay.metrics.summary import summarize, tok_s_per_user
from treeplay.metrics.table import Table
from treeplay.store.folder import RunFolder


def align_metrics_across_releases(runs: Sequence[Run]) -> None:
    """Replace the runs' results, in memory, so that each metric has one definition in all."""
    begun = [run for run in runs if run.reached_server]
    # The first release did not count stalled requests, which is how its results are recognized.
    current = [run.result for run in begun if run.result.stalled is not None]
    old_runs = [run for run in begun if run.result.stalled is None]
    if current:
        is_any_invalid = any(not result.valid for result in current)
        hit_sources = {result.prefix_hit.source for result in current}
        for run in old_runs:
            has_other_hit_source = run.result.prefix_hit.source not in hit_sources
            if is_any_invalid or has_other_hit_source:
                _summarize_again(run, has_other_hit_source)
    if any(run.has_only_text_times for run in begun):
        for run in begun:
            _use_text_times(run)


def have_same_rules(run: Run, other: Run) -> bool:
    """Return whether two runs that have been aligned were made under one release's rules."""
    return run.was_switched_to_text_times == other.was_switched_to_text_times


def _summarize_again(run: Run, has_other_hit_source: bool) -> None:
    with contextlib.suppress(InputError):
        folder = RunFolder(run.path)
        run.result = summarize(folder, Table(folder))
        return
    if has_other_hit_source:  # Without the records, a comparable hit rate cannot be computed.
        run.result = replace(run.result, prefix_hit=replace(run.result.prefix_hit, rate=None))


def _use_text_times(run: Run) -> None:
    if by_text := run.result.by_text:
        run.was_switched_to_text_times = True
        run.result = replace(
            run.result,
            output_tok_s=by_text.output_tok_s,
            tpot_ms=by_text.tpot_ms,
            e2e_ms=by_text.e2e_ms,
            interactivity_tok_s=tok_s_per_user(by_text.tpot_ms),
        )
