"""These tests run the command with --api messages and --api responses."""

import json

import pytest

from tests.replay.scripted import Scripted, sessions
from tests.replay.wire import event
from tests.sim.calls import get
from tests.sim.launch import simulator
from tests.support import CAPTURES, in_process

KEYS = {"ANTHROPIC_API_KEY": "sk-ant-of-the-user", "OPENAI_API_KEY": "sk-proj-of-the-user"}


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for variable, key in KEYS.items():
        monkeypatch.setenv(variable, key)


@pytest.fixture(scope="module")
def url():
    with simulator("--step-ms", 1, "--dp-size", 1) as url:
        yield url


@pytest.mark.parametrize(
    ("api", "expected"),
    [
        (
            "messages",
            {
                "x-api-key": "sk-ant-of-the-user",
                "anthropic-version": "2023-06-01",
                "authorization": "Bearer sk-ant-of-the-user",  # SGLang and vLLM read only this.
            },
        ),
        ("responses", {"authorization": "Bearer sk-proj-of-the-user"}),
    ],
)
def test_the_apis_own_key_goes_in_its_header_and_is_neither_saved_nor_shown(
    workspace, api, expected
):
    async def answer_once_and_then_repeat_the_key(call):
        if call.headers["x-request-id"].startswith("preflight"):
            await call.stream((CAPTURES / "vllm" / f"{api}_stream.body").read_bytes())
        else:
            message = f"no quota for {call.headers['authorization'].removeprefix('Bearer ')}"
            await call.stream(event({"type": "error", "error": {"message": message}}))

    with Scripted(answer_once_and_then_repeat_the_key, scripts_preflight=True) as server:
        done = in_process(*workspace.flags(server.url, "--api", api, "--once"))
    assert (len(server.calls), bool(server.preflights)) == (1, True)
    for call in (*server.preflights, *server.calls):
        names = call.headers.keys() & {"x-api-key", "anthropic-version", "authorization"}
        assert call.target == f"/v1/{api}"
        assert {name: call.headers[name] for name in names} == expected
    assert workspace.result()["failures"][0]["message"] == "no quota for <redacted>"
    saved = [path.read_bytes() for path in workspace.out.rglob("*") if path.is_file()]
    assert not any(
        b"of-the-user" in text for text in (*saved, (done.stdout + done.stderr).encode())
    )


@pytest.mark.slow
@pytest.mark.parametrize("api", ["messages", "responses"])
def test_the_simulator_serves_a_session_with_its_reuse(workspace, url, api):
    workspace.write(sessions(1, turns=2, tokens=640, out=5))
    served = get(url, "/sim/stats")["outcomes"]["ok"]
    done = in_process(*workspace.flags(url, "--api", api, "--once", "--json"))
    result = json.loads(done.stdout)
    assert (result["requests"]["ok"], result["tokens"]["output"]) == (2, 10)
    assert get(url, "/sim/stats")["outcomes"]["ok"] == served + 2 + 1  # and the preflight
    assert result["tokens"]["cached"] == result["server_metrics"]["counters"]["cached_tokens"] > 0
    assert "length_not_forced" not in result["warning_codes"]


def test_a_server_without_the_route_is_refused_before_the_load(workspace):
    async def not_found(call):
        call.reply(404)

    with Scripted(not_found, scripts_preflight=True) as server:
        done = in_process(*workspace.flags(server.url, "--api", "messages", "--once"))
    assert (done.returncode, server.calls) == (2, [])
    assert "does not serve /v1/messages" in done.stderr


@pytest.mark.slow
def test_a_calibration_goes_over_chat_and_says_so(workspace, url):
    flags = "--api", "messages", "--conc", 1, "--calibrate-for", 1, "--isl", 64, "--osl", 1
    done = in_process("calibrate", "--url", url, *flags, "--out", workspace.out, "--json")
    result = json.loads(done.stdout)
    assert result["calibration"]["steps"]
    assert "calibrated_over_chat" in result["warning_codes"]


def test_a_url_with_the_route_of_another_api_is_refused(workspace):
    with Scripted() as server:
        done = in_process(*workspace.flags(f"{server.url}/v1/responses", "--once"))
    assert done.returncode == 2 and "give --api responses" in done.stderr


@pytest.mark.parametrize(
    ("api", "body", "code"),
    [
        ("messages", '{"system": "x"}', 2),
        ("responses", '{"input": "x"}', 2),
        ("responses", '{"max_output_tokens": 5}', 2),
        ("responses", '{"max_output_tokens": null}', 0),
        ("chat", '{"system": "x", "max_output_tokens": 5}', 0),
    ],
)
def test_extra_body_is_refused_only_the_fields_that_its_own_api_writes(api, body, code):
    flags = "--workload", "1k1k", "--conc", 1, "--sim", "--dry-run"
    done = in_process(*flags, "--api", api, "--extra-body", body)
    assert (done.returncode, "is set by treeplay" in done.stderr) == (code, bool(code))
