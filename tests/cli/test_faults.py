"""After a server fault, an interrupt or a full disk, the result must be kept and must say so."""

import asyncio
import base64
import contextlib
import json
import os
import pty
import resource
import signal
import subprocess
import time

import psutil
import pytest

from tests.replay.scripted import Scripted, sessions
from tests.replay.wire import DONE, FINISH, TEXT, error, usage
from tests.sim.launch import simulator
from tests.support import COMMAND, treeplay

pytestmark = pytest.mark.slow


def wait_for(condition, limit_s=60):
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


@contextlib.contextmanager
def running(workspace, url, *flags, **options):
    command = [*COMMAND, *map(str, workspace.flags(url, *flags))]
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    process = psutil.Popen(command, start_new_session=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def all_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


async def hang_after_20(call):
    await (call.answer() if call.number < 20 else call.until_closed())


def test_rejections_are_counted_on_screen_and_in_the_result(workspace):
    async def script(call):
        await call.answer() if call.number % 2 else call.reply(503, b'{"error": "busy\\u001b[2J"}')

    workspace.write(sessions(2, turns=5))
    with Scripted(script) as server:
        done = workspace.run(server.url, "--once")
    result = done.result
    assert (done.returncode, result["valid"], result["failure_rate"]) == (1, False, 0.5)
    assert result["requests"] == {"ok": 5, "failed": 5, "cancelled": 0}
    assert (result["ttft_ms"]["count"], result["failures"][0]["cause"]) == (5, "HTTP 503")
    assert done.stdout.startswith("INVALID")
    assert "5 failed (50%)" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr


def test_when_every_request_times_out_there_is_a_result_with_no_latency(workspace):
    workspace.write(sessions(3))
    with Scripted(lambda call: call.until_closed()) as server:
        done = workspace.run(server.url, "--once", "--conc", 3, "--request-timeout", 0.5)
    assert (done.returncode, done.result["requests"]["failed"]) == (1, 3)
    assert done.result["ttft_ms"]["p50"] is done.result["tpot_ms"]["p50"] is None


def test_a_failed_subagent_releases_its_parent(workspace):
    async def script(call):
        await (call.stream(TEXT, error("boom"), DONE) if call.number == 1 else call.answer())

    child = {"type": "subagent", "t": 1, "requests": [{"t": 1, "in": 50, "out": 5}]}
    workspace.write(
        [{"requests": [{"t": 0, "in": 50, "out": 5}, child, {"t": 2, "in": 50, "out": 5}]}]
    )
    with Scripted(script) as server:
        result = workspace.run(server.url, "--once", "--time-scale", 0).result
    assert result["requests"] == {"ok": 2, "failed": 1, "cancelled": 0}
    assert result["tokens"]["output"] == 10


def test_streams_that_outlast_the_window_count_their_tokens_and_are_no_failures(workspace):
    workspace.write(sessions(10, out=500))
    with Scripted(lambda call: call.answer(0.05, 0.1)) as server:
        result = workspace.run(server.url, "--conc", 10, "--duration", 4, "--grace", 0).result
        wait_for(lambda: server.open_calls == 0)
    assert result["requests"] == {"ok": 0, "failed": 0, "cancelled": 10}
    assert result["output_tok_s"] == pytest.approx(100, rel=0.1)
    assert result["tokens"]["output_estimated"] == result["tokens"]["output"]


def test_a_server_that_closes_idle_connections_causes_no_failure(workspace):
    workspace.write(sessions(20, turns=6, think_s=1.0))
    with Scripted(idle_s=1.0) as server:
        result = workspace.run(server.url, "--once", "--conc", 20).result
    assert result["requests"] == {"ok": 120, "failed": 0, "cancelled": 0}


def test_a_header_can_ask_for_a_new_connection_each_time(workspace):
    async def script(call):
        call.reply(200, TEXT + FINISH + usage(100, 5) + DONE)

    workspace.write(sessions(3))
    with Scripted(script) as server:
        workspace.run(server.url, "--once", "--header", "Connection: close")
    assert len({call.writer for call in server.calls}) == 3


def limit_files(soft, hard):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_500_streams_are_open_at_once_despite_a_low_soft_limit(workspace):
    async def script(call):
        while server.most_open_calls < 500:
            await asyncio.sleep(0.05)
        await call.answer()

    workspace.write(sessions(500))
    flags = ["--once", "--conc", 500, "--workers", 1, "--request-timeout", 30]
    with Scripted(script) as server:
        done = workspace.run(server.url, *flags, preexec_fn=limit_files(256, 1000))
    assert (done.result["requests"]["ok"], done.result["client"]["send_lag_ms"]["count"]) == (
        500,
        0,
    )


def test_a_hard_file_limit_is_refused_beforehand_with_the_remedy(workspace):
    with Scripted() as server:
        done = workspace.run(
            server.url, "--conc", 500, "--workers", 1, preexec_fn=limit_files(256, 256)
        )
    assert (done.returncode, server.calls, "ulimit" in done.stderr) == (2, [], True)


def test_a_dead_server_ends_the_run_early_with_a_result(workspace):
    async def script(call):
        await call.answer(0.01) if call.number < 10 else server.die()

    workspace.write(sessions(1, turns=9, think_s=0.02))
    with Scripted(script) as server:
        done = workspace.run(server.url, "--duration", "1h", "--start-range", "0,0")
    result = done.result
    assert (done.returncode, result["status"], result["requests"]["ok"]) == (1, "aborted", 10)
    assert result["warnings"][0].startswith("the server died")


def test_a_silent_server_ends_the_run_and_its_waits_are_reported(workspace):
    with Scripted(hang_after_20) as server:
        result = workspace.run(server.url, "--duration", "1h", "--stall-timeout", 2).result
    assert (result["valid"], "went silent" in result["warnings"][0]) == (False, True)
    assert (result["ttft_ms"]["still_waiting"], result["ttft_ms"]["max"] > 2000) == (1, True)


def test_a_key_that_only_the_chat_route_refuses_exits_with_2(workspace):
    async def script(call):
        call.reply(401, b'{"error": "Unauthorized"}')

    with Scripted(script) as server:
        done = workspace.run(server.url, "--duration", "1h")
    assert (done.returncode, "--api-key" in done.stderr) == (2, True)


def test_every_injected_fault_is_counted_as_the_simulator_counts_it(workspace):
    import urllib.request

    kinds = ("http503", "http500", "hangup", "error", "cut", "drop", "abort", "malformed")
    workspace.write(sessions(40, turns=10, out=30))
    with simulator("--instant", *(f"--fault={kind}=0.04" for kind in kinds)) as url:
        result = workspace.run(url, "--once", "--conc", 8).result
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"{url}/sim/stats"
        ) as page:
            outcomes = json.load(page)["outcomes"]
    assert all(outcomes[kind] for kind in kinds)
    failed = sum(outcomes[kind] for kind in kinds)
    assert result["requests"] == {"ok": 400 - failed, "failed": failed, "cancelled": 0}


