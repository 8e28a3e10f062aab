"""Test MLPerf and ShareGPT files, and how real text is measured."""

import json

import pytest

from tests.support import public_trace
from tests.traces.real_text import (
    CALL,
    MLPERF,
    SHAREGPT,
    TOOLS,
    assistant,
    edges,
    read,
    sent,
    system,
    text,
    trees_of,
    user,
)
from treeplay.traces.blocks import common_prefix
from treeplay.traces.trace_set import TraceSet


def chat(*texts):
    speakers = ("human", "gpt") * len(texts)
    return {
        "conversations": [{"from": s, "value": v} for s, v in zip(speakers, texts, strict=False)]
    }


def test_mlperf_sends_the_history_with_tools_for_each_user_or_tool_row(tmp_path):
    [tree] = trees_of(tmp_path, MLPERF)
    first, second = tree.requests
    assert sent(first) == [system("Be brief."), user(text("task", 100))]
    assert sent(second)[2:] == [
        assistant(None) | {"tool_calls": [CALL], "reasoning_content": text("hmm", 16)},
        {"role": "tool", "tool_call_id": "c1", "content": text("files", 80)},
    ]
    assert first.text.fields == second.text.fields == {"tools": TOOLS}
    assert (first.output_tokens, second.output_tokens) == (20, 5)
    assert edges(tree) == [[], [(0, 0.25, False)]]


def test_mlperf_rows_may_come_in_any_order(tmp_path):
    assert trees_of(tmp_path, MLPERF[::-1])[0].requests == trees_of(tmp_path, MLPERF)[0].requests


@pytest.mark.parametrize("rows", [MLPERF[:1] + MLPERF[2:], MLPERF[:1] + MLPERF])
def test_mlperf_refuses_a_missing_or_repeated_turn(tmp_path, rows):
    trees, [skipped] = read(tmp_path, rows)
    assert (trees, skipped.reason, skipped.origin[-2:]) == ([], "malformed", ":2")


def test_the_public_mlperf_sample_gives_a_request_for_each_client_row():
    path = public_trace("mlperf-agentic-3.jsonl")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    texts = [
        row["tool_results"][-1]["content"] if row["role"] == "tool" else row["content"]
        for row in rows
        if row["role"] != "assistant"
    ]
    requests = [request for tree in TraceSet(str(path)).trees() for request in tree.requests]
    assert [json.loads(request.text.messages[-1])["content"] for request in requests] == texts


def test_sharegpt_asks_for_the_length_of_each_recorded_reply(tmp_path):
    [tree] = trees_of(tmp_path, SHAREGPT)
    assert [(r.input_tokens, r.output_tokens) for r in tree.requests] == [(100, 40), (200, 7)]
    second = tree.requests[1].text
    assert (second.reply_at, second.needs_live_reply, second.forces_output) == (1, False, True)


def test_a_last_question_with_no_reply_has_only_a_limit(tmp_path):
    [tree] = trees_of(tmp_path, [chat("a", "b", "c")])
    assert [r.text.forces_output for r in tree.requests] == [True, False]


def test_sharegpt_function_calls_become_tool_calls(tmp_path):
    texts = [("human", "list"), ("function_call", '{"name": "bash", "arguments": {"cmd": "ls"}}')]
    texts += [("observation", "a.py"), ("gpt", "one file")]
    row = {"conversations": [{"from": who, "value": value} for who, value in texts]}
    [tree] = trees_of(tmp_path, [row | {"tools": json.dumps([TOOLS[0]["function"]])}])
    _, reply, result = sent(tree.requests[1])
    assert reply["tool_calls"][0]["function"] == {"name": "bash", "arguments": '{"cmd": "ls"}'}
    assert result == {
        "role": "tool",
        "tool_call_id": reply["tool_calls"][0]["id"],
        "content": "a.py",
    }
    assert tree.requests[1].text.fields == {"tools": TOOLS}


def test_rows_that_give_no_request_are_reported(tmp_path):
    rows = [chat("a"), chat(), {"conversations": [{"from": "cat", "value": "a"}]}, {"id": 1}]
    trees, skipped = read(tmp_path, rows)
    assert len(trees) == 1
    assert [item.reason for item in skipped] == ["empty", "malformed", "malformed"]


def test_prompts_share_blocks_as_far_as_their_text_is_equal(tmp_path):
    document = text("document", 200)
    rows = [
        chat(document + text("why", 100)),
        chat(document + text("how", 100)),
        chat("x" + document),
    ]
    why, how, other = (tree.requests[0] for tree in trees_of(tmp_path, rows))
    assert common_prefix(why.blocks, how.blocks) == how.recorded_hit_blocks == 200 // 64
    assert common_prefix(why.blocks, other.blocks) == other.recorded_hit_blocks == 0


def test_equal_text_under_another_role_shares_nothing(tmp_path):
    rows = [chat(text("a", 100)), chat("question") | {"system": text("a", 100)}]
    assert trees_of(tmp_path, rows)[1].requests[0].recorded_hit_blocks == 0


def test_a_long_conversation_is_one_run_of_ids_and_holds_each_message_once(tmp_path):
    [tree] = trees_of(tmp_path, [chat(*(text(number, 100) for number in range(200)))])
    assert tree.requests[-1].blocks == ((0, 199 * 100 // 64),)
    assert len({id(m) for request in tree.requests for m in request.text.messages}) == 199
