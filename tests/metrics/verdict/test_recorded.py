"""Verdicts on runs against real SGLang on a GPU. The truths are those of how the runs were made."""

import itertools
import json
import re
import shutil

import pytest

import treeplay
from benchmarks import gpu_verdicts
from tests.metrics.verdict.nights import named
from tests.recorded import unpack

SAME = ("same-1", "same-2", "same-3")


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return unpack("small", tmp_path_factory.mktemp("recorded"))


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    return unpack("large", tmp_path_factory.mktemp("recorded"))


@pytest.fixture(scope="session")
def calibrated(tmp_path_factory):
    return unpack("calibrated", tmp_path_factory.mktemp("recorded"))


@pytest.mark.parametrize(("base", "new"), [*itertools.permutations(SAME, 2)])
def test_an_unchanged_server_is_called_unchanged_and_its_restart_is_known(base, new, small):
    report = treeplay.compare(small / base, small / new)
    assert report.verdict == "unchanged"
    assert report.lead[0].startswith("Unchanged: nothing slower by more than ")
    assert report.points[0].noise.is_restart == ("same-3" in (base, new))


@pytest.mark.parametrize("base", SAME)
@pytest.mark.parametrize(
    ("new", "cause"),
    [("no-graphs", "step_time"), ("small-cache", "prefix_hit"), ("small-chunks", "prefill_speed")],
)
def test_a_regression_is_put_down_to_its_cause_in_full(base, new, cause, small):
    [point] = treeplay.compare(small / base, small / new).points
    assert (point.verdict, point.cause.blamed) == ("regressed", [cause])
    effects = {factor.name: factor.effect or 0 for factor in point.cause.factors}
    assert sum(effects.values()) + point.cause.unexplained == pytest.approx(
        point.cause.request_time
    )
    assert effects[cause] == pytest.approx(point.cause.request_time, rel=0.3)
    assert treeplay.compare(small / new, small / base).points[0].cause.blamed == [cause]


def test_what_both_runs_share_is_no_noise(small, command):
    """Their output differs by 0.2%, and one request overflows the context in both."""
    metrics = command("compare", small / "same-1", small / "same-2")[1]["points"][0]["metrics"]
    assert named(metrics, "output_tok_s")["ruled_out"] < 0.04
    assert named(metrics, "failure_rate")["ruled_out"] < 0.001


def test_a_history_of_real_nights_names_prefill_and_its_table_adds_up(small, tmp_path, command):
    for night in (*SAME, "small-chunks"):
        shutil.copytree(small / night, tmp_path / night)
    lines = command("history", tmp_path, text=True)[1].splitlines()
    assert next(line for line in lines if line.startswith("Prefill speed  ")).endswith("regressed")
    ttft = next(line for line in lines if line.startswith("TTFT mean  "))
    earlier, latest, change = map(float, re.findall(r"[+-]?\d+\.\d", ttft))
    assert 100 * (latest / earlier - 1) == pytest.approx(change, abs=0.1)


def test_graph_coverage_is_read_from_folders_of_the_first_release(small):
    report = treeplay.compare(small / "same-1", small / "no-graphs")
    assert report.lead[4] == "Evidence: CUDA graph coverage 100.0% -> 0.0%."


def slow_the_steps(run, factor):
    """As the server's own timing would have them."""
    result = json.loads((run / "result.json").read_text())
    for rank in result["server_metrics"]["series"]["ranks"].values():
        for name in ("timed_decode_s", "timed_batch_by_s"):
            rank[name] = [value and value * factor for value in rank[name]]
    (run / "result.json").write_text(json.dumps(result))


@pytest.mark.parametrize(("base", "verdict"), [("same-1", "regressed"), ("same-3", "too_noisy")])
def test_steps_slower_by_a_restarts_worth_count_only_on_one_process(base, verdict, tmp_path):
    runs = unpack("small", tmp_path)
    slow_the_steps(runs / "same-2", 1.065)
    assert treeplay.compare(runs / base, runs / "same-2").verdict == verdict


@pytest.mark.parametrize(("run", "is_limit"), [("busy-front-end", True), ("ngram", False)])
def test_a_saturated_http_process_is_named_without_its_cpu_time(run, is_limit, command, tmp_path):
    _, result = command("report", unpack("small", tmp_path) / run)
    assert any("--tokenizer-worker-num" in warning for warning in result["warnings"]) == is_limit


def test_small_changes_of_a_large_model_are_told_from_restarts(large):
    verdicts = {
        (truth, point.verdict, *point.cause.blamed)
        for truth, base, new in gpu_verdicts.pairs_in(large)
        for point in treeplay.compare(base, new).points
    }
    assert verdicts == {
        ("same", "unchanged"),
        ("steps", "regressed", "step_time"),
        ("prefill", "regressed", "prefill_speed"),
    }


def test_a_cell_that_moved_by_less_than_its_threshold_is_not_shown_as_unchanged(large, command):
    """The steps were slowed by 1.5%, and one cell counts from 2%."""
    _, text = command("compare", large / "same-1b", large / "steps-1a", text=True)
    [row] = [line for line in text.splitlines() if line.startswith("Step of 4 x 512")]
    assert row.endswith("within the threshold")


def test_a_repeat_in_the_gpus_other_gear_does_not_blur_the_step(large):
    """Half the repeats of one cell ran 3.6% faster here. The steps were slowed by 1.5%."""
    [point] = treeplay.compare(large / "same-1b", large / "steps-1a").to_dict()["points"]
    assert named(point["metrics"], "step_time")["change"] == pytest.approx(0.015, abs=0.001)


def test_energy_agrees_with_the_counter_as_another_process_read_it(tmp_path, command):
    runs = unpack("large", tmp_path)
    for run in runs.glob("*/"):
        (run / "result.json").unlink()
        command("report", run)
    errors = list(gpu_verdicts.energy_errors(runs))
    assert errors == pytest.approx([0] * 8, abs=0.01)


def test_a_server_that_its_cpu_bounds_raises_no_false_alarm(calibrated):
    """Its steps differ by up to 6% between these calibrations."""
    runs = sorted(calibrated.glob("?-?"))
    verdicts = [treeplay.compare(*pair).verdict for pair in itertools.permutations(runs, 2)]
    assert set(verdicts) == {"unchanged", "too_noisy"}
    assert verdicts.count("unchanged") > 0.8 * 56


def test_a_slower_tokenizer_is_not_taken_for_slower_prefill(calibrated):
    """3 microseconds were added for each of the 19,456 tokens between the two prompts."""
    [point] = treeplay.compare(calibrated / "1-1", calibrated / "0-front").to_dict()["points"]
    front = named(point["metrics"], "front_end")
    assert (point["verdict"], point["cause"]["blamed"]) == ("regressed", ["front_end"])
    assert front["new"] - front["base"] == pytest.approx(3 * 19.456, rel=0.1)
