"""Test the logs of gateways and servers, and of APIs other than chat completions."""

import json
import re

import pytest

from tests.support import CAPTURES
from tests.traces.agent_logs import load, outline
from tests.traces.real_text import assistant, edges, read, sent, system, text, trees_of, user, write
from treeplay.errors import InputError
from treeplay.replay.digests import DigestingReader
from treeplay.traces.inspection.accuracy import LoggedHit
from treeplay.traces.trace_set import TraceSet

SCHEMA = {"type": "object", "properties": {}}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
CALL = {"id": "t1", "type": "function", "function": {"name": "read", "arguments": '{"path": "k"}'}}
CHAT = [
    system("Be careful."),
    user("Mend it."),
    {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "t1", "content": "boil = 100"},
]


def part(kind, **more):
    return {"type": kind, **more}


BODIES = {
    "messages": {
        "system": "Be careful.",
        "tools": [{"name": "read", "input_schema": SCHEMA, "cache_control": {}}],
        "tool_choice": {"type": "any"},
        "messages": [
            user("Mend it."),
            assistant(
                [
                    part("thinking", thinking="Hm.", signature="s"),
                    part("redacted_thinking", data="d"),
                    part("tool_use", id="t1", name="read", input={"path": "k"}),
                ]
            ),
            user(
                [part("tool_result", tool_use_id="t1", content=[part("text", text="boil = 100")])]
            ),
        ],
    },
    "responses": {
        "instructions": "Be careful.",
        "tools": [
            part(
                "namespace", name="files", tools=[part("function", name="read", parameters=SCHEMA)]
            )
        ],
        "tool_choice": "required",
        "input": [
            part("message", role="user", content=[part("input_text", text="Mend it.")]),
            part("reasoning", summary=[part("summary_text", text="Hm.")], encrypted_content="e"),
            part("function_call", id="fc", call_id="t1", name="read", arguments='{"path": "k"}'),
            part("function_call_output", call_id="t1", output="boil = 100"),
        ],
    },
    "loose chat": {
        "tools": json.dumps([{"name": "read", "parameters": SCHEMA}]),
        "tool_choice": "required",
        "messages": [
            {"role": "system", "parts": [part("text", content="Be careful.")]},
            user([part("text", value="Mend it.")]),
            assistant([part("reasoning", value="Hm.")])
            | {
                "tool_calls": [
                    {"id": "t1", "function": {"name": "read", "arguments": {"path": "k"}}}
                ]
            },
            {"role": "tool", "content": "boil = 100"},
        ],
    },
}


@pytest.mark.parametrize("api", BODIES)
def test_a_request_of_any_api_is_sent_as_a_valid_chat_request(tmp_path, api):
    [tree] = trees_of(tmp_path, [{"request": BODIES[api]}])
    assert sent(tree.requests[0]) == CHAT
    assert tree.requests[0].text.fields == {"tools": TOOLS, "tool_choice": "required"}


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (
            user([part("hologram", words="private")]),
            "content[0] is a content part of an unknown type",
        ),
        (user([part("text")]), "content[0].text is missing"),
        (user([part("image_url", value="private/cat.png")]), "names a file"),
        ({"role": "user", "words": "private"}, "content is missing"),
        (user([7]), "content is [7]"),
        (assistant("") | {"tool_calls": [{"private": 1}]}, "tool_calls[0].name is missing"),
    ],
)
def test_a_message_that_cannot_be_converted_is_refused(tmp_path, message, complaint):
    trees, [skipped] = read(tmp_path, [{"messages": [message], "max_tokens": 5}])
    assert (trees, skipped.reason) == ([], "malformed") and complaint in skipped.message


def test_the_pictures_of_a_tools_result_follow_it_in_a_message_of_the_user(tmp_path):
    picture = part("image", source=part("base64", media_type="image/png", data="AA=="))
    result = part("tool_result", tool_use_id="t1", content=[picture])
    [tree] = trees_of(tmp_path, [{"messages": [user([result])]}])
    image = part("image_url", image_url={"url": "data:image/png;base64,AA=="})
    assert sent(tree.requests[0]) == [
        {"role": "tool", "tool_call_id": "t1", "content": ""},
        user([image]),
    ]


