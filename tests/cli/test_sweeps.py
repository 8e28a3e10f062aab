"""Test sweeps, ramps, searches and `report`, as a user runs them against the simulator."""

import json
import signal
import socket
import subprocess
import time

import pytest

from tests.metrics.runs import request, unanswered, write_run
from tests.sim.launch import simulator
from tests.support import COMMAND, EXAMPLE, treeplay

pytestmark = pytest.mark.slow

SMALL = ("--isl", 256, "--osl", 4, "--warmup-requests", 0)
SESSIONS = ("--trace", EXAMPLE, "--time-scale", 0, "--max-output", 20, "--duration", 1.5)
ONE_RANK = "--dp-size 1 --prefill-tok-s 2000000"


def read(path):
    return json.loads(path.read_text())


def column(out, name):
    return [row[name] for row in read(out / "sweep.json")["rows"]]


def stopped(number, records, *args):
    """Send the signal once the file of records has a line, and the state has been saved since."""
    with subprocess.Popen([*COMMAND, *map(str, args)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (records.exists() and records.stat().st_size):
            time.sleep(0.02)
        time.sleep(1)
        process.send_signal(number)
    return process.returncode


@pytest.fixture
def no_server():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


def test_points_do_not_warm_each_other_even_with_one_salt(tmp_path):
    flags = ("--sim", "--sim-args=--dp-size 1", "--cache-salt", "s", "--requests", 4)
    done = treeplay(*SMALL, *flags, "--conc", "2,2,1", "--out", tmp_path, "--json")
    assert done.returncode == 0 and json.loads(done.stdout) == read(tmp_path / "sweep.json")
    assert column(tmp_path, "path") == ["conc-1", "conc-2", "conc-2_2"]
    assert column(tmp_path, "prefix_hit") == [0, 0, 0]
    assert (tmp_path / "sweep.csv").read_text().count("\n") == 4
    assert "conc-2_2/report.html" in (tmp_path / "report.html").read_text()
    again = treeplay(*SMALL, *flags, "--conc", "4,8", "--out", tmp_path)
    assert again.returncode == 2 and "already holds" in again.stderr


def test_a_sweep_goes_on_when_the_server_dies(tmp_path):
    flags = (*SMALL, "--conc", "1,2", "--out", tmp_path, "--sim")
    assert treeplay(*flags, "--sim-args=--fault death@0.1s").returncode == 1
    assert column(tmp_path, "valid") == [False, False]
    assert column(tmp_path, "status")[1] == "failed"
    assert read(tmp_path / "conc-2/result.json")["output_tok_s"] is None


def test_a_server_that_never_comes_up_leaves_points_that_resume_runs(tmp_path, no_server):
    flags = (*SMALL, "--requests", 2, "--conc", "1,2", "--out", tmp_path)
    assert treeplay(*flags, "--url", no_server, "--wait-ready", 0.1).returncode == 1
    assert treeplay(*flags, "--url", no_server, "--resume").returncode == 2
    assert column(tmp_path, "status") == ["failed", "failed"]
    with simulator() as url:
        assert treeplay(*flags, "--url", url, "--resume").returncode == 0


def test_no_server_at_the_start_leaves_nothing(tmp_path, no_server):
    done = treeplay(*SMALL, "--conc", "1,2", "--url", no_server, "--out", tmp_path / "out")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])


def test_an_unwritable_folder_is_refused_before_waiting(tmp_path, no_server):
    (tmp_path / "file").touch()
    done = treeplay(*SMALL, "--url", no_server, "--wait-ready", "--out", tmp_path / "file/out")
    assert done.returncode == 2 and "cannot write" in done.stderr


def test_resume_runs_only_what_an_interrupt_left(tmp_path):
    flags = (*SMALL, "--sim", "--conc", "1,2,3", "--duration", 2, "--out", tmp_path)
    assert stopped(signal.SIGINT, tmp_path / "conc-2/requests.jsonl", *flags) == 130
    assert column(tmp_path, "status") == ["complete", "interrupted"]
    assert "not run: conc-3" in treeplay("report", tmp_path).stdout
    first, second = ((tmp_path / f"conc-{n}/requests.jsonl").read_bytes() for n in (1, 2))

    changed = treeplay(*flags, "--resume", "--seed", 7)
    assert changed.returncode == 2 and "--seed was 42 and is now 7" in changed.stderr
    assert treeplay(*flags, "--resume").returncode == 0
    assert column(tmp_path, "status") == ["complete"] * 3
    assert (tmp_path / "conc-1/requests.jsonl").read_bytes() == first
    assert (tmp_path / "conc-2/.attempts/1/requests.jsonl").read_bytes() == second


def test_resume_knows_a_trace_by_its_content(tmp_path):
    def resumed(name, tokens):
        requests = [{"t": 0, "in": tokens, "out": 2, "hash_ids": [1]}]
        (tmp_path / name).write_text(
            json.dumps({"id": "a", "block_size": 64, "requests": requests})
        )
        flags = ("--once", "--sim", "--resume", "--out", tmp_path / "out")
        return treeplay("--trace", tmp_path / name, *flags)

    assert resumed("a.jsonl", 70).returncode == resumed("moved.jsonl", 70).returncode == 0
    assert "--trace holds other sessions" in resumed("a.jsonl", 80).stderr


def test_report_assembles_separate_runs(tmp_path):
    write_run(tmp_path / "a", [request()], label={"tp": "4"})
    write_run(tmp_path / "b", [unanswered("failed")], label={"tp": "8"})
    done = treeplay("report", tmp_path)
    assert done.returncode == 1 and "b invalid: 1 of 1 request failed" in done.stdout
    assert column(tmp_path, "config") == ["tp=4", "tp=8"]


def test_report_keeps_a_file_that_is_not_its_own(tmp_path):
    write_run(tmp_path / "a", [request()])
    (tmp_path / "report.html").write_text("mine")
    assert treeplay("report", tmp_path).returncode == 0
    assert (tmp_path / "report.html").read_text() == "mine"


def test_a_search_finds_the_size_of_the_batch(tmp_path):
    """A request beyond the batch waits for a whole reply, which takes over 0.8 s."""
    server = "--sim-args=--dp-size 1 --max-running-requests 3 --step-ms 10 --accept-length 1"
    flags = ("--isl", 64, "--osl", 100, "--warmup-requests", 0, "--duration", 0.5, "--sim", server)
    done = treeplay(*flags, "--search", "--conc", 6, "--slo", "ttft_max=500ms", "--out", tmp_path)
    assert done.returncode == 0 and "conc 3 meets the SLO, and 4 does not" in done.stdout


@pytest.mark.parametrize(
    ("cause", "limit", "steps"),
    [
        ("queue", "--max-running-requests 12", "1,24"),
        ("cache", "--max-total-tokens 120k", "1,24"),
        ("errors", "--max-running-requests 8 --max-queued-requests 6", "1,24,48"),
    ],
)
def test_a_ramp_names_the_limit_that_the_server_was_given(tmp_path, cause, limit, steps):
    server = f"--sim-args={ONE_RANK} {limit}"
    treeplay(*SESSIONS, "--ramp", "--conc", steps, "--sim", server, "--out", tmp_path)
    knee = read(tmp_path / "sweep.json")["knee"]
    assert (knee["load"], knee["gave_way"]) == (1, cause), knee["text"]
    assert column(tmp_path, "conc") == [1, 24]
