"""treeplay against a real SGLang, checked by the server's own counters.

A start takes a minute, so each class shares one server, and its tests run in order.
"""

import importlib.util
import json
import threading
import time

import pytest

from benchmarks.round_trip import round_trip, sessions_in
from tests.real import sglang
from tests.record.launch import recorder
from tests.support import need, public_trace, treeplay
from treeplay.traces.corpus import Corpus

pytestmark = pytest.mark.alone

COUNTERS = ("generation_tokens", "cached_tokens", "prompt_tokens")
TIMES = ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
END_OF_TEXT = "2"  # its id; it decodes to no text


def session(name, blocks=12, out=60):
    def request(t, ids):
        return {"t": t, "api_time": 0.1, "in": 64 * len(ids) + 9, "out": out, "hash_ids": ids}

    def child(agent_id, own):
        turns = [request(1, [*root[:4], own]), request(1.2, [*root[:4], own, own + 1])]
        return {"type": "subagent", "agent_id": agent_id, "t": 1, "requests": turns}

    root = list(range(blocks))
    later = [request(2, [*root, 50]), request(2.2, [*root, 50, 51, 52])]
    requests = [request(0, root), child("a", 100), child("b", 200), *later]
    return {"id": name, "block_size": 64, "requests": requests}


@pytest.fixture
def replay(tmp_path):
    def run(url, traces, *flags, counted_at=None):
        """The result, with the increase of the server's counters under "increase"."""
        path = tmp_path / f"trace{len(list(tmp_path.iterdir()))}.jsonl"
        path.write_text("".join(json.dumps(trace) + "\n" for trace in traces))
        before = {name: sglang.counter(counted_at, name) for name in COUNTERS if counted_at}
        times = {name: sglang.timed(counted_at, name) for name in TIMES if counted_at}
        out = path.with_suffix("")
        treeplay("--trace", path, "--url", url, "--out", out, *flags, timeout=400)
        increase = {
            name: sglang.counter(counted_at, name) - count for name, count in before.items()
        }
        for name, (seconds, count) in times.items():
            seconds_now, count_now = sglang.timed(counted_at, name)
            increase[f"{name}_ms"] = 1000 * (seconds_now - seconds) / max(count_now - count, 1)
        return json.loads((out / "result.json").read_text()) | {"increase": increase, "path": out}

    return run


TRACES = [session(f"s{number}") for number in range(4)]
ONCE = ("--once", "--conc", 4, "--time-scale", 0)


def assert_counts_are_the_servers(result, requests=28, out=60):
    assert result["requests"] == {"ok": requests, "failed": 0, "cancelled": 0}
    tokens, increase = result["tokens"], result["increase"]
    assert tokens["output"] == increase["generation_tokens"] == requests * out
    assert tokens["cached"] == increase["cached_tokens"] > 0
    hit = increase["cached_tokens"] / increase["prompt_tokens"]
    assert result["prefix_hit"]["rate"] == pytest.approx(hit)
    assert not any("other traffic" in warning for warning in result["warnings"])


def assert_times_are_the_servers(result):
    """The server starts its clock only once it has read the request."""
    ours = result["first_output_ms"]["mean"], result["tpot_ms"]["mean"], result["e2e_ms"]["mean"]
    first_ms, token_ms, whole_ms = (result["increase"][f"{name}_ms"] for name in TIMES)
    print(f"first output, TPOT and end to end: {ours}, {first_ms, token_ms, whole_ms}")
    assert ours[0] == pytest.approx(first_ms, rel=0.2, abs=100)
    assert ours[1] == pytest.approx(token_ms, rel=0.1)
    assert ours[2] == pytest.approx(whole_ms, rel=0.1, abs=100)


def replay_silent(replay, url, bias, conc):
    """A bias of 12 makes most of the tokens silent, and one of 100 all of them."""
    traces = [{"id": f"q{n}", "requests": [{"in": 100, "out": 61}]} for n in range(conc)]
    forcing = json.dumps({"logit_bias": {END_OF_TEXT: bias}})
    result = replay(url, traces, "--once", "--conc", conc, "--extra-body", forcing, counted_at=url)
    assert result["requests"] == {"ok": conc, "failed": 0, "cancelled": 0}
    assert result["tokens"]["output"] == result["increase"]["generation_tokens"] == 61 * conc
    assert not any("count" in reason for reason in result["invalid_reasons"])
    assert_times_are_the_servers(result)
    return result


def calibrate(url, folder, conc):
    """The calibration, checked against the steps that the server timed itself."""
    flags = "--url", url, "--conc", conc, "--calibrate-for", 8, "--max-context", 2048
    done = treeplay(
        "calibrate", *flags, "--isl", 1024, "--osl", 1, "--out", folder, "--json", timeout=400
    )
    found = json.loads(done.stdout)["calibration"]
    print(found)
    # How many cells fit in the time depends on the machine.
    assert (done.returncode, [note for note in found["notes"] if "too long" not in note]) == (0, [])
    assert found["steps"][0]["batch"] == found["ranks"] == 2
    for cell in found["steps"]:
        assert cell["step_ms"] == pytest.approx(cell["server_step_ms"], rel=0.4)
    assert all(cell["hit"] > 0.9 for cell in found["prefills"])
    return found