# These are real replies of SGLang, with the prompt, output and cached tokens that it counted.
REPLIES = {
    "chat_nonstream": (714, 4, 713),
    "chat_stream_cold": (714, 4, 0),
    "messages": (32, 4, 31),
    "messages_stream": (32, 4, 24),
    "responses": (32, 4, 31),
    "responses_stream": (32, 4, 0),
}


@pytest.mark.parametrize("name", REPLIES)
def test_logged_counts_win_over_the_limit_and_the_estimate(tmp_path, name):
    response = (CAPTURES / "sglang" / f"{name}.body").read_text()
    row = {"request": {"messages": [user("Why?")], "max_tokens": 32000}, "response": response}
    [tree] = trees_of(tmp_path, [row])
    [request] = tree.requests
    assert (request.input_tokens, request.output_tokens, request.cached_tokens) == REPLIES[name]
    assert request.text.forces_output and not request.is_input_estimated


@pytest.mark.parametrize(
    "failure",
    [
        {"status_code": 529},
        {"statusCode": 429, "response": "Too Many Requests"},
        {"response": None, "error": "overloaded"},
        {"status": "cancelled"},
        {"response": {"choices": [{"message": assistant("Hal"), "finish_reason": "abort"}]}},
        {"response": {"type": "error", "error": {"type": "overloaded_error"}}},
        {"response": (CAPTURES / "sglang/messages_stream.body").read_text()[:500]},
    ],
)
def test_a_request_that_failed_is_left_out_and_not_sent_with_its_limit(tmp_path, failure):
    trees, [skipped] = read(
        tmp_path, [{"request": {"messages": [user("a")], "max_tokens": 32000}} | failure]
    )
    assert (trees, skipped.reason) == ([], "failed")


def test_the_token_or_the_word_at_which_vllm_stopped_is_not_a_failure(tmp_path):
    choices = [{"message": assistant("b"), "stop_reason": stop} for stop in (404, "error")]
    rows = [{"request": {"messages": [user("a")]}, "response": {"choices": [c]}} for c in choices]
    assert len(trees_of(tmp_path, rows)) == 2


# Each delta holds 12 characters of output.
OUTPUT_DELTAS = [
    {"reasoning_content": "a tide turns"},
    {"reasoning": "a tide turns"},
    {"reasoning_text": "a tide turns"},
    {"thinking": "a tide turns"},
    {"reasoning_details": [part("reasoning.text", text="a tide turns", signature="s")]},
    {"reasoning_details": [part("reasoning.summary", summary="a tide turns", format="f")]},
    {"reasoning": "a tide turns", "reasoning_details": [{"text": "a tide turns"}]},
    {"thinking_blocks": [part("thinking", thinking="a tide turns")]},
    {"content": [part("thinking", thinking=[part("text", text="a tide turns")])]},
    {"refusal": "a tide turns"},
    {"audio": {"id": "a", "transcript": "a tide turns"}},
    {"function_call": {"name": "tide", "arguments": '{"a": 2}'}},
    {"tool_calls": [{"index": 0, "function": {"name": "tide", "arguments": '{"a": 2}'}}]},
    {"tool_calls": [{"index": 0, "custom": {"name": "tide", "input": "at dawn."}}]},
]


def one_pass(read, written, output, kind="message"):
    counts = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    return {"type": kind, "input_tokens": 0, "output_tokens": output, **counts}


# Anthropic's totals add up the model's own passes, and leave out the advisor's.
TWO_PASSES = one_pass(201_000, 2000, 200) | {
    "iterations": [
        one_pass(100_000, 1000, 60),
        one_pass(0, 101_500, 900, "advisor_message"),
        one_pass(101_000, 1000, 140),
        one_pass(0, 3000, 800, "compaction"),
    ]
}


