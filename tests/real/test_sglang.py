"""Run treeplay against a real SGLang, and check it by the server's own counters.

Each class shares one launch, which combines the server flags that do not hide each other.
"""

import importlib.util
import json
import threading
import time

import pytest

from benchmarks.round_trip import round_trip, sessions_in
from tests.real import servers
from tests.real.replays import (
    ONCE,
    assert_counts_are,
    assert_tool_session_is_the_same_on_every_api,
    replay,
    replay_over,
    sessions,
)
from tests.real.servers import total
from tests.record.launch import recorder
from tests.support import assert_repeats_agree_with, need, public_trace, treeplay
from treeplay.profiles.timeline import read_timeline
from treeplay.traces.trace_set import TraceSet

TIMES = ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
COUNTERS = {
    "requests": "sglang:num_requests_total",
    "prompt": "sglang:prompt_tokens_total",
    "output": "sglang:generation_tokens_total",
    "cached": "sglang:cached_tokens_total",
}
END_OF_TEXT = "2"  # its id; it decodes to no text
TWO_CORES = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
ADMIN_KEY = "admin-key-1234"
NGRAM = (
    *("--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", 4),
    *("--speculative-ngram-max-bfs-breadth", 1),
)
HICACHE = (
    *("--enable-hierarchical-cache", "--hicache-ratio", 8, "--hicache-io-backend", "direct"),
    *("--hicache-mem-layout", "layer_first", "--max-total-tokens", 4096, "--page-size", 1),
)


def single_requests(count, out):
    return [{"id": f"q{n}", "requests": [{"in": 100, "out": out}]} for n in range(count)]


def assert_counts_are_the_servers(run, worker, requests=28, out=30):
    counts = {count: run.increase(worker, name) for count, name in COUNTERS.items()}
    assert_counts_are(run.result, **counts)
    assert (counts["requests"], counts["output"]) == (requests, requests * out)


def assert_times_are_the_servers(run, worker):
    """The server starts its clock only once it has read the request."""
    ours = [run.result[name]["mean"] for name in ("first_output_ms", "tpot_ms", "e2e_ms")]
    first_ms, token_ms, whole_ms = (
        1000
        * run.increase(worker, f"sglang:{name}_seconds_sum")
        / run.increase(worker, f"sglang:{name}_seconds_count")
        for name in TIMES
    )
    print(f"first output, TPOT and end to end: {ours}, {first_ms, token_ms, whole_ms}")
    assert ours[0] == pytest.approx(first_ms, rel=0.2, abs=100)
    assert ours[1] == pytest.approx(token_ms, rel=0.1)
    assert ours[2] == pytest.approx(whole_ms, rel=0.1, abs=100)


def assert_accept_length_is_the_servers(run, worker):
    """A request's first token comes from its prefill, and each other one from a verify step."""
    tokens, requests, steps = (
        run.increase(worker, f"sglang:{name}_total")
        for name in ("generation_tokens", "num_requests", "spec_verify_calls")
    )
    assert run.result["accept_length"]["mean"] == pytest.approx((tokens - requests) / steps)
    assert 2 < (tokens - requests) / steps < 3  # To force 2.5, SGLang draws 2 or 3 for each step.


def replay_silent(folder, worker, bias, conc):
    """A bias of 12 makes most of the tokens silent, and one of 100 all of them."""
    forcing = json.dumps({"logit_bias": {END_OF_TEXT: bias}})
    flags = "--once", "--conc", conc, "--extra-body", forcing
    run = replay(folder, worker, single_requests(conc, 61), *flags)
    generated = run.increase(worker, "sglang:generation_tokens_total")
    assert run.result["requests"] == {"ok": conc, "failed": 0, "cancelled": 0}
    assert run.result["tokens"]["output"] == generated == 61 * conc
    assert "wrong_output_count" not in run.result["warning_codes"]
    assert_times_are_the_servers(run, worker)
    return run.result


