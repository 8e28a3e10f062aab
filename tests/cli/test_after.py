"""Test `--after`, with the simulator as the server."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support import COMMAND, in_process, treeplay

pytestmark = pytest.mark.slow

LOAD = ("--isl", "100", "--osl", "4", "--requests", "4", "--warmup-requests", "0")
ASK = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1] + '/health').status)"


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def test_it_runs_against_each_launch_and_a_failure_fails_only_that_point(tmp_path):
    (script := tmp_path / "evaluate.sh").write_text(
        f'{shlex.join([sys.executable, "-c", ASK])} "$1" || exit 9\necho "$BUILD" >"$2/seen"\n'
        '[ "$BUILD" = good ] || { echo "accuracy 0.31"; exit 3; }\n'
    )
    launch = (
        "--serve",
        shlex.join([*COMMAND, "sim", "--port", "{port}"]),
        "--vary",
        "build=good,bad",
    )
    done = treeplay(
        *LOAD, *launch, "--after", f"sh {script} {{url}} {{out}}", "--out", tmp_path / "s"
    )
    bad, good = sorted(path.parent for path in (tmp_path / "s").glob("*/result.json"))
    assert (done.returncode, (good / "seen").read_text()) == (1, "good\n")
    assert result_in(good)["after"]["last_words"] == ["200"]
    assert "after_failed" not in result_in(good)["invalid_reason_codes"]
    assert (
        "--after failed with exit code 3 (see after.log): accuracy 0.31"
        in (result_in(bad)["invalid_reasons"])
    )


def test_no_secret_of_the_command_is_kept(tmp_path):
    secrets = "hunter2hunter2", "tok3nfromenv99"
    command = f"""sh -c 'echo "$@" $EVAL_TOKEN; exit 1' sh --api-key {secrets[0]}"""
    env = os.environ | {"EVAL_TOKEN": secrets[1]}
    done = treeplay(*LOAD, "--sim", "--after", command, "--out", tmp_path, env=env)
    saved = b"".join(path.read_bytes() for path in tmp_path.iterdir()).decode(errors="replace")
    assert "<redacted>" in (tmp_path / "after.log").read_text()
    assert not any(secret in saved + done.stdout + done.stderr for secret in secrets)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_a_run_that_is_stopped_during_it_is_invalid_and_resumes(tmp_path, stop):
    pid_file, out = tmp_path / "pid", tmp_path / "run"
    (script := tmp_path / "evaluate.sh").write_text(
        f"[ -f {pid_file} ] && exit 0\necho $$ >{pid_file}.new\nmv {pid_file}.new {pid_file}\n"
        "exec sleep 300\n"
    )
    flags = [*LOAD, "--sim", "--after", f"sh {script}", "--out", str(out)]
    with subprocess.Popen([*COMMAND, *flags], stderr=subprocess.DEVNULL) as process:
        while not pid_file.exists() and process.poll() is None:
            time.sleep(0.05)
        evaluation = psutil.Process(int(pid_file.read_text()))
        process.send_signal(stop)
    evaluation.wait(60)
    assert "killed" in json.loads(treeplay("report", out, "--json").stdout)["invalid_reason_codes"]
    treeplay(*flags, "--resume")
    assert result_in(out)["after"]["exit_code"] == 0


@pytest.mark.parametrize(
    ("command", "problem"),
    [("no-such-eval", "there is no program"), ("true > log", "no shell"), ("true {uri}", "{uri}")],
)
def test_a_command_that_cannot_work_is_refused_before_the_run(command, problem):
    done = in_process(*LOAD, "--sim", "--after", command)
    assert done.returncode == 2 and problem in done.stderr
