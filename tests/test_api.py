"""Test the Python API against the simulator."""

import asyncio
import gc
import json
import pickle
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy
import pandas
import psutil
import pytest

import treeplay
from tests.support import EXAMPLE, ROOT, in_process
from treeplay.replay.interpreter import tuned_for_timing

GOLDEN = ROOT / "tests" / "goldens" / "v1" / "stored"
KNOWN_TIMING = "--ttft-ms 200 --step-ms 5 --accept-length 1 --stream-interval 1"
# A short corpus is sized in a fraction of the time that the generated text takes.
QUICK = {"sim": True, "corpus": str(ROOT / "LICENSE")}
SMALL = {"isl": 200, "osl": 20, "conc": 4, "requests": 12, "warmup_requests": 0} | QUICK


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("api") / "run"
    return treeplay.run(**SMALL, sim_args=KNOWN_TIMING, workers=2, label={"tp": 8}, out=out)


def test_a_run_gives_the_typed_figures_of_its_result_file(run):
    saved = json.loads((run.path / "result.json").read_text())
    assert 200 <= run.result.ttft_ms.p90 == saved["ttft_ms"]["p90"] < 2000
    assert (run.result.requests.ok, run.result.client.workers) == (12, 2)
    assert run.result.labels == {"tp": "8"}
    assert treeplay.open_run(run.path).result.ttft_ms == run.result.ttft_ms


def test_records_go_straight_into_pandas(run):
    frame = pandas.DataFrame(run.requests())
    lines = list(map(json.loads, (run.path / "requests.jsonl").read_text().splitlines()))
    assert set(frame.columns) == {*lines[0], "ttft_ms", "tpot_ms", "e2e_ms"}
    assert frame.output_tokens.tolist() == [line["output_tokens"] for line in lines]
    assert frame.ttft_ms.quantile(0.9) == pytest.approx(run.result.ttft_ms.p90)
    assert frame.groupby("outcome").size().to_dict() == {"ok": 12}


def test_a_verdict_is_that_of_the_command(run):
    printed = json.loads(in_process("compare", run.path, run.path, "--json").stdout)
    compared = treeplay.compare(treeplay.open_run(run.path), run)
    assert (compared.verdict, compared.summary) == (printed["verdict"], printed["summary"])


def test_the_runs_of_the_first_release_open():
    saved = json.loads((GOLDEN / "run" / "result.json").read_text())
    opened = treeplay.open_run(GOLDEN / "run")
    assert opened.result.output_tok_s == saved["output_tok_s"]
    assert (pandas.DataFrame(opened.requests()).phase == "measure").sum() == sum(
        saved["requests"].values()
    )
    rows = json.loads((GOLDEN / "sweep" / "sweep.json").read_text())["rows"]
    for row, stored in zip(treeplay.open_sweep(GOLDEN / "sweep").rows(), rows, strict=True):
        assert {key: row[key] for key in stored} == stored  # later releases add keys


def test_a_sweep_gives_its_runs_and_a_row_for_each(tmp_path):
    sweep = treeplay.sweep(**SMALL | {"conc": [1, 2]}, sim_args="--instant", out=tmp_path)
    assert [run.result.settings.conc for run in sweep.runs] == [1, 2]
    assert pandas.DataFrame(sweep.rows()).requests_ok.tolist() == [12, 12]


def test_both_forms_work_inside_a_running_loop_and_leave_it_free(tmp_path):
    async def notebook():
        blocking = treeplay.run(**SMALL, sim_args="--instant", out=tmp_path / "a")
        task = asyncio.create_task(treeplay.run_async(**SMALL, workers=2, out=tmp_path / "b"))
        turns = 0
        while not task.done():
            await asyncio.sleep(0.01)
            turns += 1
        return blocking, await task, turns

    blocking, awaited, turns = asyncio.run(notebook())
    assert (blocking.result.requests.ok, awaited.result.requests.ok) == (12, 12)
    assert turns > 5


def test_the_values_of_python_and_numpy_keep_their_meaning(tmp_path):
    given = SMALL | {
        "extra_body": {"top_k": numpy.int64(5), "stop_token_ids": numpy.arange(2)},
        "conc": numpy.array(2),
        "once": numpy.False_,
        "grace": timedelta(minutes=1, milliseconds=500),
        "label": {"tp": numpy.int64(4), "note": None},
    }
    settings = treeplay.run(**given, sim_args="--instant", out=tmp_path).result.settings
    assert settings.extra_body == {"top_k": 5, "stop_token_ids": [0, 1]}
    assert (settings.conc, settings.once, settings.grace) == (2, False, 60.5)
    assert settings.label == {"tp": "4"}


