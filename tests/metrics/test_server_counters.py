import json

import msgspec
import pytest

from tests.servers.canned_server import capture
from tests.support import as_json
from treeplay.metrics.server.counters import summarize_server
from treeplay.servers.scraping.counters import Sample, read_sample

S = 1_000_000_000


def summarize(*scrapes, roles=None, end="end"):
    """Summarize one scrape per second. Each is a page, pages by source, or None if it failed."""
    samples = []
    for second, pages in enumerate(scrapes):
        mark = {len(scrapes) - 1: end, 0: "start"}.get(second)
        pages = pages if isinstance(pages, dict) else {"s": pages or ""}
        samples.append(read_sample(pages, roles or {}, second * S, mark))
    summary = summarize_server(iter(samples), 0, len(scrapes) * S)
    json.dumps(msgspec.to_builtins(summary), allow_nan=False)
    return as_json(summary)


def sglang(labels="", **totals):
    return "".join(f"sglang:{name}_total{{{labels}}} {n}\n" for name, n in totals.items())


def vllm(**totals):
    return sglang('engine="0"', **totals).replace("sglang", "vllm")


def started(seconds):
    return f'sglang:startup_time_seconds{{phase="scheduler_e2e"}} {seconds}\n'


def test_real_counters_with_speculation():
    summary = summarize(*(capture(f"sglang_ngram/metrics_{when}") for when in ("before", "after")))
    counters = summary["counters"]
    assert (counters["prompt_tokens"], counters["cached_tokens"]) == (10344, 8495)
    assert (counters["output_tokens"], counters["requests"]) == (130, 19)
    assert summary["accept_length"] == (130 - 19) / 61
    assert summary["exact"] and summary["counters_move_at_end"]


def test_real_hits_by_tier():
    pages = [capture(f"sglang_hicache/metrics_{when}") for when in ("before", "after")]
    summary = summarize(*pages)
    assert summary["hit_by_tier"] == {"device": 1499 / 13072, "host": 1499 / 13072}
    assert summary["hit_rate"] == 2998 / 13072
    assert (summary["counters"]["evicted_tokens"], summary["accept_length"]) == (7528, None)
    assert summary["peak"]["host_usage"] == 10119 / 32769


def test_no_hits_is_zero_on_real_sglang_but_unknown_without_its_other_counters():
    before = capture("sglang_ngram/metrics_before")
    after = capture("sglang_ngram/metrics_after").replace("sglang:cached_tokens_total", "gone")
    assert summarize(before, after)["hit_rate"] == 0
    assert summarize(sglang(prompt_tokens=0), sglang(prompt_tokens=9))["hit_rate"] is None


def test_acceptance_length_weighs_ranks_by_their_steps_and_ignores_earlier_traffic():
    def page(*ranks):
        return "".join(
            sglang(
                f'dp_rank="{rank}"', generation_tokens=900 + tokens, spec_verify_calls=50 + steps
            )
            for rank, (tokens, steps) in enumerate(ranks)
        )

    summary = summarize(page((0, 0), (0, 0), (0, 0)), page((0, 0), (200, 100), (1200, 300)))
    assert summary["accept_length"] == 3.5


def test_workers_add_up_although_one_is_idle():
    idle = capture("sglang_ngram/metrics_before")
    summary = summarize(
        {"a": sglang(prompt_tokens=5), "b": idle},
        {"a": sglang(prompt_tokens=1005, cached_tokens=810), "b": idle},
    )
    assert (summary["hit_rate"], summary["hit_by_tier"]) == (0.81, None)


def test_a_worker_that_has_served_nothing_yet_counts_as_zero():
    fresh = started(8.41711)
    pages = [{"a": sglang(prompt_tokens=n), "b": fresh} for n in (5, 25)]
    counters = summarize(*pages)["counters"]
    assert (counters["prompt_tokens"], counters["output_tokens"]) == (20, None)


def test_one_server_under_two_names_counts_once():
    pages = [capture(f"sglang_ngram/metrics_{when}") for when in ("before", "after")]
    summary = summarize(*({"by name": page, "by address": page} for page in pages))
    assert summary["counters"]["prompt_tokens"] == 10344
    assert len(summary["series"]["ranks"]) == 1


def test_prefill_and_decode_workers_count_a_request_once():
    def pages(n):
        shared = {"prompt_tokens": 1000 * n, "cached_tokens": 600 * n, "num_requests": n}
        return {
            "p": sglang('engine_type="prefill"', generation_tokens=n, **shared),
            "d": sglang('engine_type="decode"', generation_tokens=50 * n, **shared),
        }

    counters = summarize(pages(1), pages(3))["counters"]
    names = ("prompt_tokens", "cached_tokens", "output_tokens", "requests")
    assert [counters[name] for name in names] == [2000, 1200, 100, 2]


def test_vllm_has_its_own_formulas():
    after = {"prompt_tokens": 990, "prefix_cache_queries": 1000, "prefix_cache_hits": 600}
    after |= {"external_prefix_cache_hits": 100, "generation_tokens": 260}
    after |= {"spec_decode_num_drafts": 100, "spec_decode_num_accepted_tokens": 150}
    summary = summarize(vllm(**dict.fromkeys(after, 0)), vllm(**after))
    assert (summary["hit_rate"], summary["hit_by_tier"]) == (0.7, {"device": 0.6, "external": 0.1})
    assert (summary["accept_length"], summary["counters_move_at_end"]) == (2.5, False)


