"""Which runs of a point may be compared, and what it means that NEW has none."""

import math
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from treeplay.metrics.run import Run
from treeplay.store.codes import Code
from treeplay.store.comparison import ComparedPoint, Remark, Topic, Verdict
from treeplay.store.folder import SWEEP, read_json
from treeplay.verdict.releases import is_one_release


class SearchAnswer(Struct):
    conc: int | None
    missed_at: int | None
    finished: bool
    is_of_later_release: bool = False  # than others in this comparison; not in the file


class _Plan(Struct):
    kind: str


class _SweepFile(Struct):
    plan: _Plan | None = None
    search: SearchAnswer | None = None


def problem_of(runs: Sequence[Run], side: str = "") -> Remark | None:
    """Return why these runs of one point cannot all be used. `side` is BASE, NEW or a night."""
    for run in sorted(runs, key=lambda run: (not run.ended_early, bool(run.inconclusive))):
        facts = {"side": side, "run": str(run.path), "reason": run.inconclusive or run.reason}
        if run.ended_early:
            topic = Topic.RUN_ENDED_EARLY
            facts |= {"how": run.ended_early, "seconds": f"{run.result.window.seconds:.1f}"}
        elif run.inconclusive:
            topic = Topic.CLIENT_LIMITED
        elif not (run.valid and run.has_begun):
            topic = Topic.RUN_INVALID if run.has_begun else Topic.RUN_FAILED
        else:
            continue
        return Remark(topic, facts, run.reason_code or Code.RUN_INVALID)
    return None if runs else Remark(Topic.RUN_MISSING, {"side": side}, Code.RUN_MISSING)


def usable(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if not problem_of([run])]


def left_out(runs: Sequence[Run]) -> list[Remark]:
    return list(filter(None, (problem_of([run]) for run in runs)))


def interrupted(runs: Sequence[Run]) -> list[Run]:
    """Return those that were stopped in good order. They stand in where BASE has no whole run."""
    return [run for run in runs if run.valid and run.ended_early == "interrupted"]


def verdict_on_loss(
    base: Sequence[Run], new: Sequence[Run], all_new: Sequence[Run]
) -> Verdict | None:
    """Return the verdict on a point whose new runs are missing or failed, and else None.

    `all_new` are the new runs of every point. A failure counts even if BASE failed too.
    """
    if not new:
        # Where a ramp ends is by its own release's rules.
        if (missed := next((r for r in all_new if r.has_missed), None)) and _probes_the_limit(
            missed
        ):
            base = [run for run in base if is_one_release(run, missed)]
        return "regressed" if usable(base) else None
    if any(run.ended_early for run in new):
        return "regressed"
    before, after = ([run for run in side if not run.inconclusive] for side in (base, new))
    if not after:
        return "too_noisy"  # the client was the limit, which says nothing of the server
    if not usable(after):
        return "regressed" if usable(before) or not all(map(_probes_the_limit, after)) else None
    usual = len(usable(before)) / len(before) if before else 1
    return "regressed" if len(usable(after)) / len(after) < usual else None


def search_in(folder: Path, runs: Sequence[Run]) -> SearchAnswer | None:
    search = _sweep_file(folder).search
    for run in runs:  # the first release took a killed run, or a fault of the client, for an answer
        is_own = run.path.parent.resolve() == folder.resolve()
        if search and is_own and run.result.settings.conc in (search.conc, search.missed_at):
            search.finished &= not run.inconclusive
        if search and is_own:
            search.is_of_later_release |= run.is_timed_by_text
    return search


def compare_searches(
    base: SearchAnswer | None, new: SearchAnswer | None, side: str = "NEW"
) -> ComparedPoint | None:
    """The answer moved only if one search met the SLO where the other missed it."""
    if not (base and new):
        return None
    answers = {"base": base.conc, "new": new.conc}
    verdict: Verdict | None = None
    if not (new.finished and base.finished):
        verdict = None if new.finished else "regressed"
        facts = {"side": "BASE" if new.finished else side}
        problem = Remark(Topic.SEARCH_UNFINISHED, facts, Code.SEARCH_UNFINISHED)
    elif base.is_of_later_release != new.is_of_later_release:
        problem = Remark(Topic.SEARCH_OF_OTHER_RELEASE, answers, Code.RUNS_DIFFER)
    else:
        is_worse = (new.missed_at or math.inf) <= (base.conc or 0)
        is_better = (base.missed_at or math.inf) <= (new.conc or 0)
        verdict = "regressed" if is_worse else "improved" if is_better else "unchanged"
        problem = Remark(Topic.SEARCH_ANSWER, answers, Code.SEARCH_ANSWER)
    name = "highest conc that meets the SLO"
    return ComparedPoint(name=name, verdict=verdict, problem_remark=problem)


def _probes_the_limit(run: Run) -> bool:
    """A ramp or a search goes past what the server can do on purpose."""
    plan = _sweep_file(run.path.absolute().parent).plan
    return plan is not None and plan.kind in ("ramp", "search")


def _sweep_file(folder: Path) -> _SweepFile:
    return read_json(folder / SWEEP, _SweepFile) if (folder / SWEEP).is_file() else _SweepFile()
