"""Test the export of a server's metrics pages, which are scraped every 2 s from 10 s on."""

import csv
import json

import pytest

from tests.cli.test_export import (
    ORIGIN_UNIX,
    Exported,
    S,
    hicache_pages,
    no_variables,  # noqa: F401
    request,
    write_run,
)
from tests.support import CAPTURES
from treeplay.cli.harness.artifacts import ArtifactFolder
from treeplay.reports.inferencex.export import ExportOptions
from treeplay.reports.inferencex.series import saved_pages
from treeplay.reports.inferencex.server import adapter_of
from treeplay.store.pages import MetricsPage, MetricsPageWriter


def export(folder, *pages, samples=(), is_ended=True, **run_options):
    """Export a run with these pages. Each is a text, or a dict with a text for each source."""
    write_run(folder, [request()], samples, **run_options)
    writer = MetricsPageWriter(folder, str)
    for number, page in enumerate(pages):
        mark = {len(pages) - 1: "end" if is_ended else None, 0: "start"}.get(number)
        for source, text in (page if isinstance(page, dict) else {"http://gpu:1": page}).items():
            writer.add(MetricsPage((10 + 2 * number) * S, mark, source, text))
    writer.close()
    return Exported(folder)


def rising(**totals):
    """Return two pages, between which each counter rises by the given amount."""
    lines = [name.replace("__", ":") + "_total {}" for name in totals]
    ends = (5 for _ in totals), (5 + n for n in totals.values())
    return ["\n".join(map(str.format, lines, values)) + "\n" for values in ends]


def histogram(name, count, total, low=0):
    buckets = f'{name}_bucket{{le="1"}} {low}\n{name}_bucket{{le="3"}} {count}\n'
    buckets += f'{name}_bucket{{le="+Inf"}} {count}\n'
    return f"# TYPE {name} histogram\n{buckets}{name}_sum {total}\n{name}_count {count}\n"


def test_every_family_of_a_real_page_is_exported_with_its_labels(tmp_path):
    before, after = hicache_pages()
    exported = export(tmp_path, before, after)
    declared = [line.split()[2:] for line in after.splitlines() if line.startswith("# TYPE")]
    kinds = {n.removesuffix("_total") if kind == "counter" else n: kind for n, kind in declared}
    del kinds["sglang:fwd_occupancy"]  # it is NaN on both pages
    assert {name: family["type"] for name, family in exported.series.items()} == kinds
    [usage] = exported.series["sglang:token_usage"]["series"]
    assert usage["labels"].keys() >= {"model_name", "tp_rank", "pp_rank", "engine_type"}
    server = exported.aggregate["server_metrics"]
    assert (server["tokens"]["prompt_total"], server["tokens"]["generation_total"]) == (13072, 50)
    assert server["tokens"]["prompt_by_source"]["computed"] == 10074
    assert server["cache"]["cached_tokens_by_source"] == {"device": 1499, "host": 1499}


def test_each_type_has_the_harness_statistics_and_slices(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_pages, "_BLOCK_VALUES", 12)  # so that they span several blocks
    pages = [
        f"# TYPE g gauge\ng {gauge}\n{late}" + histogram("h_seconds", *seen)
        for gauge, late, seen in (
            (1, "", (1, 2)),
            (5, "c_total 4\n", (3, 3, 2)),
            (3, "c_total 12\n", (5, 8, 2)),
        )
    ]
    families = export(tmp_path, *pages).series
    [gauge], [counter], [spread] = (families[name]["series"] for name in ("g", "c", "h_seconds"))
    assert [gauge["stats"][name] for name in ("avg", "max", "std", "p25")] == [3, 5, 2, 2]
    assert [part["avg"] for part in gauge["timeslices"]] == [1, 5, 3]
    assert [counter["stats"][name] for name in ("total", "rate", "rate_max")] == [12, 3, 4]
    assert [part["total"] for part in counter["timeslices"]] == [2, 2, 4, 4]
    starts = [part["start_ns"] for part in counter["timeslices"]]
    assert starts == [(ORIGIN_UNIX + second) * S for second in (10, 11, 12, 13)]
    assert spread["buckets"] == {"1": 2, "3": 4, "+Inf": 4}
    assert [spread["stats"][name] for name in ("count", "sum", "avg")] == [4, 6, 1.5]
    assert (spread["stats"]["p25_estimate"], spread["stats"]["p75_estimate"]) == (0.5, 2)
    assert [part["sum"] for part in spread["timeslices"]] == [0, 1, 0, 5]
    assert families["h_seconds"]["unit"] == "seconds"