def test_a_restart_makes_the_run_invalid(workspace):
    workspace.write(sessions(4, turns=5, out=200))
    with simulator("--ttft-ms", 5, "--step-ms", 5, "--fault", "restart@3s") as url:
        result = workspace.run(url, "--conc", 4, "--duration", 5, "--start-range", "0,0").result
    assert not result["valid"]
    assert "restarted" in result["warnings"][0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_gives_a_result_for_what_was_measured(workspace, number):
    with (
        Scripted(hang_after_20) as server,
        running(workspace, server.url, "--workers", 2) as process,
    ):
        wait_for(lambda: len(server.calls) == 21)
        workers = process.children()
        process.send_signal(number)  # and then the group, as `timeout` does
        os.killpg(process.pid, number)
        assert process.wait(60) == 128 + number
        assert len(workers) == 2
        assert all_gone(workers)
    result = workspace.result()
    assert (result["status"], result["requests"]) == (
        "interrupted",
        {"ok": 20, "failed": 0, "cancelled": 1},
    )
    assert result["invalid_reasons"] == []


def test_a_second_signal_exits_at_once(workspace):
    with Scripted(hang_after_20) as server, running(workspace, server.url) as process:
        wait_for(lambda: len(server.calls) == 21)
        process.children()[0].suspend()  # so that the first signal's wind-down waits
        process.send_signal(signal.SIGINT)
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert not (workspace.out / "result.json").exists()


def test_after_sigkill_no_worker_lives_and_report_rebuilds_the_result(workspace):
    async def script(call):
        await (call.answer(tokens=5) if call.number < 20 else call.answer(0, 0.02))

    workspace.write(sessions(1, out=5000))
    with Scripted(script) as server, running(workspace, server.url) as process:
        wait_for(lambda: len(server.calls) == 21)
        time.sleep(4)
        workers = process.children()
        process.kill()
        wait_for(lambda: all_gone(workers))
    with (workspace.out / "requests.jsonl").open("a") as log:
        log.write('{"play": 21, "la')
    result = json.loads(treeplay("report", workspace.out, "--json").stdout)
    assert result == workspace.result() and (workspace.out / "report.html").exists()
    assert (result["status"], result["requests"]) == (
        "aborted",
        {"ok": 20, "failed": 0, "cancelled": 1},
    )
    assert result["tokens"]["output"] - 100 == pytest.approx(200, abs=80)


def test_a_dead_worker_makes_the_run_invalid_and_its_records_are_kept(workspace):
    with Scripted(hang_after_20) as server, running(workspace, server.url) as process:
        wait_for(lambda: len(server.calls) == 21)
        process.children()[0].kill()
        assert process.wait(60) == 1
    result = workspace.result()
    assert result["requests"] == {"ok": 20, "failed": 1, "cancelled": 0}
    assert result["warnings"][0].startswith("client worker 0 died")


def test_a_hung_worker_makes_the_run_invalid(workspace):
    script = lambda call: call.answer(0.1)  # noqa: E731
    with (
        Scripted(script) as server,
        running(workspace, server.url, "--conc", 2, "--workers", 2) as process,
    ):
        wait_for(lambda: len(server.calls) > 4)
        process.children()[0].suspend()
        assert process.wait(90) == 1
    assert "stopped answering" in workspace.result()["warnings"][0]


def test_a_signal_between_the_points_of_a_sweep_ends_it(workspace):
    with (
        Scripted() as server,
        running(workspace, server.url, "--conc", "1,2,3", "--once") as process,
    ):
        wait_for((workspace.out / "conc-1" / "result.json").exists)
        process.terminate()
        assert process.wait(60) == 143
    assert not (workspace.out / "conc-3").exists()


def test_a_run_that_is_still_going_cannot_be_resumed_over(workspace):
    with Scripted(hang_after_20) as server, running(workspace, server.url):
        wait_for(lambda: len(server.calls) == 21)
        done = workspace.run(server.url, "--resume")
    assert (done.returncode, "still writing" in done.stderr) == (2, True)


def test_a_starved_client_makes_the_run_invalid_and_says_what_to_do(workspace):
    workspace.write(sessions(8, out=10))
    script = lambda call: call.answer(0.02, 0.005)  # noqa: E731
    with (
        Scripted(script) as server,
        running(workspace, server.url, "--conc", 8, "--duration", 3) as process,
    ):
        wait_for(lambda: server.calls)
        [worker] = process.children()
        for _ in range(8):
            worker.suspend()
            time.sleep(0.3)
            worker.resume()
            time.sleep(0.05)
        assert process.wait(60) == 1
    [reason] = workspace.result()["invalid_reasons"]
    assert reason.startswith("the client limited the run")
    assert "--workers" in reason


def test_a_closed_terminal_costs_nothing(workspace):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": "1", "CI": ""}
    options = {"stdout": theirs, "stderr": theirs, "env": env}
    script = lambda call: call.answer(0.2)  # noqa: E731
    with (
        Scripted(script) as server,
        running(workspace, server.url, "--duration", 3, **options) as process,
    ):
        os.close(theirs)
        shown = b""
        while b"acceptance length" not in shown:
            shown += os.read(ours, 4096)
        os.close(ours)
        assert process.wait(60) in (0, 1)
    assert b"36m" not in shown  # the figures' colour
    assert workspace.result()["status"] == "complete"


def test_a_full_disk_ends_the_run_and_keeps_what_was_written(workspace):
    def fill_early():
        resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))

    with Scripted() as server:
        done = workspace.run(server.url, "--duration", "1h", "--conc", 4, preexec_fn=fill_early)
    whole_lines = (workspace.out / "requests.jsonl").read_bytes().count(b"\n")
    assert (done.returncode, done.result["requests"]["ok"]) == (1, whole_lines)
    assert done.result["warnings"][0].startswith("cannot write the run folder")


