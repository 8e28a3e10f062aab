"""Test the export on run folders written by hand. The window runs from 10 s to 20 s."""

import csv
import json

import pytest

from tests.metrics.runs import begin_run
from tests.support import CAPTURES, EXAMPLE, treeplay
from treeplay.cli.commands.export import build_parser
from treeplay.cli.main import main
from treeplay.reports.inferencex.metadata import VARIABLE_BY_LABEL, VARIABLES
from treeplay.servers.dialects.sglang import add_server_info
from treeplay.servers.scraping.counters import read_sample
from treeplay.store.manifest import ServerFacts
from treeplay.store.record import Record
from treeplay.store.state import State, Window

S = 10**9
ORIGIN_UNIX = 1_800_000_000  # 2027-01-15 08:00:00 UTC
HICACHE = CAPTURES / "sglang_hicache"
PUBLIC = "hf:semianalysisai/cc-traces-weka-062126-256k"

# InferenceX's aggregation, validation and power scripts read these keys.
ROW_METADATA = {"benchmark_phase", "request_start_ns", "request_end_ns"}
ROW_METADATA |= {"conversation_id", "turn_index"}
ROW_METRICS = {"time_to_first_token", "request_latency", "inter_token_latency"}
ROW_METRICS |= {"full_response_inter_token_latency"}
ROW_METRICS |= {"input_sequence_length", "output_sequence_length"}
PROFILE = {"request_count", "error_request_count", "theoretical_prefix_cache_hit"}
PROFILE |= {"start_time", "end_time", "metadata"}
SERIES = {"prompt_tokens", "generation_tokens", "cached_tokens", "realtime_tokens", "token_usage"}
SERIES |= {"max_total_num_tokens", "hicache_host_used_tokens", "hicache_host_total_tokens"}


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


def request(sent_s=11, first_s=12, last_s=13, prompt=100, output=11, **fields):
    sent_ns, first_ns, last_ns = (round(s * S) for s in (sent_s, first_s, last_s))
    values = {
        **{"play": 0, "lane": 0, "trace": "t", "request": 0, "agent": 0, "chunks": 2},
        **{"due_ns": sent_ns, "sent_ns": sent_ns, "first_token_ns": first_ns},
        **{"last_token_ns": last_ns, "ended_ns": last_ns, "arrivals": [(last_ns, 1)]},
        **{"prompt_tokens": prompt, "asked_prompt_tokens": prompt, "text_chars": 40},
        **{"output_tokens": output, "asked_output_tokens": output},
        **{"recorded_hit_blocks": 1, "recorded_blocks": 4},
    }
    return Record(**values | fields)


def failure(cause="HTTP 503", http_status=503):
    return request(outcome="failed", cause=cause, http_status=http_status, message="no")


def write_run(path, records, pages=(), facts=None, status="complete", end_s=20, **flags):
    """`pages` are scrapes of /metrics: the first marks the start, and the last the end."""
    writer = begin_run(path, facts, ORIGIN_UNIX, **flags)
    for record in records:
        writer.add_record(record)
    for number, page in enumerate(pages):
        mark = {0: "start", len(pages) - 1: "end"}.get(number)
        writer.add_sample(read_sample({"http://gpu:1": page}, {}, (10 + 2 * number) * S, mark))
    writer.close(State(status, (end_s + 1) * S, Window(10 * S, end_s * S, True, 1)))
    return path


class Exported:
    def __init__(self, run, *flags):
        self.code = main(["export", str(run), *flags])
        self.files = run / "inferencex" / "aiperf_artifacts"
        self.aggregate = json.loads((run / "inferencex" / "aggregate.json").read_text())
        self.profile = json.loads((self.files / "profile_export_aiperf.json").read_text())
        self.series = json.loads((self.files / "server_metrics_export.json").read_text())["metrics"]
        with (self.files / "profile_export.jsonl").open() as lines:
            self.rows = list(map(json.loads, lines))