def calibrate(url, folder, conc):
    """Return the calibration, checked against the steps that the server timed itself."""
    flags = "--url", url, "--conc", conc, "--calibrate-for", 8, "--max-context", 2048
    done = treeplay(
        "calibrate", *flags, "--isl", 1024, "--osl", 1, "--out", folder, "--json", timeout=400
    )
    found = json.loads(done.stdout)["calibration"]
    print(found)
    # How many microbenchmarks fit in the time depends on the machine.
    assert (done.returncode, [note for note in found["notes"] if "too long" not in note]) == (0, [])
    assert found["steps"][0]["batch"] == found["ranks"] == 2
    for step in found["steps"]:
        assert_repeats_agree_with(step, step["server_step_ms"], margin=1.5)
    assert all(prefill["hit"] > 0.9 for prefill in found["prefills"])
    return found


@pytest.mark.alone
class TestDpAttentionWithBundledTokens:
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls, host):
        model = ("--model-path", servers.installed("SGLang") / "tiny" / "qwen")
        ranks = ("--tp-size", 2, "--attn-dp-size", 2)
        flags = ("--stream-interval", 20, "--admin-api-key", ADMIN_KEY)
        with servers.sglang(host, *model, *ranks, *flags, **TWO_CORES) as server:
            yield server

    @pytest.mark.parametrize("conc", [4, 12], ids=["with running usage", "without"])
    def test_the_ranks_add_up_and_tokens_are_timed_and_not_chunks(self, worker, tmp_path, conc):
        flags = ("--once", "--conc", conc, "--time-scale", 0)
        run = replay(tmp_path, worker, sessions(out=60), *flags)
        result = run.result
        assert_counts_are_the_servers(run, worker, out=60)
        assert_times_are_the_servers(run, worker)
        assert result["chunk_gap_ms"]["p50"] > 10 * result["tpot_ms"]["p50"]
        assert (result["server"]["ranks"], result["server"]["kv_pool_tokens"]) == (2, 2 * 262144)
        prefilled = run.increase(worker, "sglang:realtime_tokens_total", 'mode="prefill_compute"')
        assert result["server_metrics"]["counters"]["prefill_tokens"] == prefilled
        ranks = result["server_metrics"]["series"]["ranks"].values()
        decoded = [sum(filter(None, rank["decode_tokens"])) for rank in ranks]
        assert (sum(decoded), min(decoded) > 0) == (28 * (60 - 1), True)

    def test_bundles_of_silent_tokens(self, worker, tmp_path):
        replay_silent(tmp_path, worker, bias=14, conc=12)

    def test_a_calibration_gives_both_ranks_the_same(self, worker, tmp_path):
        def decoded():
            labels = (f'dp_rank="{rank}"[^}}]*mode="decode"' for rank in (0, 1))
            return [
                total(worker.metrics(), "sglang:realtime_tokens_total", each) for each in labels
            ]

        before = decoded()
        assert calibrate(worker.url, tmp_path, 4)["is_pinned"]
        first, second = (now - then for now, then in zip(decoded(), before, strict=True))
        assert first == pytest.approx(second, rel=0.02) and first > 200

    def test_with_the_admin_key_every_rank_writes_a_profile(self, worker, tmp_path):
        """A CPU runs no kernels, but its profile has SGLang's own step marks."""
        flags = "--url", worker.url, "--conc", 2, "--calibrate-for", 4, "--isl", 512, "--osl", 1
        command = "calibrate", *flags, "--kernels", "--keep-profiles", "--out", tmp_path, "--json"
        refused = treeplay(*command)
        assert refused.returncode == 2 and "--admin-api-key as --api-key" in refused.stderr
        result = json.loads(treeplay(*command, "--api-key", ADMIN_KEY, timeout=400).stdout)
        assert "no GPU kernels" in result["kernels"]["reason"]
        files = sorted((tmp_path / "profiles" / "decode").iterdir())
        assert [file.name for file in files] == [f"TP-{n}-DP-{n}.trace.json.gz" for n in (0, 1)]
        for file in files:
            assert ("decode", 1) in {step[1:] for step in read_timeline(file).steps}


