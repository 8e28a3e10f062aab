"""These tests use a real Ray cluster of two nodes. The last cuts one off, so order matters."""

import importlib.util
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import pytest

from tests.namespaces import need_namespaces
from tests.replay.ray_cluster import ADDRESS, HEAD, OTHER, cluster
from tests.support import COMMAND, need
from treeplay.errors import InputError
from treeplay.replay.send.ray_bridge import choose_nodes

pytestmark = pytest.mark.one_core

URL = f"http://{HEAD}:30000"
TTFT_MS = 200
LOAD = ["--isl", 300, "--osl", 20, "--conc", 4, "--warmup-requests", 0]
ENDLESS = [*LOAD, "--url", URL, "--ray", ADDRESS, "--duration", 600]
WORKER = "-m treeplay.replay.send.worker"


@pytest.fixture(scope="module")
def hosts():
    need(importlib.util.find_spec("ray"), "the package ray")
    need(shutil.which("openssl"), "openssl")
    need_namespaces()
    # The path must be short, since Ray's Unix sockets go below it.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, cluster(Path(folder)) as (head, other):
        timing = ["--ttft-ms", TTFT_MS, "--step-ms", 10]
        simulator = head.start(*COMMAND, "sim", "--host", HEAD, *timing)
        assert simulator.stdout.readline().startswith("listening")
        yield head, other
    simulator.communicate()


def finish(run, code):
    out, errors = run.communicate(timeout=100)
    assert run.returncode == code and "Traceback" not in errors, out + errors
    return out, errors


def complete(run):
    """Return the run's result from stdout. Only a busy test machine may make it invalid."""
    out, errors = run.communicate(timeout=100)
    assert out, errors
    result = json.loads(out)
    assert result["status"] == "complete"
    assert all("the client limited" in reason for reason in result["invalid_reasons"])
    return result


def records(folder):
    return [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]


def server_counts(head):
    fetch = f"import urllib.request as r; print(r.urlopen('{URL}/sim/stats').read().decode())"
    return json.loads(head.run(sys.executable, "-c", fetch))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def under_way(hosts, out):
    """Start an endless run. Return it and its coordinator once both workers have ended requests."""
    run = hosts[0].start(*COMMAND, *ENDLESS, "--json", "--out", out)
    log = out / "requests.jsonl"

    def have_both_sent():
        assert run.poll() is None, run.stderr.read()
        return log.exists() and all(f'"worker":{n}' in log.read_text() for n in (0, 1))

    wait_until(have_both_sent, 100)
    priorities = [[worker.nice() for worker in host.processes(WORKER)] for host in hosts]
    assert priorities == [[os.nice(0)], [os.nice(0)]]
    return run, psutil.Process(run.pid).children()[0]


def wait_until_nothing_is_left(hosts):
    words = [WORKER, "ray_bridge", "ray::Relay"]
    wait_until(lambda: not any(host.processes(word) for host in hosts for word in words), 20)


@pytest.fixture(scope="module")
def finished(hosts, tmp_path_factory):
    """Return a whole run's result, its records, and the growth of the simulator's counts."""
    head, out = hosts[0], tmp_path_factory.mktemp("ray") / "run"
    before = server_counts(head)
    flags = ["--url", URL, "--ray", ADDRESS, "--requests", 40, "--json", "--out", out]
    result = complete(head.start(*COMMAND, *LOAD, *flags))
    after = server_counts(head)
    growth = {name: after[name] - before[name] for name in ("received", "output_tokens_sent")}
    return result, records(out), growth


def test_each_node_gets_one_worker_by_default(finished):
    result, sent, _ = finished
    assert [process.get("host") for process in result["client"]["processes"]] == [HEAD, OTHER, None]
    assert {record["worker"] for record in sent} == {0, 1}


def test_the_merged_counts_are_the_servers_own(finished):
    result, sent, growth = finished
    assert result["requests"]["ok"] == len(sent) == growth["received"] == 40
    assert sum(record["output_tokens"] for record in sent) == growth["output_tokens_sent"]


def test_a_nodes_clock_offset_is_measured_within_its_stated_error(hosts, finished):
    need(hosts[1].clock_offset_s, "time namespaces")
    for host, worker in zip(hosts, finished[0]["client"]["processes"], strict=False):
        error_ms = abs(worker["clock_offset_ms"] - 1000 * host.clock_offset_s)
        assert error_ms <= worker["clock_error_ms"] < 50


@pytest.mark.parametrize("worker", [0, 1])
def test_times_from_either_node_are_right_and_on_the_coordinators_clock(finished, worker):
    sent = [record for record in finished[1] if record["worker"] == worker]
    assert TTFT_MS - 2 < median(r["first_token_ns"] - r["sent_ns"] for r in sent) / 1e6 < 300
    assert -50 < median(r["sent_ns"] - r["due_ns"] for r in sent) / 1e6 < 500