def test_the_csv_has_a_table_for_each_type(tmp_path):
    page = '# TYPE g gauge\ng -2\n# TYPE v_info gauge\nv_info{size="8"} 1\n'
    exported = export(tmp_path, page + histogram("h", 0, 0), page + histogram("h", 2, 3))
    text = (exported.files / "server_metrics_export.csv").read_text().partition("#\n")[2]
    [gauge], [spread], [info] = (csv.DictReader(t.splitlines()) for t in text.split("\n\n"))
    assert (gauge["Endpoint"], gauge["avg"]) == ("gpu:1", "-2.0000")
    assert (spread["count"], spread["buckets"]) == ("2", "1=0;3=2;+Inf=2")
    assert (info["Key"], info["Value"]) == ("size", "8")


def test_a_counter_that_fell_on_one_worker_leaves_no_partial_sum(tmp_path):
    pages = [
        {
            "http://a:1": f"vllm:prefix_cache_hits_total {a}",
            "http://b:1": f"vllm:prefix_cache_hits_total {b}",
        }
        for a, b in ((1, 9), (2, 0), (3, 20))
    ]
    series = export(tmp_path, *pages).series["vllm:prefix_cache_hits"]["series"]
    assert [one["stats"] for one in series] == [None, None]


@pytest.mark.parametrize("counts", [[1], [1, 1e30]])
def test_one_reading_or_an_absurd_one_gives_no_increase(tmp_path, counts):
    families = export(tmp_path, *("g 1\n" + histogram("h", n, n) for n in counts)).series
    assert families["h"]["series"][0]["stats"] is None
    assert families["g"]["series"][0]["stats"]["avg"] == 1


def test_a_worker_that_missed_the_end_is_kept_and_named(tmp_path):
    pages = [dict.fromkeys(("http://a:1", "http://b:1"), p) for p in rising(vllm__prompt_tokens=7)]
    aggregate = export(tmp_path, *pages, {"http://a:1": pages[1]["http://a:1"]}).aggregate
    assert aggregate["server_metrics"]["tokens"]["prompt_total"] == 14
    assert "http://b:1/metrics was read only from 0 s to 2 s" in aggregate["warnings"][-1]


def test_samples_stand_in_for_pages_that_end_early(tmp_path):
    before, after = hicache_pages()
    aggregate = export(tmp_path, before, before, samples=[before, after], is_ended=False).aggregate
    assert aggregate["server_metrics"]["tokens"]["prompt_total"] == 13072
    assert "not saved to the end" in aggregate["warnings"][-1]


def test_a_routers_merged_page_gets_sglangs_names(tmp_path):
    page = (CAPTURES / "router" / "engine_metrics.body").read_text()
    exported = export(tmp_path, page, page)
    assert exported.aggregate["server_metrics"]["adapter"] == "sglang"
    assert "worker_addr" in exported.series["sglang:token_usage"]["series"][0]["labels"]


