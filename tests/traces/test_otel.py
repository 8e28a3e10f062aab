import json

import pytest

from tests.traces.agent_logs import outline
from tests.traces.real_text import assistant, edges, read, sent, system, trees_of, user

T0 = 1_790_000_000


def span(name, parent, start_s, end_s, **attributes):
    named = {f"gen_ai.{key.replace('__', '.')}": value for key, value in attributes.items()}
    return {"id": name, "parent": parent, "times": (T0 + start_s, T0 + end_s), "attributes": named}


def call(name, parent, start_s, prompt, **more):
    counts = {"usage__input_tokens": prompt, "usage__output_tokens": 9}
    return span(name, parent, start_s, start_s + 1, operation__name="chat", **counts | more)


def agent(name, parent, **more):
    return span(name, parent, 0, 20, operation__name="invoke_agent", agent__name=name, **more)


def otlp(spans):
    def typed(value):
        return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}

    exported = [
        {"traceId": "q83v", "spanId": s["id"], "parentSpanId": s["parent"] or ""}
        | {
            "startTimeUnixNano": str(s["times"][0] * 10**9),
            "endTimeUnixNano": str(s["times"][1] * 10**9),
        }
        | {"attributes": [{"key": k, "value": typed(v)} for k, v in s["attributes"].items()]}
        for s in spans
    ]
    return [{"resourceSpans": [{"scopeSpans": [{"spans": [each]}]}]} for each in exported]


def jaeger(spans):
    exported = [
        {
            "traceID": "t",
            "spanID": s["id"],
            "references": [{"spanID": s["parent"]}] if s["parent"] else [],
        }
        | {"startTime": s["times"][0] * 10**6, "duration": (s["times"][1] - s["times"][0]) * 10**6}
        | {"tags": [{"key": k, "value": v} for k, v in s["attributes"].items()]}
        for s in spans
    ]
    return [{"data": [{"traceID": "t", "spans": exported}]}]


def zipkin(spans):
    exported = [
        {"traceId": "t", "id": s["id"], "parentId": s["parent"], "timestamp": s["times"][0] * 10**6}
        | {"duration": (s["times"][1] - s["times"][0]) * 10**6}
        | {"tags": {k: str(v) for k, v in s["attributes"].items()}}
        for s in spans
    ]
    return [exported]


def console(spans):
    return [
        {"context": {"trace_id": "0xt", "span_id": s["id"]}, "parent_id": s["parent"]}
        | {"start_time": s["times"][0], "end_time": s["times"][1], "attributes": s["attributes"]}
        for s in spans
    ]


@pytest.mark.parametrize("dump", [otlp, jaeger, zipkin, console])
def test_the_innermost_spans_are_the_calls_and_an_inner_agent_is_a_subagent(tmp_path, dump):
    spans = [
        call("c1", "wrap", 0, 640),
        call("wrap", "lead", 0, 640),
        call("c2", "scout", 2, 128),
        agent("scout", "tool", usage__input_tokens=128),
        span("tool", "lead", 1, 4, operation__name="execute_tool"),
        span("embed", "lead", 4, 5, operation__name="embeddings", usage__input_tokens=5),
        call("c3", "lead", 5, 1280),
        agent("lead", None, usage__input_tokens=2048, usage__output_tokens=27),
    ]
    [tree] = trees_of(tmp_path, dump(spans + spans[:1]))
    assert outline(tree) == [(0, 640, 9, 0), (1, 128, 9, 0), (0, 1280, 9, 640)]
    assert edges(tree)[1:] == [[(0, 1, False)], [(0, 4, False), (1, 0, False)]]


