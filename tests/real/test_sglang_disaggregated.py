"""Run treeplay through SGLang's router, with PD disaggregation behind it."""

import pytest

from tests.real import servers
from tests.real.replays import ONCE, assert_counts_are, replay, sessions

pytestmark = pytest.mark.one_core


@pytest.fixture(scope="module")
def deployment(host):
    with servers.disaggregated_sglang(host) as started:
        yield started


def test_the_main_job_needs_no_flag_and_counts_as_the_workers_do(deployment, tmp_path):
    router, prefill, decode = deployment
    run = replay(tmp_path, router, sessions(), *ONCE, workers=[prefill, decode])
    assert_counts_are(
        run.result,
        requests=run.increase(decode, "sglang:num_requests_total"),
        prompt=run.increase(prefill, "sglang:prompt_tokens_total"),
        output=run.increase(decode, "sglang:generation_tokens_total"),
        cached=run.increase(prefill, "sglang:cached_tokens_total"),
    )
    assert (run.result["requests"]["ok"], run.result["tokens"]["output"]) == (28, 28 * 30)
    facts = run.result["server"]
    assert (facts["kind"], facts["is_split"], facts["prefill_ranks"]) == ("sglang-router", True, 1)
    # Each worker has a pool of this size, and only the prefill worker's caches prefixes.
    assert (facts["kv_pool_tokens"], facts["decode_pool_tokens"]) == (262_144, 262_144)


def test_the_tiers_add_up_to_the_hit_when_requests_are_cancelled(deployment, tmp_path):
    """Each session's third reply outlasts the run, after a prompt with a larger hit."""
    turns = [
        {"in": 64 * blocks + 9, "out": out, "hash_ids": [*range(blocks)]}
        for blocks, out in [(8, 2), (12, 2), (13, 20_000)]
    ]
    traces = [{"id": name, "block_size": 64, "requests": turns} for name in "ab"]
    flags = ("--conc", 2, "--duration", 6, "--grace", 0, "--time-scale", 0, "--start-range", "0,0")
    result = replay(tmp_path, deployment[0], traces, *flags, workers=[]).result
    assert result["requests"] == {"ok": 4, "failed": 0, "cancelled": 2}
    hit = result["prefix_hit"]
    assert sum(hit["by_tier"].values()) == pytest.approx(hit["rate"]) and hit["rate"] > 0
