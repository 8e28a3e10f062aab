"""This module judges one point: it tests two groups of runs, and gives the verdict and its cause.

`compare`, `history` and the sequential test all call `tests_between`, apply the Holm correction in
their own way, and then call `judge_point`.
"""

from collections.abc import Iterator, Sequence

from treeplay.metrics.differences import differences, name_of, names_in
from treeplay.metrics.run import Run
from treeplay.store.codes import Code, MicrobenchmarkId
from treeplay.store.comparison import (
    ComparedPoint,
    Difference,
    Noise,
    Remark,
    Thresholds,
    Topic,
    Verdict,
)
from treeplay.verdict.attribute import attribute
from treeplay.verdict.constants import OTHER_MACHINE
from treeplay.verdict.decide import MetricTest, metric_rows, point_verdict
from treeplay.verdict.diagnostics import compare_diagnostics, flag_warnings
from treeplay.verdict.measure.calibration import microbenchmarks_of
from treeplay.verdict.measure.records import bad_request_count, bad_short_replies
from treeplay.verdict.measure.runs import ComparedRuns
from treeplay.verdict.metrics import metrics_to_test
from treeplay.verdict.model import Group, contrast


def tests_between(
    runs: ComparedRuns,
    base: Group,
    new: Group,
    thresholds: Thresholds,
    others: Sequence[Group] = (),
    detrend: bool = False,
) -> list[MetricTest]:
    """Return a test of each metric that both groups have, before the Holm correction."""
    tests = []
    for metric in metrics_to_test(runs, base, new):
        series = metric.series(runs, [*base, *new])
        if difference := contrast(series, base, new, others, detrend):
            tests.append(MetricTest.of(metric, difference, thresholds))
    return tests


def judge_point(
    runs: ComparedRuns,
    base: Group,
    new: Group,
    tests: Sequence[MetricTest],
    thresholds: Thresholds,
    with_cause: bool = True,
) -> ComparedPoint:
    """Return the point's verdict, metrics, cause and diagnostics, given its corrected tests."""
    before, after = runs.of_group(base), runs.of_group(new)
    rows = metric_rows(tests, after[-1].result.window.seconds)
    verdict, needs_rerun = point_verdict(rows)
    is_paired = all(index in runs.paired for index in (*base, *new))
    point = ComparedPoint(
        verdict=verdict,
        needs_rerun=needs_rerun,
        conc=after[-1].result.settings.conc,
        rate=after[-1].result.settings.rate,
        base=[str(run.path) for run in before],
        new=[str(run.path) for run in after],
        paired_requests=len(runs.paired[new[-1]].rows) if is_paired else None,
        metrics=[row for row in rows if not row.cell],
        cells=[row for row in rows if row.cell],  # the rows of microbenchmarks
        changes=changes_between(before, after),
        remarks=list(_remarks(before, after, is_paired)),
        noise=_noise(tests, [*base, *new]),
        evidence=compare_diagnostics(before, after),
        last_base=str(before[-1].path),
        since=str(after[0].path),  # the first new run
    )
    if with_cause:
        direction = {"regressed": 1, "improved": -1}.get(verdict, 0)
        point.cause = attribute(runs, base, new, thresholds, direction)
    # A problem with the calibration overrules the metrics only if every new run has one.
    problems = [_calibration_problem(before, run) for run in after]
    latest_problem = problems[-1]
    if latest_problem and all(problems) and verdict != "regressed":
        point.verdict, point.problem_remark = latest_problem
    if point.problem_remark and point.verdict == "too_noisy":
        point.needs_rerun = True
    return point


def changes_between(base: Sequence[Run], new: Sequence[Run]) -> list[Difference]:
    """Return the versions, flags, labels and variables that differ between the two latest runs.

    Those that a new warning names come first.
    """
    latest = []
    for runs in (base, new):
        results = [run.result for run in runs if run.reached_server]
        if not results:
            return []
        latest.append(max(results, key=lambda result: result.window.start_unix))
    changes = differences(*latest)
    warned = names_in(" ".join(kind.text for kind in flag_warnings(latest[:1], latest[1])))
    named = [c for c in changes if c.kind in ("flag", "env") and name_of(c.key) in warned]
    for change in named:
        change.notable = True
    return named + [change for change in changes if change not in named]


