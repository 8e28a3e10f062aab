"""Test discovery against a real llama-server, which tests/llamacpp/setup.sh installs."""

import asyncio
import os
import socket
import statistics
import subprocess
from pathlib import Path

import aiohttp
import pytest

from tests.replay.scripted import sessions
from tests.support import ROOT, as_json, assert_repeats_agree_with, need, treeplay
from treeplay.errors import InputError
from treeplay.metrics.server.counters import summarize_server
from treeplay.servers.discovery.server import Server
from treeplay.servers.endpoint import parse_endpoint
from treeplay.servers.redaction.secrets import Secrets

pytestmark = pytest.mark.alone

KEY = {"Authorization": "Bearer llama-test-key"}


@pytest.fixture(scope="module")
def url():
    folder = os.environ.get("TREEPLAY_LLAMACPP", "")
    need(folder and Path(folder, "tiny.gguf").exists(), "llama.cpp in $TREEPLAY_LLAMACPP")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [ROOT / "tests/llamacpp/serve.sh", folder, str(port), "--api-key", "llama-test-key"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        yield f"http://127.0.0.1:{port}"
        process.kill()


def chat(max_tokens, **options):
    messages = [{"role": "user", "content": "hello " * 50}]
    return {"messages": messages, "max_tokens": max_tokens, "ignore_eos": True, **options}


def test_counters_match_usage_and_a_cancelled_stream_drains(url):
    async def run():
        async with (
            Server([parse_endpoint(url, KEY)], [], Secrets()) as server,
            aiohttp.ClientSession(url, headers=KEY) as client,
        ):
            facts = await server.discover(60)
            assert (facts.kind, facts.model, facts.context_tokens) == ("llama.cpp", "tiny", 16384)
            assert await (await server.token_counter())("ab cd") == 4  # two pieces a word
            start = await server.sample(0, "start")
            async with client.post("/v1/chat/completions", json=chat(20)) as response:
                usage = (await response.json())["usage"]
            summary = as_json(summarize_server([start, await server.sample(1, "end")], 0, 1))
            assert summary["counters"]["output_tokens"] == usage["completion_tokens"] == 20
            assert summary["counters"]["prefill_tokens"] == usage["prompt_tokens"]
            assert summary["hit_rate"] is None
            async with client.post("/v1/chat/completions", json=chat(15000, stream=True)) as stream:
                await stream.content.readany()
                assert not await server.wait_until_idle(0.2)
            assert await server.wait_until_idle(15)

    asyncio.run(run())


def test_a_missing_key_is_found_although_the_model_list_is_public(url):
    async def run():
        async with Server([parse_endpoint(url)], [], Secrets()) as server:
            await server.discover(60)

    with pytest.raises(InputError, match="--api-key"):
        asyncio.run(run())


def test_a_run_gives_the_numbers_that_it_can_and_a_reason_for_the_rest(url, workspace):
    workspace.write(sessions(2, turns=3, tokens=1280, out=12))
    flags = ["--once", "--wait-ready", 60, "--api-key", "llama-test-key", "--out", workspace.out]
    treeplay("--trace", workspace.trace, "--url", url, *flags)
    result = workspace.result()
    assert result["requests"] == {"ok": 6, "failed": 0, "cancelled": 0}
    assert result["tokens"]["output"] == result["server_metrics"]["counters"]["output_tokens"] == 72
    assert result["prefix_hit"]["rate"] == pytest.approx(0.5, abs=0.03)  # 0, 1 and 2 of 1, 2 and 3
    assert result["accept_length"]["mean"] is None
    assert "llama.cpp" in result["accept_length"]["reason"]


def test_a_calibration_finds_the_two_slots_and_agrees_with_the_servers_own_timing(url, workspace):
    flags = ["--wait-ready", 60, "--api-key", "llama-test-key", "--out", workspace.out]
    # With less time, a slow machine would skip the batch of 8, and so not find the limit.
    done = treeplay(
        "calibrate", "--url", url, "--conc", 8, "--calibrate-for", 20, *flags, timeout=300
    )
    found = workspace.result()["calibration"]
    assert (done.returncode, found["batch_limit"]) == (0, 2), found["notes"]
    assert [cell["batch"] for cell in found["steps"][:2]] == [1, 2]

    async def timings():
        body = chat(200) | {"messages": [{"role": "user", "content": "ab " * 256}]}
        async with (
            aiohttp.ClientSession(url, headers=KEY) as client,
            client.post("/v1/chat/completions", json=body) as response,
        ):
            return (await response.json())["timings"]

    own_ms = statistics.median(asyncio.run(timings())["predicted_per_token_ms"] for _ in range(9))
    assert_repeats_agree_with(found["steps"][0], own_ms, margin=2)