@pytest.mark.parametrize(
    ("usage", "counts"),
    [
        (TWO_PASSES, (102_000, 200, 100_000)),
        (one_pass(900, 100, 5) | {"iterations": []}, (1000, 5, 900)),
        (one_pass(900, 100, 5) | {"iterations": [{"type": "message"}]}, (1000, 5, 900)),
        (one_pass(900, 100, 5) | {"iterations": 3}, (1000, 5, 900)),
    ],
)
def test_a_reply_of_several_passes_has_the_last_prompt_and_all_the_output(tmp_path, usage, counts):
    [request] = trees_of(tmp_path, [{"usage": usage}])[0].requests
    assert (request.input_tokens, request.output_tokens, request.cached_tokens) == counts


def test_a_claude_code_reply_that_asked_the_advisor_does_not_break_the_prefix(tmp_path):
    rows, usages = [], (one_pass(0, 100_000, 50), TWO_PASSES, one_pass(102_000, 1000, 50))
    for turn, usage in enumerate(usages):
        reply = assistant([part("text", text="Done.")]) | {"id": f"m{turn}", "usage": usage}
        for message in user("Go on."), reply:
            line = {"type": message["role"], "message": message, "sessionId": "s"}
            line |= {"uuid": f"u{len(rows)}", "parentUuid": f"u{len(rows) - 1}" if rows else None}
            rows.append(line | {"timestamp": f"2026-08-03T10:00:0{len(rows)}Z"})
    [tree], _ = load(write(tmp_path, rows), finds_breaks=True)
    assert [(request.input_tokens, request.prefix_break) for request in tree.requests] == [
        (100_000, None),
        (102_000, None),
        (103_000, None),
    ]


BILLING = "x-anthropic-billing-header: cc_version=2.1.100.abc; cc_entrypoint=cli; cch=1fdf3;"


@pytest.mark.parametrize(
    "body",
    [
        {"system": [part("text", text=BILLING), part("text", text="Be careful.")]},
        {"system": f"{BILLING}\n\nBe careful."},
        {"messages": [system(f"{BILLING}Be careful.")]},
        {"messages": [system(BILLING), system("Be careful.")]},
        {"messages": [system([part("text", text=BILLING)]), system("Be careful.")]},
    ],
)
def test_the_billing_line_is_dropped_from_a_system_prompt_and_from_nothing_else(tmp_path, body):
    body = body | {"messages": [*body.get("messages", []), user(BILLING)]}
    [tree] = trees_of(tmp_path, [{"request": body}])
    assert sent(tree.requests[0]) == [system("Be careful."), user(BILLING)]


def test_a_reply_of_an_unknown_shape_and_text_that_is_mostly_absent_are_noted(tmp_path):
    rows = [{"messages": [user("a")], "response": {"answer": "b"}}]
    rows.append({"messages": [user("c")], "usage": {"prompt_tokens": 9000, "completion_tokens": 1}})
    _, notes = read(tmp_path, rows)
    assert sorted((note.reason, note.origin[-1]) for note in notes) == [
        ("note", "1"),
        ("note", "2"),
    ]


def test_a_stored_response_is_replaced_by_its_conversation(tmp_path):
    reply = {
        "id": "r1",
        "output": [part("message", role="assistant", content=[part("output_text", text="b")])],
    }
    rows = [{"request": {"model": "m", "input": "a"}, "response": reply}]
    rows.append({"request": {"model": "m", "input": "c", "previous_response_id": "r1"}})
    rows.append({"request": {"model": "m", "input": "d", "previous_response_id": "lost"}})
    [tree], [skipped] = read(tmp_path, rows)
    assert sent(tree.requests[1]) == [user("a"), assistant("b"), user("c")]
    assert "previous_response_id" in skipped.message


def test_shared_text_is_placed_by_the_logged_counts(tmp_path):
    """The text is estimated at 1,000 and 1,100 tokens."""
    first = [user(text("tide", 1000))]
    pairs = (first, 3200), ([*first, assistant("a"), user(text("moon", 100))], 3500)
    rows = [
        {"messages": m, "usage": {"prompt_tokens": n, "completion_tokens": 1}} for m, n in pairs
    ]
    assert outline(trees_of(tmp_path, rows)[0]) == [(0, 3200, 1, 0), (0, 3500, 1, 3200)]