@pytest.mark.alone
class TestTwoRanksWithAForcedAcceptanceLengthAndAShortContext:
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls, host):
        flags = ("--dp-size", 2, "--context-length", 2048, *NGRAM)
        forced = {"SGLANG_SIMULATE_ACC_LEN": "2.5", "SGLANG_EXPOSE_OWN_ENV_VARS": "1"}
        with servers.sglang(host, *flags, **TWO_CORES, **forced) as server:
            yield server

    def test_its_answers_are_not_checked_and_it_cannot_be_profiled(self, worker, tmp_path):
        result = replay(tmp_path, worker, single_requests(1, 4), "--once", "--check-answers").result
        assert result["answers"]["reason_code"] == "accept_length_forced"
        refused = treeplay("calibrate", "--url", worker.url, "--kernels", "--out", tmp_path / "run")
        assert refused.returncode == 2 and "start SGLang with --admin-api-key" in refused.stderr

    def test_directly(self, worker, tmp_path):
        run = replay(tmp_path, worker, sessions(out=60), *ONCE)
        assert_counts_are_the_servers(run, worker, out=60)
        assert_accept_length_is_the_servers(run, worker)
        assert run.result["accept_length"]["source"] == "details"
        assert run.result["prompts"]["sized_by"] == "tokenizer"

    def test_a_calibration_tells_steps_from_acceptance(self, worker, tmp_path):
        steps = calibrate(worker.url, tmp_path, 2)["steps"]
        assert {step["steps_from"] for step in steps} == {"replies"}
        assert all(2 < step["accept_length"] < 3 for step in steps)

    @pytest.mark.parametrize(
        ("kind", "flags"),
        [("sglang-router", ""), ("sglang-router", "--dp-aware --policy manual"), ("smg", "")],
    )
    def test_through_a_router(self, host, worker, tmp_path, kind, flags):
        with servers.router(host, worker, *flags.split(), ROUTER=kind.replace("-", "_")) as front:
            run = replay(tmp_path, front, sessions(out=60), *ONCE, workers=[worker])
        assert_counts_are_the_servers(run, worker, out=60)
        assert_accept_length_is_the_servers(run, worker)
        accepted, facts = run.result["accept_length"], run.result["server"]
        # sglang-router drops the field that asks for each request's own figure.
        assert accepted["source"] == ("details" if kind == "smg" else "counters")
        assert (facts["kind"], facts["flags"]["dp_size"]) == (kind, 2)
        ranks = run.result["server_metrics"]["series"]["ranks"].values()
        assert [sum(filter(None, rank["decode_tokens"])) > 0 for rank in ranks] == [True, True]

    def test_a_prompt_that_only_the_template_makes_too_long_is_served(self, worker, tmp_path):
        run = replay(tmp_path, worker, [{"requests": [{"in": 2004, "out": 40}]}], "--once")
        generated = run.increase(worker, "sglang:generation_tokens_total")
        assert (run.result["requests"]["ok"], generated) == (1, 40)
        assert any("chat template fits" in warning for warning in run.result["warnings"])


