"""Test plain runs as a user makes them, against a server that records what it is sent."""

import json
import os
import re
import shlex
import subprocess
import sys
import uuid
from itertools import takewhile

import pytest

from tests.replay.scripted import Scripted, sessions
from tests.replay.wire import DONE, FINISH, TEXT, usage
from tests.sim.launch import simulator
from tests.support import EXAMPLE, ROOT, in_process, treeplay

MARKER_CHARS = 32
FAN_OUT = {
    "id": "fan-out",
    "block_size": 64,
    "requests": [
        {"t": 0, "in": 150, "out": 3, "hash_ids": [1, 2]},
        {
            "type": "subagent",
            "agent_id": "child",
            "t": 1,
            "requests": [{"t": 1, "in": 140, "out": 0, "hash_ids": [1, 7]}],
        },
        {"t": 2, "in": 300, "out": 4, "hash_ids": [1, 2, 3, 4], "stop": "end_turn"},
    ],
}


def shared_words(left, right):
    pairs = zip(left.prompt.split(), right.prompt.split(), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def test_requests_have_their_recorded_lengths_sharing_and_keys(workspace):
    workspace.write([FAN_OUT])
    with Scripted() as server:
        extra = '{"temperature": 0, "return_spec_tokens_details": null}'
        done = workspace.run(server.url, "--once", "--time-scale", 0, "--extra-body", extra)
    first, child, last = server.calls
    assert [(call.prompt_tokens, call.asked) for call in server.calls] == [
        (150, 3),
        (140, 1),
        (300, 4),
    ]
    assert (shared_words(first, child), shared_words(first, last)) == (64, 128)
    keys = [uuid.UUID(call.headers["x-smg-routing-key"]) for call in server.calls]
    assert keys[0] == keys[2] != keys[1]
    assert len({call.headers["x-request-id"] for call in server.calls}) == 3
    expected = {"model": "scripted", "stream": True, "ignore_eos": True, "temperature": 0}
    assert first.body.items() >= expected.items()
    assert first.body["stream_options"]["include_usage"]
    assert "return_spec_tokens_details" not in first.body

    result = done.result
    assert (done.returncode, result["valid"], result["status"]) == (0, True, "complete")
    assert result["prefix_hit"]["ideal"] == pytest.approx((64 + 128) / 590)
    assert (
        result["tokens"].items() >= {"output": 8, "prompt_counted": 590, "raised_to_one": 1}.items()
    )
    assert result["by_role"]["subagent"]["requests"]["ok"] == 1
    assert first.prompt[50:90] not in (workspace.out / "requests.jsonl").read_text()


def prompts_of(workspace, name, *flags, **options):
    workspace.out = workspace.folder / name
    with Scripted() as server:
        result = workspace.run(server.url, "--once", "--conc", 3, *flags, **options).result
    sent = {(c.headers["x-correlation-id"], c.prompt_tokens): c.prompt for c in server.calls}
    return sent, result["workload"]["fingerprint"]


@pytest.mark.slow
def test_only_the_salt_changes_a_prompt_and_only_its_marker(workspace):
    workspace.write(sessions(6, turns=2))
    one = prompts_of(workspace, "a", "--cache-salt", "x", env=os.environ | {"PYTHONHASHSEED": "1"})
    assert one == prompts_of(workspace, "b", "--cache-salt", "x", "--workers", 3)
    fresh, fingerprint = prompts_of(workspace, "c")
    assert (len(fresh), fingerprint) == (12, one[1])
    for key, prompt in one[0].items():
        assert prompt[MARKER_CHARS:] == fresh[key][MARKER_CHARS:]
        assert prompt[:MARKER_CHARS] != fresh[key][:MARKER_CHARS]


@pytest.mark.parametrize(("scope", "is_shared"), [("local", False), ("global", True)])
@pytest.mark.slow
def test_traces_share_blocks_only_with_global_ids_and_never_across_epochs(
    workspace, scope, is_shared
):
    request = {"in": 130, "out": 1, "hash_ids": [1, 2]}
    workspace.write([{"id": name, "hash_id_scope": scope, "requests": [request]} for name in "ab"])
    with Scripted() as server:
        result = workspace.run(server.url, "--requests", 3).result
    first, second, again = server.calls
    assert (shared_words(first, second) >= 128, shared_words(first, again) < 8) == (is_shared, True)
    assert result["prefix_hit"]["ideal"] == pytest.approx(128 / 390 * is_shared)


@pytest.mark.slow
def test_with_no_tokenizer_the_text_is_sized_by_the_servers_usage(workspace):
    async def script(call):
        tokens = len(call.prompt.encode()) // 3 + 11
        await call.stream(TEXT, FINISH + usage(tokens, 1) + DONE)

    workspace.write(sessions(2, tokens=30_000, out=1))
    with Scripted(script) as server:
        done = treeplay(
            "--trace", workspace.trace, "--url", server.url, "--once", "--out", workspace.out
        )
    result = workspace.result()
    assert result["tokens"]["prompt_counted"] == pytest.approx(60_000, rel=0.005)
    assert (result["requests"]["ok"], result["prompts"]["sized_by"]) == (2, "probe requests")
    assert "sized by the server's own counts" in " ".join(done.stdout.split())


@pytest.mark.slow
def test_traces_beyond_the_context_and_late_malformed_ones_are_left_out_and_reported(workspace):
    workspace.write([*sessions(1, tokens=5000), *sessions(4), {"requests": [{"in": "many"}]}])
    models = {"/v1/models": {"data": [{"id": "m", "max_model_len": 1000}]}}
    with Scripted(pages=models) as server:
        done = workspace.run(server.url, "--once")
    left_out = done.result["traces"]["left_out"]
    assert (done.returncode, len(server.calls)) == (0, 4)
    assert {why: left["count"] for why, left in left_out.items()} == {"too_long": 1, "malformed": 1}
    assert "trace.jsonl:6" in left_out["malformed"]["examples"][0]


def test_a_timed_run_is_primed_and_priming_is_not_measured(workspace):
    workspace.write(sessions(2, turns=9, think_s=0.1))
    with Scripted() as server:
        result = workspace.run(server.url, "--conc", 2, "--duration", "1s").result
    assert [call.asked for call in server.calls[:3]] == [1, 1, 5]
    assert result["warmup"]["primers"] == 2
    assert result["requests"]["ok"] == len(server.calls) - 2
    assert result["window"]["seconds"] == 1


@pytest.mark.slow
def test_fixed_lengths_stop_at_their_count_over_completions_and_several_urls(workspace):
    with Scripted() as one, Scripted() as other:
        flags = ["--isl", 200, "--osl", 10, "--conc", 4, "--api", "completions", "--json"]
        urls = ["--url", one.url, "--url", f"{other.url}/v1/"]
        done = treeplay(*flags, *urls, "--tokenizer", workspace.folder, "--out", workspace.out)
    result, calls = json.loads(done.stdout), one.calls + other.calls
    assert (result["requests"]["ok"], result["warmup"]["requests"], len(calls)) == (40, 8, 48)
    assert min(len(one.calls), len(other.calls)) > 8
    assert {call.target for call in calls} == {"/v1/completions"}
    assert all(160 <= call.prompt_tokens <= 200 and 8 <= call.asked <= 10 for call in calls)


@pytest.mark.slow
def test_an_open_loop_counts_latency_from_when_a_request_was_due(workspace):
    workspace.write(sessions(2))
    with Scripted(lambda call: call.answer(first_s=0.5)) as server:
        flags = ["--once", "--conc", 1, "--rate", 1000, "--arrival", "constant"]
        result = workspace.run(server.url, *flags).result
    assert result["invalid_reasons"] == []
    assert result["ttft_ms"]["max"] == pytest.approx(500, abs=240)
    assert result["dispatch_delay_ms"]["max"] == pytest.approx(500, abs=240)
    assert result["ttft_from_due_ms"]["max"] > 990


@pytest.mark.parametrize(("flags", "reply"), [([], "recorded"), (["--live-replies"], " word word")])
@pytest.mark.slow
def test_real_text_is_sent_as_it_is_with_the_live_reply_by_option(workspace, flags, reply):
    turns = [("human", "你好"), ("gpt", "recorded"), ("human", "more"), ("gpt", "done")]
    workspace.write([{"conversations": [{"from": who, "value": text} for who, text in turns]}])
    with Scripted(lambda call: call.answer(tokens=2)) as server:
        workspace.run(server.url, "--once", "--cache-salt", "", *flags)
    assert [m["content"] for m in server.calls[1].body["messages"]] == ["你好", reply, "more"]


@pytest.mark.slow
def test_every_url_spelling_reaches_the_one_route_without_a_proxy(workspace):
    env = os.environ | {
        "HTTP_PROXY": "http://127.0.0.1:9",
        "http_proxy": "http://127.0.0.1:9",
        "NO_PROXY": "",
        "no_proxy": "",
    }
    with Scripted() as server:
        done = workspace.run(f"127.0.0.1:{server.port}/v1?tenant=a", "--once", env=env)
    assert (done.returncode, server.calls[0].target) == (0, "/v1/chat/completions?tenant=a")


@pytest.mark.slow
def test_a_second_run_against_one_server_is_as_cold_as_the_first(tmp_path):
    flags = ["--trace", EXAMPLE, "--max-traces", 2, "--once", "--time-scale", 0, "--json"]
    with simulator("--instant", "--dp-size", 1) as url:
        runs = [treeplay(*flags, "--url", url, cwd=tmp_path) for _ in range(2)]
    first, second = (json.loads(run.stdout) for run in runs)
    assert second["prefix_hit"]["rate"] == pytest.approx(first["prefix_hit"]["rate"], abs=0.002)
    assert first["tokens"]["cached"] == first["server_metrics"]["counters"]["cached_tokens"] > 0
    assert len(list((tmp_path / "runs").iterdir())) == 2


def test_the_example_runs_on_the_simulator_and_matches_the_published_schema(tmp_path):
    import jsonschema

    flags = ["--conc", 16, "--duration", 3, "--grace", 0, "--time-scale", 0.1]
    done = treeplay("--trace", EXAMPLE, "--sim", "--out", tmp_path, *flags)
    result = json.loads((tmp_path / "result.json").read_text())
    jsonschema.validate(result, json.loads((ROOT / "docs" / "result.schema.json").read_text()))
    assert (result["simulated"], "SIMULATED" in done.stdout) == (True, True)
    assert result["requests"]["cancelled"] > 0 == result["tokens"]["output_estimated"]
    assert "\x1b" not in done.stdout + done.stderr


def test_a_dry_run_shows_what_would_be_sent_and_writes_nothing(workspace):
    workspace.write([FAN_OUT])
    done = treeplay(
        "--trace", workspace.trace, "--once", "--dry-run", "--json", cwd=workspace.folder
    )
    [point] = json.loads(done.stdout)["points"]
    totals = {"requests": 3, "prompt_tokens": 590, "shared_tokens": 192, "output_tokens": 8}
    assert point["totals"] == {"measure": totals}
    assert not (workspace.folder / "runs").exists()


@pytest.mark.parametrize(
    "flags",
    [
        "--isl 90 --osl 4 --conc 2 --warmup-requests 0 --slo ttft_p90=2s,tok_s_user_p50=3",
        "--trace trace.jsonl --preset agentx --no-packed-forks --duration 0.2 --start-range 0,0.5 "
        """--label 'note=a b; c' --extra-body '{"top_k": 1}' --require 'note=a*'""",
    ],
)
@pytest.mark.slow
def test_a_results_command_runs_the_same_workload_again(workspace, flags):
    with Scripted() as server:
        where = ["--url", server.url, "--tokenizer", "."]
        first = json.loads(
            treeplay(*shlex.split(flags), *where, "--json", cwd=workspace.folder).stdout
        )
        again = treeplay(*shlex.split(first["command"])[1:], "--json", cwd=workspace.folder)
    second = json.loads(again.stdout)
    assert (second["command"], second["workload"]) == (first["command"], first["workload"])
    assert second["settings"] | {"cache_salt": 0, "preset": 0} == first["settings"] | {
        "cache_salt": 0,
        "preset": 0,
    }


BAD_INPUT = {
    "two traces": (["--trace", "other.jsonl"], "given twice"),
    "another tool's flag": (["--max-concurrency", "4"], "did you mean --conc?"),
    "idle burstiness": (["--burstiness", "2"], "--arrival bursty"),
    "mistyped flag": (["--durration", "5"], "did you mean --duration"),
    "negative scale": (["--time-scale=-1"], "--time-scale"),
    "endless duration": (["--duration", "inf"], "--duration"),
    "no lanes": (["--conc", "0"], "--conc"),
    "two ends": (["--once", "--duration", "5"], "exclude each other"),
    "bad extra body": (["--extra-body", "{oops"], "not JSON"),
    "header injection": (["--header", "A: b\r\nC: d"], "line break"),
    "missing tokenizer": (["--tokenizer", "./nothing"], "no such file"),
    "unwritable folder": (["--out", "/proc/none/run"], "/proc/none"),
    "unmet requirement": (["--label", "image=nightly", "--require", "image=v0.*"], "it is nightly"),
    "nothing fits": (["--max-context", "10"], "too long"),
}


@pytest.mark.parametrize(("flags", "words"), BAD_INPUT.values(), ids=BAD_INPUT)
def test_bad_input_exits_with_2_before_any_load(workspace, flags, words):
    with Scripted() as server:
        done = in_process(*workspace.flags(server.url, *flags))
    assert (done.returncode, server.calls, words in done.stderr) == (2, [], True)
    assert not (workspace.out / "result.json").exists()


def test_bad_json_among_the_first_traces_is_named_by_file_and_line(workspace):
    workspace.write(sessions(2))
    workspace.trace.write_text(workspace.trace.read_text() + "{oops\n")
    with Scripted() as server:
        done = in_process(*workspace.flags(server.url, "--once"))
    assert (done.returncode, server.calls) == (2, [])
    assert "trace.jsonl:3" in done.stderr


def test_a_mistyped_trace_path_exits_with_2(workspace):
    workspace.trace = workspace.folder / "no-such.jsonl"
    with Scripted() as server:
        done = in_process(*workspace.flags(server.url))
    assert (done.returncode, server.calls, "no-such.jsonl" in done.stderr) == (2, [], True)


def test_a_clone_without_its_dependencies_says_how_to_install_them():
    command = [sys.executable, "-S", ROOT / "bench.py", "--trace", EXAMPLE, "--sim"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.endswith("pip install .\n")) == (2, True)


def test_no_server_exits_with_2(workspace):
    with Scripted() as server:
        pass
    done = workspace.run(server.url)
    assert (done.returncode, "no server at" in done.stderr) == (2, True)


@pytest.mark.slow
def test_an_earlier_result_is_never_overwritten(workspace):
    with Scripted() as server:
        first = workspace.run(server.url, "--once")
        second = in_process(*workspace.flags(server.url, "--once"))
    assert (second.returncode, workspace.result(), len(server.calls)) == (2, first.result, 1)


def test_help_loads_nothing_heavy_and_the_docs_name_only_real_flags():
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = treeplay("--help", env=env)
    assert not re.search(r"\| +(numpy|aiohttp|rich)$", done.stderr, re.MULTILINE)
    table = (ROOT / "docs" / "concepts.md").read_text()
    ours = set(re.findall(r"--\w[\w-]*", "".join(re.findall(r"\|[^|\n]*\|$", table, re.MULTILINE))))
    assert len(ours) > 20
    assert ours <= set(re.findall(r"--[\w-]+", done.stdout))


def test_a_dry_run_outlasts_the_warm_up_timeout():
    done = in_process("--workload", "1k8k", "--warmup-requests", 20, "--dry-run", "--json")
    assert json.loads(done.stdout)["points"][0]["totals"]["warmup"]["requests"] == 20