def test_a_logged_count_of_the_prompt_does_not_change_what_runs_are_compared_by(tmp_path):
    def digests(**usage):
        row = {"messages": [user(text("tide", 200))], "usage": {"completion_tokens": 1, **usage}}
        reading = DigestingReader(TraceSet(str(write(tmp_path, [row]))))
        assert len(list(reading)) == 1
        return reading.digests

    assert digests(prompt_tokens=300) == digests() != digests(completion_tokens=2)


def test_headers_name_the_agents_and_an_overlapping_request_is_a_subagent(tmp_path):
    def row(at_s, messages, model="opus", **agent):
        headers = {"X-Claude-Code-Session-Id": "s"} | {
            f"x-claude-code-{k.replace('_', '-')}": v for k, v in agent.items()
        }
        request = {"headers": headers, "body": {"model": model, "messages": messages}}
        return {"timestamp": 1_790_000_000 + at_s, "latency_s": 1, "request": request}

    long = [user(text("task", 500))]
    rows = [row(0, long), row(0.1, [user("title")], "haiku"), row(2, [user("a")], agent_id="a")]
    rows += [row(4, [user("b")], agent_id="b", parent_agent_id="a"), row(9, [user("summary")])]
    [tree] = trees_of(tmp_path, rows)
    assert [request.agent for request in tree.requests] == [0, 1, 2, 3, 0]
    assert [agent.parent for agent in tree.agents] == [None, 0, 0, 2]


def test_agents_that_name_each_other_as_parent_still_make_a_tree(tmp_path):
    pairs = ("a", "b"), ("b", "a"), ("c", "c")
    rows = [{"messages": [user(a)], "agent_id": a, "parent_agent_id": b} for a, b in pairs]
    assert sorted(len(tree.requests) for tree in trees_of(tmp_path, rows)) == [1, 2]


def test_a_log_of_usage_alone_derives_sharing_from_the_counts(tmp_path):
    def row(at_s, fresh, cached):
        usage = {"input_tokens": fresh, "cache_read_input_tokens": cached, "output_tokens": 9}
        return {"created": 1_790_000_000 + at_s, "session_id": "s", "usage": usage}

    [tree] = trees_of(tmp_path, [row(0, 6400, 0), row(5, 640, 0), row(9, 640, 6400)])
    assert outline(tree) == [(0, 6400, 9, 0), (0, 640, 9, 0), (0, 7040, 9, 6400)]
    assert (tree.sharing, tree.requests[0].text) == ("counts", None)


@pytest.mark.parametrize(
    ("requests", "has_text", "words"),
    [
        ([(6400, 0), (7040, 6400)], False, None),
        ([(6400, 6000), (7040, 6400)], False, None),
        ([(40, 0), (50, 40), (60, 50)], False, None),
        ([(6400, 0), (7040, 0)], True, None),
        ([(6400, 0), (7040, 0)], False, "0% of its prompt tokens, but .* gives 48%, .* higher"),
        ([(640, 0), (7040, 6400)], False, "83% of its prompt tokens, but .* gives 8%, .* lower"),
    ],
    ids=["equal", "warm at first", "under a block", "only a cold cache", "too few", "too many"],
)
def test_cache_reads_contradict_the_sharing_only_if_nothing_else_explains_them(
    tmp_path, requests, has_text, words
):
    rows = []
    for prompt, cached in requests:
        usage = {"prompt_tokens": prompt, "cached_tokens": cached, "completion_tokens": 1}
        body = {"messages": [user("tide" * prompt)]} if has_text else {}
        rows.append({"session_id": "s", "usage": usage, **body})
    logged = LoggedHit()
    [tree] = trees_of(tmp_path, rows)
    logged.add(tree)
    assert re.search(words, logged.contradiction()) if words else logged.contradiction() is None


def litellm(at_s, messages, **more):
    row = {
        "call_type": "acompletion",
        "startTime": 1_790_000_000 + at_s,
        "endTime": 1_790_000_003 + at_s,
    }
    return row | {"prompt_tokens": 3400, "completion_tokens": 40, "messages": messages} | more