class TestDpAttention:
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        flags = ("--tp-size", 2, "--dp-size", 2, "--enable-dp-attention")
        model = ("--model-path", sglang.model("qwen"))
        with sglang.server(*model, *flags, SGLANG_CPU_OMP_THREADS_BIND="0|1") as process:
            yield process

    def test_the_ranks_add_up_to_the_servers_counts_and_times(self, worker, replay):
        computed = 'mode="prefill_compute"'
        before = sglang.counter(worker.url, "realtime_tokens", computed)
        result = replay(worker.url, TRACES, *ONCE, counted_at=worker.url)
        prefilled = sglang.counter(worker.url, "realtime_tokens", computed) - before
        assert_counts_are_the_servers(result)
        assert_times_are_the_servers(result)
        assert (result["server"]["ranks"], result["server"]["kv_pool_tokens"]) == (2, 2 * 262144)
        assert result["server_metrics"]["counters"]["prefill_tokens"] == prefilled
        ranks = result["server_metrics"]["series"]["ranks"].values()
        decoded = [sum(filter(None, rank["decode_tokens"])) for rank in ranks]
        assert (sum(decoded), min(decoded) > 0) == (28 * (60 - 1), True)

    def test_a_calibration_gives_both_ranks_the_same(self, worker, tmp_path):
        def decoded():
            labels = (f'dp_rank="{rank}"[^}}]*mode="decode"' for rank in (0, 1))
            return [sglang.counter(worker.url, "realtime_tokens", label) for label in labels]

        before = decoded()
        assert calibrate(worker.url, tmp_path, 4)["is_pinned"]
        first, second = (now - then for now, then in zip(decoded(), before, strict=True))
        assert first == pytest.approx(second, rel=0.02) and first > 200


class TestBundledTokensAndAStrictTemplate:
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        template = ("--chat-template", sglang.SCRIPTS / "alternating.jinja")
        with sglang.server("--stream-interval", 20, "--context-length", 2048, *template) as process:
            yield process

    @pytest.mark.parametrize("conc", [4, 12], ids=["with running usage", "without"])
    def test_tokens_are_timed_and_not_chunks(self, worker, replay, conc):
        flags = ("--once", "--conc", conc, "--time-scale", 0)
        result = replay(worker.url, TRACES, *flags, counted_at=worker.url)
        assert_counts_are_the_servers(result)
        assert_times_are_the_servers(result)
        assert result["chunk_gap_ms"]["p50"] > 10 * result["tpot_ms"]["p50"]

    def test_bundles_of_silent_tokens(self, worker, replay):
        replay_silent(replay, worker.url, bias=14, conc=12)

    def test_a_prompt_that_only_the_template_makes_too_long_is_served(self, worker, replay):
        trace = {"requests": [{"in": 2004, "out": 40}]}
        result = replay(worker.url, [trace], "--once", counted_at=worker.url)
        assert (result["requests"]["ok"], result["increase"]["generation_tokens"]) == (1, 40)
        assert any("chat template fits" in warning for warning in result["warnings"])

    def test_two_messages_of_one_role_are_joined(self, worker, replay):
        # The second request keeps half of the first's reply, and the third adds to that half.
        blocks = ([1, 2], [1, 2, 3, 4, 5], [1, 2, 3, 6, 7, 8], [1, 2, 3, 6, 7, 8, 9, 10, 11])
        requests = [{"in": 64 * len(ids) + 9, "out": 100, "hash_ids": ids} for ids in blocks]
        trace = {"block_size": 64, "requests": requests}
        result = replay(worker.url, [trace], "--once", "--max-output", 4, counted_at=worker.url)
        assert result["server"]["template"]["alternates"]
        assert_counts_are_the_servers(result, requests=4, out=4)
        assert result["prefix_hit"]["rate"] == pytest.approx(
            result["prefix_hit"]["ideal"], abs=0.03
        )


