"""Test the redaction of text that others wrote. Every secret here is made up."""

import base64
import random
import string
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.metrics.runs import any_result, changed
from tests.support import as_json
from treeplay.metrics.differences import differences
from treeplay.replay.provenance import redact_stored_result
from treeplay.servers.redaction.text import redact_flags, redact_text
from treeplay.settings import Settings


@pytest.mark.parametrize(
    "text",
    [
        "HF_TOKEN_READ=sesame serve",
        "docker run -e ANY_NAME=sesame image",
        "WEBHOOK=https://hooks.example.invalid/services/sesame",
        "--notify https://hooks.example.invalid/sesame?x=1",
        "--redis redis://:open/sesame@127.0.0.1:6379",
        "--redis redis://me:12/sesame@host",
        "--admin-api-key sesame --port 1",
        "password = open sesame",
        "Authorization: Token sesame",
        "curl -H 'X-Api-Key: sesame' host",
        "args: {'api_key': ['sesame']}",
        '{"hf_token": "open sesame", "tp": 2}',
        r'{"args": "{\"secret\": \"sesame\"}"}',
        "ServerArgs(port=1, admin_api_key='sesame')",
        "logging in with password sesame1",
        "sshpass -p sesame ssh node",
        "using sesame4711open to log in",
        "the key sk-sesame was refused",
        "open!sesame",
        "curl -u admin:sesame host",
        "connecting to admin:sesame@db.internal",
        "AWS_SECRET_ACCESS_KEY=/sesame+quartz",
        "password   = sesame",
        "api_key\tsesame",
        "api_key => sesame",
        "api_key=b'sesame'",
        "api_key=SecretStr('sesame')",
        "Command '['vllm', 'serve', '--api-key', 'sesame']' failed",
        "[(b'x-api-key', b'sesame')]",
        "ValueError: Invalid API key 'sesame'",
        "/var/lib/sesame4711open/server.py",
        "--api-key alpha sesame --port 1",
    ],
)
def test_a_secret_is_hidden_however_it_is_written(text):
    assert "sesame" not in redact_text(text)


@pytest.mark.parametrize(
    "text",
    [
        "python -m sglang.launch_server --model-path Qwen/Qwen3-235B-A22B-FP8 --port {port}",
        "CUDA_VISIBLE_DEVICES=0,1 MODEL={model} serve --kv-cache-dtype fp8_e4m3 --tokenizer-path .",
        "docker run -p 8000:30000 -e HF_TOKEN=$HF_TOKEN lmsysorg/sglang:v0.5.23.post1-cu128",
        "[2026-01-01T10:00:00 TP0] Decode batch, #running-req: 3, #token: 123456, token usage: "
        "0.05",
        '  File "/usr/lib/python3.11/site-packages/sglang/srt/models/deepseek_v2.py", line 12',
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "MiniMaxM2ForCausalLM",
        "KeyError: 'qwen3_next'",
        "--tool-call-parser deepseekv31 --user me",
        "ValueError: DeepseekV3ForCausalLM has no kernel for sm90a and bfloat16",
        "{'api_key': None, 'hf_chat_template_name': None, 'max_total_tokens': 4096}",
        "Uvicorn running on http://127.0.0.1:30000 (Press CTRL+C to quit)",
        "The input (5000 tokens) is longer than the model's context length (4096 tokens).",
    ],
)
def test_what_an_engineer_needs_is_kept(text):
    assert redact_text(text) == text


def test_a_name_that_only_hints_at_a_secret_costs_one_word():
    message = "cannot allocate key_cache: CUDA out of memory"
    assert redact_text(message) == "cannot allocate key_cache: <redacted> out of memory"
    assert redact_text("HF_TOKEN=123456789012") == "HF_TOKEN=<redacted>"


def test_random_keys_of_the_usual_kinds_are_hidden_whole():
    draw = random.Random(0)
    for _ in range(500):
        raw = draw.randbytes(24)
        letters = "".join(draw.choices(string.ascii_letters + string.digits, k=20))
        keys = raw.hex(), str(uuid.UUID(bytes=raw[:16])), letters, base64.b64encode(raw).decode()
        for key in keys:
            assert (
                redact_text(f"using {key} now").replace("+", "").replace("/", "")
                == "using <redacted> now"
            )


@given(
    st.lists(st.sampled_from([*"=:'\" []@/?", "://", "KEY", "--token", "a1b2c3d4", "word", "12"]))
)
def test_the_rule_applied_again_reveals_nothing_and_keeps_the_lines(pieces):
    once = redact_text("".join(pieces) + "\nnext")
    assert "a1b2c3d4" not in once and once.endswith("\nnext")


def test_labels_and_named_variables_are_meant_to_be_seen():
    settings = Settings(label={"sha": "3f9c2ab71d"}, show_env=("BACKEND",))
    text = "SHA=3f9c2ab71d BACKEND=triton serve image:nightly-3f9c2ab71d"
    assert redact_text(text, settings) == text
    assert redact_text(text) == "SHA=<redacted> BACKEND=<redacted> serve image:<redacted>"


def test_a_hidden_flag_is_still_seen_to_change_and_only_then():
    def run(revision, is_old=False):
        flags = {"revision": revision}
        result = changed(any_result(), server__flags=flags if is_old else redact_flags(flags))
        redact_stored_result(result)
        return result

    assert differences(run("3f9c2ab71d", is_old=True), run("3f9c2ab71d")) == []
    [change] = as_json(differences(run("3f9c2ab71d", is_old=True), run("77e0d41c9b")))
    assert change["key"] == "revision" and "3f9c" not in str(change)


def test_what_an_older_release_saved_of_a_launch_is_not_shown():
    problem = "the server did not start: password = sesame"
    launch = {
        "command": "PORT=1 A_TOKEN_READ=sesame x",
        "problem": problem,
        "last_words": [problem],
    }
    result = changed(
        any_result(),
        launch=launch,
        settings__serve="A_TOKEN_READ=sesame x",
        command="treeplay '--serve=A_TOKEN_READ=sesame x'",
        invalid_reasons=[problem],
        warnings=[problem],
    )
    redact_stored_result(result)
    assert "sesame" not in str(as_json(result))
