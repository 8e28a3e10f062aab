"""Test `--kernels` over sockets, against a stand-in for SGLang's profiler."""

import itertools
import json

import pytest

from tests.sim.front import front
from tests.support import EXAMPLE, in_process, treeplay

pytestmark = pytest.mark.slow

LOAD = ("--isl", 300, "--osl", 4, "--requests", 4, "--warmup-requests", 0, "--calibrate-for", 3)


@pytest.fixture
def server():
    with front() as started:
        yield started


def run(server, out, *flags, conc=2):
    return treeplay(*LOAD, "--kernels", "--conc", conc, "--url", server.url, "--out", out, *flags)


def order_of(server):
    return [kind for kind, _ in itertools.groupby(server.log)]


def test_the_profiler_runs_only_after_the_load_and_leaves_a_table(server, tmp_path):
    written = []
    server.mount = lambda folder, mount=server.mount: written.append(mount(folder)) or written[-1]
    done = run(server, tmp_path, "--json")
    profiling = ["calibration", "profile"] * 2 + ["calibration"]
    assert order_of(server) == ["CUDA_PROFILER", "calibration", "load", *profiling]
    result = json.loads(done.stdout)
    decode, prefill = result["kernels"]["tables"]
    assert (decode["ranks"][0]["us"], prefill["ranks"][0]["us"]) == ([1000, 3000], [3000, 9000])
    assert result["server_metrics"]["counters"]["requests"] == result["requests"]["ok"] == 4
    run_prefix = written[0].name.partition("-check")[0]
    assert list(written[-1].glob(f"{run_prefix}*")) == []
    (tmp_path / "result.json").unlink()
    assert json.loads(treeplay("report", tmp_path, "--json").stdout) == result


def test_a_sweep_on_one_server_is_profiled_after_its_last_point(server, tmp_path):
    run(server, tmp_path, conc="1,2")
    assert "load" not in server.log[server.log.index("profile") :]
    for point in ("conc-1", "conc-2"):
        result = json.loads((tmp_path / point / "result.json").read_text())
        assert len(result["kernels"]["tables"]) == 2


def test_a_mapped_folder_gives_profiles_that_can_be_kept_and_compared(server, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    server.mount = lambda folder: shared / folder.removeprefix("/profiles").lstrip("/")
    for name, server.attention_us in (("base", 1000), ("new", 2000)):
        run(server, tmp_path / name, "--profile-dir", f"{shared}:/profiles", "--keep-profiles")
    assert list(shared.iterdir()) == []
    for inner in ("", "profiles/decode"):
        done = treeplay("kernels", tmp_path / "base" / inner, tmp_path / "new" / inner)
        assert done.stdout.startswith("Kernels: attention `flash_fwd_kernel` 1.00 -> 2.00 ms")


def test_a_missing_key_or_folder_is_found_before_any_request(server, tmp_path):
    def refusal(*flags):
        done = run(server, tmp_path / "run", *flags)
        assert done.returncode == 2 and not {"calibration", "load"} & set(server.log)
        return done.stderr

    server.admin_key = "admin-key-1234"
    assert "give the value of its --admin-api-key as --api-key" in refusal()
    key = "--api-key", server.admin_key
    assert "is not a readable folder" in refusal(*key, "--profile-dir", tmp_path / "missing")
    server.mount = lambda folder: tmp_path / "container"
    assert "name it with --profile-dir" in refusal(*key)


def test_a_later_refusal_to_profile_is_not_held_against_the_server(server, tmp_path):
    mount = server.mount
    server.mount = lambda folder: tmp_path / "lost" if "load" in server.log else mount(folder)
    run(server, tmp_path / "sweep", conc="1,2")
    result = json.loads((tmp_path / "sweep" / "conc-2" / "result.json").read_text())
    assert result["invalid_reason_codes"][0] == "client_failed"


def test_a_failure_after_the_load_is_only_a_warning(server, tmp_path):
    mount = server.mount
    server.mount = lambda folder: tmp_path / "lost" if "load" in server.log else mount(folder)
    result = json.loads(run(server, tmp_path / "run", "--json").stdout)
    assert "kernels_partial" in result["warning_codes"]
    assert (result["status"], result["kernels"]["tables"]) == ("complete", [])
    assert "kernels_partial" not in result["invalid_reason_codes"]


def test_the_simulator_and_stray_flags_are_refused():
    assert "simulator cannot be profiled" in treeplay(*LOAD, "--kernels", "--sim").stderr
    done = in_process("--trace", EXAMPLE, "--sim", "--keep-profiles")
    assert "--keep-profiles needs --kernels" in done.stderr
