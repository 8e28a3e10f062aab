"""Test `treeplay calibrate` and `--calibrate`, over sockets."""

import json
import re
import signal
import subprocess
import time
import urllib.request

import pytest

import treeplay as api
from tests.replay.scripted import Scripted
from tests.replay.wire import DONE, FINISH, ROLE, TEXT, usage
from tests.sim.launch import simulator
from tests.support import COMMAND, EXAMPLE, treeplay

pytestmark = pytest.mark.slow

QUICK = ("--calibrate-for", 2, "--conc", 4)
# A calibration skips what it has no time to prefill. This is time for all, even on a busy machine.
AMPLE_S = 12
SMALL = "--dp-size 2 --context-length 8192 --stream-interval 1 --accept-length 1"


def calibrate(out, step_ms, *flags, seconds=AMPLE_S):
    sim = "--sim", f"--sim-args={SMALL} --step-ms {step_ms}"
    size = "--calibrate-for", seconds, "--conc", 4
    return treeplay("calibrate", *size, *sim, "--out", out, *flags)


def test_compare_and_history_take_calibrations_with_no_trace(tmp_path):
    first = json.loads(calibrate(tmp_path / "1", 4, "--json").stdout)
    assert (
        "Decode step (context 512, batch 4)"
        in calibrate(tmp_path / "2", 8, "--label", "image=b").stdout
    )
    assert (first["valid"], first["output_tok_s"], first["prefix_hit"]["rate"]) == (
        True,
        None,
        None,
    )
    assert first["calibration"]["steps"][0]["step_ms"] == pytest.approx(4.25, rel=0.2)
    assert first["calibration"]["is_pinned"]
    assert first["command"].startswith("treeplay calibrate --conc=4 ")
    done = treeplay("compare", tmp_path / "1", tmp_path / "2")
    lines = done.stdout.splitlines()
    assert (done.returncode, lines[3]) == (1, "Changed: label image: absent -> b.")
    assert lines[2].startswith("Why: Decode step time at equal load rose by")
    assert api.history(tmp_path).points[0].events[0].blamed[0] == "step_time"
    (tmp_path / "1" / "result.json").unlink()
    assert json.loads(treeplay("report", tmp_path / "1", "--json").stdout) == first


def test_the_run_that_follows_is_as_cold_and_counts_only_its_own(tmp_path):
    load = {"trace": EXAMPLE, "conc": 2, "once": True, "max_traces": 2, "max_output": 3}
    load |= {
        "time_scale": 0,
        "cache_salt": "fixed",
        "sim": True,
        "sim_args": "--dp-size 2 --step-ms 1 --prefill-tok-s 1e6",
    }
    plain = api.run(**load, out=tmp_path / "plain").result
    after = api.run(**load, out=tmp_path / "after", calibrate=True, calibrate_for=AMPLE_S).result
    assert after.calibration.trace_step and not plain.calibration
    assert after.tokens == plain.tokens
    for name in ("prompt_tokens", "cached_tokens", "requests"):
        assert len({getattr(run.server_metrics.counters, name) for run in (plain, after)}) == 1
    assert after.workload.fingerprint == plain.workload.fingerprint