CALLED = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": '{"at": 2}'}}
CONVENTIONS = {
    "gen_ai": {
        "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "Be brief."}]),
        "gen_ai.input.messages": json.dumps(
            [
                {"role": "user", "parts": [{"type": "text", "content": "When?"}]},
                {
                    "role": "assistant",
                    "parts": [
                        {"type": "tool_call", "id": "a", "name": "tide", "arguments": {"at": 2}}
                    ],
                },
                {
                    "role": "tool",
                    "parts": [{"type": "tool_call_response", "id": "a", "response": "High."}],
                },
            ]
        ),
        "gen_ai.tool.definitions": json.dumps([{"type": "function", "name": "tide"}]),
        "gen_ai.usage.input_tokens": 70,
        "gen_ai.usage.output_tokens": 9,
    },
    "openllmetry": {
        **{
            f"gen_ai.prompt.{n}.role": r
            for n, r in enumerate(["system", "user", "assistant", "tool"])
        },
        **{
            f"gen_ai.prompt.{n}.content": c
            for n, c in [(0, "Be brief."), (1, "When?"), (3, "High.")]
        },
        "gen_ai.prompt.2.tool_calls.0.id": "a",
        "gen_ai.prompt.2.tool_calls.0.name": "tide",
        "gen_ai.prompt.2.tool_calls.0.arguments": '{"at": 2}',
        "gen_ai.prompt.3.tool_call_id": "a",
        "llm.request.functions.0.name": "tide",
        "gen_ai.usage.prompt_tokens": 70,
        "gen_ai.usage.completion_tokens": 9,
    },
    "openinference": {
        **{
            f"llm.input_messages.{n}.message.role": r
            for n, r in enumerate(["system", "user", "assistant", "tool"])
        },
        **{
            f"llm.input_messages.{n}.message.content": c
            for n, c in [(0, "Be brief."), (1, "When?"), (2, ""), (3, "High.")]
        },
        "llm.input_messages.2.message.tool_calls.0.tool_call.id": "a",
        "llm.input_messages.2.message.tool_calls.0.tool_call.function.name": "tide",
        "llm.input_messages.2.message.tool_calls.0.tool_call.function.arguments": '{"at": 2}',
        "llm.input_messages.3.message.tool_call_id": "a",
        "llm.tools.0.tool.json_schema": json.dumps({"name": "tide"}),
        "llm.token_count.prompt": 70,
        "llm.token_count.completion": 9,
    },
}


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_each_convention_gives_the_same_chat_request(tmp_path, convention):
    [tree] = trees_of(
        tmp_path, otlp([span("c", None, 0, 1) | {"attributes": CONVENTIONS[convention]}])
    )
    [request] = tree.requests
    result = {"role": "tool", "tool_call_id": "a", "content": "High."}
    messages = [
        {key: value for key, value in message.items() if value and key != "type"}
        for message in sent(request)
    ]
    assert [messages[0], messages[1], messages[3]] == [system("Be brief."), user("When?"), result]
    [called] = messages[2]["tool_calls"]
    assert called == CALLED
    assert request.text.fields["tools"][0]["function"]["name"] == "tide"
    assert (request.input_tokens, request.output_tokens) == (70, 9)


def test_spans_with_text_and_no_counts_are_chained_by_their_messages(tmp_path):
    messages = [user("Name a river."), assistant("The Tay."), user("And another?")]
    spans = [
        {"trace_id": "t1", "span_id": f"s{n}", "parent_span_id": None}
        | {
            "start_time": f"2026-01-05T10:00:0{2 * n}.000000",
            "end_time": f"2026-01-05T10:00:0{2 * n + 1}.000000",
        }
        | {
            "attributes": {
                "gen_ai.input.messages": json.dumps(messages[: 2 * n + 1]),
                "gen_ai.output.text": reply,
            }
        }
        for n, reply in enumerate(("The Tay.", "The Spey."))
    ]
    [tree] = trees_of(tmp_path, [{"trace_id": "t1", "span_count": 2, "spans": spans}])
    assert ([sent(request) for request in tree.requests], edges(tree)[1]) == (
        [messages[:1], messages],
        [(0, 1, False)],
    )


def test_text_that_holds_little_of_the_logged_tokens_is_replaced_by_generated_text(tmp_path):
    [tree], [note] = read(
        tmp_path, otlp([call("c", None, 0, 50_000, input__messages=json.dumps([user("a")]))])
    )
    assert (tree.requests[0].text, tree.requests[0].input_tokens, note.reason) == (
        None,
        50_000,
        "note",
    )


def test_spans_with_no_model_call_get_one_message(tmp_path):
    trees, [skipped] = read(tmp_path, otlp([span(f"s{n}", None, 0, 1) for n in range(9)]))
    assert trees == [] and "no span is a call to a model" in skipped.message


