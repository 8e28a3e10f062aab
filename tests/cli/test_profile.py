"""Test `treeplay profile`: the harness's flags, variables and artifact folder."""

import json
import os
import shlex

import pytest

from tests.cli.test_export import failure, request, write_run
from tests.replay.scripted import Scripted
from tests.support import EXAMPLE, treeplay
from treeplay.cli.commands.profile import build_parser
from treeplay.cli.harness import compatibility
from treeplay.cli.harness.artifacts import ArtifactFolder
from treeplay.cli.harness.translate import translate, with_harness_flags
from treeplay.cli.harness.variables import HarnessVariables
from treeplay.cli.main import main
from treeplay.experiments.options import Options
from treeplay.reports.inferencex.export import ExportOptions

DATASET = "--public-dataset semianalysis_cc_traces_weka_062126"
SCENARIO = "--scenario inferencex-agentx-mvp"
BARE = f"{SCENARIO} {DATASET}"
FIXED = "--streaming --extra-inputs ignore_eos:true --isl 100 --osl 10"
RECIPE = f"""{BARE} --url http://localhost:8888 --endpoint /v1/chat/completions --endpoint-type chat
    --streaming --model served --tokenizer org/model --concurrency 64 --benchmark-duration 3600
    --stats-interval 30 --random-seed 7 --failed-request-threshold 0.25 --use-server-token-count
    --trajectory-start-min-ratio 0.25 --trajectory-start-max-ratio 0.75 --no-gpu-telemetry
    --warmup-requests-per-lane 10 --trace-idle-gap-cap-seconds 300 --warmup-grace-period 1800
    --extra-inputs thinking:true --use-dynamo-conv-aware-routing --tokenizer-trust-remote-code
    --dynamo-session-timeout-seconds 3600 --max-context-length 262144 --num-dataset-entries 393
    --slice-duration 1.0 --server-metrics http://a:1/metrics b:2 --output-artifact-dir out
    --server-metrics http://localhost:8888/metrics --apply-chat-template
    --benchmark-grace-period 1800"""


def translated(line, **variables):
    return translate(vars(build_parser().parse(shlex.split(line))), HarnessVariables(variables))


def settings_of(line, **variables):
    options = Options(translated(line, **variables)[0])
    return options.settings(options.loads[0], has_recorded_times=False)


def assert_has(settings, **expected):
    assert {name: getattr(settings, name) for name in expected} == expected


def test_a_recipes_command_line_sets_every_option():
    settings = settings_of(
        RECIPE,
        AIPERF_HTTP_X_SMG_ROUTING_KEY_FROM_CORRELATION_ID="true",
        AIPERF_HTTP_X_SESSION_ID_FROM_CORRELATION_ID="0",
        AIPERF_DATASET_WEKA_LIVE_ASSISTANT_RESPONSES="0",
        AIPERF_SERVER_METRICS_COLLECTION_INTERVAL="2.0",
    )
    assert_has(settings, preset="agentx", trace="hf:semianalysisai/cc-traces-weka-062126")
    assert_has(settings, url=("http://localhost:8888",), model="served", tokenizer="org/model")
    assert_has(settings, conc=64, duration=3600, grace=1800, seed=7, max_failed=0.25)
    assert_has(settings, start_range=(0.25, 0.75), tree_idle_cap=300, system_idle_cap=10)
    assert_has(settings, lane_warmup=10, warmup_timeout=18000, max_context=262144, max_traces=393)
    assert_has(settings, extra_body={"thinking": True}, dynamo_sessions=3600, cache_salt=None)
    assert_has(settings, routing_header=("X-Correlation-ID", "X-SMG-Routing-Key"))
    hosts = "localhost:8888", "a:1", "b:2"
    assert_has(settings, scrape_interval=2, metrics_url=tuple(f"http://{h}/metrics" for h in hosts))


def test_each_scenario_has_its_own_defaults():
    bare, full = settings_of(BARE), settings_of(f"--scenario agentx {DATASET}")
    assert_has(bare, duration=1800, start_range=(0, 1), lane_warmup=0, tree_idle_cap=0, conc=1)
    assert_has(bare, max_failed=1, metrics_url=(), url=("http://localhost:8000",))
    assert_has(full, duration=3600, start_range=(0.25, 0.75), lane_warmup=10, tree_idle_cap=300)


def test_without_a_scenario_nothing_is_added_to_the_load():
    settings = settings_of(f"{FIXED} --request-rate 2 --arrival-pattern gamma")
    assert_has(settings, isl=100, osl=10, range_ratio=1, requests=10, warmup_requests=0)
    assert_has(settings, rate=2, arrival="bursty", burstiness=1, cache_salt="", preset=None)