def hicache_pages():
    return [(HICACHE / f"metrics_{when}.body").read_text() for when in ("before", "after")]


def test_request_figures_follow_agentx_formulas(tmp_path):
    records = [
        request(11, 12, 13, prompt=100, output=11),  # 0.1 s a token
        request(12, 15, 16, prompt=300, output=5, ended_ns=17 * S, recorded_hit_blocks=3),  # 0.25
    ]
    figures = Exported(write_run(tmp_path, records, gpus=4)).aggregate["request_metrics"]
    latency = figures["latency"]
    assert latency["ttft"] == {"mean": 2, "p50": 2, "p75": 2.5, "p90": 2.8, "p95": 2.9, "std": 1}
    assert latency["e2el"]["mean"] == 3
    assert latency["itl"]["p90"] == latency["tpot"]["p90"] == 0.235
    assert latency["intvty"]["p90"] == round(1 / 0.235, 5)
    assert latency["intvty"]["std"] == 3  # of 10 and 4
    assert latency["full_response_itl"]["mean"] == 0.3  # of 0.1 and 0.5
    assert latency["e2e_norm_intvty"]["mean"] == round(2 / (2 / 11 + 4 / 5), 5)
    assert figures["throughput"] == {
        "input": {"tokens_per_second": 80},
        "output": {"tokens_per_second": 3.2},
        "total": {"tokens_per_second": 83.2},
        "duration_seconds": 5,
        "per_gpu": {"input_tput_tps": 20, "output_tput_tps": 0.8, "total_tput_tps": 20.8},
    }
    assert figures["tokens"]["output_expected"]["mean"] == 8
    assert figures["cache"]["theoretical_cache_hit_rate"] == 0.5


def test_qps_counts_whole_seconds_from_the_first_completion(tmp_path):
    records = [request(last_s=s) for s in (13.2, 13.9, 14.1, 15.5, 16.3)]
    qps = Exported(write_run(tmp_path, records)).aggregate["request_metrics"]["qps"]
    assert (qps["samples"], qps["mean"], qps["p50"]) == (3, round(4 / 3, 5), 1)  # 3, 0, 1


def test_warm_up_and_errors_are_counted_and_the_cancelled_and_overflows_are_not(tmp_path):
    records = [request()] * 30 + [request(phase="primer"), request(phase="warmup"), failure()]
    records += [request(outcome="cancelled"), failure("context overflow", 400)]
    records += [request(first_token_ns=None, last_token_ns=None, chunks=0)]
    exported = Exported(write_run(tmp_path, records))
    assert exported.aggregate["request_accounting"] == {
        "records_total": 34,
        "records_profiled": 30,
        "records_dropped_total": 4,
        "records_warmup_dropped": 2,
        "records_error_dropped": 2,
        "error_categories": {"Service Unavailable": 1, "InvalidInferenceResultError": 1},
    }
    counts = [exported.profile[name]["avg"] for name in ("request_count", "error_request_count")]
    assert counts == [30, 2]
    assert "1 of 33 requests overflowed" in exported.aggregate["warnings"][-2]


def test_the_files_hold_every_field_that_inferencex_reads(tmp_path):
    exported = Exported(write_run(tmp_path, [request()], hicache_pages()))
    [row] = exported.rows
    assert row["metadata"].keys() >= ROW_METADATA
    assert row["metrics"].keys() >= ROW_METRICS
    assert row["metadata"]["request_end_ns"] == (ORIGIN_UNIX + 13) * S
    assert row["metrics"]["time_to_first_token"] == {"value": 1000, "unit": "ms"}
    assert exported.profile.keys() >= PROFILE
    assert exported.profile["start_time"] == "2027-01-15T08:00:10+00:00"
    assert exported.profile["end_time"] == "2027-01-15T08:00:20+00:00"
    assert exported.series.keys() >= {f"sglang:{name}" for name in SERIES}


