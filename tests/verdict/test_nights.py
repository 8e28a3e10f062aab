"""These tests judge several simulated nights: noise between launches, a bad night and a dip."""

import json

import pytest

import treeplay
from tests.verdict.simulated_runs import copy, named, simulate, slower
from treeplay.reports.verdict.summary import diagnostics_lines

pytestmark = pytest.mark.slow

STEADY = {"step_jitter": 0.02}


def nights(folder, speeds, **more):
    return [
        simulate(folder / f"night-{n}", n, STEADY | speed, conc=32, duration=20.0, **more)
        for n, speed in enumerate(speeds, 1)
    ]


def calibrated_nights(folder, factors, **more):
    return nights(folder, map(slower, factors), calibrate=True, **more)


def test_one_bad_night_among_the_baselines_does_not_let_a_loss_pass(tmp_path):
    *base, new = nights(tmp_path, [{}, {}, {}, slower(1.1), {"accept_length": 2.3}])
    assert treeplay.compare(base, new).exit_code() == 3
    assert treeplay.history(tmp_path).exit_code() == 1


def test_a_regression_is_not_unchanged_for_being_like_one_of_two_baselines(tmp_path):
    *base, new = calibrated_nights(tmp_path, [1, 1.03, 1.03])
    assert treeplay.compare(base, new).verdict == "too_noisy"


@pytest.mark.parametrize(
    ("factors", "verdict"),
    [([1, 1, 1, 1, 1, 1.015], "regressed"), ([0.98, 1.02, 1, 0.99, 1.01, 1.015], "too_noisy")],
)
def test_the_noise_between_launches_is_learnt_from_repeats(factors, verdict, tmp_path):
    *base, new = calibrated_nights(tmp_path, factors)
    [point] = treeplay.compare(base, new).points
    assert (point.verdict, point.noise.starts) == (verdict, 6)
    if verdict == "too_noisy":
        assert point.noise.deviation == pytest.approx(0.0158, abs=0.002)


def test_runs_of_one_launch_say_nothing_of_how_launches_differ(tmp_path):
    base = calibrated_nights(tmp_path / "base", [1] * 4, startup_s=12.34567)
    noise = treeplay.compare(base, *calibrated_nights(tmp_path / "new", [1])).points[0].noise
    assert (noise.is_restart, noise.source, noise.starts) == (True, "floor", 2)


@pytest.mark.parametrize("count", [1, 5, 9])
def test_history_catches_steps_two_percent_slower_on_their_first_night(count, tmp_path):
    factors = [1 + 0.002 * (-1) ** night for night in range(count)]
    calibrated_nights(tmp_path, [*factors, 1.02])
    report = treeplay.history(tmp_path)
    [event] = report.points[0].events
    assert (report.verdict, event.night, event.blamed) == (
        "regressed",
        f"night-{count + 1}",
        ["step_time"],
    )
    assert [line.partition(":")[0] for line in report.lead] == [
        "Regressed",
        "Since",
        "Why",
        "Changed",
        "Diagnostics",
        "If intended",
    ]


def test_history_says_what_it_has_ruled_out(tmp_path):
    calibrated_nights(tmp_path, [1, 1.002, 0.999, 1.001])
    first = treeplay.history(tmp_path).lead[0]
    assert first.startswith("Unchanged: on night-4, no slowdown of more than 0.")


def test_history_remembers_a_dip(tmp_path):
    nights(tmp_path, [slower(136 / level) for level in (136, 136, 136, 126, 125, 136)])
    report = treeplay.history(tmp_path).to_dict()
    [point] = report["points"]
    assert [(e["night"], e["verdict"]) for e in point["events"]] == [
        ("night-4", "regressed"),
        ("night-6", "improved"),
    ]
    trend = named(point["metrics"], "user_tok_s")
    assert trend["levels"] == pytest.approx(trend["values"], rel=0.01)
    assert report["verdict"] == "unchanged"


def test_a_slowdown_of_long_contexts_alone_is_caught_by_its_microbenchmark(tmp_path):
    base, new = nights(tmp_path, [{}, {"step_ms_per_mtok": 30}], calibrate=True, time_scale=50.0)
    [point] = treeplay.compare(base, new).points
    slower_cells = [cell.title for cell in point.cells if cell.verdict == "regressed"]
    assert (point.verdict, point.cause.blamed) == ("regressed", ["step_time"])
    assert len(slower_cells) == 1 and "512" not in slower_cells[0]


def test_tpot_has_no_floor_in_milliseconds(run_of, tmp_path):
    [point] = treeplay.compare(run_of("base"), simulate(tmp_path, 1, slower(1.33))).to_dict()[
        "points"
    ]
    tpot = named(point["metrics"], "tpot_p50_ms")
    assert (tpot["new"] - tpot["base"] < 10, tpot["verdict"]) == (True, "regressed")


def test_the_diagnostics_of_a_kernel_that_fell_back_fit_in_one_line(run_of, tmp_path):
    def night(name, run, kinds):
        log = {"lines": 99, "warnings": sum(kinds.values())}
        log["kinds"] = [{"text": text, "count": count} for text, count in kinds.items()]
        gpus = {"source": "dcgm", "count": 4, "sm_mhz": 1980.0, "joules_per_token": len(kinds)}
        path = copy(run, tmp_path / name) / "result.json"
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"server_log": log, "gpus": gpus})
        )
        return path.parent

    base = night("base", run_of("base"), {"An old one": 2})
    new = night("new", run_of("step_time"), {"SGLANG_X is deprecated": 60, "An old one": 3})
    assert diagnostics_lines(treeplay.compare(base, new).points[0].evidence) == [
        'New warning: "SGLANG_X is deprecated"',
        "Diagnostics: SM clock unchanged at 1,980 MHz; CUDA graph coverage unchanged at 100.0%; "
        "energy per token 1.00 J -> 2.00 J.",
    ]