@pytest.mark.one_core
class TestHiCacheWithNgramAShortQueueAndAStrictTemplate:
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls, host):
        queue = ("--max-running-requests", 2, "--max-queued-requests", 8)
        template = ("--chat-template", servers.SGLANG_KIT / "alternating.jinja")
        with servers.sglang(host, *HICACHE, *NGRAM, *queue, *template) as server:
            yield server

    def test_hits_are_split_by_tier(self, worker, tmp_path):
        run = replay(tmp_path, worker, sessions(blocks=28, out=4), *ONCE)
        assert_counts_are_the_servers(run, worker, out=4)
        from_host = run.increase(worker, "sglang:cached_tokens_total", 'cache_source="host"')
        expected = from_host / run.increase(worker, "sglang:prompt_tokens_total")
        assert run.result["prefix_hit"]["by_tier"]["host"] == pytest.approx(expected)
        assert from_host > 0

    def test_a_full_queue_is_failures_in_the_servers_words(self, worker, tmp_path):
        result = replay(tmp_path, worker, single_requests(40, 20), "--once", "--conc", 40).result
        [failures], served = result["failures"], result["requests"]["ok"]
        assert (result["valid"], failures["message"]) == (False, "The request queue is full.")
        assert (served, result["tokens"]["output"]) == (40 - failures["count"], 20 * served)

    def test_output_that_the_pool_cannot_hold_is_a_context_overflow(self, worker, tmp_path):
        trace = {"requests": [{"in": 4000, "out": 400}]}
        result = replay(tmp_path, worker, [trace], "--once", "--max-context", 0).result
        [failures] = result["failures"]
        assert (result["valid"], failures["cause"]) == (False, "context overflow")

    def test_two_messages_of_one_role_are_joined(self, worker, tmp_path):
        # The second request keeps half of the first's reply, and the third adds to that half.
        blocks = ([1, 2], [1, 2, 3, 4, 5], [1, 2, 3, 6, 7, 8], [1, 2, 3, 6, 7, 8, 9, 10, 11])
        requests = [{"in": 64 * len(ids) + 9, "out": 100, "hash_ids": ids} for ids in blocks]
        trace = {"block_size": 64, "requests": requests}
        run = replay(tmp_path, worker, [trace], "--once", "--max-output", 4)
        assert run.result["server"]["template"]["alternates"]
        assert_counts_are_the_servers(run, worker, requests=4, out=4)
        hit = run.result["prefix_hit"]
        assert hit["rate"] == pytest.approx(hit["ideal"], abs=0.03)

    def test_an_earlier_run_does_not_raise_ngrams_acceptance(self, worker, tmp_path):
        """NGRAM drafts from its earlier output. After a long prompt, a salt hardly changes that."""
        traces = [{"id": name, "requests": [{"in": 1500, "out": 40}]} for name in "ab"]
        flags = ("--once", "--conc", 2, "--extra-body", '{"temperature": 0}')
        first, second = (
            replay(tmp_path, worker, traces, *flags).result["accept_length"]["mean"]
            for _ in range(2)
        )
        assert second == pytest.approx(first, rel=0.25)  # a warm server doubles it


