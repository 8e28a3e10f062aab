"""Test whole runs against stand-ins for servers that differ from the simulator."""

import itertools
import json
import signal
import subprocess
import time

import psutil
import pytest

from tests.replay.scripted import Call, Scripted, sessions
from tests.replay.wire import DONE, FINISH, ROLE, TEXT, event, usage
from tests.servers.canned_server import capture
from tests.support import COMMAND, in_process, treeplay

STANDARD = {"model", "messages", "stream", "stream_options", "max_tokens", "max_completion_tokens"}


def strict(rejection_of, **options):
    """Return a server that answers 400 with the text of `rejection_of(body)`, if there is one."""

    async def script(call):
        if words := rejection_of(call.body):
            return call.reply(400, json.dumps({"message": words}).encode())
        await call.answer()

    return Scripted(script, scripts_preflight=True, **options)


def counted(call, count, text="", finish=None, **more):
    counts = {"prompt_tokens": call.prompt_tokens, "completion_tokens": count, **more}
    return event(
        {"choices": [{"delta": {"content": text}, "finish_reason": finish}], "usage": counts}
    )


def result_of(workspace, server, *flags, out=8, count=3):
    workspace.write(sessions(count, out=out))
    with server:
        return workspace.run(server.url, "--once", "--conc", count, *flags).result


def test_tokens_in_bundles_of_twenty(workspace):
    async def script(call):
        bundles = [step for n in (20, 40, 60) for step in (0.5, counted(call, n, " abc" * 20))]
        await call.stream(*bundles, counted(call, 60, finish="length"), DONE)

    result = result_of(workspace, Scripted(script), out=60)
    assert result["tpot_ms"]["p50"] == pytest.approx(25, abs=4)
    assert result["by_text"]["tpot_ms"]["p50"] == pytest.approx(1000 / 59, abs=3)


@pytest.mark.parametrize("with_text", [range(1, 11), [*range(1, 6), *range(46, 51)], range(41, 51)])
def test_tokens_without_text(workspace, with_text):
    async def script(call):
        steps = [(0.02, counted(call, n, " abc" * (n in with_text))) for n in range(1, 51)]
        await call.stream(0.1, *itertools.chain(*steps), counted(call, 50, finish="length"), DONE)

    result = result_of(workspace, Scripted(script), out=50)
    assert result["tpot_ms"]["p50"] == pytest.approx(20, abs=4)
    assert (result["e2e_ms"]["p50"] > 1000, result["first_output_ms"]["p50"] < 600) == (True, True)
    is_text_late = any("after the first token" in warning for warning in result["warnings"])
    assert is_text_late == (1 not in with_text)


def test_reasoning_that_is_counted_apart(workspace):
    async def script(call):
        thought = event({"choices": [{"delta": {"reasoning_content": " abc"}}]})
        steps = [(0.01, thought)] * 90 + [(0.01, TEXT)] * 10
        more = {"completion_tokens_details": {"reasoning_tokens": 90}}
        end = counted(call, 10, finish="length", total_tokens=call.prompt_tokens + 100, **more)
        await call.stream(*itertools.chain(*steps), end, DONE)

    result = result_of(workspace, Scripted(script), out=10)
    assert result["tokens"]["output"] == 300
    assert not any("count" in text for text in result["warnings"] + result["invalid_reasons"])
    assert result["tpot_ms"]["p50"] == pytest.approx(10, abs=3)
    assert result["agentx"]["output_tok_s"] * result["agentx"]["seconds"] == pytest.approx(30)


@pytest.mark.slow
def test_a_gateway_at_a_url_of_its_own_that_takes_only_standard_fields(workspace):
    def rejection_of(body):
        return ", ".join(sorted(body.keys() - STANDARD | body.keys() & {"max_tokens"}))

    route = "/openai/deployments/x/chat/completions?api-version=2026"
    with strict(rejection_of, pages={route.partition("?")[0]: {}}) as server:
        done = workspace.run(server.url + route, "--once")
    assert (done.result["requests"]["ok"], {call.target for call in server.calls}) == (1, {route})
    assert done.result["server"]["left_out_fields"] == {
        name: name
        for name in (
            "max_tokens",
            "ignore_eos",
            "return_cached_tokens_details",
            "return_spec_tokens_details",
        )
    }
    assert "fields not sent    max_tokens" in done.stdout