@pytest.mark.parametrize(
    ("name", "repository"),
    [
        ("062126_256k", "062126-256k"),
        ("061326", "061326"),
        ("with_subagents_060526_256k", "with-subagents-060526-256k"),
        ("with_subagents_256k", "062126-256k"),
    ],
)
def test_a_dataset_name_leads_to_its_repository(name, repository):
    given, export_options = translated(
        f"{SCENARIO} --public-dataset semianalysis_cc_traces_weka_{name}"
    )
    assert given["trace"] == f"hf:semianalysisai/cc-traces-weka-{repository}"
    assert export_options.loader == f"semianalysis_cc_traces_weka_{name}"


@pytest.mark.parametrize(
    ("url", "route", "joined"),
    [
        ("h:1", "/generate", "h:1/generate"),
        ("http://h:1/", "api/chat/completions", "http://h:1/api/chat/completions"),
        ("http://h:1/v1?k=2", "/v1/x/chat/completions", "http://h:1/v1/x/chat/completions?k=2"),
        ("http://h:1/a/chat/completions", "/chat/completions", "http://h:1/a/chat/completions"),
    ],
)
def test_an_unusual_endpoint_joins_the_url(url, route, joined):
    assert settings_of(f"{BARE} --url {url} --endpoint {route}").url == (joined,)


def test_the_metrics_are_not_sought_under_an_unusual_endpoint():
    settings = settings_of(f"{BARE} --url h:1 --endpoint /api/chat/completions")
    assert settings.metrics_url == ("http://h:1/metrics",)


def test_extra_inputs_are_typed_as_the_harness_types_them():
    line = (
        """--extra-inputs a:0.7,b:-3 c:007 d:x:y ignore_eos:true --extra-inputs '{"e":{"f":1}}'"""
    )
    expected = {"a": 0.7, "b": -3, "c": "007", "d": "x:y", "e": {"f": 1}}
    assert settings_of(f"{BARE} {line}").extra_body == expected


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"{BARE} --burst-phase-starts", "--burst-phase-starts"),
        (f"{BARE} --concurrency-ramp-duration=9", "--concurrency-ramp-duration"),
        (f"{BARE} --prompt-corpus sonnet", "--prompt-corpus"),
        (f"{BARE} --conc 4", "--conc"),
        (f"{BARE} --cache-bust system_suffix", "--cache-bust"),
        (f"{BARE} --dataset-sampling-strategy shuffle", "--dataset-sampling-strategy"),
        (f"{BARE} --request-rate 2 --unsafe-override", "--request-rate"),
        (f"{BARE} --extra-inputs max_tokens:5", "max_tokens"),
        (f"{BARE} --extra-inputs ignore_eos:false", "ignore_eos"),
        (f"{BARE} --model a,b", "--model"),
        (f"{BARE} --input-file x", "--input-file"),
        (f"{SCENARIO} --public-dataset sharegpt", "--public-dataset"),
        (f"{SCENARIO} --unsafe-override", "--public-dataset"),
        ("--isl 5 --osl 5", "--streaming"),
        (f"{FIXED} --osl-stddev 3", "--osl-stddev"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(capsys, line, named):
    assert main(["profile", *shlex.split(line)]) == 2
    assert named in capsys.readouterr().err


@pytest.mark.parametrize("value", ["1", "perhaps"])
def test_a_variable_that_would_change_the_load_is_refused(monkeypatch, capsys, value):
    monkeypatch.setenv(name := "AIPERF_DATASET_WEKA_LIVE_ASSISTANT_RESPONSES", value)
    assert main(["profile", *BARE.split()]) == 2
    assert name in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        f"{BARE} --benchmark-duration 899",
        f"{BARE} --ignore-trace-delays",
        f"{BARE} --cache-bust none",
        f"{BARE} --system-idle-gap-cap-seconds 5",
        f"{SCENARIO} --input-file mine",
        f"{SCENARIO} --hf-weka-dataset my/traces",
    ],
)
def test_a_broken_rule_needs_the_override_and_is_then_marked(capsys, line):
    assert main(["profile", *line.split()]) == 2
    assert "--unsafe-override" in capsys.readouterr().err
    assert translated(f"{line} --unsafe-override")[1].departures


def test_a_remedy_names_the_harness_flag():
    message = with_harness_flags("lower --conc, or give --wait-ready or --url")
    assert message == "lower --concurrency, or give --wait-for-model-timeout or --url"