def test_a_run_outlives_a_change_of_directory_and_a_pickle(monkeypatch, tmp_path):
    monkeypatch.chdir(GOLDEN)
    sweep = treeplay.open_sweep("sweep")
    monkeypatch.chdir(tmp_path)
    copy = pickle.loads(pickle.dumps(sweep))
    lines = (GOLDEN / "sweep/conc-1/requests.jsonl").read_text().splitlines()
    assert len(copy.runs[0].requests()["play"]) == len(lines)
    assert len(treeplay.open_sweep(copy).runs) == len(sweep.runs)


def test_a_result_gives_its_json_and_fits_on_a_screen(run):
    assert run.result.to_dict() == json.loads((run.path / "result.json").read_text())
    assert "output_tok_s=" in repr(run.result) and len(repr(run.result)) < 500
    assert "verdict='" in repr(treeplay.compare(run, run))


def test_what_is_no_path_is_an_input_error():
    with pytest.raises(treeplay.InputError, match="not a list"):
        treeplay.compare(GOLDEN / "run", [GOLDEN / "run"])


def test_runs_that_overlap_leave_the_interpreter_as_it_was():
    def tuning():
        return gc.get_threshold(), sys.getswitchinterval(), bool(gc.get_freeze_count())

    before, first, second = tuning(), tuned_for_timing(), tuned_for_timing()
    first.__enter__()
    during = tuning()
    second.__enter__()
    first.__exit__(None, None, None)
    assert tuning() == during != before
    second.__exit__(None, None, None)
    assert tuning() == before


def test_a_cancelled_run_is_saved_as_interrupted_and_leaves_no_process(tmp_path):
    async def cancelled():
        flags = {"trace": EXAMPLE, "conc": 2, "duration": "10m", "start_range": (0, 0)}
        task = asyncio.create_task(treeplay.run_async(**flags, **QUICK, out=tmp_path))
        while not (task.done() or (tmp_path / "state.json").exists()):
            await asyncio.sleep(0.05)
        task.cancel()
        await task

    before = psutil.Process().children()
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancelled())
    assert treeplay.open_run(tmp_path).result.status == "interrupted"
    assert set(psutil.Process().children()) <= set(before)


def test_a_script_with_no_main_guard_prints_nothing_and_keeps_its_signals(tmp_path):
    (tmp_path / "script.py").write_text(
        "import signal, treeplay\n"
        "handlers = lambda: [signal.getsignal(number) for number in signal.valid_signals()]\n"
        "before = handlers()\n"
        f"run = treeplay.run(**{SMALL!r}, workers=2)\n"
        "treeplay.compare(run, run, out='verdict')\n"
        "assert run.result.requests.ok == 12 and handlers() == before\n"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


# The kernel may hand a signal to any thread. One that the main thread blocks goes to another.
TO_ANOTHER_THREAD = """
import signal, threading
threading.Thread(target=threading.Event().wait, daemon=True).start()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
"""


@pytest.mark.parametrize("first", ["", TO_ANOTHER_THREAD], ids=["main thread", "another"])
def test_ctrl_c_in_a_script_saves_the_run_and_is_raised(first, tmp_path):
    options = {"trace": str(EXAMPLE), "duration": 30, "out": "run"} | QUICK
    # A shell starts its background jobs with the signal ignored.
    heeding = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code = f"{heeding}{first}import treeplay; treeplay.run(**{options})"
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.PIPE
    ) as child:
        while child.poll() is None and not (tmp_path / "run" / "state.json").exists():
            time.sleep(0.05)
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=60)[1].rstrip().endswith(b"KeyboardInterrupt")
    assert json.loads((tmp_path / "run" / "result.json").read_text())["status"] == "interrupted"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"workload": "1k1k", "concc": 2}, "concc: no such flag; did you mean conc"),
        ({"workload": "1k1k", "conc": 0}, "conc: it must be more than 0"),
        ({"workload": "1k1k", "duration": "soon"}, "duration: 'soon' is not a duration"),
        ({"workload": "2k"}, "workload: invalid choice"),
        ({"workload": "1k1k", "conc": [1, 2]}, "use treeplay.sweep"),
        ({"trace": Path("absent.jsonl")}, "absent.jsonl"),
        ({"workload": "1k1k", "concurrency": numpy.array([1, 2])}, "no such flag"),
        ({"workload": "1k1k", "extra_body": {"stop": {"a"}}}, "extra_body: JSON has no set"),
        ({"trace": ["a.jsonl", "b.jsonl"]}, "trace: name one file"),
        ({"workload": "1k1k", "label": {"a=b": 1}}, "label: a name cannot hold"),
        ({}, "nothing to send"),
    ],
)
def test_bad_input_raises_an_input_error_and_writes_nothing(options, words, tmp_path):
    with pytest.raises(treeplay.InputError, match=words):
        treeplay.run(**options, sim=True, out=tmp_path / "run")
    assert not any(tmp_path.iterdir())


def test_importing_costs_nothing_until_a_name_is_used():
    code = "import sys, treeplay; assert 'numpy' not in sys.modules; from treeplay import *; run"
    subprocess.run([sys.executable, "-c", code], check=True)
