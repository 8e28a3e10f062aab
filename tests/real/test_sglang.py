"""treeplay against a real SGLang, checked by the server's own counters.

A start takes a minute, so each class shares one server, and its tests run in order.
"""

import json
import threading
import time

import pytest

from tests.real import sglang
from tests.support import public_trace, treeplay
from treeplay.traces.corpus import Corpus

pytestmark = pytest.mark.alone

COUNTERS = ("generation_tokens", "cached_tokens", "prompt_tokens")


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
        out = path.with_suffix("")
        treeplay("--trace", path, "--url", url, "--out", out, *flags, timeout=400)
        increase = {
            name: sglang.counter(counted_at, name) - count for name, count in before.items()
        }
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

    def test_a_disabled_cache_is_told_apart_and_explained(self, worker, replay):
        traces = [session(f"s{number}", blocks=60, out=8) for number in range(12)]
        flags = ("--once", "--conc", 2, "--time-scale", 0)
        base = replay(worker.url, traces, *flags)
        with sglang.server("--disable-radix-cache") as other:
            new = replay(other.url, traces, *flags)
        done = treeplay("compare", base["path"], new["path"])
        assert done.returncode == 1
        assert "disable_radix_cache" in done.stdout
        assert "Cause: Prefix hit fell" in done.stdout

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
