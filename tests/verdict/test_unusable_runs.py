"""These tests cover killed, interrupted and invalid runs, and the order of nights."""

import json
import os
import shutil

import pytest

from tests.support import ROOT
from tests.verdict.simulated_runs import copy

STORED = ROOT / "tests/goldens/v1/stored"
ENDS = {"killed": {"status": "aborted"}, "interrupted": {"status": "interrupted"}}
INVALID = {"valid": False, "invalid_reasons": ["too many failed"]}
DAY_S = 86_400


def saved(path, **changes):
    return copy(STORED / "run", path, records=False, **changes)


def ramp(path, *concs, kind="ramp", **file):
    """Write a ramp whose last step is invalid."""
    for conc in concs:
        saved(path / str(conc), settings__conc=conc, **INVALID if conc == concs[-1] else {})
    plan = {"schema_version": 1, "plan": {"kind": kind}}
    (path / "sweep.json").write_text(json.dumps(plan | file))
    return path


@pytest.mark.parametrize("how", ENDS)
def test_a_run_that_ended_early_is_named_on_either_side(how, command, tmp_path):
    good, early = saved(tmp_path / "1"), saved(tmp_path / "2", **ENDS[how])
    code, text = command("compare", good, early, text=True)
    assert code == 1 and f"{how} in NEW after 2.0 s" in text
    code, text = command("compare", good, early, good, text=True)
    assert code == 0 and f"Left out: {early}, {how}" in text


def test_an_interrupted_baseline_is_better_than_none_and_a_killed_one_is_not(command, tmp_path):
    good, stopped = saved(tmp_path / "1"), saved(tmp_path / "2", **ENDS["interrupted"])
    for new in (good, saved(tmp_path / "3", **ENDS["interrupted"])):
        code, text = command("compare", stopped, new, text=True)
        assert code == 0 and "interrupted in BASE after 2.0 s" in text
    killed = saved(tmp_path / "4", **ENDS["killed"])
    assert command("compare", stopped, killed)[0] == 1
    code, error = command("compare", killed, good)
    assert code == 2 and "killed in BASE" in error


@pytest.mark.parametrize("how", ENDS)
def test_a_night_that_ended_early_fails_while_it_is_the_latest(how, command, tmp_path):
    saved(tmp_path / "1")
    saved(tmp_path / "2", output_tok_s=1, **ENDS[how])
    code, report = command("history", tmp_path)
    assert code == 1 and how in report["points"][0]["problem"]
    saved(tmp_path / "3")
    code, report = command("history", tmp_path)
    assert (code, report["points"][0]["metrics"][0]["values"][1]) == (0, None)
    assert how in report["notes"][0]


def test_a_stored_killed_run_does_not_pass(command):
    code, report = command("compare", STORED / "killed", STORED / "killed")
    assert code == 1 and report["points"][0]["problem"].startswith("killed in NEW")


@pytest.mark.parametrize(("steps", "code"), [((1, 2, 4), 0), ((1, 2, 4, 8), 0), ((1, 2), 1)])
def test_a_ramp_regresses_only_if_it_stops_sooner(steps, code, command, tmp_path):
    base, new = ramp(tmp_path / "1", 1, 2, 4), ramp(tmp_path / "2", *steps)
    assert command("compare", base, new)[0] == command("history", tmp_path)[0] == code


def test_a_new_point_of_a_plain_sweep_must_be_valid(command, tmp_path):
    base, new = saved(tmp_path / "1", settings__conc=1), ramp(tmp_path / "2", 1, 2, kind="sweep")
    assert command("compare", base, new)[0] == 1


def test_runs_that_are_all_invalid_do_not_pass(command, tmp_path):
    base, new = saved(tmp_path / "1", **INVALID), saved(tmp_path / "2", **INVALID)
    code, report = command("compare", base, new)
    assert code == 1 and report["points"][0]["problem"] == "invalid in NEW: too many failed"
    assert command("history", tmp_path)[0] == 1


def test_repeats_with_an_invalid_run_match_their_copy(command, tmp_path):
    for side in ("base", "new"):
        saved(tmp_path / side / "1")
        saved(tmp_path / side / "2", **INVALID)
    assert command("compare", tmp_path / "base", tmp_path / "new")[0] == 0
    assert command("compare", tmp_path / "base/1", tmp_path / "new")[0] == 1


def test_a_search_that_is_not_finished_has_no_answer_to_compare(command, tmp_path):
    answer = {"conc": 1, "missed_at": 2, "finished": True}
    whole = ramp(tmp_path / "1", 1, 2, kind="search", search=answer)
    part = ramp(tmp_path / "2", 1, 9, kind="search", search=answer | {"finished": False})
    for sides, code, place in (((whole, part), 1, "NEW"), ((part, whole), 0, "BASE")):
        found, report = command("compare", *sides)
        assert (found, report["points"][0]["problem"]) == (code, f"not finished in {place}")


@pytest.mark.parametrize(("found", "finished", "code"), [(8, True, 0), (2, True, 1), (8, False, 1)])
def test_nights_of_searches_are_judged_by_their_answers(found, finished, code, command, tmp_path):
    for night, conc, is_finished in (("1", 4, True), ("2", found, finished)):
        answer = {"conc": conc, "missed_at": conc + 1, "finished": is_finished}
        ramp(tmp_path / night, 1, conc, conc + 1, kind="search", search=answer)
    assert command("history", tmp_path, "--out", tmp_path / ".out")[0] == code


@pytest.mark.parametrize(
    "names",
    [
        ["12-27", "12-28", "12-29", "12-30", "12-31", "01-01", "01-02"],
        ["26-11", "27-11", "28-11", "29-11", "30-11", "01-12", "02-12"],
        ["job-7", "job-9", "job-8", "job-10", "job-11", "job-1", "job-2"],
    ],
)
def test_nights_are_in_the_order_in_which_they_ran(names, command, tmp_path):
    for day, name in enumerate(names):
        tok_s = 1000 + day % 2 if day < 5 else 580
        saved(tmp_path / name, window__start_unix=day * DAY_S, output_tok_s=tok_s)
    code, report = command("history", tmp_path)
    assert (code, report["nights"]) == (1, names)
    assert report["points"][0]["metrics"][0]["change"] == pytest.approx(-0.42, abs=0.001)


@pytest.mark.parametrize("apart_s", [0, DAY_S])
@pytest.mark.parametrize("empty", range(4))
def test_a_night_with_no_run_keeps_its_place_over_the_new_year(empty, apart_s, command, tmp_path):
    names = ["12-30", "12-31", "01-01", "01-02"]
    for day, name in enumerate(names):
        if day == empty:
            (tmp_path / name).mkdir()
        else:
            saved(tmp_path / name, window__start_unix=day * DAY_S)
        os.utime(tmp_path / name, (day * apart_s, day * apart_s))
    code, report = command("history", tmp_path)
    assert (code, report["nights"]) == (int(empty == 3), names)


def test_records_that_are_cut_short_do_not_hide_a_slower_night(run_of, command, tmp_path):
    for night, name in enumerate(("base", "prefix_hit")):
        copy(run_of(name), tmp_path / str(night), window__start_unix=night * DAY_S)
    (tmp_path / "0/requests.jsonl").write_text("")
    code, report = command("history", tmp_path)
    assert code == 1 and "requests.jsonl is cut short" in report["notes"][0]
    alone = shutil.copy(tmp_path / "0/result.json", tmp_path / ".alone.json")
    assert command("compare", tmp_path / "0", tmp_path / "1")[0] == 2
    assert command("compare", alone, tmp_path / "1")[0] == 1