def test_real_vllm_has_the_acceptance_length_of_its_replies_and_times_its_prefill():
    # Four replies of 12, 12, 13 and 14 tokens took 24 steps. vLLM counts 32 accepted tokens.
    summary = summarize(capture("vllm/metrics_before"), capture("vllm/metrics_after"))
    assert summary["accept_length"] == (11 + 11 + 12 + 13) / 24
    assert summary["counters"]["cached_by_tier"] == {"device": 3 * 320, "external": 0}
    rank = summary["series"]["ranks"]["s#0"]
    assert (rank["timed_prefill_tokens"][1], rank["timed_prefill_s"][1]) == (331 + 3 * 11, 0.2781)


def test_a_step_without_a_draft_counts_toward_the_acceptance_length():
    def page(n):
        counts = {"time_to_first_token": 1, "inter_token_latency": 80}
        lines = [f"vllm:{name}_seconds_count {count * n}\n" for name, count in counts.items()]
        drafts = {"spec_decode_num_drafts": 10 * n, "spec_decode_num_accepted_tokens": 20 * n}
        return "".join(lines) + vllm(generation_tokens=101 * n, request_success=n, **drafts)

    assert summarize(page(0), page(1))["accept_length"] == 100 / 80


def test_accepted_tokens_beyond_a_requests_limit_are_not_output():
    after = {"generation_tokens": 16, "request_success": 1}
    after |= {"spec_decode_num_drafts": 8, "spec_decode_num_accepted_tokens": 8}
    assert summarize(vllm(**dict.fromkeys(after, 0)), vllm(**after))["accept_length"] == 15 / 8


def test_vllms_external_hits_are_split_by_tier():
    def page(n):
        tiers = {"device": 500, "host": 200, "disk": 0, "p2p": 0, "external_unspecified": 100}
        hits = {"prefix_cache_hits": 500 * n, "external_prefix_cache_hits": 300 * n}
        return vllm(prefix_cache_queries=1000 * n, **hits) + "".join(
            f'vllm:prompt_tokens_cached_by_source_total{{source="{tier}"}} {tokens * n}\n'
            for tier, tokens in tiers.items()
        )

    summary = summarize(page(0), page(1))
    assert summary["hit_rate"] == 0.8
    assert summary["hit_by_tier"] == {"device": 0.5, "host": 0.2, "external": 0.1}


def test_a_counter_that_falls_is_unknown_and_is_no_restart():
    pages = [sglang(prompt_tokens=n, generation_tokens=7 * i) for i, n in enumerate((50, 40, 90))]
    summary = summarize(*pages)
    assert (summary["fell"], summary["restarted_at_ns"]) == (["prompt_tokens at s"], None)
    assert (summary["counters"]["prompt_tokens"], summary["counters"]["output_tokens"]) == (
        None,
        14,
    )


@pytest.mark.parametrize(
    ("pages", "restarted_at_ns"),
    [
        (
            [
                started(8.41711) + sglang(prompt_tokens=5),
                started(9.02234) + sglang(prompt_tokens=6),
            ],
            S,
        ),
        ([sglang(prompt_tokens=50), None, sglang(prompt_tokens=6)], 2 * S),
        # Two servers take turns behind one address.
        ([started(s) + sglang(prompt_tokens=5) for s in (8.41711, 9.02234, 8.41711)], None),
    ],
)
def test_counters_of_different_processes_are_not_subtracted(pages, restarted_at_ns):
    summary = summarize(*pages)
    assert summary["restarted_at_ns"] == restarted_at_ns
    assert summary["counters"]["prompt_tokens"] is None


def test_without_the_end_mark_the_last_reading_counts():
    summary = summarize(sglang(prompt_tokens=5), sglang(prompt_tokens=25), None, end=None)
    assert (summary["counters"]["prompt_tokens"], summary["exact"]) == (20, False)
    assert (summary["missed_scrapes"], summary["restarted_at_ns"]) == (1, None)


def test_nothing_is_known_without_samples_or_before_the_start():
    warm_up = [read_sample({"s": sglang(prompt_tokens=n)}, {}, n) for n in (1, 2)]
    for samples in ([], [Sample(0, {})], warm_up):
        assert set(as_json(summarize_server(samples, S, 2 * S))["counters"].values()) == {None}


def step_page(steps, running):
    return (
        sglang('mode="decode_none"', cuda_graph_passes=steps) + f"sglang:num_running_reqs {running}"
    )


def test_an_interval_after_a_missed_scrape_says_how_long_it_is():
    series = summarize(step_page(0, 1), None, step_page(20, 3), step_page(30, 2))["series"]
    rank = series["ranks"]["s#0"]
    assert series["t_s"] == [0, 1, 2, 3]
    assert (rank["decode_steps"], rank["seconds"]) == ([None, None, 20, 10], [None, None, 2, 1])
    assert rank["running"] == [1, None, 3, 2]


def test_a_long_run_is_thinned_without_losing_a_step_or_a_peak():
    def sample(t_s):
        page = step_page(10 * (t_s + 101), 99 if t_s == 1234 else 200 if t_s < 0 else 4)
        return read_sample({"s": page}, {}, t_s * S, {0: "start", 3600: "end"}.get(t_s))

    summary = as_json(summarize_server(map(sample, range(-100, 3601)), 0, 3600 * S))
    t_s, steps = summary["series"]["t_s"], summary["series"]["ranks"]["s#0"]["decode_steps"]
    assert 300 <= len(t_s) <= 600 and t_s[0] < 0
    assert sum(n for t, n in zip(t_s, steps, strict=True) if t > 0) == 36000
    assert (summary["counters"]["decode_steps"], summary["peak"]["running"]) == (36000, 99)