def _noise(tests: Sequence[MetricTest], group: Group) -> Noise | None:
    """Return the noise between runs in the main metric, if there is a main metric."""
    main = next((test.contrast for test in tests if test.metric.is_main_decode_metric), None)
    if not main:
        return None
    return Noise(
        is_restart=main.series.has_restart(group),
        deviation=main.run_sd,
        source="repeats" if main.is_sd_measured else "floor",  # "Floor" means the prior.
        starts=main.samples,  # the number of launches
        is_other_machine=main.series.prior(group) is OTHER_MACHINE,
    )


def _calibration_problem(base: Sequence[Run], new: Run) -> tuple[Verdict, Remark] | None:
    """Return a verdict and its reason if NEW's calibration lacks something that BASE's has.

    A microbenchmark whose requests fail only in NEW is a regression. If NEW's calibration failed as
    a whole, or timed fewer fixed decode batches, NEW cannot be called unchanged.
    """
    calibration = new.result.calibration
    if not calibration:
        return None
    in_base = {key for run in base for key in microbenchmarks_of(run.result)}
    if failed := [key.title for key in calibration.failed_cells if key in in_base]:
        return "regressed", Remark(Topic.CELLS_FAILED, {"cells": failed}, Code.REQUESTS_FAILED)
    before = max(map(_fixed_step_keys, reversed(base)), key=len)
    after = _fixed_step_keys(new)
    if before and calibration.problem:
        facts = {"run": str(new.path), "reason": calibration.problem}
        return "too_noisy", Remark(Topic.CALIBRATION_FAILED, facts, Code.CALIBRATION_FAILED)
    if len(after) < len(before):
        missing = {"cells": [key.title for key in before if key not in after]}
        return "too_noisy", Remark(Topic.CELLS_NOT_TIMED, missing, Code.CELL_NOT_TIMED)
    return None


def _fixed_step_keys(run: Run) -> list[MicrobenchmarkId]:
    """Return the decode microbenchmarks that do not use the trace's prompts.

    Only these must be on both sides. The others are fitted to the time allowed, so a slower server
    runs fewer of them.
    """
    keys = microbenchmarks_of(run.result)
    return [key for key in keys if key.kind == "step" and not key.is_of_trace]


def _remarks(base: Sequence[Run], new: Sequence[Run], is_paired: bool) -> Iterator[Remark]:
    """Yield what a reader should know about the point's numbers."""
    both = [*base, *new]
    before, after = base[-1].result, new[-1].result

    worst_new = max((run.result for run in new), key=bad_request_count)
    bad_in_base = max(bad_request_count(run.result) for run in base)
    if bad_request_count(worst_new) > bad_in_base:
        counts = {
            "failed": worst_new.requests.failed,
            "stalled": worst_new.stalled.count if worst_new.stalled else 0,
            "short": bad_short_replies(worst_new),
        }
        facts = {"counts": counts, "total": worst_new.requests.total, "base": bad_in_base}
        yield Remark(Topic.MORE_BAD_REQUESTS, facts)

    if any(run.was_switched_to_text_times for run in both):
        yield Remark(Topic.TIMED_BY_TEXT)
    if any(run.result.tokens.stopped_early for run in both):
        shares = {"base": before.tokens.output_share, "new": after.tokens.output_share}
        yield Remark(Topic.UNLIKE_REPLIES, {"output_shares": shares, "is_paired": is_paired})
    elif not (is_paired or any(run.result.settings.only_calibrates for run in both)):
        yield Remark(Topic.NOT_PAIRED)

    for run in (base[-1], new[-1]):
        calibration = run.result.calibration
        if calibration and calibration.problem:
            facts = {"run": str(run.path), "reason": calibration.problem}
            yield Remark(Topic.CALIBRATION_FAILED, facts)
    in_base, in_new = microbenchmarks_of(before), microbenchmarks_of(after)
    on_one_side = [key.title for key in in_base | in_new if (key in in_base) != (key in in_new)]
    if on_one_side:
        yield Remark(Topic.CELLS_ON_ONE_SIDE, {"cells": on_one_side})

    for side, runs in (("BASE", base), ("NEW", new)):
        changes = [change for run in runs[1:] for change in changes_between(runs[:1], [run])]
        if keys := sorted({change.key for change in changes if change.kind != "label"}):
            yield Remark(Topic.REPEATS_DIFFER, {"side": side, "count": len(runs), "keys": keys[:5]})
    if bool(before.kernel_tables) != bool(after.kernel_tables):
        yield Remark(Topic.FACTS_ON_ONE_SIDE, {"what": "kernels"})
    for field in ("env", "flags"):
        if bool(getattr(before.server, field)) != bool(getattr(after.server, field)):
            yield Remark(Topic.FACTS_ON_ONE_SIDE, {"what": field})