def test_litellm_has_its_tools_apart_and_a_new_trace_id_for_each_request(tmp_path):
    first = [user("When is high tide? " * 500)]
    turns = enumerate([first, [*first, assistant("At two."), user("And low?")]])
    rows = [
        litellm(9 * n, m, model_parameters={"tools": TOOLS}, trace_id=f"t{n}") for n, m in turns
    ]
    rows += [litellm(30, ["words"], call_type="aembedding"), litellm(31, first, cache_hit=True)]
    [tree], skipped = read(tmp_path, rows)
    assert [(r.input_tokens, r.output_tokens, r.text.fields) for r in tree.requests] == [
        (3400, 40, {"tools": TOOLS})
    ] * 2
    assert [item.reason for item in skipped] == ["not_chat", "not_sent"]


def test_a_page_of_litellms_spend_logs_gives_text_only_where_it_is_whole(tmp_path):
    def spend_row(session, body):
        more = {"session_id": session, "response": "{}", "proxy_server_request": json.dumps(body)}
        return litellm(
            0, "{}", startTime="2026-01-24 09:20:46.847", endTime="2026-01-24 09:20:48", **more
        )

    cut = {"messages": [user("tide " * 900 + "... (litellm_truncated skipped 9 chars)")]}
    page = {
        "data": [
            spend_row("a", {}),
            spend_row("b", cut),
            spend_row("c", {"messages": [user("tide " * 900)]}),
        ]
    }
    trees, [note] = read(tmp_path, [page | {"total": 3}])
    assert [tree.requests[0].text is not None for tree in trees] == [False, False, True]
    assert {(tree.requests[0].input_tokens, tree.is_in_mixed_set) for tree in trees} == {
        (3400, True)
    }
    assert "truncates or redacts" in note.message


def latest_turn(number):
    body = {"model": "m", "messages": [user(f"Question {number}.")]}
    return {"session_id": "s", "proxy_server_request": json.dumps(body)}


@pytest.mark.parametrize(
    "fields_of",
    [
        lambda _: {"session_id": "", "trace_id": "t"},
        lambda _: {"session_id": "s", "call_type": "allm_passthrough_route"},
        latest_turn,
    ],
    ids=["empty session id", "passthrough", "latest turn"],
)
def test_a_litellm_session_without_its_text_keeps_its_lengths_and_its_prefix(tmp_path, fields_of):
    rows = [litellm(9 * n, "{}", prompt_tokens=640 * n, **fields_of(n)) for n in (1, 2)]
    [tree] = trees_of(tmp_path, rows)
    assert outline(tree) == [(0, 640, 40, 0), (0, 1280, 40, 640)]
    assert [request.text for request in tree.requests] == [None, None]


def test_litellm_logs_the_body_of_a_passthrough_call_as_the_text_of_a_message(tmp_path):
    passed = [user(json.dumps(BODIES["messages"]))]
    rows = [litellm(0, passed, call_type="pass_through_endpoint", prompt_tokens=90)]
    rows.append(litellm(5, passed, call_type="allm_passthrough_route", completion_tokens=0))
    rows.append(litellm(9, "{}", call_type="aget_responses"))
    [tree], skipped = read(tmp_path, rows)
    assert [sent(request) for request in tree.requests] == [CHAT]
    assert [item.reason for item in skipped] == ["not_chat", "not_chat"]


def test_litellms_sum_over_passes_is_replaced_by_the_passes_in_its_usage(tmp_path):
    summed = {"prompt_tokens": 203_000, "completion_tokens": 200}
    usage = summed | {"iterations": TWO_PASSES["iterations"]}
    [tree] = trees_of(tmp_path, [litellm(0, "{}", metadata={"usage_object": usage}, **summed)])
    assert outline(tree) == [(0, 102_000, 200, 0)]


