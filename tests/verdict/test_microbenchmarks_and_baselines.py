"""These tests write known changes into a real GPU's calibration, and check the verdicts."""

import itertools
import json

import pytest

import treeplay
from tests.recorded import unpack

LONG = "Decode step (context 2,048, batch 4)"


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """Return the result of a real run (True), and of its calibration without the replay (False)."""
    folder = tmp_path_factory.mktemp("recorded")
    run = json.loads((unpack("large", folder) / "same-2a/result.json").read_text())
    alone = json.loads((unpack("calibrated", folder) / "0-1/result.json").read_text())
    run["settings"]["conc"] = run["workload"]["parts"]["conc"] = alone["settings"]["conc"]
    alone["calibration"] = run["calibration"]
    return {True: json.dumps(run), False: json.dumps(alone)}


@pytest.fixture
def night(recorded, tmp_path):
    """Write nights, each a day after the last and on its own server launch."""
    days = itertools.count(1)

    def write(*edits, has_load=False):
        result, day = json.loads(recorded[has_load]), next(days)
        result["window"]["start_unix"] = 2e9 + 86_400 * day
        result["server_metrics"]["start_id"] = str(day)
        for edit in edits:
            edit(result)
        (folder := tmp_path / f"night-{day:02}").mkdir()
        (folder / "result.json").write_text(json.dumps(result))
        return folder

    return write


def steps(factor, accept=1.0, cells=slice(None)):
    def edit(result):
        for cell in result["calibration"]["steps"][cells]:
            for name, by in (("step", factor), ("token", factor / accept)):
                cell[f"{name}_ms"] *= by
                cell[f"{name}_repeats_ms"] = [ms and ms * by for ms in cell[f"{name}_repeats_ms"]]
            cell["steps_from"] = "replies"
        result["server"]["speculative"] = True

    return edit


def long_step(factor):
    return steps(factor, cells=slice(3, None))


def calibration(**fields):
    return lambda result: result["calibration"].update(fields)


def lose_the_long_step(result):
    del result["calibration"]["steps"][3]


@pytest.mark.parametrize("good_nights", [3, 7])
def test_a_slower_microbenchmark_stays_a_regression_on_the_nights_that_follow(
    good_nights, night, tmp_path
):
    base = [night() for _ in range(good_nights)]
    first = night(long_step(1.3))
    for _ in range(2):
        last = night(long_step(1.3))
        report = treeplay.history(tmp_path)
        assert report.lead[0] == f"Regressed: {LONG.lower()} rose by 30.0% on {first.name}."
    assert treeplay.compare(base, last).verdict == "regressed"


def test_a_microbenchmarks_trend_is_drawn(night, tmp_path, tmp_path_factory, command):
    for factor in (1, 1, 1, 1.3, 1.3):
        night(long_step(factor))
    out = tmp_path_factory.mktemp("out")
    assert command("history", tmp_path, "--out", out)[0] == 1
    assert f"| {LONG} |" in (out / "history.md").read_text()
    assert LONG in (out / "history.html").read_text()


def test_a_microbenchmark_that_may_be_past_its_threshold_is_named_with_the_bound(night):
    report = treeplay.compare(night(), night(long_step(1.04)))
    assert report.lead[0].startswith("Unchanged: ")
    assert report.lead[0].endswith(f"; {LONG.lower()} rose by 4.0%, which may be noise.")


def prefills(added_ms, to=("ttft", "resent"), cells=slice(None)):
    def edit(result):
        for cell, name in itertools.product(result["calibration"]["prefills"][cells], to):
            cell[f"{name}_ms"] += added_ms
            cell[f"{name}_repeats_ms"] = [ms + added_ms for ms in cell[f"{name}_repeats_ms"]]

    return edit


@pytest.mark.parametrize("to", [["ttft"], ["ttft", "resent"]], ids=["new tokens", "any prompt"])
def test_a_short_prefill_that_takes_far_longer_is_prefill_and_not_the_front_end(to, night):
    new = night(prefills(150, to, slice(None) if "resent" in to else slice(1)))
    [point] = treeplay.compare(night(), new).points
    assert point.verdict == "regressed" and point.cause.blamed in ([], ["prefill_speed"])