def test_agents_are_named_as_the_harness_names_them(tmp_path):
    names = ["root", "agent_001", "root/fork-1", "agent_001/fork-2"]
    records = [
        request(agent=n, agent_name=name, parent=0 if n else None, routing_key=f"key-{n}")
        for n, name in enumerate(names)
    ]
    rows = [row["metadata"] for row in Exported(write_run(tmp_path, records)).rows]
    expected = ["t", "t::sa:agent_001", "t::fa:000", "t::sa:agent_001:fa:001"]
    assert [row["conversation_id"] for row in rows] == expected
    assert [row.get("parent_correlation_id") for row in rows] == [None, "key-0", "key-0", "key-0"]


def test_server_figures_are_the_increases_in_a_real_capture(tmp_path):
    server = Exported(write_run(tmp_path, [request()], hicache_pages())).aggregate["server_metrics"]
    assert (server["tokens"]["prompt_total"], server["tokens"]["generation_total"]) == (13072, 50)
    assert server["tokens"]["prompt_by_source"]["computed"] == 10074
    assert server["cache"]["cached_tokens_by_source"] == {"device": 1499, "host": 1499}
    assert server["cache"]["cpu_cache_hit_rate"] == round(1499 / 13072, 5)
    assert server["cache"]["overall_cache_hit_rate"] == round(2998 / 13072, 5)
    assert server["kv_cache"]["gpu_total_tokens"] == 4096
    assert server["kv_cache"]["cpu_usage_pct"] == round(10119 / 32769, 5)


def test_kv_usage_is_the_peak_and_vllm_hits_are_by_source(tmp_path):
    def page(usage, computed, hit):
        return (
            f'vllm:kv_cache_usage_perc{{engine="0"}} {usage}\n'
            f'vllm:prompt_tokens_by_source_total{{engine="0",source="local_compute"}} {computed}\n'
            f'vllm:prompt_tokens_by_source_total{{engine="0",source="local_cache_hit"}} {hit}\n'
        )

    pages = [page(0, 10, 10), page(0.6, 20, 20), page(0.1, 35, 85)]
    server = Exported(write_run(tmp_path, [request()], pages)).aggregate["server_metrics"]
    assert (server["adapter"], server["kv_cache"]["gpu_usage_pct"]) == ("vllm", 0.6)
    assert server["cache"]["gpu_cache_hit_rate"] == 0.75


def test_a_counter_that_fell_gives_no_rate(tmp_path):
    page = 'sglang:prompt_tokens_total 100\nsglang:cached_tokens_total{{cache_source="device"}} {}'
    pages = [page.format(50), page.format(5), page.format(60).replace("100", "200")]
    server = Exported(write_run(tmp_path, [request()], pages)).aggregate["server_metrics"]
    assert server["cache"]["overall_cache_hit_rate"] is None


def test_a_server_label_stays_text_in_the_csv(tmp_path):
    page = 'sglang:cached_tokens_total{{cache_source="=1+1,x"}} {}'
    exported = Exported(write_run(tmp_path, [request()], [page.format(2), page.format(8)]))
    with (exported.files / "server_metrics_export.csv").open(newline="") as file:
        [row] = csv.DictReader(line for line in file if not line.startswith("#"))
    assert list(row)[:6] == ["Endpoint", "Type", "Metric", "Unit", "total", "rate"]
    assert (row["total"], row["rate"], row["cache_source"]) == ("6.0000", "3.0000", "'=1+1,x")


def test_what_is_unknown_is_null(tmp_path):
    aggregate = Exported(write_run(tmp_path, [request()])).aggregate
    assert {aggregate[key] for key in ("hw", "image", "tp", "kv_cache_pool_tokens")} == {None}
    assert aggregate["request_metrics"]["throughput"]["per_gpu"]["total_tput_tps"] is None
    assert aggregate["server_metrics"]["cache"]["overall_cache_hit_rate"] is None