def test_the_server_is_reached_without_a_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "old")
    compatibility.bypass_proxy(
        {"url": ["http://gpu:1"], "metrics_url": ["http://worker:2/metrics"]}
    )
    assert os.environ["no_proxy"] == "old,gpu,worker"


def finished(folder, records, export_options, **run_options):
    artifacts = ArtifactFolder(folder, export_options, print)
    artifacts.prepare()
    write_run(artifacts.run, records, **run_options)
    return artifacts.finish(), json.loads((folder / "profile_export_aiperf.json").read_text())


def test_an_interrupted_run_is_written_and_marked(tmp_path):
    is_valid, profile = finished(tmp_path, [request()], ExportOptions(), status="interrupted")
    assert (is_valid, profile["was_cancelled"], "request_count" in profile) == (False, True, False)
    assert (tmp_path / "profile_export.jsonl").read_text().count("\n") == 1


def test_errors_under_the_given_threshold_are_left_to_inferencexs_validator(tmp_path):
    records = [request()] * 4 + [failure()]
    is_valid, profile = finished(
        tmp_path, records, ExportOptions(max_error_rate=0.25), max_failed=0.25
    )
    assert (is_valid, profile["request_count"]["avg"]) == (True, 4)
    assert "1 of 5 requests failed" in str(profile["metadata"]["submission_invalid_reasons"])


def test_a_bad_deployment_variable_costs_only_the_aggregate(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TP", "eight")
    assert finished(tmp_path, [request()], ExportOptions())[0]
    assert "the variable TP" in capsys.readouterr().out


def test_an_earlier_run_is_moved_away_even_if_the_next_never_begins(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    finished(tmp_path, [request()], ExportOptions())
    artifacts = ArtifactFolder(tmp_path, ExportOptions(), print)
    artifacts.prepare()
    assert not artifacts.finish()
    assert {path.name for path in tmp_path.iterdir()} == {".attempts", "notes.txt", "treeplay"}
    assert (tmp_path / ".attempts/1/profile_export.jsonl").exists()
    assert (tmp_path / ".attempts/1/treeplay/requests.jsonl").exists()


def test_a_run_survives_a_missing_tokenizer_and_a_dead_metrics_url(tmp_path):
    with Scripted() as gone:
        pass
    pages = {"/metrics": lambda: f"\nvllm:prompt_tokens_total {len(server.calls)}\n"}
    with Scripted(pages=pages) as server:
        done = treeplay(
            *("profile", *SCENARIO.split(), "--unsafe-override", "--input-file", EXAMPLE),
            *("--url", server.url, "--server-metrics", gone.url, "--tokenizer", tmp_path),
            *("--benchmark-duration", 60, "--request-count", 3, "--ignore-trace-delays"),
            *("--max-context-length", 10**6, "--artifact-dir", tmp_path / "out"),
            *("--api-key", "hunter2-hunter2", "--extra-inputs", "thinking:true"),
            env=os.environ | {"AIPERF_HTTP_X_DYNAMO_SESSION_ID_FROM_CORRELATION_ID": "true"},
        )
    assert "the server will count instead" in done.stderr
    last = server.calls[-1]
    assert (last.body["thinking"], last.body["ignore_eos"]) == (True, True)
    assert last.headers["x-dynamo-session-id"] == last.headers["x-correlation-id"]
    assert "x-smg-routing-key" not in last.headers
    out = tmp_path / "out"
    result = json.loads((out / "treeplay/result.json").read_text())
    assert done.returncode == (not result["valid"])  # on a busy machine, perhaps not
    counters = result["server_metrics"]
    assert counters["unread_sources"] == [f"{gone.url}/metrics"]
    assert counters["counters"]["prompt_tokens"] is None
    aggregate = json.loads((out / "treeplay/inferencex/aggregate.json").read_text())
    assert f"{gone.url}/metrics could not be read" in str(aggregate["warnings"])
    assert {path.name for path in out.iterdir()} == {
        *("profile_export.jsonl", "profile_export_aiperf.json", "profile_export_aiperf.csv"),
        *("server_metrics_export.json", "server_metrics_export.csv", "treeplay"),
    }
    series = json.loads((out / "server_metrics_export.json").read_text())["metrics"]
    assert series["vllm:prompt_tokens"]["series"][0]["stats"]["total"] == 3
    assert not any(b"hunter2" in path.read_bytes() for path in out.rglob("*.*"))