def test_a_bad_night_does_not_hide_a_later_shift(night, tmp_path, command):
    for factor in (1, 1, 1.11, 1, 1, 1, 1, 1, 1.022, 1.022):
        night(steps(factor))
    _, text = command("history", tmp_path, text=True)
    [row] = [line for line in text.splitlines() if line.startswith("Decode step time  ")]
    assert "+2.2%" in row and row.endswith("regressed")
    assert "rose by 11.0% on night-03" in text


def test_one_slow_gpu_is_not_hidden_in_an_equal_mean(night):
    def slow_one(result):
        result["gpus"]["lowest_sm_mhz"] = 1830

    report = treeplay.compare(night(has_load=True), night(slow_one, has_load=True))
    assert report.lead[4].startswith("Diagnostics: SM clock of the slowest GPU ")
    assert "SM clock unchanged" not in report.lead[4]


def test_a_microbenchmark_that_was_not_timed_is_not_called_unchanged(night):
    report = treeplay.compare(night(), night(lose_the_long_step))
    assert report.verdict == "too_noisy" and LONG.lower() in report.lead[0]


def test_a_microbenchmark_whose_requests_now_fail_is_a_regression(night, tmp_path):
    base = night()
    for _ in range(2):
        new = night(lose_the_long_step, calibration(failed=["Step of 4 x 2,048 tokens"]))
        for report in (treeplay.compare(base, new), treeplay.history(tmp_path)):
            assert report.verdict == "regressed" and LONG.lower() in report.lead[0]
    assert treeplay.compare(new, new).verdict == "unchanged"


def test_a_calibration_that_failed_before_a_run_is_quoted(night):
    new = night(calibration(problem="the server had other traffic"), has_load=True)
    report = treeplay.compare(night(has_load=True), new)
    assert report.verdict == "too_noisy" and "other traffic" in report.lead[0]


@pytest.mark.parametrize(("factor", "is_regression"), [(1, False), (1.4, True)])
def test_a_trade_of_step_time_for_acceptance_length_hides_no_other_loss(
    factor, is_regression, night
):
    base, new = night(steps(2, accept=2)), night(steps(2.1, accept=2.1), long_step(factor))
    assert (treeplay.compare(base, new).verdict == "regressed") == is_regression


@pytest.mark.parametrize("baselines", [(1.1, 1.1, 1, 1), (1, 1, 1.1, 1.1), (1, 1, 1.1, 1.1, 1.1)])
def test_baselines_on_two_levels_do_not_let_the_worse_one_pass(baselines, night):
    base = [night(steps(factor)) for factor in baselines]
    assert treeplay.compare(base, night(steps(1.1))).exit_code() == 3


def test_a_calibration_does_not_make_two_workloads_one(night, tmp_path):
    def other_load(result):
        result["workload"]["parts"]["time_scale"] = 0.5
        result["output_tok_s"] /= 2

    base, new = [night(), night(has_load=True)], night(other_load, has_load=True)
    with pytest.raises(treeplay.InputError, match="different workloads"):
        treeplay.compare(base, new)
    night()
    assert "night-02 are left out" in treeplay.history(tmp_path).notes[0]


def test_a_calibration_and_a_run_without_one_are_refused(night):
    with pytest.raises(treeplay.InputError, match="calibrate both"):
        treeplay.compare(night(), night(lambda r: r.update(calibration=None), has_load=True))


@pytest.mark.parametrize(("lost", "blamed"), [(64, []), (1024, ["prefix_hit"])])
def test_a_last_page_that_is_not_whole_is_no_lost_hit(lost, blamed, night):
    def lose(result):
        for cell in result["calibration"]["prefills"]:
            cell["hit"] = max(cell["hit"] - lost / (cell["cached"] + cell["new"]), 0)

    [point] = treeplay.compare(night(), night(lose)).points
    assert (point.verdict, point.cause.blamed) == ("regressed" if blamed else "unchanged", blamed)


def test_a_threshold_may_be_zero(night):
    assert treeplay.compare(night(), night(steps(1.05)), step_threshold=0).verdict == "regressed"


def test_a_threshold_of_one_is_not_taken_for_a_hundred_percent(night, command):
    code, error = command("compare", night(), night(), "--step-threshold", 1)
    assert code == 2 and "as in 1%" in error
