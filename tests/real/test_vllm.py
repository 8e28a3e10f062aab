"""Run treeplay against a real vLLM, and check it by the server's own counters."""

import json

import pytest

from tests.real import servers
from tests.real.replays import (
    ONCE,
    assert_counts_are,
    assert_tool_session_is_the_same_on_every_api,
    replay,
    replay_over,
    sessions,
)
from tests.support import treeplay

pytestmark = pytest.mark.one_core

DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}  # without it, vLLM neither shows its flags nor flushes
COUNTERS = {
    "requests": "vllm:request_success_total",
    "prompt": "vllm:prompt_tokens_total",
    "output": "vllm:generation_tokens_total",
    "cached": "vllm:prefix_cache_hits_total",
}


def main_job(folder, server):
    run = replay(folder, server, sessions(), *ONCE)
    counts = {count: run.increase(server, name) for count, name in COUNTERS.items()}
    assert_counts_are(run.result, **counts)
    assert (run.result["requests"]["ok"], run.result["tokens"]["output"]) == (28, 28 * 30)
    return run


@pytest.fixture(scope="module")
def server(host):
    config = {"profiler": "torch", "torch_profiler_dir": str(host.home / "profiles")}
    with servers.vllm(host, "--profiler-config", json.dumps(config), **DEV_MODE) as started:
        yield started


@pytest.fixture(scope="module")
def base(server, tmp_path_factory):
    return main_job(tmp_path_factory.mktemp("base"), server)


def test_the_main_job_needs_no_flag_and_counts_as_the_server_does(base):
    facts = base.result["server"]
    assert (facts["kind"], facts["version"]) == ("vllm", "0.36.0")
    assert base.result["prefix_hit"]["source"] == "counters"


def test_its_flags_its_pool_and_its_prefill_timings_are_read(server, base):
    facts = base.result["server"]
    # vllm.sh gives the pool 256 MiB, and a token takes 1,024 bytes.
    assert (facts["flags"]["max_num_seqs"], facts["kv_pool_tokens"]) == (32, 262_144)
    [rank] = base.result["server_metrics"]["series"]["ranks"].values()
    tokens, seconds = (sum(filter(None, rank[f"timed_prefill_{unit}"])) for unit in ("tokens", "s"))
    assert tokens == base.increase(server, "vllm:request_prefill_kv_computed_tokens_sum") > 0
    own_s = base.increase(server, "vllm:request_prefill_time_seconds_sum")
    assert seconds == pytest.approx(own_s, rel=0.01)


@pytest.mark.parametrize(
    ("api", "urge_to_stop", "hit_source"),
    [
        ("messages", {"stop_sequences": ["e"]}, "counters"),
        ("responses", {"logit_bias": {"2": 10}}, "usage"),  # Token 2 ends a reply.
    ],
    ids=["messages", "responses"],
)
def test_the_other_apis_count_as_the_server_does_and_force_the_length(
    server, tmp_path, api, urge_to_stop, hit_source
):
    flags = "--extra-body", json.dumps(urge_to_stop)
    result = replay_over(
        api, tmp_path, server, COUNTERS, sessions(out=10, system_tokens=128), *flags
    )
    assert (result["requests"]["ok"], result["tokens"]["output"]) == (28, 28 * 10)
    assert result["prefix_hit"]["source"] == hit_source
    assert "length_not_forced" not in result["warning_codes"]


def test_a_recorded_session_with_tools_is_the_same_on_every_api(server, tmp_path):
    assert_tool_session_is_the_same_on_every_api(tmp_path, server, COUNTERS)


def test_a_flush_makes_the_same_prompts_cold_again(server, tmp_path):
    def hits(*flags):
        flags = ("--once", "--time-scale", 0, "--cache-salt", "fixed", *flags)
        run = replay(tmp_path, server, sessions(1, out=2), *flags)
        return run.increase(server, "vllm:prefix_cache_hits_total")

    cold, warm, flushed = hits(), hits(), hits("--flush-cache")
    assert flushed == cold < warm