def test_a_trace_of_real_text_is_timed_on_its_own_prompts(tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": f"teapot {n} " * 40 * n}]} for n in range(1, 5)
    ]
    (trace := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = json.loads(calibrate(tmp_path / "out", 4, "--trace", trace, "--json").stdout)
    cell = found["calibration"]["trace_step"]
    assert cell["is_of_trace"] and cell["batch"] == 4 and 100 < cell["context"] < 500
    assert cell["step_ms"] == pytest.approx(4.5, rel=0.3)


def test_the_cache_is_flushed_of_the_calibrations_own_prompts(tmp_path):
    with simulator(*SMALL.split(), "--step-ms", 4) as url:
        api.calibrate(url=url, conc=4, calibrate_for=1, flush_cache=True, out=tmp_path)
        with urllib.request.urlopen(f"{url}/metrics") as reply:
            held = re.findall(r"^sglang:kv_evictable_tokens\S* (\S+)", reply.read().decode(), re.M)
    assert set(map(float, held)) == {0}


def test_pd_disaggregation_is_detected_and_its_decode_ranks_are_loaded(tmp_path):
    with simulator(*SMALL.split(), "--step-ms", 4, "--prefill-ranks", 3) as url:
        result = api.calibrate(url=url, conc=4, calibrate_for=AMPLE_S, out=tmp_path).result
    assert (result.server.is_split, result.server.prefill_ranks) == (True, 3)
    assert (result.calibration.ranks, result.calibration.is_pinned) == (2, False)
    assert [cell.batch for cell in result.calibration.steps[:2]] == [2, 4]


async def refuse(call):
    call.reply(500, b'{"error": "key sk-very-secret is bad"}')


async def stop_early(call):
    await call.answer(step_s=0.001, tokens=min(call.asked, 5))


async def buffer(call):
    closing = FINISH + usage(call.prompt_tokens, call.asked, None) + DONE
    await call.stream(0.01, ROLE + TEXT * call.asked + closing)


@pytest.mark.parametrize(
    ("script", "words"),
    [(refuse, "HTTP 500"), (stop_early, "ignore_eos"), (buffer, "is a proxy buffering")],
)
def test_a_server_that_cannot_run_a_fixed_batch_gives_a_reason_and_no_figure(
    script, words, workspace
):
    with Scripted(script) as server:
        flags = "--url", server.url, "--api-key", "sk-very-secret", "--out", workspace.out
        done = treeplay("calibrate", *QUICK, *flags, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["calibration"]["steps"]) == (1, [])
    assert words in result["invalid_reasons"][0]
    assert "very-secret" not in done.stdout + done.stderr


def test_an_interrupted_calibration_is_no_baseline_and_is_resumed(tmp_path):
    words = ["calibrate", "--sim", f"--sim-args={SMALL} --step-ms 4", "--out", str(tmp_path)]
    with subprocess.Popen([*COMMAND, *words], stdout=subprocess.DEVNULL) as process:
        while not (tmp_path / "state.json").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
    result = api.open_run(tmp_path).result
    assert (process.returncode, result.status, result.valid) == (143, "interrupted", False)
    assert treeplay(*words, "--resume", "--calibrate-for", 1).returncode == 0


def test_a_log_and_an_exporter_are_checked_before_any_load(tmp_path):
    for flag, value in (
        ("--server-log", tmp_path / "absent.log"),
        ("--gpu-metrics", "127.0.0.1:1"),
    ):
        done = treeplay("calibrate", "--sim", flag, value, "--out", tmp_path / "out")
        assert (done.returncode, flag in done.stderr) == (2, True)
    assert not (tmp_path / "out").exists()


def test_new_warnings_reach_the_comparison_without_the_servers_secrets(tmp_path):
    (tmp_path / "env").write_text("DB_PASS=opensesame\n")
    old = "[2026-01-01 10:00:00 TP0] Falling back to the torch sampler\n"
    new = "[2026-01-02 10:00:01 TP{}] SGLANG_USE_X is deprecated; opensesame was ignored\n"
    for night, text in enumerate((old, old + "".join(map(new.format, range(60))))):
        (tmp_path / "log").write_text(text)
        diagnostics = "--server-log", tmp_path / "log", "--server-env", tmp_path / "env"
        calibrate(tmp_path / f"night-{night}", 4, *diagnostics, seconds=2)
    text = treeplay("compare", tmp_path / "night-0", tmp_path / "night-1").stdout
    assert text.splitlines()[4].startswith('New warning: "SGLANG_USE_X is deprecated')
    assert "60 x SGLANG_USE_X is deprecated" in text
    assert not any(b"opensesame" in path.read_bytes() for path in tmp_path.glob("night-*/*"))
