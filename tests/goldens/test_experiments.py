"""Calibrations, experiments and recordings that 97b96f4 stored keep opening, whole."""

import json
import os
import tarfile
from pathlib import Path

import pytest

import treeplay
from tests.goldens import cases
from tests.goldens.test_promises import assert_kept, correct_verdict, read
from tests.support import COMMAND

RELEASE = Path(__file__).parent / "97b96f4"
EXPECTED = read(RELEASE / "expected.json")
ANSWER_FILES = {"calibrated": "result", "calibration": "result"}
# The wording may change. What was measured, and what was decided, may not.
SENTENCES = {"lead", "summary", "notes", "warnings", "reason", "title", "purpose"}


@pytest.fixture
def folder(tmp_path):
    with tarfile.open(RELEASE / "stored.tar.xz") as archive:
        archive.extractall(tmp_path)
    return tmp_path / "stored"


def figures(value):
    if isinstance(value, dict):
        return {key: figures(item) for key, item in value.items() if key not in SENTENCES}
    return list(map(figures, value)) if isinstance(value, list) else value


def test_every_flag_is_still_offered(tmp_path):
    for name, flags in EXPECTED["flags"].items():
        assert_kept(flags, cases.flags_of(COMMAND, name, tmp_path), name)


@pytest.mark.parametrize("name", cases.EXPERIMENTS)
def test_a_stored_folder_is_rebuilt_with_the_answer_that_it_had(name, folder):
    old = read(folder / name / f"{ANSWER_FILES.get(name, name)}.json")
    done = cases.call(COMMAND, f"report {name} --json", folder)
    old = figures(old)
    if name in ("ab", "bisect"):
        correct_verdict(old)
    assert_kept(old, json.loads(done.stdout))
    assert (folder / name / "report.html").stat().st_size > 0


def test_stored_texts_get_their_codes_and_no_file_changes(folder):
    files = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    results = [treeplay.open_run(file.parent).result for file in files if file.name == "run.json"]
    failed = [result for result in results if result.labels == {"day": "2"}]
    assert failed and {each.invalid_reason_codes[0] for each in failed} == {"server_did_not_start"}
    codes = [code for result in results for code in result.warning_codes]
    assert len(codes) == sum(len(result.warnings) for result in results)
    assert "prompt_count_differs" in codes and "unclassified" not in codes
    assert files == {file: file.read_bytes() for file in files}


def test_a_stored_calibration_is_compared_with_a_stored_run(folder):
    [point] = treeplay.compare(folder / "calibration", folder / "calibrated").points
    step = next(row for row in point.cells if row.cell.kind == "step")
    assert step.base == pytest.approx(10, rel=0.2)  # the simulator's --step-ms


def test_a_stored_experiment_is_resumed_with_nothing_left_to_run(folder, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)  # so that its script cannot start a server
    before, old = sorted(folder.glob("ab/*/run.json")), read(folder / "ab/ab.json")
    done = cases.call(COMMAND, f"{cases.EXPERIMENTS['ab']} --out ab --resume --json", folder)
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (1, old["verdict"])
    assert sorted(folder.glob("ab/*/run.json")) == before


@pytest.mark.parametrize("name", EXPECTED["recordings"])
def test_a_stored_recording_is_read_as_it_was(name, folder):
    done = cases.call(COMMAND, f"inspect {name} --json", folder)
    assert_kept(EXPECTED["recordings"][name], cases.without_wording(json.loads(done.stdout)))
