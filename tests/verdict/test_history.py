import random
import re

import pytest

from tests.verdict.simulated_runs import copy


def write_nights(run, folder, levels):
    noise = random.Random(1)
    for night, level in enumerate(levels, 1):
        tok_s = 5000 * level * noise.gauss(1, 0.003)
        copy(run, folder / f"night-{night}", records=False, output_tok_s=tok_s)


def events(report):
    return [(e["night"], e["kind"], e["verdict"]) for e in report["points"][0]["events"]]


def test_the_reports_put_the_worst_point_first(run_of, command, tmp_path):
    last_levels = {1: 1, 2: 0.9, 3: 1.3, 4: 0.6}  # by concurrency
    for night in range(8):
        for conc, level in last_levels.items():
            changes = {"settings__conc": conc, "output_tok_s": 5000 * (level if night > 4 else 1)}
            out = tmp_path / "nights" / f"night-{night}" / f"c{conc}"
            copy(run_of("base"), out, records=False, **changes)
    _, text = command("history", tmp_path / "nights", "--html", tmp_path / "page.html", text=True)
    page = (tmp_path / "page.html").read_text()
    assert re.findall(r"== conc=(\d)", text) == re.findall(r"<h2>conc=(\d)", page) == [*"4231"]


@pytest.mark.parametrize("before", [1, 2, 7])
def test_a_shift_is_dated_and_explained(before, run_of, command, tmp_path):
    names = (["base", "again"] * 4)[:before] + ["step_time"] * (before // 2 + 1)
    for night, name in enumerate(names, 1):
        when = {"labels": {"date": str(night)}, "window__start_unix": 86_400 * night}
        copy(run_of(name), tmp_path / f"night-{night}", **when)
    code, report = command("history", tmp_path)
    assert (code, events(report)) == (1, [(f"night-{before + 1}", "shift", "regressed")])
    event = report["points"][0]["events"][0]
    assert event["changes"][0]["key"] == "enable_w4a4_mxfp4_megamoe"
    assert event["cause"].startswith("Decode step time")


@pytest.mark.parametrize(
    ("levels", "code", "expected"),
    [
        ([1] * 20, 0, []),
        ([1] * 19 + [0.95], 1, [("night-20", "shift", "regressed")]),
        ([1] * 10 + [0.99] * 10, 0, []),
        (
            [1] * 6 + [0.9] * 3 + [1] * 6,
            0,
            [("night-7", "shift", "regressed"), ("night-10", "shift", "improved")],
        ),
        (
            [1] * 5 + [1.2] * 5 + [1.1] * 5,
            1,
            [("night-6", "shift", "improved"), ("night-11", "shift", "regressed")],
        ),
    ],
)
def test_the_exit_code_is_of_the_latest_level(levels, code, expected, run_of, command, tmp_path):
    write_nights(run_of("base"), tmp_path, levels)
    found, report = command("history", tmp_path)
    assert (found, events(report)) == (code, expected)


def test_a_slow_drift_is_reported_in_every_format(run_of, command, tmp_path):
    write_nights(run_of("base"), tmp_path, [1] * 10 + [1 - 0.007 * n for n in range(1, 11)])
    code, text = command("history", tmp_path, "--out", tmp_path / "out", text=True)
    assert code == 1
    assert any(f"slow drift from about night-{n} to" in text for n in (10, 11, 12))
    assert ["slow drift" in file.read_text() for file in (tmp_path / "out").iterdir()] == [True] * 4


def test_an_invalid_night_fails_only_while_it_is_the_latest(run_of, command, tmp_path):
    write_nights(run_of("base"), tmp_path, [1] * 3)
    copy(run_of("base"), tmp_path / "night-4", valid=False, output_tok_s=1)
    assert command("history", tmp_path)[0] == 1
    copy(run_of("base"), tmp_path / "night-5", output_tok_s=5000)
    code, report = command("history", tmp_path)
    assert (code, report["points"][0]["metrics"][0]["values"][3]) == (0, None)


def test_a_night_of_another_workload_is_left_out(run_of, command, tmp_path):
    write_nights(run_of("base"), tmp_path, [1] * 3)
    (tmp_path / "night-3").rename(tmp_path / "night-4")
    copy(run_of("base"), tmp_path / "night-3", workload__parts__seed=7, output_tok_s=9000)
    code, report = command("history", tmp_path)
    assert (code, events(report)) == (0, [])
    assert "--seed is 7 against 42" in report["notes"][0]


def test_a_last_night_with_no_run_is_a_regression_and_a_link_is_no_night(run_of, command, tmp_path):
    write_nights(run_of("base"), tmp_path, [1] * 3)
    (tmp_path / "latest").symlink_to(tmp_path / "night-3")
    (tmp_path / "night-4").mkdir()
    code, report = command("history", tmp_path)
    assert (code, report["nights"]) == (1, ["night-1", "night-2", "night-3", "night-4"])
