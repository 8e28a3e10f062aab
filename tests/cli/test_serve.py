"""Test `--serve` with real processes: none is left behind, and no finished run is lost."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import time
import uuid

import psutil
import pytest

import treeplay as api
from tests.cli.test_faults import wait_for
from tests.support import COMMAND, treeplay
from treeplay.servers.launch.ports import free_port

pytestmark = pytest.mark.slow

SIM = f"{shlex.join(COMMAND)} sim --ttft-ms 200 --step-ms 20 --dp-size 1"
LOAD = ("--isl", 40, "--osl", 10, "--conc", 2, "--duration", 1, "--warmup-requests", 0)
# This script leaves a helper in its own group and one in another session; both ignore SIGTERM.
RECIPE = f"""
echo "starting $BUILD at conc $CONC with $HUB_TOKEN"
(trap '' TERM; exec sleep 600) &
[ -n "$STAYS_IN_GROUP" ] || setsid sh -c "trap '' TERM; exec sleep 600" &
[ "$BUILD" != slow ] || sleep 600
{SIM} --port "$PORT" &
wait $!
"""


class Scene:
    """Every process that is started here is known by a variable in its environment."""

    def __init__(self, folder):
        self.folder, self.out, self._mark = folder, folder / "out", uuid.uuid4().hex
        self.env = os.environ | {"SCENE": self._mark, "HUB_TOKEN": "sesame-4711-open"}

    def recipe(self, text):
        (self.folder / "serve.sh").write_text(text)
        return "--serve", f"sh {self.folder / 'serve.sh'} {{port}}"

    def run(self, *flags):
        return treeplay(*flags, "--out", self.out, env=self.env)

    def begin(self, *flags, **env):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        words = [*COMMAND, *map(str, flags), "--out", self.out]
        return subprocess.Popen(words, env=self.env | env, start_new_session=True, **quiet)

    def processes(self, word=""):
        return [
            each
            for each in psutil.process_iter(["environ", "cmdline"])
            if (each.info["environ"] or {}).get("SCENE") == self._mark
            and word in " ".join(each.info["cmdline"] or ())
        ]

    def read(self, name):
        return json.loads((self.out / name).read_text())

    def has(self, name, words=""):
        path = self.out / name
        return lambda: path.exists() and words in path.read_text()


@pytest.fixture
def scene(tmp_path):
    yield (made := Scene(tmp_path))
    for process in made.processes():
        with contextlib.suppress(psutil.Error):
            process.kill()


def test_a_sweep_goes_on_past_servers_that_fail_and_keeps_their_last_log_lines(scene):
    serve = scene.recipe(f"""
        echo "build $BUILD, conc $CONC, port $PORT $1, token $HUB_TOKEN"
        echo "WARNING: falling back to a slow kernel"
        case $BUILD in
        full) echo "torch.OutOfMemoryError: CUDA out of memory" >&2; echo "bye"; exit 1 ;;
        dies) {SIM} --port $PORT --fault death@0.3s; echo "RuntimeError: illegal access"; exit 3 ;;
        *) {SIM} --port $PORT & ;;
        esac""")
    done = scene.run(*LOAD, *serve, "--vary", "build=full,dies,../a b", "--json")
    rows = {row["labels"]["build"]: row for row in json.loads(done.stdout)["rows"]}
    assert (done.returncode, scene.processes()) == (1, [])
    assert rows["full"]["status"] == "failed"
    assert rows["full"]["reason"] == (
        "the server did not start (out of memory; exit code 1): "
        "OutOfMemoryError: CUDA out of memory"
    )
    assert scene.read("build-full_conc-2/result.json")["launch"]["last_words"][-1] == "bye"
    assert rows["dies"]["reason"].startswith("the server died (exit code 3): RuntimeError: illegal")
    good = scene.read(f"{rows['../a b']['path']}/result.json")
    assert (good["status"], good["requests"]["failed"]) == ("complete", 0)
    assert good["server_log"]["kinds"] == [{"text": "falling back to a slow kernel", "count": 1}]
    port = good["settings"]["url"][0].rpartition(":")[2]
    first_line = (scene.out / rows["../a b"]["path"] / "server.log").read_text().splitlines()[0]
    assert first_line == f"build ../a b, conc 2, port {port} {port}, token <redacted>"
    assert not [
        file for file in scene.out.rglob("*.*") if file.is_file() and b"sesame" in file.read_bytes()
    ]


def test_a_marker_in_the_command_the_environment_and_the_log_reaches_no_file_and_no_screen(scene):
    _, script = scene.recipe(f"""
        echo "SSH_KEY_BASE64=CANARY4abcdef"; echo "password = CANARY5abcdef"
        echo "Authorization: Token CANARY6abcdef"; echo "args: {{'api_key': ['CANARY7abcdef']}}"
        env; echo "WARNING: using $NOTE, $PLAIN and $*"
        [ $BUILD = bad ] && {{ printf "ValueError: cannot reach $NOTE $PLAIN $*"; exit 1; }}
        exec {SIM} --port $PORT --server-flag "argv=$*" --server-flag "hook=$HOOK"
        """)
    scene.env |= {"NOTE": "CANARY8abcdef", "PLAIN": "canaryword"}
    serve = "HF_TOKEN_READ=CANARY1abcdef HOOK=https://hooks.example.invalid/services/CANARY2abcdef"
    serve += f" {script} --redis redis://:CANARY3/abcdef@127.0.0.1:42998"
    done = scene.run(*LOAD, "--serve", serve, "--vary", "build=bad,good")
    assert "ValueError: cannot reach <redacted>" in done.stdout
    assert scene.read("build-good_conc-2/result.json")["requests"]["ok"] > 0
    files = {file: file.read_bytes() for file in scene.out.rglob("*") if file.is_file()}
    files["screen"] = (done.stdout + done.stderr).encode()
    assert [name for name, content in files.items() if b"canary" in content.lower()] == []


def test_resume_tries_a_failed_launch_again_and_refuses_an_edited_script(scene):
    good = f"[ -e {scene.folder}/image-$BUILD ] || exit 1; exec {SIM} --port $PORT"
    flags = "ab", *LOAD, *scene.recipe(good), "--vary", "build=old,new", "--json"
    (scene.folder / "image-old").touch()
    assert json.loads(scene.run(*flags).stdout)["verdict"] == "regressed"
    scene.recipe(f"{good} --step-ms 1")
    done = scene.run(*flags, "--resume")
    assert (done.returncode, "serve.sh has been edited since" in done.stderr) == (2, True)
    scene.recipe(good)
    (scene.folder / "image-new").touch()
    with scene.begin(*flags, "--resume") as process:
        # A failed launch has run.json and result.json too, but only one that came up calibrates.
        wait_for(lambda: list(scene.out.glob("*_build-new/calibration.json")))
        process.kill()
    kept = [path.parent.name for path in scene.out.glob(".attempts/*/*/result.json")]
    assert sorted(kept) == ["002_build-new", "003_build-new", "004_build-new"]


def test_a_port_that_is_taken_is_refused_and_nothing_is_started(scene):
    with socket.create_server(("127.0.0.1", 0)) as other_server:
        url = f"127.0.0.1:{other_server.getsockname()[1]}"
        done = scene.run(*LOAD, *scene.recipe(f"touch {scene.folder}/ran"), "--url", url)
    assert (done.returncode, "is taken already" in done.stderr) == (2, True)
    assert not scene.out.exists() and not (scene.folder / "ran").exists()


def test_a_port_that_another_treeplay_waits_for_is_refused(scene):
    flags = *LOAD, *scene.recipe("echo loading; sleep 600"), "--url", f"127.0.0.1:{free_port()}"
    with scene.begin(*flags) as first:
        wait_for(scene.has("server.log", "loading"))
        second = treeplay(*flags, "--out", scene.folder / "second", env=scene.env)
        first.terminate()
    assert (second.returncode, "is taken already" in second.stderr) == (2, True)


def test_another_process_that_takes_the_port_during_the_launch_is_not_measured(scene):
    port = free_port()
    flags = *LOAD, *scene.recipe("echo loading; sleep 600"), "--url", f"127.0.0.1:{port}"
    with scene.begin(*flags) as process:
        wait_for(scene.has("server.log", "loading"))
        with subprocess.Popen(
            [*shlex.split(SIM), "--port", str(port)], env=scene.env
        ) as other_server:
            process.wait()
            assert other_server.poll() is None
            other_server.kill()
    assert (process.returncode, (scene.out / "result.json").exists()) == (2, False)


def test_a_server_that_never_gets_ready_is_given_up(scene):
    done = scene.run(*LOAD, *scene.recipe("echo loading weights; sleep 600"), "--wait-ready", 2)
    [reason, *_] = scene.read("result.json")["invalid_reasons"]
    assert (done.returncode, scene.processes()) == (1, [])
    assert reason.startswith("the server did not start (nothing was ready at http://127.0.0.1:")
    assert done.stdout.startswith("FAILED") and done.stdout.endswith("| loading weights\n")
    assert reason.endswith("in 2 s); its last line: loading weights")


SECOND = "build-second_conc-2"
STAGES = {
    "starting": ("slow", "build-slow_conc-2/server.log", "starting"),
    "under load": ("second", f"{SECOND}/requests.jsonl", "ok"),
    "stopping": ("second", f"{SECOND}/launch.json", ""),
}


@pytest.mark.parametrize(
    ("stage", "number"),
    [
        *((stage, signal.SIGKILL) for stage in STAGES),
        ("starting", signal.SIGINT),
        ("under load", signal.SIGTERM),
    ],
)
def test_treeplay_killed_at_any_stage_leaves_no_process_and_loses_no_run(scene, stage, number):
    second, *sign = STAGES[stage]
    stops = scene.folder / "stops"
    # The first build's helpers heed SIGTERM, so that only the second's stop takes its time.
    serve = scene.recipe(f'[ "$BUILD" != first ] || exec {SIM} --port "$PORT"\n{RECIPE}')
    flags = *LOAD, *serve, "--serve-stop", f"sh -c 'echo $BUILD >> {stops}'"
    with scene.begin(*flags, "--vary", f"build=first,{second}") as process:
        wait_for(scene.has(*sign))
        os.killpg(process.pid, number)
        if number != signal.SIGKILL:  # a second one does not wait for the server
            wait_for(lambda: stops.read_text().split() == ["first", second])
            time.sleep(0.2)
            os.killpg(process.pid, number)
    wait_for(lambda: not scene.processes(), limit_s=15)
    assert stops.read_text().split() == ["first", second]
    first = (scene.out / "build-first_conc-2/result.json").read_bytes()
    if number == signal.SIGKILL and second == "second":
        scene.recipe(f'exec {SIM} --port "$PORT"')
        done = scene.run(*flags, "--vary", "build=first,second", "--resume", "--json")
        assert [row["status"] for row in json.loads(done.stdout)["rows"]] == ["complete"] * 2
        assert ("point 2" in done.stderr) == (stage == "under load")
        edited = [text for text in json.loads(done.stdout)["warnings"] if "serve.sh" in text]
        assert len(edited) == (stage == "under load")
    assert (scene.out / "build-first_conc-2/result.json").read_bytes() == first


def test_the_process_group_ends_even_if_its_supervisor_is_killed_too(scene):
    flags = *LOAD, *scene.recipe(RECIPE), "--vary", "build=slow"
    with scene.begin(*flags, STAYS_IN_GROUP="1") as process:
        wait_for(lambda: len(scene.processes("sleep 600")) == 2 and scene.processes("read _"))
        [supervisor] = scene.processes("launch.supervisor")
        supervisor.suspend()
        process.kill()
        supervisor.kill()
    wait_for(lambda: not scene.processes(), limit_s=15)


@pytest.mark.parametrize(
    ("sign", "words"),
    [(("server.log", "starting"), "did not start"), (("requests.jsonl", "ok"), "died")],
    ids=["starting", "under load"],
)
def test_a_server_that_is_killed_fails_its_point_and_the_next_runs(scene, sign, words):
    pause = "sleep 600" if words == "did not start" else ""
    serve = scene.recipe(
        f'echo starting; [ "$BUILD" = next ] || {{ sleep 600 & {pause or "true"}; }}\n'
        f'exec {SIM} --port "$PORT"'
    )
    flags = *LOAD, "--duration", 3, *serve, "--vary", "build=killed,next"
    with scene.begin(*flags) as process:
        wait_for(scene.has(f"build-killed_conc-2/{sign[0]}", sign[1]))
        [supervisor] = scene.processes("launch.supervisor")
        min(supervisor.children(), key=lambda child: child.pid).kill()
    killed, following = scene.read("sweep.json")["rows"]
    assert (process.returncode, scene.processes(), following["status"]) == (1, [], "complete")
    assert killed["reason"].startswith(f"the server {words} (signal 9, Killed)")


def test_ab_killed_after_two_launches_resumes_from_them(scene):
    sim = f"{shlex.join(COMMAND)} sim --dp-size 1 --port {{port}} --server-flag kernel={{k}} {{k}}"
    flags = "ab", "--serve", sim, "--vary", "k=,--disable-radix-cache"
    flags += "--conc", 1, "--calibrate-for", 1
    with scene.begin(*flags) as process:
        wait_for(scene.has("003_k-disable-radix-cache/state.json"))  # it is being calibrated
        process.kill()
    assert [start["path"][:3] for start in scene.read("ab.json")["starts"]] == ["001", "002"]
    first = (scene.out / "001_k-none/result.json").read_bytes()
    assert "add --resume" in scene.run(*flags).stderr
    assert "--conc was 1 and is now 2" in scene.run(*flags, "--resume", "--conc", 2).stderr
    other_values = *flags[:4], "k=,--instant", *flags[5:]
    assert "--vary had other values" in scene.run(*other_values, "--resume").stderr
    assert "--label was" in scene.run(*flags, "--vary", "fixed=1", "--resume").stderr
    done = scene.run(*flags, "--resume", "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["verdict"], found) == (1, "regressed", scene.read("ab.json"))
    assert [start["reason"] for start in found["starts"]] == [None] * len(found["starts"])
    assert "launch 3: 003_k-disable-radix-cache; about " in done.stderr
    assert (scene.out / "001_k-none/result.json").read_bytes() == first
    assert json.loads(treeplay("report", scene.out, "--json").stdout) == found
    assert scene.processes() == []


def test_a_budget_cuts_off_a_launch_that_hangs(scene):
    done = scene.run("ab", *scene.recipe("sleep 600"), "--vary", "x=1,2", "--budget", 3)
    assert (done.returncode, "too short for one server launch" in done.stderr) == (2, True)
    assert "001_x-1 had not reached its load" in done.stderr
    assert scene.processes() == []


def test_a_budget_does_not_wait_for_a_stop_command_that_hangs(scene):
    stop = "--serve-stop", "sleep 599"
    done = scene.run("ab", *scene.recipe("sleep 600"), *stop, "--vary", "x=1,2", "--budget", 3)
    assert "--serve-stop is left to finish" in done.stderr and scene.processes("sleep 599")
    wait_for(lambda: not scene.processes("sleep 600"), limit_s=15)


def test_a_stop_command_that_fails_is_reported(scene):
    done = scene.run(*LOAD, "--serve", f"{SIM} --port {{port}}", "--serve-stop", "false")
    assert "--serve-stop ended with exit code 1" in done.stderr


def test_python_gets_the_same_answers(tmp_path, capfd):
    serve = f"{SIM} --port {{port}} --step-ms {{step}}"
    load = {"isl": 40, "osl": 10, "conc": 2, "duration": 1, "warmup_requests": 0, "serve": serve}
    found = api.tune(**load, vary={"step": [20, 200]}, out=tmp_path / "tune")
    assert (found.best.labels, found.confirmed) == ({"step": "20"}, True)
    assert found.best.command.startswith("PORT=") and found.best.command.endswith("--step-ms 20")
    assert api.open_run(tmp_path / "tune" / found.best.runs[0]).result.labels == {"step": "20"}
    assert capfd.readouterr() == ("", "")


def test_a_dry_run_shows_every_command_and_starts_none(scene):
    serve = "--serve", f"touch {scene.folder}/ran --api-key sesame-4711-shut {{x}}"
    done = scene.run("tune", *LOAD, *serve, "--vary", "x=a b,c", "--dry-run", "--json")
    assert [start["command"] for start in json.loads(done.stdout)["starts"]] == [
        f"PORT=30000 CONC=2 X={x} touch {scene.folder}/ran --api-key '<redacted>' {x}"
        for x in ("'a b'", "c")
    ]
    assert list(scene.folder.iterdir()) == []