def test_its_profiles_are_found_with_no_flag(host, server, tmp_path):
    flags = "--url", server.url, "--conc", 1, "--calibrate-for", 3, "--isl", 512, "--osl", 1
    command = "calibrate", *flags, "--kernels", "--keep-profiles", "--out", tmp_path, "--json"
    result = json.loads(treeplay(*command, timeout=400).stdout)
    assert "no GPU kernels" in result["kernels"]["reason"]
    assert [file.name for file in tmp_path.glob("profiles/decode/*")] == ["rank0.trace.json.gz"]
    assert list((host.home / "profiles").iterdir()) == []


def test_a_cap_on_running_requests_is_blamed_on_the_queue(host, tmp_path):
    """Steps take 40 ms at any batch size, so only the wait for a place in the batch differs."""
    runs = []
    for most in (32, 2):
        with servers.vllm(
            host,
            "--max-num-seqs",
            most,
            "--enable-prompt-tokens-details",
            TINY_STEP_MS="40",
            **DEV_MODE,
        ) as started:
            runs.append(
                replay(tmp_path, started, sessions(8), "--once", "--conc", 8, "--time-scale", 0)
            )
            waited_s, count = (
                runs[-1].increase(started, f"vllm:request_queue_time_seconds_{each}")
                for each in ("sum", "count")
            )
    assert runs[1].result["prefix_hit"]["source"] == "usage"
    [point] = json.loads(treeplay("compare", *(run.path for run in runs), "--json").stdout)[
        "points"
    ]
    assert (point["verdict"], point["cause"]["blamed"]) == ("regressed", ["queueing"])
    assert [(each["key"], each["base"], each["new"]) for each in point["changes"]] == [
        ("max_num_seqs", 32, 2)
    ]
    queue = next(stage for stage in point["cause"]["stages"] if stage["name"] == "queue")
    assert queue["new"] == pytest.approx(1000 * waited_s / count, rel=0.05)


class TestTheRustFrontEndWithSpeculation:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, host):
        lookup = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
        config = json.dumps({"method": "ngram", "num_speculative_tokens": 3} | lookup)
        with servers.vllm(host, "--speculative-config", config, VLLM_USE_RUST_FRONTEND="1") as rust:
            yield rust

    def test_the_main_job_finds_its_tokenizer(self, server, tmp_path):
        result = main_job(tmp_path, server).result
        assert (result["server"]["kind"], result["prompts"]["sized_by"]) == ("vllm", "tokenizer")

    def test_the_acceptance_length_is_the_tokens_of_a_decode_step(self, server, tmp_path):
        """Requests run one at a time, so each step of the engine is a step of one request."""
        repeating = ("--extra-body", '{"logit_bias": {"1000": 100}}')
        traces = [{"id": name, "requests": [{"in": 100, "out": 20}]} for name in "abcd"]
        run = replay(tmp_path, server, traces, "--once", "--conc", 1, *repeating)
        decode_steps = run.increase(server, "vllm:iteration_tokens_total_count") - 4
        assert run.result["accept_length"]["mean"] == pytest.approx(4 * 19 / decode_steps)
        assert decode_steps < 4 * 19 / 2

    def test_a_missing_profiler_is_found_before_the_load(self, server, tmp_path):
        done = treeplay("calibrate", "--url", server.url, "--kernels", "--out", tmp_path)
        assert done.returncode == 2 and "start vLLM with --profiler-config" in done.stderr

    def test_a_refused_flush_makes_the_run_invalid_and_names_the_remedy(self, server, tmp_path):
        result = replay(tmp_path, server, sessions(1, out=2), *ONCE, "--flush-cache").result
        reasons = dict(zip(result["invalid_reason_codes"], result["invalid_reasons"], strict=True))
        assert "VLLM_SERVER_DEV_MODE=1" in reasons["cache_not_flushed"]
