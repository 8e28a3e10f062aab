"""Test folders that a bad copy, a kill or a full disk has left incomplete."""

import errno
import json
import shutil

import pytest

import treeplay
from tests.goldens import cases
from tests.metrics.runs import begin_run, request, write_run
from tests.support import COMMAND, ROOT
from treeplay.cli.main import main
from treeplay.errors import InputError
from treeplay.experiments.execution.resume import is_done
from treeplay.experiments.outputs import complete_outputs
from treeplay.replay.view import ProgressView
from treeplay.store import folder as store

STORED = ROOT / "tests/goldens/v1/stored"
CUTS = {
    "at a line's end": lambda data: data[: data.rindex(b"\n", 0, -1) + 1],
    "inside the last line": lambda data: data[:-9],
    "to nothing": lambda _: b"",
    "and filled with zeros": lambda data: data[:99].ljust(len(data), b"\0"),
}


def cut(file, how="at a line's end"):
    file.write_bytes(CUTS[how](file.read_bytes()))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def old_run(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "old")


@pytest.mark.parametrize("how", CUTS)
@pytest.mark.parametrize("name", ["requests.jsonl", "server.jsonl"])
def test_a_file_that_is_cut_short_is_refused_and_nothing_is_written(name, how, old_run, capsys):
    cut(old_run / name, how)
    before = files_in(old_run)
    for command in (["report"], ["export"], ["compare", str(STORED / "run")]):
        assert main([*command, str(old_run)]) == 2
        assert f"{old_run / name} is cut short" in capsys.readouterr().err
    with pytest.raises(InputError, match="cut short"):
        treeplay.open_run(old_run).requests()
    assert files_in(old_run) == before


@pytest.mark.parametrize("how", CUTS)
def test_a_run_counts_its_lines_so_that_it_needs_no_result(how, tmp_path):
    write_run(tmp_path, [request()] * 3)
    (tmp_path / "result.json").unlink()
    cut(tmp_path / "requests.jsonl", how)
    with pytest.raises(InputError, match="of the 3 lines"):
        treeplay.open_run(tmp_path)
    assert not is_done(tmp_path)


def test_a_file_with_more_lines_than_the_run_wrote_is_refused(tmp_path, capsys):
    write_run(tmp_path, [request()] * 3)
    (file := tmp_path / "requests.jsonl").write_bytes(file.read_bytes() * 2)
    assert main(["report", str(tmp_path)]) == 2
    assert "has 6 lines, but the run wrote 3" in capsys.readouterr().err


def test_a_finished_run_with_no_counts_and_no_result_cannot_end_inside_a_line(old_run):
    (old_run / "result.json").unlink()
    cut(old_run / "requests.jsonl", "inside the last line")
    with pytest.raises(InputError, match="middle of a line"):
        treeplay.open_run(old_run)


def test_other_line_ends_are_no_cut(old_run):
    file = old_run / "requests.jsonl"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert len(treeplay.open_run(old_run).requests()["play"]) == 57 + 5


def test_resuming_keeps_the_result_of_records_that_are_cut_short(old_run):
    cut(old_run / "requests.jsonl")
    before = files_in(old_run)
    assert is_done(old_run) and complete_outputs(old_run, ProgressView()).result.requests.ok == 57
    assert files_in(old_run) == before


def test_a_full_disk_leaves_no_half_made_folder(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store, "replace_file", fail)
    with pytest.raises(InputError, match="make room and add --resume"):
        begin_run(tmp_path)
    assert files_in(tmp_path) == {}


@pytest.mark.parametrize("manifest_bytes", [0, 100, None])
def test_a_point_that_never_started_has_not_run(manifest_bytes, tmp_path, capsys):
    sweep = shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    (sweep / "conc-3").mkdir()
    manifest = (sweep / "conc-1/run.json").read_bytes()
    (sweep / "conc-3/run.json").write_bytes(manifest[:manifest_bytes])
    assert not is_done(sweep / "conc-3")
    assert treeplay.open_sweep(sweep).warnings == ["not run: conc-3; --resume runs them"]
    assert main(["compare", str(sweep), str(sweep / "conc-1")]) == 0
    (sweep / "sweep.json").unlink()
    assert not treeplay.open_sweep(sweep).valid


def test_resuming_a_sweep_writes_a_result_that_a_kill_prevented(tmp_path):
    sweep = shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    (sweep / "conc-1/result.json").unlink()
    flags = cases.SWEEP.replace("--conc 1,2,3", "--conc 1")
    cases.call(COMMAND, f"{flags} --out sweep --resume", tmp_path)
    assert json.loads((sweep / "conc-1/result.json").read_text())["requests"]["ok"] == 24
    assert (sweep / "conc-1/report.html").exists()
