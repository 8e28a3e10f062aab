"""These tests judge recorded runs of real SGLang on a GPU, in which the true change is known."""

import functools
import itertools
import re
import shutil

import numpy as np
import pytest

import treeplay
from benchmarks.verdict import REAL, judged, servers_own_step_ms
from tests.recorded import unpack
from tests.verdict.simulated_runs import named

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


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    return functools.cache(lambda name: unpack(name, tmp_path_factory.mktemp("recorded")))


@pytest.mark.parametrize("name", REAL)
def test_no_two_unchanged_launches_are_called_changed(name, archive):
    pairs = itertools.combinations([archive(name) / run for run in REAL[name][0]], 2)
    assert {judged(*pair)[0] for pair in pairs} <= {"unchanged", "too_noisy"}


@pytest.mark.parametrize(
    ("name", "run"), [(name, run) for name, (_, changed) in REAL.items() for run in changed]
)
def test_no_change_passes_or_gets_a_wrong_cause(name, run, archive):
    bases, causes = REAL[name][1][run]
    report = treeplay.compare(archive(name) / bases[0], archive(name) / run)
    assert report.exit_code() in (1, 3)
    assert set(report.points[0].cause.blamed) <= causes


@pytest.mark.parametrize(
    ("base", "new", "code", "blamed"),
    [
        ("same-1", "same-2", 0, []),
        ("same-4", "same-3", 0, []),  # its TTFT is 70% longer, by the host alone
        ("same-1", "kv-splits", 1, ["step_time"]),
        ("same-3", "fallback", 3, []),  # steps +1% and prefill -6%, and neither is significant
        ("same-3", "no-overlap", 1, ["step_time"]),
        ("same-3", "stalls", 1, ["stalls"]),
        ("same-4", "max-running", 1, ["queueing"]),
        ("same-4", "small-chunks", 1, ["prefill_speed"]),
    ],
)
def test_real_changes_of_flags_and_kernels(base, new, code, blamed, archive):
    base, new = (archive("changes") / name for name in (base, new))
    report = treeplay.compare(base, new)
    cause = report.to_dict()["points"][0]["cause"]
    assert (report.exit_code(), cause["blamed"]) == (code, blamed)
    assert code or report.verdict == "unchanged"
    if blamed == ["step_time"]:
        own = servers_own_step_ms(new) / servers_own_step_ms(base) - 1
        assert named(cause["factors"], "step_time")["change"] == pytest.approx(own, rel=0.2)


@pytest.mark.slow
def test_launches_made_after_the_rules_are_unchanged_or_have_a_slower_step(archive):
    folder, (same, changed) = archive("held-out"), REAL["held-out"]
    same = [folder / name for name in same]
    assert {judged(*pair)[0] for pair in itertools.permutations(same, 2)} == {"unchanged"}
    for name, base in itertools.product(changed, same):
        assert judged(base, folder / name)[:2] == ("regressed", ["step_time"])


@pytest.mark.parametrize(("base", "new"), [*itertools.combinations(SAME, 2)])
def test_a_restart_is_known(base, new, small):
    [point] = treeplay.compare(small / base, small / new).points
    assert point.noise.is_restart == ("same-3" in (base, new))


@pytest.mark.parametrize("base", SAME)
@pytest.mark.parametrize(
    ("new", "cause"),
    [("no-graphs", "step_time"), ("small-cache", "prefix_hit"), ("small-chunks", "prefill_speed")],
)
def test_a_regression_is_put_down_to_its_cause(base, new, cause, small):
    [point] = treeplay.compare(small / base, small / new).points
    assert (point.verdict, point.cause.blamed) == ("regressed", [cause])
    assert treeplay.compare(small / new, small / base).points[0].cause.blamed in ([], [cause])


def test_what_both_runs_share_is_no_noise(small, command, tmp_path):
    """Their requests' times range over two orders of magnitude, and their means differ by 2%."""
    alone = [shutil.copy(small / n / "result.json", tmp_path / f"{n}.json") for n in SAME[:2]]
    paired, unpaired = (
        named(command("compare", *runs)[1]["points"][0]["metrics"], "e2e_mean_ms")["ruled_out"]
        for runs in ([small / name for name in SAME[:2]], alone)
    )
    assert paired < 0.8 * unpaired