def test_the_pool_counts_once_for_the_shards_of_a_rank(tmp_path):
    line = 'sglang:max_total_num_tokens{{dp_rank="{}",tp_rank="{}"}} 100\n'
    page = "".join(line.format(rank // 2, rank) for rank in range(4))
    assert export(tmp_path, page, page).aggregate["kv_cache_pool_tokens"] == 200


def test_vllm_has_offload_and_a_source_for_each_engine(tmp_path):
    before, after = rising(
        vllm__kv_offload_bytes_gpu_to_cpu=900, vllm__kv_offload_time_gpu_to_cpu=3
    )
    engine = (
        'vllm:prefix_cache_hits_total{{engine="1",dynamo_component="prefill"}} {}\n'
        'vllm:prefix_cache_queries_total{{engine="1",dynamo_component="prefill"}} {}\n'
        "vllm:cpu_kv_cache_usage_perc 40\n"
    )
    exported = export(tmp_path, before + engine.format(0, 0), after + engine.format(1, 3))
    server = exported.aggregate["server_metrics"]
    assert server["kv_offload"]["bandwidth_gpu_to_cpu_bytes_per_second"] == 300
    assert server["kv_cache"]["cpu_usage_pct"] == 0.4
    [source] = server["sources"]
    assert source["id"] == "prefill|http://gpu:1/metrics|engine=1"
    assert (source["role"], source["prefix_cache_hit_rate"]) == ("prefill", 0.33333)


def test_dynamo_is_read_at_its_front_end(tmp_path):
    def page(count):
        return (
            f"dynamo_frontend_output_tokens_total {8 * count}\n"
            + histogram("dynamo_frontend_input_sequence_tokens", count, 800 * count)
            + histogram("dynamo_frontend_cached_tokens", count, 600 * count)
            + histogram("dynamo_component_router_kv_hit_rate", count, 0.5 * count)
            + histogram("dynamo_component_router_shared_cache_hit_rate", 0, 0)
        )

    server = export(tmp_path, page(1), page(4)).aggregate["server_metrics"]
    assert server["adapter"] == "dynamo-vllm"
    assert (server["tokens"]["prompt_total"], server["tokens"]["generation_total"]) == (2400, 24)
    names = "frontend_cache_hit_rate", "router_kv_hit_rate", "router_shared_cache_hit_rate"
    assert [server["cache"][name] for name in names] == [0.75, 0.5, None]


def test_atom_does_not_count_loaded_tokens_twice(tmp_path):
    totals = {"prefix_cache_cached_tokens": 60, "prefix_cache_full_tokens": 100}
    totals["lmcache_loaded_tokens"] = 10
    pages = rising(**{f"atom__{name}": n for name, n in totals.items()})
    cache = export(tmp_path, *pages).aggregate["server_metrics"]["cache"]
    assert (cache["overall_cache_hit_rate"], cache["external_cache_hit_rate"]) == (0.6, 0.1)


@pytest.mark.parametrize(("gauge", "hit_rate"), [("", 0.6), ("trtllm_kv_cache_hit_rate 0.5", 0.5)])
def test_tensorrt_llm_has_its_own_adapter(tmp_path, gauge, hit_rate):
    gauges = (
        'trtllm_kv_cache_utilization{disaggregation_mode="context"} 0.1\n'
        f"trtllm_kv_cache_max_blocks 100\ntrtllm_kv_cache_tokens_per_block 32\n{gauge}\n"
    )
    pages = rising(
        trtllm_prompt_tokens=1000, trtllm_prompt_cached_tokens=600, trtllm_generation_tokens=50
    )
    aggregate = export(tmp_path, *(page + gauges for page in pages)).aggregate
    server = aggregate["server_metrics"]
    assert (server["adapter"], server["cache"]["gpu_cache_hit_rate"]) == ("trtllm", hit_rate)
    assert (server["kv_cache"]["gpu_usage_pct"], aggregate["kv_cache_pool_tokens"]) == (0.1, 3200)
    assert server["tokens"]["prompt_by_source"]["computed"] == 400
    [source] = server["sources"]
    assert (source["id"], source["generation_tokens"]) == ("prefill|http://gpu:1/metrics", 50)


@pytest.mark.parametrize(
    ("framework", "engine", "adapter"),
    [
        ("dynamo-sglang", "sglang:prompt_tokens", "sglang"),
        ("dynamo-sglang", "dynamo_component_requests", "dynamo-vllm"),
        ("dynamo-trt", "trtllm_prompt_tokens", "trtllm"),
        ("dynamo-vllm", "vllm:prompt_tokens", "dynamo-vllm"),
    ],
)
def test_dynamos_workers_are_read_by_their_engines_adapter(framework, engine, adapter):
    assert adapter_of({"dynamo_frontend_output_tokens": {}, engine: {}}, framework) == adapter


@pytest.mark.parametrize("scenario", [None, "agentx"])
def test_a_newer_pipeline_is_given_tensorrt_llms_series(tmp_path, monkeypatch, scenario):
    export(tmp_path / "treeplay", *rising(trtllm_requests=3))
    monkeypatch.setenv("RESULT_FILENAME", "r")
    monkeypatch.setenv("FRAMEWORK", "trt")
    ArtifactFolder(tmp_path, ExportOptions(scenario=scenario), print).finish()
    file = json.loads((tmp_path / "server_metrics_export.json").read_text())
    assert (list(file["metrics"]), "other_metrics" in file) == (["trtllm_requests"], False)


@pytest.mark.parametrize(
    ("variables", "key"),
    [
        ({}, "metrics"),
        ({"RESULT_FILENAME": "r", "FRAMEWORK": "trt"}, "other_metrics"),
        ({"RESULT_FILENAME": "r", "FRAMEWORK": "dynamo-trt"}, "metrics"),
        ({"RESULT_FILENAME": "r", "AIPERF_REQUIRED_SERVER_METRIC_PREFIX": "trtllm_"}, "metrics"),
    ],
)
def test_series_on_which_inferencex_would_fail_go_under_other_metrics(
    tmp_path, monkeypatch, variables, key
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    exported = export(tmp_path, *rising(trtllm_requests=3))
    file = json.loads((exported.files / "server_metrics_export.json").read_text())
    assert [name for name in ("metrics", "other_metrics") if file.get(name)] == [key]
