"""These tests check the bodies that are sent to the Messages and Responses APIs."""

import json
from array import array

import pytest

from tests.real.replays import tool_session
from tests.support import in_process
from tests.traces.prompting import tree_of
from treeplay.replay.send.body import BodyFields
from treeplay.settings import Settings
from treeplay.store.manifest import ServerFacts
from treeplay.traces.model import ASSISTANT, SYSTEM, USER, Layout
from treeplay.traces.text.pool import Pool
from treeplay.traces.text.prompt import Renderer, describe
from treeplay.wire.apis import APIS

SESSION = tool_session()[-1]["request"]
SYSTEM_TEXT = SESSION["messages"][0]["content"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Look up the weather."}


def prompt_fields(api, messages):
    return json.loads(b'{"%s":%s}' % (api.prompt_key.encode(), api.encode_prompt(messages)))


@pytest.mark.parametrize(
    ("api", "expected"),
    [
        ("messages", {"max_tokens": 7, "min_tokens": 7, "messages": []}),
        ("responses", {"max_output_tokens": 7, "ignore_eos": True, "store": False, "input": []}),
    ],
)
def test_a_body_has_its_apis_fields_and_none_of_chats(api, expected):
    fields = BodyFields(Settings(api=api), ServerFacts(kind="sglang", model="m")).encode(7)
    assert json.loads(fields + b"[]}") == {"model": "m", "stream": True} | expected


def test_a_session_with_tools_as_messages():
    def use(call_id, city):
        return {"type": "tool_use", "id": call_id, "name": "weather", "input": {"city": city}}

    def result(call_id, text):
        return {"type": "tool_result", "tool_use_id": call_id, "content": text}

    reply = [
        {"type": "thinking", "thinking": "I need both cities.", "signature": ""},
        {"type": "text", "text": "I will look."},
        use("call_1", "Oslo"),
        use("call_2", "Bergen"),
    ]
    results = [result("call_1", "4 degrees and clear"), result("call_2", "7 degrees and rain")]
    assert prompt_fields(APIS["messages"], SESSION["messages"]) == {
        "system": [{"type": "text", "text": SYSTEM_TEXT}],
        "messages": [
            {"role": "user", "content": "Is it warmer in Oslo or in Bergen?"},
            {"role": "assistant", "content": reply},
            {"role": "user", "content": results},
            {"role": "assistant", "content": "Bergen is warmer."},
            {"role": "user", "content": "Then what should I pack?"},
        ],
    }


def test_a_session_with_tools_as_responses_items():
    call = {"type": "function_call", "name": "weather"}
    reasoning = [{"type": "reasoning_text", "text": "I need both cities."}]
    assert prompt_fields(APIS["responses"], SESSION["messages"])["input"] == [
        {"role": "system", "content": SYSTEM_TEXT},
        {"role": "user", "content": "Is it warmer in Oslo or in Bergen?"},
        {"type": "reasoning", "id": "rs_2", "summary": [], "content": reasoning},
        {"role": "assistant", "content": "I will look."},
        call | {"call_id": "call_1", "arguments": '{"city": "Oslo"}'},
        call | {"call_id": "call_2", "arguments": '{"city": "Bergen"}'},
        {"type": "function_call_output", "call_id": "call_1", "output": "4 degrees and clear"},
        {"type": "function_call_output", "call_id": "call_2", "output": "7 degrees and rain"},
        {"role": "assistant", "content": "Bergen is warmer."},
        {"role": "user", "content": "Then what should I pack?"},
    ]


def test_an_image_keeps_its_data():
    url = "data:image/png;base64,AAAA"
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    [message] = prompt_fields(APIS["messages"], messages)["messages"]
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    assert message["content"] == [{"type": "image", "source": source}]
    [item] = prompt_fields(APIS["responses"], messages)["input"]
    assert item["content"] == [{"type": "input_image", "image_url": url, "detail": "auto"}]


def test_recorded_fields_get_the_names_of_each_api():
    recorded = {
        "tools": SESSION["tools"],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "parallel_tool_calls": False,
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}},
        "reasoning_effort": "high",
        "stop": "END",
        "temperature": 0.5,
    }
    assert APIS["messages"].convert_fields(recorded) == {
        "tools": [TOOL | {"input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
        "output_config": {"effort": "high", "format": {"type": "json_schema", "schema": SCHEMA}},
        "stop_sequences": ["END"],
        "temperature": 0.5,
    }
    assert APIS["responses"].convert_fields(recorded) == {
        "tools": [TOOL | {"type": "function", "parameters": SCHEMA, "strict": False}],
        "tool_choice": {"type": "function", "name": "weather"},
        "parallel_tool_calls": False,
        "text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
        "reasoning": {"effort": "high"},
        "stop": "END",
        "temperature": 0.5,
    }


@pytest.mark.parametrize(
    "roles", [[USER], [SYSTEM], [SYSTEM, USER, ASSISTANT, USER]], ids=["user", "system", "turns"]
)
def test_a_generated_prompt_has_chats_text_with_the_system_message_apart(roles):
    layout = Layout(starts=array("I", range(len(roles))), roles=bytes(roles))
    spec = describe(tree_of([1, 2, 3, 4], tail=5, layout=layout), 0, 0, " marker")
    renderer = Renderer(
        Pool([b" ebb", b" flow"], array("I", [0, 1]), array("f", [1, 1]), [b" a", b" b"])
    )
    chat, sent = (
        json.loads(b'{"messages":%s}' % b"".join(APIS[api].render(renderer, spec)))
        for api in ("chat", "messages")
    )
    if roles[0] == SYSTEM:
        chat["system"] = chat["messages"].pop(0)["content"]
        chat["messages"] = chat["messages"] or [{"role": "user", "content": "."}]
    assert sent == chat


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_a_trace_that_the_api_cannot_carry_is_refused_with_the_part(tmp_path, api):
    audio = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    trace = tmp_path / "trace.jsonl"
    trace.write_text(
        json.dumps({"messages": [{"role": "user", "content": [audio]}], "max_tokens": 4})
    )
    done = in_process("--trace", trace, "--sim", "--api", api, "--dry-run")
    assert done.returncode == 2
    assert f"--api {api} cannot carry content of the type input_audio" in done.stderr
