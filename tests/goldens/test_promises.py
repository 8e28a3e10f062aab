"""What a release offered keeps working, and what it stored keeps opening."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest

from tests.goldens import cases
from tests.support import COMMAND, ROOT

RELEASES = sorted(Path(__file__).parent.glob("v*"))
# These name the program that answers, not the one that stored the run.
OF_THE_READER = ("python", "aiperf_version")
# v1 saved text of --server-env in the clear. A mark is the first byte of the value's SHA-256.
CORRECTED_ENV = {"NOTE": "<redacted:a0>", "HF_TOKEN": "<redacted:6a>"}
CORRECTED = object()  # the key must stay, with any value
MAY_GROW = (".notes",)
# Earlier releases judged by another model. The points, the verdict on each change that they called
# and the size of that change must stay, and so must every key. The rest is judged anew.
TABLES = ("metrics", "cells", "factors")
JUDGED_ANEW = {
    "cause": ("summary", "request_time", "unexplained", "unexplained_share"),
    "events": ("cause", "metric", "change", "summary"),
    "noise": ("deviation", "source"),
    "starts": ("change",),
    "builds": ("change",),
}

# v1's `plan --like` took only the speeds, and so planned for one rank with pages of one token where
# the run had two with pages of 64, and without its cap on output and its time scale.
CORRECTED_IN_A_V1_PLAN = {
    "settings": ("time_scale", "dp_size", "page_size"),
    "hits": ("rate", "ideal", "by_tier", "host_tokens"),
}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def folder(release, tmp_path):
    return Path(shutil.copytree(release / "stored", tmp_path / "stored"))


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


class RowsByName(list):
    def assert_kept(self, new, place):
        rows = {row["name"]: row for row in new}
        for old in self:
            if old.get("verdict") == "regressed":
                assert rows[old["name"]]["change"] == pytest.approx(old["change"], abs=0.05), place
            assert old.keys() <= rows.get(old["name"], old).keys(), place


def assert_kept(old, new, place="$"):
    """A later release may add keys, and items at the end of some lists, and nothing else."""
    if old is CORRECTED:
        return
    if isinstance(old, RowsByName):
        old.assert_kept(new, place)
    elif isinstance(old, dict):
        assert isinstance(new, dict) and old.keys() <= new.keys(), place
        for key in old.keys() - OF_THE_READER:
            assert_kept(old[key], new[key], f"{place}.{key}")
    elif isinstance(old, list):
        new = new[: len(old)] if place.endswith(MAY_GROW) else new
        assert isinstance(new, list) and len(old) == len(new), place
        for number, pair in enumerate(zip(old, new, strict=True)):
            assert_kept(*pair, f"{place}[{number}]")
    else:
        assert type(new) is type(old), place
        assert new == (pytest.approx(old, 1e-6, 1e-9) if isinstance(old, float) else old), place


def correct_verdict(old, within=""):
    for item in old if isinstance(old, list) else ():
        correct_verdict(item, within)
    if not isinstance(old, dict):
        return
    for key, value in old.items():
        if key in TABLES:
            old[key] = RowsByName(value)
        else:
            correct_verdict(value, key)
    corrected = (*JUDGED_ANEW.get(within, ()), "metric", "last_base", "since", "paired_requests")
    if old.get("verdict") != "regressed":
        corrected += ("verdict", "summary")
    old |= dict.fromkeys(old.keys() & corrected, CORRECTED)


def correct_plan(old):
    old["assumptions"] = old["warnings"] = CORRECTED
    old["settings"] |= dict.fromkeys(CORRECTED_IN_A_V1_PLAN["settings"], CORRECTED)
    for curve in old["curves"]:
        for hit in (curve["unlimited"], *curve["points"]):
            hit |= dict.fromkeys(hit.keys() & CORRECTED_IN_A_V1_PLAN["hits"], CORRECTED)


@pytest.mark.parametrize(
    ("old", "new"), [({"a": 1}, {}), ([1], [1, 2]), (1, 1.0), (0.5, 0.501), (None, 0)]
)
def test_a_change_is_noticed(old, new):
    with pytest.raises(AssertionError):
        assert_kept({"value": old}, {"value": new})


def test_every_flag_is_still_offered(release, tmp_path):
    for name, flags in read(release / "expected" / "flags.json").items():
        assert_kept(flags, cases.flags_of(COMMAND, name, tmp_path), name)


@pytest.mark.parametrize("name", cases.ANSWERS)
def test_a_command_answers_as_it_did(name, release, folder):
    old = read(release / "expected" / f"{name}.json")
    if release.name == "v1" and name.startswith(("compare", "history")):
        correct_verdict(old["json"])
    if release.name == "v1" and name == "report-killed":  # it was called valid
        old["json"] |= {"valid": False, "invalid_reasons": [cases.SENTENCE]}
        old["exit_code"] = 1
    if release.name == "v1" and name == "plan-like":
        correct_plan(old["json"])
    if release.name == "v1" and name == "plan":  # it interpolated this size across a cliff
        for curve in old["json"]["curves"]:
            curve["collapse_tokens"] = curve["collapse_tokens"] and CORRECTED
    assert_kept(old, cases.answer(COMMAND, name, folder))


@pytest.mark.parametrize(
    ("name", "reasons", "warnings"),
    [
        ("report", [], ["prompt_count_differs"]),
        ("report-killed", ["killed"], ["killed", "prompt_count_differs"]),
    ],
)
def test_a_stored_run_has_the_warnings_that_it_had(name, reasons, warnings, folder):
    result = cases.answer(COMMAND, name, folder)["json"]
    assert (result["invalid_reason_codes"], result["warning_codes"]) == (reasons, warnings)


@pytest.mark.parametrize("name", cases.REQUESTS)
def test_the_same_flags_send_the_same_bytes(name, release, folder):
    old = read(release / "expected" / f"{name}.json")
    if release.name == "v1" and old["server"]["env"]:
        old["server"]["env"] |= CORRECTED_ENV
    assert_kept(old, cases.requests(COMMAND, name, folder))


def test_stored_results_fit_todays_schema(folder):
    validator = jsonschema.Draft202012Validator(read(ROOT / "docs" / "result.schema.json"))
    results = list(folder.rglob("result.json"))
    assert len(results) > 10
    for path in results:
        validator.validate(read(path))


@pytest.mark.slow
def test_a_new_run_is_compared_with_the_stored_nights(folder):
    cases.call(COMMAND, f"{cases.night(40)} --out nights/05", folder)
    (folder / "nights/05/result.json").write_text(
        json.dumps(
            read(folder / "nights/05/result.json") | {"valid": True}
        )  # on a busy machine too
    )
    done = cases.call(COMMAND, "compare nights/01 nights/05 --json", folder)
    [point] = json.loads(done.stdout)["points"]
    assert (done.returncode, point["verdict"]) == (1, "regressed")
    assert point["paired_requests"] > 0
    trends = json.loads(cases.call(COMMAND, "history nights --json", folder).stdout)
    assert trends["nights"] == ["01", "02", "03", "04", "05"]
    assert all("older treeplay" in note for note in trends["notes"])
    assert None not in trends["points"][0]["metrics"][0]["values"]


@pytest.mark.slow
def test_a_stored_sweep_is_resumed(folder):
    first, second = ((folder / f"sweep/conc-{n}/requests.jsonl").read_bytes() for n in (1, 2))
    cases.call(COMMAND, f"{cases.SWEEP} --out sweep --resume", folder)
    assert [row["status"] for row in read(folder / "sweep/sweep.json")["rows"]] == ["complete"] * 3
    assert (folder / "sweep/conc-1/requests.jsonl").read_bytes() == first
    assert (folder / "sweep/conc-2/.attempts/1/requests.jsonl").read_bytes() == second


@pytest.mark.slow
def test_a_run_stored_before_a_flag_existed_is_resumed(folder):
    manifest = read(path := folder / "killed/run.json")
    del manifest["settings"]["burstiness"]
    path.write_text(json.dumps(manifest))
    cases.call(COMMAND, f"{cases.KILLED} --out killed --resume", folder)
    assert read(folder / "killed/result.json")["status"] == "complete"


@pytest.mark.slow
def test_a_stored_killed_run_is_resumed(folder):
    saved = (folder / "killed/requests.jsonl").read_bytes()
    cases.call(COMMAND, f"{cases.KILLED} --out killed --resume", folder)
    assert read(folder / "killed/result.json")["status"] == "complete"
    assert (folder / "killed/.attempts/1/requests.jsonl").read_bytes() == saved