def test_a_history_of_real_nights_names_prefill_and_its_table_adds_up(small, tmp_path, command):
    for night in (*SAME, "small-chunks"):
        shutil.copytree(small / night, tmp_path / night)
    lines = command("history", tmp_path, text=True)[1].splitlines()
    assert next(line for line in lines if line.startswith("Prefill speed *")).endswith("regressed")
    ttft = next(line for line in lines if line.startswith("TTFT mean  "))
    earlier, latest, change = map(float, re.findall(r"[+-]?\d+\.\d", ttft))
    assert 100 * (latest / earlier - 1) == pytest.approx(change, abs=0.1)


def test_graph_coverage_is_read_from_folders_of_the_first_release(small):
    report = treeplay.compare(small / "same-1", small / "no-graphs")
    assert report.lead[4] == "Diagnostics: CUDA graph coverage 100.0% -> 0.0%."


@pytest.mark.parametrize(("run", "is_limit"), [("busy-front-end", True), ("ngram", False)])
def test_a_saturated_http_process_is_named_without_its_cpu_time(run, is_limit, command, tmp_path):
    _, result = command("report", unpack("small", tmp_path) / run)
    assert any("--tokenizer-worker-num" in warning for warning in result["warnings"]) == is_limit


@pytest.mark.parametrize(
    ("base", "new", "cause"),
    [("same-1b", "steps-1a", "step_time"), ("same-2a", "prefill-2b", "prefill_speed")],
)
def test_small_changes_on_one_gpu_are_told_from_a_restart(base, new, cause, large):
    [point] = treeplay.compare(large / base, large / new).points
    assert (point.verdict, point.cause.blamed) == ("regressed", [cause])


def test_a_repeat_that_the_gpu_ran_faster_does_not_blur_the_step_time(large):
    """Half the repeats of one microbenchmark ran 3.6% faster. The steps were slowed by 1.5%."""
    [point] = treeplay.compare(large / "same-1b", large / "steps-1a").to_dict()["points"]
    assert named(point["cause"]["factors"], "step_time")["change"] == pytest.approx(
        0.015, abs=0.001
    )


def test_energy_agrees_with_the_counter_as_another_process_read_it(tmp_path, command):
    runs = unpack("large", tmp_path)
    for run in runs.glob("*/"):
        (run / "result.json").unlink()
        command("report", run)
    rows = np.concatenate([np.loadtxt(path, delimiter=",") for path in runs.glob("energy-*.csv")])
    times, joules = rows[np.argsort(rows[:, 0])].T
    results = [treeplay.open_run(path).result for path in runs.glob("*/result.json")]
    for window, gpus in ((result.window, result.gpus) for result in results):
        ends = np.interp([window.start_unix, window.start_unix + window.seconds], times, joules)
        assert gpus.joules == pytest.approx(ends[1] - ends[0], rel=0.01)
    assert len(results) == 8


def test_a_slower_tokenizer_is_measured_as_such_and_does_not_pass(calibrated):
    """3 microseconds were added for each token, which is little more than hosts differ by."""
    report = treeplay.compare(calibrated / "1-1", calibrated / "0-front")
    front = named(report.to_dict()["points"][0]["cause"]["factors"], "front_end")
    assert (report.exit_code(), front["moved"]) == (3, True)
    assert front["new"] - front["base"] == pytest.approx(30, rel=0.1)


def test_the_page_and_the_text_agree_on_changes_within_the_threshold(large, command, tmp_path):
    """The steps were slowed by 1.5%, which is clear, and below this threshold."""
    flags = "--step-threshold", "2%", "--html", tmp_path / "page.html"
    _, text = command("compare", large / "same-1b", large / "steps-1a", *flags, text=True)
    count = text.count("within the threshold")
    assert count > 0
    assert (tmp_path / "page.html").read_text().count(">within the threshold<") == count