@pytest.mark.slow
def test_replies_may_stop_early_once_ignore_eos_is_removed(workspace):
    async def script(call):
        assert "ignore_eos" not in call.body and "max_completion_tokens" not in call.body
        await call.answer(tokens=call.asked // 2)

    removed = '{"ignore_eos": null, "max_completion_tokens": null}'
    result = result_of(workspace, Scripted(script), "--extra-body", removed, out=40)
    assert result["requests"]["ok"] == 3
    assert not any("short" in reason for reason in result["invalid_reasons"])
    assert any("ignore_eos was not sent" in warning for warning in result["warnings"])


@pytest.mark.slow
def test_a_template_does_not_make_the_longest_prompt_overflow(workspace):
    async def script(call):
        if (tokens := call.prompt_tokens + 9) + call.asked > 2048:
            return call.reply(400, b'{"message": "the maximum context length is 2048"}')
        await call.stream(ROLE + TEXT * call.asked + FINISH + usage(tokens, call.asked) + DONE)

    pages = {"/v1/models": {"data": [{"id": "m", "max_model_len": 2048}]}}
    flags = ("--isl", 2000, "--osl", 48, "--range-ratio", 1, "--requests", 4)
    with Scripted(script, pages, scripts_preflight=True) as server:
        done = treeplay(*workspace.flags(server.url, *flags)[2:])
    result = workspace.result()
    assert (result["requests"]["ok"], result["tokens"]["prompt_counted"]) == (4, 4 * 2000)
    assert "had to be cut by up to 9 tokens" in " ".join(done.stdout.split())


class Ngram(Scripted):
    """This SGLang takes half the steps if it has answered a prompt with the same ending before."""

    def __init__(self, can_flush=True, clear_storage=None):
        self.answered, self.flushed_after = set(), []
        info = {"version": "1.0.1", "speculative_algorithm": "NGRAM"}
        pages = {"/server_info": info, "/flush_cache": self._flush if can_flush else None}
        if clear_storage:
            info["hicache_storage_backend"] = "mooncake"
            pages["/hicache/storage-backend/clear"] = clear_storage
        super().__init__(self._answer, pages)

    def _flush(self):
        self.answered.clear()
        self.flushed_after.append(len(self.calls))
        return "Cache flushed."

    async def _answer(self, call):
        steps = (call.asked - 1) // (2 if call.prompt[-50:] in self.answered else 1)
        self.answered.add(call.prompt[-50:])
        details = event(
            {"choices": [], "sglext": {"spec_tokens_details": {"spec_verify_ct": steps}}}
        )
        closing = FINISH + details + usage(call.prompt_tokens, call.asked) + DONE
        await call.stream(ROLE + TEXT * call.asked + closing)


def run_in_process(workspace, server, name, *flags):
    workspace.out = workspace.folder / name
    return in_process(*workspace.flags(server.url, "--once", *flags)).returncode


def test_each_point_of_a_sweep_starts_with_cold_speculation(workspace):
    workspace.write(sessions(2, out=9))
    with Ngram() as server:
        run_in_process(workspace, server, "sweep", "--conc", "1,2")
    points = [json.loads(path.read_text()) for path in workspace.out.glob("*/result.json")]
    assert [point["accept_length"]["mean"] for point in points] == [1, 1]
    assert server.flushed_after == [0, 2]


@pytest.mark.slow
def test_clearing_speculation_leaves_a_storage_tier_alone(workspace):
    cleared = []
    with Ngram(clear_storage=lambda: cleared.append(True) or "ok") as server:
        run_in_process(workspace, server, "default")
        assert (cleared, server.flushed_after) == ([], [0])
        run_in_process(workspace, server, "asked", "--flush-cache")
    assert cleared == [True]


def test_speculation_is_flushed_before_and_after_a_calibration(workspace):
    with Ngram() as server:
        run_in_process(workspace, server, "run", "--conc", 1, "--calibrate", "--calibrate-for", 1)
    assert server.flushed_after == [0, len(server.calls) - 1]
    assert len(server.calls) > 1


@pytest.mark.parametrize(
    ("can_flush", "flags", "why"),
    [(False, (), "HTTP 404"), (True, ("--cache-salt", "same"), "--flush-cache")],
)
@pytest.mark.slow
def test_speculation_that_stays_warm_has_no_acceptance_length(workspace, can_flush, flags, why):
    workspace.write(sessions(2, out=9))
    with Ngram(can_flush) as server:
        for name in ("first", "second"):
            run_in_process(workspace, server, name, "--conc", 1, *flags)
    accept = workspace.result()["accept_length"]
    assert (accept["mean"], accept["reason_code"]) == (None, "speculation_warm")
    assert (why in accept["reason"], server.flushed_after) == (True, [])
    compared = in_process("compare", workspace.folder / "first", workspace.out, "--json")
    [point] = json.loads(compared.stdout)["points"]
    assert point["paired_requests"] == 2
    assert "accept_length" not in [row["name"] for row in point["metrics"] if row["new"]]


@pytest.mark.parametrize(("page", "is_warm"), [("before", False), ("after", True)])
def test_vllms_suffix_decoding_is_cold_only_until_its_first_draft(workspace, page, is_warm):
    pages = {
        "/v1/models": capture("vllm/v1_models"),
        "/metrics": capture(f"vllm/metrics_{page}"),
        "/server_info": {"vllm_config": {"speculative_config": {"method": "suffix"}}},
        "/reset_prefix_cache": {"success": True},
    }
    with Scripted(pages=pages) as server:
        run_in_process(workspace, server, "run", "--flush-cache")
    assert ("speculation_warm" in workspace.result()["warning_codes"]) == is_warm


def test_a_run_whose_flush_is_refused_is_invalid(workspace):
    with Scripted(pages={"/v1/models": capture("vllm/v1_models")}) as server:
        assert run_in_process(workspace, server, "run", "--flush-cache") == 1
    result = workspace.result()
    assert result["invalid_reason_codes"][0] == "cache_not_flushed"
    assert "VLLM_SERVER_DEV_MODE=1" in result["invalid_reasons"][0]


def test_tiers_from_the_counters_add_up_to_the_hit_of_the_replies(workspace):
    def page():  # it also counts a request that the client cancelled
        tokens = {"prompt_tokens_total": 400, 'cached_tokens_total{cache_source="device"}': 90}
        tokens['cached_tokens_total{cache_source="host"}'] = 30
        return "".join(f"sglang:{name} {n * len(server.calls)}\n" for name, n in tokens.items())

    workspace.write(sessions(1, turns=2))
    with Scripted(lambda call: call.answer(cached=60 * call.number), {"/metrics": page}) as server:
        run_in_process(workspace, server, "run")
    hit = workspace.result()["prefix_hit"]
    assert hit["rate"] == 60 / sum(call.prompt_tokens for call in server.calls)
    assert hit["by_tier"] == pytest.approx({"device": 0.75 * hit["rate"], "host": hit["rate"] / 4})


def test_streams_that_freeze_in_warm_up_make_the_run_invalid_and_miss_its_slo(tmp_path):
    done = treeplay(
        *("--isl", 64, "--osl", 40, "--warmup-requests", 0, "--conc", 64, "--json"),
        *("--duration", 4, "--grace", 1, "--warmup", 1, "--out", tmp_path / "run"),
        *("--slo", "ttft_p90=5s", "--sim", "--sim-args=--fault stall=90%@0-0.3s"),
    )
    result = json.loads(done.stdout)
    assert (done.returncode, result["slo"]["met"]) == (1, False)
    assert any("requests stalled" in reason for reason in result["invalid_reasons"])
    assert result["stalled"]["from_warmup"] > 32


def test_a_client_that_is_stopped_during_the_grace_does_not_pass_for_a_slow_server(workspace):
    workspace.write(sessions(8))
    with Scripted(lambda call: Call.answer(call, first_s=2)) as server:
        flags = workspace.flags(server.url, "--conc", 8, "--duration", 1, "--start-range", "0,0")
        with subprocess.Popen([*COMMAND, *map(str, flags)], stderr=subprocess.DEVNULL) as process:
            while not server.calls:
                time.sleep(0.01)
            time.sleep(1.4)
            workers = psutil.Process(process.pid).children()
            for number, pause_s in ((signal.SIGSTOP, 2.5), (signal.SIGCONT, 0)):
                for worker in workers:
                    worker.send_signal(number)
                time.sleep(pause_s)
    assert workspace.result()["invalid_reasons"][-1].startswith("the client limited the run")