class TestTwoRanksWithAForcedAcceptanceLength:
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        env = {"SGLANG_SIMULATE_ACC_LEN": "2.5", "SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
        with sglang.server("--dp-size", 2, *sglang.NGRAM, **env) as process:
            yield process

    def test_directly(self, worker, replay):
        result = replay(worker.url, TRACES, *ONCE, counted_at=worker.url)
        assert_counts_are_the_servers(result)
        assert result["accept_length"] == {
            "mean": pytest.approx(2.5, rel=0.05),
            "source": "details",
        }
        assert result["prompts"]["sized_by"] == "tokenizer"

    def test_a_calibration_tells_steps_from_acceptance(self, worker, tmp_path):
        cells = calibrate(worker.url, tmp_path, 2)["steps"]
        assert {cell["steps_from"] for cell in cells} == {"replies"}
        assert all(cell["accept_length"] == pytest.approx(2.5, rel=0.15) for cell in cells)

    @pytest.mark.parametrize(
        "flags", [(), ("--dp-aware", "--policy", "manual")], ids=["plain", "dp-aware"]
    )
    def test_through_the_router(self, worker, replay, flags):
        with sglang.router(worker, *flags) as front:
            result = replay(front.url, TRACES, *ONCE, counted_at=worker.url)
        assert_counts_are_the_servers(result)
        assert result["accept_length"] == {
            "mean": pytest.approx(2.5, rel=0.05),
            "source": "counters",
        }
        assert (result["server"]["kind"], result["server"]["flags"]["dp_size"]) == (
            "sglang-router",
            2,
        )
        ranks = result["server_metrics"]["series"]["ranks"].values()
        assert [sum(filter(None, rank["decode_tokens"])) > 0 for rank in ranks] == [True, True]


class TestHiCacheAndAShortQueue:
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        queue = ("--max-running-requests", 2, "--max-queued-requests", 8)
        with sglang.server(*sglang.HICACHE, *queue) as process:
            yield process

    def test_hits_are_split_by_tier(self, worker, replay):
        traces = [session(f"s{number}", blocks=28, out=4) for number in range(4)]
        host_before = sglang.counter(worker.url, "cached_tokens", 'cache_source="host"')
        result = replay(worker.url, traces, *ONCE, counted_at=worker.url)
        host = sglang.counter(worker.url, "cached_tokens", 'cache_source="host"') - host_before
        assert_counts_are_the_servers(result, out=4)
        assert host > 0
        expected = host / result["increase"]["prompt_tokens"]
        assert result["prefix_hit"]["by_tier"]["host"] == pytest.approx(expected)

    def test_a_full_queue_is_failures_in_the_servers_words(self, worker, replay):
        traces = [{"id": f"q{n}", "requests": [{"in": 100, "out": 40}]} for n in range(40)]
        result = replay(worker.url, traces, "--once", "--conc", 40)
        [failures] = result["failures"]
        assert (result["valid"], failures["message"]) == (False, "The request queue is full.")
        assert (
            result["tokens"]["output"]
            == 40 * result["requests"]["ok"]
            == 40 * (40 - failures["count"])
        )

    def test_output_that_the_pool_clips_is_reported(self, worker, replay):
        trace = {"requests": [{"in": 4000, "out": 400}]}
        result = replay(worker.url, [trace], "--once", "--max-context", 0)
        assert (result["valid"], "fell short" in result["warnings"][0]) == (False, True)


def shrunk(entry, turns=12):
    """Its first turns, or those beside its subagents. An id stands for 16 tokens, not for 64."""
    if "requests" not in entry:
        return entry | {"in": entry["in"] // 4}
    items = entry["requests"]
    places = [place for place, item in enumerate(items) if "requests" in item]
    kept = items[places[0] - 1 : places[0] + 4] if places else items[:turns]
    return entry | {"requests": [shrunk(each, 4) for each in kept]}


class TestPlain:
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        with sglang.server() as process:
            yield process

    def test_the_start_of_a_real_trace_has_its_length_and_reuse_twice_over(
        self, worker, replay, tmp_path
    ):
        path = public_trace("weka-607.jsonl.zst")
        context = 24_000
        tree = next(t for t in Corpus(str(path)).trees() if t.requests[3].input_tokens < context)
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
            result = replay(worker.url, [trace], "--once", "--time-scale", 0, counted_at=worker.url)
            assert_counts_are_the_servers(result, requests=4, out=4)
            hit, tokens = result["prefix_hit"], result["tokens"]
            assert hit["rate"] == pytest.approx(hit["recorded"], abs=0.005)
            # The template adds a system prompt, and five tokens to each message.
            assert 0 < tokens["prompt_counted"] - tokens["prompt_asked"] < 4 * 70

    @pytest.mark.parametrize("conc", [3, 12], ids=["with running usage", "without"])
    @pytest.mark.parametrize("bias", [12, 100])
    def test_silent_tokens_are_timed_as_the_server_times_them(self, worker, replay, bias, conc):
        result = replay_silent(replay, worker.url, bias, conc)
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
        before = [sglang.counter(worker.url, name) for name in COUNTERS]
        with recorder(worker.url, recording, *flags) as proxy:
            talk_on_every_route(proxy.url, tmp_path.name)
        time.sleep(1)
        served = [
            sglang.counter(worker.url, name) - n for name, n in zip(COUNTERS, before, strict=True)
        ]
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

    def test_a_server_killed_mid_run_ends_it_with_an_invalid_result(self, worker, replay):
        def kill_after_some_requests():
            before = sglang.counter(worker.url, "num_requests")
            while sglang.counter(worker.url, "num_requests") < before + 8:
                time.sleep(0.5)
            sglang.kill(worker)

        threading.Thread(target=kill_after_some_requests, daemon=True).start()
        result = replay(worker.url, TRACES, "--conc", 4, "--duration", "1h", "--start-range", "0,0")
        assert (result["status"], result["valid"]) == ("aborted", False)
        assert result["warnings"][0].startswith("the server died")
        assert min(result["requests"]["ok"], result["requests"]["failed"]) > 0