def test_labels_win_over_variables_and_those_over_the_server(tmp_path, monkeypatch):
    facts = ServerFacts()
    add_server_info(facts, json.loads((HICACHE / "server_info.body").read_text()))
    for name, value in {"RUNNER_TYPE": "h100", "TP": "4", "PP_SIZE": "2", "EP_SIZE": ""}.items():
        monkeypatch.setenv(name, value)
    run = write_run(tmp_path, [request()], facts=facts, label={"hw": "b200"})
    aggregate = Exported(run).aggregate
    expected = {"hw": "b200", "tp": 4, "pp": 2, "ep": 1, "num_gpus": 8, "dp_attention": "false"}
    expected |= {"framework": "sglang", "kv_offload_backend": {"name": "hicache"}}
    assert {key: aggregate[key] for key in expected} == expected
    monkeypatch.setenv("KV_OFFLOADING", "none")
    assert Exported(run).aggregate["kv_offload_backend"] is None


def test_gpus_of_several_nodes_are_summed_over_workers(tmp_path):
    label = {"is_multinode": "true", "prefill_num_workers": "2", "prefill_tp": "4"}
    label |= {"decode_num_workers": "1", "decode_tp": "16", "decode_dp_attention": "True"}
    aggregate = Exported(write_run(tmp_path, [request()], label=label)).aggregate
    assert (aggregate["num_gpus"], aggregate["tp"], aggregate["dp_attention"]) == (24, 20, "true")


def test_workers_that_also_decode_have_no_decode_side(tmp_path):
    label = {"is_multinode": "true", "prefill_num_workers": "2", "prefill_tp": "4"}
    label |= {"decode_num_workers": "0", "decode_tp": "4", "decode_ep": "4"}
    aggregate = Exported(write_run(tmp_path, [request()], label=label)).aggregate
    expected = {"tp": 4, "ep": 1, "decode_tp": 0, "decode_ep": 0, "num_decode_gpu": 0}
    expected |= {"prefill_pp": 1, "prefill_dp_attention": "false", "num_prefill_gpu": 8}
    assert {key: aggregate[key] for key in expected} == expected


def test_in_inferencexs_pipeline_an_unset_variable_has_its_default(tmp_path, monkeypatch):
    monkeypatch.setenv("RESULT_FILENAME", "r")
    monkeypatch.setenv("ROUTER_METADATA", "null")
    aggregate = Exported(write_run(tmp_path, [request()])).aggregate
    assert [aggregate[key] for key in ("image", "pp", "is_multinode")] == ["", 1, False]
    assert "router" not in aggregate


def test_the_summary_table_has_the_names_that_inferencex_reads(tmp_path):
    files = Exported(write_run(tmp_path, [request()])).files
    request_table, run_table = (files / "profile_export_aiperf.csv").read_text().split("\n\n")
    rows = {row["Metric"]: row for row in csv.DictReader(request_table.splitlines())}
    names = "Time to First Token (ms)", "Inter Token Latency (ms)", "Request Latency (ms)"
    assert [rows[name]["p90"] for name in names] == ["1000.00", "100.00", "2000.00"]
    figures = dict(csv.reader(run_table.splitlines()))
    assert figures["Request Count"] == "1.00"
    assert figures["Output Token Throughput (tokens/sec)"] == "5.50"


def test_an_attempt_that_was_resumed_is_passed_over(tmp_path):
    write_run(tmp_path / ".attempts" / "1", [request()], status="interrupted")
    assert Exported(write_run(tmp_path, [request()])).code == 0


@pytest.mark.parametrize(("name", "value"), [("TP", "eight"), ("ROUTER_METADATA", "{oops")])
def test_a_bad_variable_is_named(tmp_path, monkeypatch, capsys, name, value):
    monkeypatch.setenv(name, value)
    assert main(["export", str(write_run(tmp_path, [request()]))]) == 2
    assert f"the variable {name}" in capsys.readouterr().err


def test_credentials_in_a_variable_reach_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGE", "docker://me:hunter2-hunter2@images.example/sglang")
    assert "hunter2" not in json.dumps(Exported(write_run(tmp_path, [request()])).aggregate)