def test_nodes_send_the_bytes_of_a_local_run_and_get_the_private_ca(hosts, tmp_path):
    head = hosts[0]
    ca, key, log = head.home / "ca.pem", head.home / "key.pem", tmp_path / "bodies"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    head.run(*make.split(), f"subjectAltName=IP:{HEAD}", "-out", ca, "-keyout", key)
    script = Path(__file__).with_name("tls_front.py")
    assert head.start(
        sys.executable, "-P", script, HEAD, 443, 30000, ca, key, log
    ).stdout.readline()
    bodies = []
    for name, flags in [("local", []), ("ray", ["--ray", "auto", "--workers", 3])]:
        same = ["--url", f"https://{HEAD}", "--ca-cert", ca, "--requests", 12, "--cache-salt", "s"]
        complete(head.start(*COMMAND, *LOAD, *same, *flags, "--json", "--out", tmp_path / name))
        bodies.append([line.split() for line in log.read_text().splitlines()])
        log.write_text("")
    local, spread = bodies
    assert {sender for sender, _ in spread} == {HEAD, OTHER}
    assert sorted(digest for _, digest in spread) == sorted(digest for _, digest in local)
    assert len({digest for _, digest in local}) == 12


@pytest.mark.parametrize(
    ("flags", "message_part"),
    [
        (["--url", URL, "--ray", "local"], "never starts one"),
        (["--url", URL, "--ray", f"{HEAD}:6"], "no cluster answers"),
        (["--url", URL, "--ray", ADDRESS, "--workers", 5], "has 4 CPUs and the workers need 5"),
        (["--sim", "--ray", ADDRESS], f"the node {OTHER} cannot reach a server on this machine"),
    ],
)
def test_what_cannot_work_is_refused_before_any_load(hosts, tmp_path, flags, message_part):
    _, errors = finish(hosts[0].start(*COMMAND, *LOAD, *flags, "--out", tmp_path / "run"), 2)
    assert message_part in errors and not (tmp_path / "run").exists()


def test_auto_does_not_start_the_cluster_that_the_environment_asks_for(hosts):
    run = hosts[0].start(*COMMAND, *LOAD, "--url", URL, "--ray", "auto", RAY_ADDRESS="local")
    assert "never starts one" in finish(run, 2)[1]


def test_without_ray_the_remedy_is_named(hosts, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ray'] = None")
    run = hosts[0].start(*COMMAND, *ENDLESS, PYTHONPATH=str(tmp_path))
    assert "pip install ray" in finish(run, 2)[1]


def test_a_dependency_that_a_node_lacks_is_named_with_the_node(hosts):
    (absent := hosts[1].home / "msgspec.py").write_text("raise ImportError('no msgspec here')")
    try:
        _, errors = finish(hosts[0].start(*COMMAND, *ENDLESS), 2)
    finally:
        absent.unlink()
    assert f"on the node {OTHER}: no msgspec here; install" in errors


def test_ctrl_c_still_gives_a_result(hosts, tmp_path):
    run, coordinator = under_way(hosts, tmp_path / "run")
    coordinator.send_signal(signal.SIGINT)
    result = json.loads(finish(run, 128 + signal.SIGINT)[0])
    assert result["status"] == "interrupted"
    assert result["requests"]["ok"] > 0 == result["requests"]["failed"]
    wait_until_nothing_is_left(hosts)


def test_no_worker_outlives_a_killed_coordinator(hosts, tmp_path):
    run, coordinator = under_way(hosts, tmp_path / "run")
    coordinator.kill()
    run.communicate(timeout=20)
    wait_until_nothing_is_left(hosts)


def assert_invalid_with_records_kept(run, out):
    result = json.loads(finish(run, 1)[0])
    assert result["status"] == "aborted" and not result["valid"]
    assert "worker 1 died" in " ".join(result["invalid_reasons"])
    outcomes = {(r["outcome"], r["cause"]) for r in records(out) if r["worker"] == 1}
    assert outcomes == {("ok", None), ("failed", "worker died")}


def test_a_dead_actor_makes_the_run_invalid(hosts, tmp_path):
    run, _ = under_way(hosts, tmp_path / "run")
    hosts[1].processes(WORKER)[0].parent().kill()
    assert_invalid_with_records_kept(run, tmp_path / "run")
    wait_until_nothing_is_left(hosts)


def test_a_node_that_falls_silent_makes_the_run_invalid(hosts, tmp_path):
    run, _ = under_way(hosts, tmp_path / "run")
    hosts[1].run("ip", "address", "flush", "dev", "wire")
    assert_invalid_with_records_kept(run, tmp_path / "run")


def node(name, cpus, is_alive=True):
    return {"NodeManagerAddress": name, "Alive": is_alive, "Resources": {"CPU": cpus}}


@pytest.mark.parametrize(("count", "chosen"), [(None, "bc"), (1, "b"), (4, "bcbb")])
def test_workers_are_spread_over_the_live_nodes_that_have_a_cpu_left(count, chosen):
    nodes = [node("a", 0), node("b", 3.0), node("c", 1.0), node("d", 8.0, is_alive=False)]
    assert "".join(n["NodeManagerAddress"] for n in choose_nodes(nodes, count)) == chosen


def test_a_cluster_with_no_cpu_is_refused():
    with pytest.raises(InputError, match="has 0 CPUs"):
        choose_nodes([node("a", 0)], None)
