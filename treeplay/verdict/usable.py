"""This module decides which runs are usable, and judges a point whose new runs are not.

A gate must fail closed. A point that is missing, failed, invalid, killed or interrupted in NEW is
therefore a regression, even if it failed in BASE too. These are the exceptions:

- A run that failed through the client's own fault, as a client-limited one did, gives no answer.
- A point that is missing in NEW gets no verdict if BASE has no usable run of it either.
- An interrupted run is judged by its metrics if BASE has only interrupted runs.
- A ramp or a search overloads the server on purpose, so its invalid steps count only if they were
  valid in BASE. Two searches are compared by their answers.

An unusable baseline is left out, and a remark names it.
"""

import math
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from treeplay.metrics.run import Run
from treeplay.store.codes import Code
from treeplay.store.comparison import ComparedPoint, Remark, Topic, Verdict
from treeplay.store.folder import SWEEP, read_json
from treeplay.verdict.releases import have_same_rules


class SearchAnswer(Struct):
    """A search finds the highest concurrency that meets the SLO, and the lowest that misses it."""

    conc: int | None
    missed_at: int | None
    finished: bool
    # This is not stored. It is true if the search is newer than the first release, and another run
    # of the comparison is not.
    is_of_newer_release: bool = False


class _Plan(Struct):
    kind: str


class _SweepFile(Struct):
    plan: _Plan | None = None
    search: SearchAnswer | None = None


def first_problem(runs: Sequence[Run], side: str = "") -> Remark | None:
    """Return the main reason why some runs of a point are unusable, or None if all are usable.

    `side` is "BASE", "NEW" or the name of a night.
    """
    if not runs:
        return Remark(Topic.RUN_MISSING, {"side": side}, Code.RUN_MISSING)
    for run in sorted(runs, key=lambda run: (not run.stopped_by, bool(run.why_uninformative))):
        facts = {"side": side, "run": str(run.path), "reason": run.why_uninformative or run.reason}
        if run.stopped_by:
            topic = Topic.RUN_ENDED_EARLY
            facts |= {"how": run.stopped_by, "seconds": f"{run.result.window.seconds:.1f}"}
        elif run.why_uninformative:
            topic = Topic.CLIENT_LIMITED
        elif not run.reached_server:
            topic = Topic.RUN_FAILED
        elif not run.valid:
            topic = Topic.RUN_INVALID
        else:
            continue
        return Remark(topic, facts, run.reason_code or Code.RUN_INVALID)
    return None


def usable_runs(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if not first_problem([run])]


def problems_of(runs: Sequence[Run]) -> list[Remark]:
    """Return one remark for each unusable run."""
    return [problem for run in runs if (problem := first_problem([run]))]


def interrupted_runs(runs: Sequence[Run]) -> list[Run]:
    """Return the runs that were interrupted cleanly, which can stand in for a complete baseline."""
    return [run for run in runs if run.valid and run.stopped_by == "interrupted"]


def verdict_if_runs_failed(
    base: Sequence[Run], new: Sequence[Run], all_new: Sequence[Run]
) -> Verdict | None:
    """Return the verdict on a point whose new runs are missing or failed, or else None.

    `all_new` holds the new runs of every point.
    """
    if not new:
        missed = next((run for run in all_new if run.has_missed), None)
        if missed and _is_in_ramp_or_search(missed):
            # Each release has its own rules for where a ramp stops.
            base = [run for run in base if have_same_rules(run, missed)]
        return "regressed" if usable_runs(base) else None
    if any(run.stopped_by for run in new):
        return "regressed"
    before = [run for run in base if not run.why_uninformative]
    after = [run for run in new if not run.why_uninformative]
    if not after:
        return "too_noisy"  # Every new run failed through the client's fault.
    if not usable_runs(after):
        is_expected = not usable_runs(before) and all(map(_is_in_ramp_or_search, after))
        return None if is_expected else "regressed"
    usable_share_before = len(usable_runs(before)) / len(before) if before else 1
    usable_share_after = len(usable_runs(after)) / len(after)
    return "regressed" if usable_share_after < usable_share_before else None


def read_search_answer(folder: Path, runs: Sequence[Run]) -> SearchAnswer | None:
    """Return the answer of the search in this folder, or None if the folder is not a search."""
    search = _read_sweep_file(folder).search
    if not search:
        return None
    for run in runs:
        if run.path.parent.resolve() != folder.resolve():
            continue
        # The first release accepted a killed or client-limited run as the answer of a search.
        if run.result.settings.conc in (search.conc, search.missed_at) and run.why_uninformative:
            search.finished = False
        if run.was_switched_to_text_times:
            search.is_of_newer_release = True
    return search


def compare_searches(
    base: SearchAnswer | None, new: SearchAnswer | None, side: str = "NEW"
) -> ComparedPoint | None:
    """Return a point that compares the answers of two searches, or None unless both are searches.

    The answer has changed only if one search met the SLO at a load at which the other missed it.
    """
    if not (base and new):
        return None
    answers = {"base": base.conc, "new": new.conc}
    verdict: Verdict | None = None
    if not new.finished:
        verdict = "regressed"
        problem = Remark(Topic.SEARCH_UNFINISHED, {"side": side}, Code.SEARCH_UNFINISHED)
    elif not base.finished:
        problem = Remark(Topic.SEARCH_UNFINISHED, {"side": "BASE"}, Code.SEARCH_UNFINISHED)
    elif base.is_of_newer_release != new.is_of_newer_release:
        problem = Remark(Topic.SEARCH_OF_OTHER_RELEASE, answers, Code.RUNS_DIFFER)
    else:
        if (new.missed_at or math.inf) <= (base.conc or 0):
            verdict = "regressed"
        elif (base.missed_at or math.inf) <= (new.conc or 0):
            verdict = "improved"
        else:
            verdict = "unchanged"
        problem = Remark(Topic.SEARCH_ANSWER, answers, Code.SEARCH_ANSWER)
    name = "highest conc that meets the SLO"
    return ComparedPoint(name=name, verdict=verdict, problem_remark=problem)


def _is_in_ramp_or_search(run: Run) -> bool:
    plan = _read_sweep_file(run.path.absolute().parent).plan
    return plan is not None and plan.kind in ("ramp", "search")


def _read_sweep_file(folder: Path) -> _SweepFile:
    return read_json(folder / SWEEP, _SweepFile) if (folder / SWEEP).is_file() else _SweepFile()