def test_sglangs_own_log_gives_its_counts_and_what_its_cache_found():
    """The log has a question, another with the same system prompt, and a follow-up."""
    (first, other), skipped = load(CAPTURES / "sglang/requests.log")
    requests = [first.requests[0], other.requests[0], first.requests[1]]
    assert (skipped, [(r.input_tokens, r.output_tokens) for r in requests]) == (
        [],
        [(284, 5), (404, 5), (373, 5)],
    )
    assert [r.recorded_hit_blocks for r in requests] == [r.cached_tokens // 64 for r in requests]
    assert requests[0].text is None and requests[2].recorded_hit_blocks > 0


@pytest.mark.parametrize(
    ("content", "remedy"),
    [
        (
            b"[2026-01-01 10:00:00] Finish: obj=GenerateReqInput(rid='a')",
            "--log-requests-format json",
        ),
        (b"\x80\x04\x95", "is a pickle"),
        (b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_file_that_is_never_read_is_named_for_what_it_is(tmp_path, content, remedy):
    (tmp_path / "log").write_bytes(content)
    with pytest.raises(InputError, match=remedy):
        load(tmp_path / "log")


def test_dynamos_trace_has_its_own_blocks_and_names_its_agents(tmp_path):
    def ended(at_ms, hashes, **context):
        replay = {"trace_block_size": 16, "input_length": 16 * len(hashes) + 3}
        request = {"request_received_ms": at_ms, "total_time_ms": 1000, "output_tokens": 7}
        request["replay"] = replay | {
            "input_sequence_hashes": [2**63 + h for h in [*hashes, at_ms]]
        }
        event = {
            "schema": "dynamo.request.trace.v1",
            "event_type": "request_end",
            "request": request,
        }
        return {"timestamp": 1, "event": event | {"agent_context": context}}

    rows = [ended(1000, [1, 2], session_id="r"), ended(9000, [1, 2, 3], session_id="r")]
    rows.append(ended(3000, [1, 8], session_id="c", parent_session_id="r"))
    rows.append({"schema": "dynamo.request.trace.v1", "event_type": "tool_end"})
    rows.append(ended(20_000, [1, 2, 3, 4], session_id="r"))
    rows[-1]["event"]["request"]["finish_reason_metadata"] = {"backend_finish_reason": "cancelled"}
    [tree], [skipped] = read(tmp_path, rows)
    assert skipped.reason == "failed"
    assert outline(tree) == [(0, 35, 7, 0), (1, 35, 7, 16), (0, 51, 7, 32)]
    assert edges(tree)[2] == [(0, 7, False), (1, 0, False)]


def test_mooncake_rows_with_messages_count_milliseconds(tmp_path):
    rows = [
        {"timestamp": ms, "messages": [user(f"To {ms}.")], "output_length": 4} for ms in (0, 5, 10)
    ]
    assert [tree.arrival_s for tree in trees_of(tmp_path, rows)] == [0, 0.005, 0.01]
    history = [user("Name a tree."), assistant("Oak."), user("Another.")]
    rows = [{"messages": history[:1]}, {"delay": 2000, "messages": history}]
    [tree] = trees_of(tmp_path, [row | {"session_id": "s", "output_length": 4} for row in rows])
    assert edges(tree)[1] == [(0, 2, False)]


def test_a_training_row_with_words_under_value_asks_for_its_replys_length(tmp_path):
    reply = [
        part("reasoning", value="The moon pulls the sea. " * 25),
        part("text", value="Twice a day it turns. " * 10),
    ]
    row = {
        "tools": json.dumps(TOOLS),
        "messages": [user([part("text", value="Tides?")]), assistant(reply)],
    }
    [request] = trees_of(tmp_path, [row])[0].requests
    assert (sent(request), request.output_tokens, request.text.fields) == (
        [user("Tides?")],
        205,
        {"tools": TOOLS},
    )


def test_named_fields_are_taken_for_a_logs_messages_time_and_session(tmp_path):
    rows = [
        {"call": {"said": [user(word)]}, "at": at, "who": "ann"}
        for word, at in (("a", 0), ("b", 1500))
    ]
    [tree], _ = load(
        write(tmp_path, rows), columns={"messages": "call.said", "time": "at:ms", "session": "who"}
    )
    assert edges(tree)[1] == [(0, 1.5, False)]


@pytest.mark.parametrize(
    "beside",
    [
        {"instance_id": "i"},
        {"history": [user("old")]},
        {"role": "user", "content": "a note", "instructions": "a note", "delay": "none"},
        {"trace_id": "t", "span_id": "s", "timestamp": 1_790_000_000, "attributes": {}},
        {"type": "chat", "sessionId": "s"},
        {"call_type": "acompletion", "startTime": 1_790_000_000},
    ],
    ids=lambda beside: next(iter(beside)),
)
def test_a_logs_own_fields_beside_a_request_change_nothing(tmp_path, beside):
    messages = [
        user("a") | {"type": "human", "name": "ann"},
        assistant("b"),
        assistant("c"),
        user("d"),
    ]
    [tree] = trees_of(tmp_path, [{"messages": messages, "max_tokens": 7, "tools": TOOLS} | beside])
    [request] = tree.requests
    assert (sent(request), request.output_tokens, request.text.fields) == (
        messages,
        7,
        {"tools": TOOLS},
    )


def test_the_tokens_of_a_picture_are_not_taken_for_shared_text(tmp_path):
    def row(name):
        messages = [system(text("rules", 140)), user([part("image_url", image_url={"url": name})])]
        return {"messages": messages, "usage": {"prompt_tokens": 1700, "completion_tokens": 1}}

    assert outline(trees_of(tmp_path, [row("data:a"), row("data:b")])[1]) == [(0, 1700, 1, 128)]


def test_two_agents_that_are_greeted_alike_stay_two_sessions(tmp_path):
    first = [system("You sell kettles."), user("Hi")]
    second = [system("You teach French to beginners."), user("Hi"), assistant("Salut"), user("?")]
    assert len(trees_of(tmp_path, [{"messages": first}, {"messages": second}])) == 2


STREAM = (CAPTURES / "sglang/messages_stream.body").read_text()
EVENTS = [json.loads(line[6:]) for line in STREAM.splitlines() if line.startswith("data: ")]
FULL_REPLY = json.loads((CAPTURES / "sglang/messages.body").read_text())
REPLY_FORMS = {
    "camel case": {"responseBody": FULL_REPLY},
    "lines": {"response": STREAM.splitlines()},
    "with ids": {"response": f"id: 1\nretry: 9\n{STREAM}"},
    "events in a string": {"response": json.dumps(EVENTS)},
    "a line of JSON each": {"response": "\n".join(map(json.dumps, EVENTS))},
    "under data": {"response": [{"event": event["type"], "data": event} for event in EVENTS]},
    "chunks": {"response": {"chunks": EVENTS}},
    "usage beside the reply": {"response": {"content": "a"}, "usage": FULL_REPLY["usage"]},
    "short names": {"output": "a", "usage": {"input": 32, "output": 4}},
    "other names for the cache": {
        "usage": {"input_tokens": 1, "cache_read_tokens": 31, "output_tokens": 4}
    },
}


@pytest.mark.parametrize("form", REPLY_FORMS)
def test_counts_are_found_however_the_log_keeps_the_reply(tmp_path, form):
    row = {"request": {"messages": [user("Why?")], "max_tokens": 32000}} | REPLY_FORMS[form]
    assert outline(trees_of(tmp_path, [row])[0]) == [(0, 32, 4, 0)]


def test_a_reply_on_a_row_of_its_own_and_a_row_that_is_there_twice_count_once(tmp_path):
    request_row = {"id": 7, "ts": 2e9, "request": {"messages": [user("Why?")], "max_tokens": 32000}}
    [tree] = trees_of(tmp_path, [request_row, {"id": 7, "ts": 2e9 + 3, "response": FULL_REPLY}])
    assert (outline(tree), tree.requests[0].api_time_s) == ([(0, 32, 4, 0)], 3)
    [tree], [note] = read(tmp_path, [request_row | {"response": FULL_REPLY}] * 2)
    assert len(tree.requests) == 1 and "twice" in note.message
    [tree], [note] = read(tmp_path, [request_row])
    assert "runs to its output limit" in note.message


def test_a_call_that_counts_tokens_is_not_replayed(tmp_path):
    row = {"url": "/v1/messages/count_tokens?beta=true", "request": {"messages": [user("a")]}}
    trees, [skipped] = read(tmp_path, [row])
    assert (trees, skipped.reason) == ([], "not_chat")