def test_every_route_gets_the_key_and_no_secret_reaches_a_file_or_the_screen(workspace):
    secrets = [
        "key-12345678",
        "header-12345678",
        "pass-12345678",
        "query-12345678",
        "env-12345678",
        "own-12345678",
    ]

    async def script(call):
        echo = json.dumps({"error": f"bad {call.target} {call.headers} {secrets[5]}"})
        await call.answer() if call.number else call.reply(500, echo.encode())

    workspace.write(sessions(2))
    (workspace.folder / "env").write_text(f"HF_TOKEN={secrets[4]}\nSGLANG_FOO=1\n")
    pages = {"/server_info": {"version": "1", "admin_api_key": secrets[5]}, "/flush_cache": "ok"}
    with Scripted(script, pages) as server:
        url = f"http://me:{secrets[2]}@127.0.0.1:{server.port}?token={secrets[3]}"
        flags = ["--header", f"X-Auth: {secrets[1]}", "--server-env", workspace.folder / "env"]
        env = os.environ | {"OPENAI_API_KEY": secrets[0]}
        done = workspace.run(url, "--once", "--flush-cache", *flags, env=env)
    seen = [headers for _, headers in server.others] + [call.headers for call in server.calls]
    assert {headers["authorization"] for headers in seen} == {f"Bearer {secrets[0]}"}
    assert done.result["server"]["env"]["SGLANG_FOO"] == "1"
    written = done.stdout + done.stderr + "".join(f.read_text() for f in workspace.out.iterdir())
    forms = [*secrets, base64.b64encode(f"me:{secrets[2]}".encode()).decode()]
    assert [secret for secret in forms if secret in written] == []
