import msgspec
import pytest

from tests.servers.canned_server import capture
from treeplay.servers.scraping.counters import read_sample
from treeplay.store.sample import Sample


def read(page, mark=None, loads=None):
    return read_sample({"s": page}, {}, 0, mark, loads and {"s": loads}).sources["s"]


def test_tensor_parallel_shards_count_once():
    reading = read(capture("sglang_tp2/metrics_after"))
    (rank,) = reading.ranks.values()
    assert (rank.decode_steps, rank.evicted_tokens, rank.prefill_tokens) == (61, 16289, 7510)
    assert reading.totals["prompt_tokens"] == 20478


def test_loads_add_timed_steps_to_each_rank():
    loads = capture("router_dp2/worker_loads")
    ranks = read(capture("router_dp2/worker_metrics"), loads=loads).ranks
    for load in msgspec.json.decode(loads)["loads"]:
        rank, (steps, batch, step_us, *_) = ranks[str(load["dp_rank"])], load["decode_moments"]
        assert (rank.timed_steps, rank.timed_batch) == (steps, batch)
        assert rank.timed_decode_s == pytest.approx(step_us / 1e6, abs=1e-4)


def test_loads_give_a_reading_without_metrics():
    sample = read_sample({}, {}, 0, loads={"s": capture("sglang/v1_loads")})
    rank = sample.sources["s"].ranks["0"]
    assert (rank.running, rank.timed_prefill_tokens, rank.timed_prefill_s) == (0, 1855, 0.3013)


def test_odd_lines_cost_no_other_value():
    page = (
        "sglang:token_usage NaN\nsglang:num_queue_reqs +Inf\nsglang:num_requests_total many\n"
        "sglang:prompt_tokens_created 1.7e9\nsglang:prompt_tokens_total_other 5\n"
        'sglang:prompt_tokens_total{model_name="a \\"b\\" } 9"} 1.5e3 1700000000\r\n'
        "sglang:num_running_reqs 4"
    )
    reading = read(page)
    assert reading.totals == {"prompt_tokens": 1500}
    assert (reading.ranks["0"].running, reading.ranks["0"].kv_usage) == (4, None)


def test_a_gauge_split_by_priority_counts_once():
    lines = [f'sglang:num_running_reqs{{priority="{p}"}} {n}' for p, n in (("", 5), (0, 2), (1, 3))]
    assert read("\n".join(lines)).ranks["0"].running == 5


def test_a_page_of_another_program_is_a_failure():
    assert list(read_sample({"s": "smg_requests_total 3"}, {}, 0).failed) == ["s"]


def test_only_a_marked_sample_keeps_raw_series_and_it_survives_json():
    page = capture("sglang_hicache/metrics_after")
    assert read(page).raw == []
    sample = read_sample({"s": page}, {}, 7, "end")
    assert msgspec.json.decode(msgspec.json.encode(sample), type=Sample) == sample
    cached = [s for s in sample.sources["s"].raw if s.name == "sglang:cached_tokens_total"]
    assert {s.labels["cache_source"]: s.value for s in cached} == {"device": 1499, "host": 1499}