def test_attempts_and_spans_side_by_side_for_one_reply_are_one_call(tmp_path):
    attempts = [span(f"try{n}", "outer", n, n + 1, operation__name="chat") for n in range(2)]
    twins = [call(name, None, 5, 1280, response__id="r") for name in ("a", "b")]
    [tree] = trees_of(tmp_path, otlp([call("outer", None, 0, 640), *attempts, *twins]))
    assert outline(tree) == [(0, 640, 9, 0), (0, 1280, 9, 640)]


def test_agents_inside_one_that_calls_nothing_stay_apart(tmp_path):
    spans = [agent("lead", None), agent("a", "lead"), agent("b", "lead")]
    [tree] = trees_of(tmp_path, otlp([*spans, call("c1", "a", 0, 640), call("c2", "b", 5, 1280)]))
    assert outline(tree) == [(0, 640, 9, 0), (1, 1280, 9, 0)]


@pytest.mark.parametrize(
    "times",
    [
        {"timestamp": T0 * 10**6, "duration": 2_000_000},
        {"startTime": [T0, 0], "duration": [2, 0]},
        {"Timestamp": "2026-01-31 12:00:00.000000000", "Duration": 2 * 10**9},
        {"timestamp": "2026-01-31T12:00:00Z", "duration": 2.0},
    ],
)
def test_a_duration_is_read_in_its_exporters_unit(tmp_path, times):
    row = {"traceId": "t", "spanId": "s", "attributes": call("c", None, 0, 640)["attributes"]}
    assert trees_of(tmp_path, [row | times])[0].requests[0].api_time_s == pytest.approx(2)


def flat_span(name, attributes, **fields):
    ids = {"traceId": "t", "spanId": name, "startTime": T0, "endTime": T0 + 1}
    return ids | {"attributes": call(name, None, 0, 10)["attributes"] | attributes, **fields}


@pytest.mark.parametrize(
    ("read_name", "written_name"),
    [
        ("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_write.input_tokens"),
        ("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_creation.input_tokens"),
        ("llm.token_count.prompt_details.cache_read", "llm.token_count.prompt_details.cache_write"),
        ("ai.usage.cachedInputTokens", "ai.usage.inputTokenDetails.cacheWriteTokens"),
    ],
)
def test_the_caches_counts_are_added_to_an_input_that_lacks_them(tmp_path, read_name, written_name):
    [tree] = trees_of(tmp_path, [flat_span("c", {read_name: 11_000, written_name: 12_000})])
    assert (tree.requests[0].input_tokens, tree.requests[0].cached_tokens) == (23_010, 11_000)


@pytest.mark.parametrize(
    ("attributes", "fields"),
    [
        ({}, {"status": {"code": 2}}),
        ({}, {"status": {"status_code": "ERROR"}}),
        ({}, {"status": "error"}),
        ({}, {"StatusCode": "Error"}),
        ({}, {"status.code": "STATUS_CODE_ERROR"}),
        ({"otel.status_code": "ERROR"}, {}),
        ({"error": "timeout"}, {}),
        ({"error": ""}, {"tags": {}}),
        ({"error": True}, {}),
        ({"error.type": "RateLimitError"}, {}),
        ({"http.response.status_code": 429}, {}),
        ({"gen_ai.response.finish_reasons": ["abort"]}, {}),
        ({"gen_ai.response.finish_reasons": '["error"]'}, {}),
        ({"gen_ai.completion.0.finish_reason": "abort"}, {}),
    ],
)
def test_a_failed_call_is_left_out_however_its_span_says_so(tmp_path, attributes, fields):
    succeeded = {"error": "false", "error.type": "", "gen_ai.response.finish_reasons": ["stop"]}
    rows = [flat_span("a", succeeded, StatusCode="Unset"), flat_span("b", attributes, **fields)]
    [tree], [skipped] = read(tmp_path, rows)
    assert (len(tree.requests), skipped.reason, skipped.origin[-1]) == (1, "failed", "2")


def test_a_call_with_no_counts_has_failed_if_the_span_around_it_has(tmp_path):
    attributes = {"operation__name": "chat", "input__messages": json.dumps([user("a")])}
    spans = [span("in", "out", 0, 1, **attributes), span("out", None, 0, 1, **attributes)]
    spans[1]["attributes"]["error.type"] = "timeout"
    trees, [skipped] = read(tmp_path, otlp(spans))
    assert (trees, skipped.reason) == ([], "failed")
