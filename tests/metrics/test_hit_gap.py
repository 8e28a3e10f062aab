import json

import pytest
from pytest import approx

from tests.experiments.plan.runs import call, result_of, run_once, text_of, write

PARTS = ("page_rounding", "still_computing", "lost", "other")
TWO_TURNS = [call(0, range(10)), call(5, range(12))]  # 2,200 tokens, 1,000 of them seen before


def gap_of(folder):
    hit = result_of(folder)["prefix_hit"]
    assert sum(hit["gap"][part] for part in PARTS) == approx(hit["ideal"] - hit["rate"])
    return hit["gap"]


def parts(folder, prompt_tokens):
    gap = gap_of(folder)
    return {part: round(gap[part] * prompt_tokens) for part in PARTS if abs(gap[part]) > 1e-9}


def rewrite(folder, change):
    """Edit every record, as if the server had answered differently."""
    path = folder.path / "requests.jsonl"
    records = [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(record | change(record)) + "\n" for record in records))
    return folder


def thrashing(tmp_path, **engine):
    """Two sessions take turns on a device that holds only one of them."""
    trace = write(tmp_path, TWO_TURNS, [call(0, range(10)), call(6, range(12))])
    return run_once(trace, conc=2, max_total_tokens=1300, **engine)


def test_a_perfect_cache_leaves_no_gap_and_no_line_in_the_summary(tmp_path):
    folder = run_once(write(tmp_path, TWO_TURNS))
    assert parts(folder, 2200) == {}
    assert "missed hits" not in text_of(folder)


def test_a_hit_is_rounded_down_to_whole_pages(tmp_path):
    folder = run_once(write(tmp_path, TWO_TURNS), page_size=64)
    assert parts(folder, 2200) == {"page_rounding": 1000 - 15 * 64}


def test_a_page_size_that_the_server_does_not_state_is_taken_from_its_hits(tmp_path):
    folder = run_once(write(tmp_path, TWO_TURNS), page_size=64)
    folder.manifest.server.page_size = None
    assert parts(folder, 2200) == {"page_rounding": 40}


@pytest.mark.parametrize("page", [1, 50])
def test_the_last_token_of_a_repeated_prompt_costs_its_page(tmp_path, page):
    folder = run_once(write(tmp_path, [call(0, range(10)), call(5, range(10))]), page_size=page)
    assert parts(folder, 2000) == {"page_rounding": page}


def test_a_prefix_sent_twice_at_once_was_still_being_computed(tmp_path):
    # The first request keeps the rank busy, so that the other two share the next pass.
    sessions = [call(0, [90])], [call(0, [*range(10), 20])], [call(0, [*range(10), 30])]
    folder = run_once(write(tmp_path, *sessions, hash_id_scope="global"), conc=3)
    assert parts(folder, 2300) == {"still_computing": 1000}


def test_what_one_rank_lost_was_evicted_and_cost_its_prefill(tmp_path):
    folder = thrashing(tmp_path)
    gap = gap_of(folder)
    assert parts(folder, 4400) == {"lost": 2000}
    assert [gap["evicted"], gap["lost_own"]] == approx([2000 / 4400] * 2)
    assert gap["routed_elsewhere"] == 0
    assert (gap["prefill_s"], gap["prefill_source"]) == (approx(2.0), "counters")
    row = "missed hits 45.5% of prompt tokens: 45.5% evicted; they cost 2.00 s of prefill"
    assert row in " ".join(text_of(folder).split())


def test_what_was_lost_with_nothing_evicted_was_routed_elsewhere(tmp_path):
    # With no routing key, the second turn finds its rank busy with a long prompt.
    trace = write(tmp_path, TWO_TURNS, [call(0, [1]), call(3, range(1, 101))])
    gap = gap_of(run_once(trace, conc=2, flags={"routing_header": ()}, dp_size=2))
    assert (gap["routed_elsewhere"], gap["evicted"]) == (approx(1100 / 12300), 0)


def test_a_loss_on_several_ranks_that_evict_is_not_split(tmp_path):
    folder = thrashing(tmp_path)
    folder.manifest.server.ranks = 2
    gap = gap_of(folder)
    assert (gap["lost"], gap["evicted"]) == (approx(2000 / 4400), None)
    assert "other ranks" in gap["lost_reason"]


def test_a_cache_that_is_off_evicted_nothing(tmp_path):
    gap = gap_of(run_once(write(tmp_path, TWO_TURNS), disable_radix_cache=True))
    assert (gap["lost"], gap["evicted"]) == (approx(1000 / 2200), None)


def test_template_tokens_after_the_shared_prefix_are_not_a_loss(tmp_path):
    folder = run_once(write(tmp_path, TWO_TURNS))
    rewrite(folder, lambda record: {"prompt_tokens": record["prompt_tokens"] + 60})
    assert gap_of(folder)["lost"] == 0


def test_a_hit_above_the_ideal_does_not_hide_a_loss(tmp_path):
    folder = rewrite(thrashing(tmp_path), lambda r: {"cached_tokens": 0 if r["turn"] else 900})
    assert parts(folder, 4400) == {"lost": 2000, "other": -1800}


def test_without_hits_by_request_the_gap_is_unknown(tmp_path):
    unknown = {"cached_tokens": None, "cached_by_tier": None}
    hit = result_of(rewrite(run_once(write(tmp_path, TWO_TURNS)), lambda _: unknown))["prefix_hit"]
    assert (hit["source"], hit["gap"]["total"], hit["gap"]["lost"]) == ("counters", None, None)
    assert "cached tokens" in hit["gap"]["reason"]


def test_without_counters_the_speed_of_prefill_comes_from_ttft(tmp_path):
    turns = [call(5 * turn, range(turn * turn)) for turn in range(1, 13)]
    folder = run_once(write(tmp_path, turns), page_size=64)
    (folder.path / "server.jsonl").write_text("")
    gap = gap_of(folder)
    rounded_tokens = sum(100 * turn * turn % 64 for turn in range(1, 12))
    assert (gap["prefill_s"], gap["prefill_source"]) == (approx(rounded_tokens / 1000, 1e-3), "fit")