def shrunk(entry, turns=12):
    """Keep its first turns, or those beside its subagents, with 16 tokens to an id and not 64."""
    if "requests" not in entry:
        return entry | {"in": entry["in"] // 4}
    items = entry["requests"]
    places = [place for place, item in enumerate(items) if "requests" in item]
    kept = items[places[0] - 1 : places[0] + 4] if places else items[:turns]
    return entry | {"requests": [shrunk(each, 4) for each in kept]}


@pytest.mark.alone
class TestPlain:
    """The last test kills the server, so the order matters."""

    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls, host):
        with servers.sglang(host) as server:
            yield server

    def test_the_main_job_needs_no_flag_and_counts_as_the_server_does(self, worker, tmp_path):
        run = replay(tmp_path, worker, sessions(), *ONCE)
        assert_counts_are_the_servers(run, worker)
        assert_times_are_the_servers(run, worker)
        assert (run.result["server"]["kind"], run.result["server"]["version"]) == (
            "sglang",
            "1.0.1",
        )

    @pytest.mark.parametrize("api", ["messages", "responses"])
    def test_the_other_apis_count_as_the_server_does_and_cannot_force_the_length(
        self, worker, tmp_path, api
    ):
        result = replay_over(api, tmp_path, worker, COUNTERS, sessions(out=10, system_tokens=128))
        assert (result["requests"]["ok"], result["prefix_hit"]["source"]) == (28, "usage")
        assert "length_not_forced" in result["warning_codes"]

    @pytest.mark.parametrize(
        ("api", "field"), [("messages", "stop_sequences"), ("responses", "stop")]
    )
    def test_replies_that_stop_early_on_the_other_apis_are_counted_and_reported(
        self, worker, tmp_path, api, field
    ):
        """A random model hardly ever stops by itself, but it soon writes an e."""
        stop = ("--extra-body", json.dumps({field: ["e"]}))
        result = replay_over(api, tmp_path, worker, COUNTERS, sessions(1, out=60), *stop)
        assert result["tokens"]["stopped_early"] == 7
        assert any("not forced: 7 replies stopped early" in text for text in result["warnings"])

    def test_a_recorded_session_with_tools_is_the_same_on_every_api(self, worker, tmp_path):
        assert_tool_session_is_the_same_on_every_api(tmp_path, worker, COUNTERS)

    def test_the_start_of_a_real_trace_has_its_length_and_reuse_twice_over(self, worker, tmp_path):
        path = public_trace("weka-607.jsonl.zst")
        context = 24_000
        tree = next(t for t in TraceSet(str(path)).trees() if t.requests[3].input_tokens < context)
        requests = [
            {
                "t": r.recorded_s,
                "in": r.input_tokens,
                "out": 4,
                "hash_ids": [i + n for i, c in r.blocks for n in range(c)],
            }
            for r in tree.requests[:4]
        ]
        trace = {"block_size": tree.block_size, "requests": requests}
        for _ in range(2):
            run = replay(tmp_path, worker, [trace], "--once", "--time-scale", 0)
            assert_counts_are_the_servers(run, worker, requests=4, out=4)
            hit, tokens = run.result["prefix_hit"], run.result["tokens"]
            assert hit["rate"] == pytest.approx(hit["recorded"], abs=0.005)
            # The template adds a system prompt, and five tokens to each message.
            assert 0 < tokens["prompt_counted"] - tokens["prompt_asked"] < 4 * 70

    @pytest.mark.parametrize("conc", [3, 12], ids=["with running usage", "without"])
    @pytest.mark.parametrize("bias", [12, 100])
    def test_silent_tokens_are_timed_as_the_server_times_them(self, worker, tmp_path, bias, conc):
        result = replay_silent(tmp_path, worker, bias, conc)
        assert (result["ttft_ms"]["count"] == 0) == (bias == 100)

    def test_real_sessions_with_subagents_make_the_round_trip_through_the_proxy(
        self, worker, tmp_path
    ):
        """A CPU takes minutes for whole ones, so these are parts, at a quarter of the size."""
        sessions = sessions_in(public_trace("weka-607.jsonl.zst"), ["trace_0489", "trace_0274"])
        sessions = [shrunk(each) | {"block_size": 16} for each in sessions]
        first, second = round_trip(sessions, worker.url, tmp_path, ["--max-output", 3])
        hits = [each.result["prefix_hit"]["rate"] for each in (first, second)]
        print(first.shapes, hits)
        assert (first.outputs, first.shapes) == (second.outputs, second.shapes)
        assert all(children for _, children in first.shapes)
        assert hits[1] == pytest.approx(hits[0], abs=0.01)

    @pytest.mark.parametrize("flags", [[], ["--keep-text"]], ids=["hashes", "text"])
    def test_the_official_clients_are_recorded_on_every_route_and_replayed(
        self, worker, tmp_path, flags
    ):
        need(importlib.util.find_spec("anthropic"), "the extra `agents`")
        from tests.real.clients import talk_on_every_route

        recording = tmp_path / "recording.jsonl"
        before = worker.metrics()
        with recorder(worker.url, recording, *flags) as proxy:
            talk_on_every_route(proxy.url, tmp_path.name)
        time.sleep(1)
        names = (f"sglang:{kind}_tokens_total" for kind in ("generation", "cached", "prompt"))
        served = [total(worker.metrics(), name) - total(before, name) for name in names]
        found = json.loads(treeplay("inspect", recording, "--json").stdout)
        assert (found["sessions"], found["requests"], found["tokens_estimated"]) == (3, 6, False)
        assert [
            found["output_tokens"],
            found["logged_hit"]["cached_tokens"],
            found["input_tokens"],
        ] == served
        done = treeplay(
            "--trace", recording, "--url", worker.url, *ONCE, "--json", "--out", tmp_path / "run"
        )
        result = json.loads(done.stdout)
        assert (result["requests"]["ok"], result["tokens"]["output"]) == (6, served[0])
        assert result["prefix_hit"]["rate"] == pytest.approx(served[1] / served[2], abs=0.04)

    def test_a_server_killed_mid_run_ends_it_with_an_invalid_result(self, worker, tmp_path):
        def kill_after_some_requests():
            before = total(worker.metrics(), "sglang:num_requests_total")
            while total(worker.metrics(), "sglang:num_requests_total") < before + 8:
                time.sleep(0.5)
            worker.kill()

        threading.Thread(target=kill_after_some_requests, daemon=True).start()
        flags = ("--conc", 4, "--duration", "1h", "--start-range", "0,0")
        result = replay(tmp_path, worker, sessions(), *flags, workers=[]).result
        assert (result["status"], result["valid"]) == ("aborted", False)
        assert result["warnings"][0].startswith("the server died")
        assert min(result["requests"]["ok"], result["requests"]["failed"]) > 0