@pytest.mark.parametrize(
    ("records", "run_options", "reason"),
    [
        ([request(), failure()], {}, "1 of 2 requests failed"),
        ([request(), failure()], {"max_failed": 0.9}, "1 of 2 requests failed"),
        ([request()], {"status": "interrupted"}, "was interrupted"),
        ([request(outcome="cancelled")], {}, "no measured request succeeded"),
        ([request(), request(prompt_tokens=None)], {}, "no usage"),
        ([request()], {"duration": 900, "end_s": 910}, "no request succeeded after 3 s of 900"),
    ],
)
def test_an_invalid_run_is_written_only_on_request_and_then_marked(
    tmp_path, capsys, records, run_options, reason
):
    run = write_run(tmp_path, records, **run_options)
    assert main(["export", str(run)]) == 1
    assert reason in capsys.readouterr().err
    assert not (run / "inferencex").exists()

    exported = Exported(run, "--allow-invalid")
    assert exported.code == 1
    assert reason in exported.aggregate["warnings"][0]
    assert exported.profile["metadata"]["submission_valid"] is False
    assert "request_count" not in exported.profile  # InferenceX's validator then fails


@pytest.mark.parametrize(
    "change", [{}, {"time_scale": 0.5}, {"trace": "mine.jsonl"}, {"cache_salt": ""}]
)
def test_only_a_run_by_the_scenario_is_a_valid_submission(tmp_path, change):
    flags = {"preset": "agentx", "trace": PUBLIC, "duration": 900} | change
    run = write_run(tmp_path, [request(900, 901, 902)], end_s=910, **flags)
    metadata = Exported(run).profile["metadata"]
    assert metadata["submission_valid"] == (not change)
    if not change:
        assert metadata["dataset"]["loader"] == "semianalysis_cc_traces_weka_062126_256k"


def test_each_run_of_a_folder_is_exported_and_no_file_is_overwritten(tmp_path, capsys):
    for conc in (1, 8):
        write_run(tmp_path / "sweep" / f"conc-{conc}", [request()], conc=conc)
    words = ["export", str(tmp_path / "sweep"), "--out", str(tmp_path / "out")]
    assert main(words) == 0
    assert json.loads((tmp_path / "out/conc-8/aggregate.json").read_text())["conc"] == 8
    assert main(words) == 2
    assert "choose another --out" in capsys.readouterr().err


def test_the_preset_leaves_the_files_and_they_match_the_servers_own_counts(tmp_path):
    run = tmp_path / "run"
    flags = ["--trace", EXAMPLE, "--conc", 2, "--duration", 2, "--time-scale", 0, "--out", run]
    sim = ["--sim", "--sim-args=--ttft-ms 150 --step-ms 1", "--lane-warmup", 1]
    done = treeplay("--preset", "agentx", *flags, *sim, "--label", "hw=b200")
    if not json.loads((run / "result.json").read_text())["valid"]:  # a busy machine can do that
        assert "is not exported" in done.stderr
        treeplay("export", run, "--allow-invalid")
    aggregate = json.loads((run / "inferencex" / "aggregate.json").read_text())
    throughput = aggregate["request_metrics"]["throughput"]
    tokens = throughput["output"]["tokens_per_second"] * throughput["duration_seconds"]
    assert tokens == pytest.approx(aggregate["server_metrics"]["tokens"]["generation_total"], 1e-4)
    assert aggregate["hw"] == "b200"
    assert "simulated" in " ".join(aggregate["warnings"])


def test_the_help_names_every_label_with_its_variable():
    text = " ".join(build_parser().format_help().split())
    for label, variable in VARIABLE_BY_LABEL.items():
        assert f"{label} {variable}" in text or label.startswith(("prefill_", "decode_"))


def test_the_model_is_the_one_that_requests_named(tmp_path):
    gateway = ServerFacts(model="small", models=["small", "big"])
    run = write_run(tmp_path, [request()], facts=gateway, model="big")
    assert Exported(run).aggregate["model"] == "big"
