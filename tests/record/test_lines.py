"""Test the lines that the proxy writes, and what is read back from them."""

import gzip
import json

import brotli
import pytest

from tests.record.offline import record_offline
from tests.support import CAPTURES
from tests.traces.agent_logs import load, outline
from tests.traces.real_text import assistant, sent, system, text, user
from tests.traces.test_gateways import (
    BILLING,
    BODIES,
    CHAT,
    OUTPUT_DELTAS,
    REPLIES,
    TWO_PASSES,
    part,
)
from treeplay.record import lines
from treeplay.record.lines import RecentPrompts
from treeplay.record.tap import api_of, is_unsupported_model_call
from treeplay.traces.read.compression import zstd

REQUEST = {"messages": [user("Why?")]}


def capture(name):
    return (CAPTURES / "sglang" / f"{name}.body").read_bytes()


def reply_with_usage(prompt, words="ok", **more):
    usage = {"prompt_tokens": prompt, "completion_tokens": 5}
    return {"choices": [{"message": assistant(words)}], "usage": usage, **more}


def stream(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


def lines_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("keeps_text", [False, True])
@pytest.mark.parametrize("name", REPLIES)
def test_a_real_reply_of_each_api_gives_the_servers_counts(tmp_path, name, keeps_text):
    [tree], skipped = load(record_offline(tmp_path, [({}, REQUEST, capture(name))], keeps_text))
    [request] = tree.requests
    assert (request.input_tokens, request.output_tokens, request.cached_tokens) == REPLIES[name]
    assert (skipped, request.api_time_s, request.text is not None) == ([], 1, keeps_text)


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [("gzip", gzip.compress), ("br", brotli.compress), ("zstd", zstd.compress)],
)
def test_a_compressed_reply_is_read(tmp_path, encoding, pack):
    path = record_offline(tmp_path, [({}, REQUEST, pack(capture("messages")))], encoding=encoding)
    assert lines_in(path)[0]["prompt_tokens"] == 32


@pytest.mark.parametrize("keeps_text", [False, True])
@pytest.mark.parametrize(
    "broken",
    [
        capture("chat_stream_cold")[:700],
        capture("messages_stream")[:-60],
        capture("responses_stream")[:-900],
        capture("overflow_stream"),
        b'event: error\ndata: {"type":"error","error":{}}\n\ndata: {"type":"message_stop"}\n\n',
        b"<html>",
        (CAPTURES / "sglang_ngram/abort_stream.body").read_bytes(),
        reply_with_usage(9)
        | {"choices": [{"message": assistant("Hal"), "finish_reason": "abort"}]},
        *(
            capture("chat_stream_cold")[:-14] + error + b"\n\ndata: [DONE]\n\n"
            for error in (
                b'data: {"object": "error", "message": "boom"}',
                b"event: error\ndata: boom",
                b'error: {"message": "boom"}',
                b'{"error": "boom"}',
            )
        ),
    ],
    ids=range(12),
)
def test_a_broken_stream_is_recorded_as_failed_and_not_replayed(tmp_path, broken, keeps_text):
    trees, [skipped] = load(record_offline(tmp_path, [({}, REQUEST, broken)], keeps_text))
    assert (trees, skipped.reason) == ([], "failed")


def test_a_stream_with_no_counts_is_estimated_and_marked(tmp_path, capfd):
    body = {"messages": [user(text("tide", 1000))]}
    [tree], _ = load(record_offline(tmp_path, [({}, body, capture("chat_stream_no_usage"))]))
    [request] = tree.requests
    assert request.input_tokens == pytest.approx(1000, abs=10) and request.output_tokens > 0
    assert request.is_input_estimated and request.is_output_estimated
    assert "stream_options.include_usage" in capfd.readouterr().out


@pytest.mark.parametrize("api", BODIES)
def test_kept_text_is_replayed_as_chat(tmp_path, api):
    [tree], _ = load(
        record_offline(tmp_path, [({}, BODIES[api], reply_with_usage(90))], keeps_text=True)
    )
    assert sent(tree.requests[0]) == CHAT


def exchange(task, turns):
    messages = [system(text("rules", 1280)), user(text(task, 640))]
    for turn in range(turns):
        messages += [assistant(f"{task} {turn}"), user(text(f"{task}{turn}", 640))]
    return {}, {"messages": messages}, reply_with_usage(1920 + 640 * turns, f"{task} {turns}")


@pytest.mark.parametrize("slots", [2**18, 2], ids=["as usual", "with little memory"])
def test_with_no_header_prefixes_give_the_sessions_and_what_they_share(
    tmp_path, monkeypatch, slots
):
    monkeypatch.setattr(lines, "RecentPrompts", lambda: RecentPrompts(slots))
    path = record_offline(
        tmp_path,
        [exchange("mend", 0), exchange("test", 0), exchange("test", 1), exchange("mend", 1)],
    )
    (mend, test), _ = load(path)
    assert outline(mend) == [(0, 1920, 5, 0), (0, 2560, 5, 1920)]
    assert [shared for *_, shared in outline(test)] == [pytest.approx(1280, abs=64), 1920]


def test_a_line_holds_only_what_its_prompt_adds_and_needs_the_line_that_it_extends(tmp_path):
    path = record_offline(tmp_path, [exchange("mend", turns) for turns in range(3)])
    assert [len(line["pieces"]) for line in lines_in(path)] == [2, 2, 2]
    path.write_text("".join(path.read_text().splitlines(keepends=True)[::2]))
    [tree], [skipped] = load(path)
    assert len(tree.requests) == 1 and "keep a recording whole" in skipped.message


def test_two_recordings_of_the_same_text_have_no_hash_in_common(tmp_path):
    first, second = (lines_in(record_offline(tmp_path, [exchange("mend", 0)]))[0] for _ in range(2))
    assert not {piece[2][:8] for piece in first["pieces"]} & {
        piece[2][:8] for piece in second["pieces"]
    }


def test_a_request_that_cannot_be_read_is_not_recorded_and_the_reader_reports_the_gap(
    tmp_path, capfd
):
    path = record_offline(
        tmp_path, [({}, b"private", reply_with_usage(9)), ({}, REQUEST, reply_with_usage(9))]
    )
    [_], [note] = load(path)
    assert "the file lacks 1 request that passed the proxy" in note.message
    printed = capfd.readouterr().out
    assert "could not be recorded" in printed and "private" not in printed


@pytest.mark.parametrize("keeps_text", [False, True])
def test_a_stored_response_is_the_prefix_of_the_next_prompt(tmp_path, keeps_text):
    first = {"instructions": "Be brief.", "input": text("mend", 640)}
    second = {"instructions": "Be brief.", "input": "More.", "previous_response_id": "r1"}
    exchanges = [
        ({}, first, reply_with_usage(640, id="r1")),
        ({}, second, reply_with_usage(700, id="r2")),
    ]
    [tree], _ = load(record_offline(tmp_path, exchanges, keeps_text, api="responses"))
    assert outline(tree) == [(0, 640, 5, 0), (0, 700, 5, 640)]


@pytest.mark.parametrize("prompt", ["Why?", ["Why?"], [5, 6, 7]])
def test_a_completions_prompt_is_recorded_in_any_form(tmp_path, prompt):
    path = record_offline(
        tmp_path, [({}, {"prompt": prompt}, reply_with_usage(3))], api="completions"
    )
    assert outline(load(path)[0][0]) == [(0, 3, 5, 0)]


def counts(fresh, read, written, output):
    cache = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    return {"input_tokens": fresh, "output_tokens": output, **cache}


USAGE_AT_START_AND_END = {
    "a miss": (counts(10, 0, 9990, 1), counts(10, 0, 9990, 5), (10_000, 0, 5)),
    "divided at the end": ({"input_tokens": 4096}, counts(0, 4000, 96, 40), (4096, 4000, 40)),
    "zeros at the end": (counts(12, 5000, 0, 1), counts(0, 0, 0, 40), (5012, 5000, 40)),
    "zeros at the start": (counts(0, 0, 0, 0), counts(12, 5000, 0, 40), (5012, 5000, 40)),
    "only zeros": (counts(0, 0, 0, 0), counts(0, 0, 0, 40), (None, None, 40)),
    "two passes": (counts(0, 100_000, 1000, 1), TWO_PASSES, (102_000, 100_000, 200)),
}


@pytest.mark.parametrize("case", USAGE_AT_START_AND_END)
def test_a_zero_in_a_stream_is_a_count_unless_it_means_unknown(tmp_path, case):
    start, end, expected = USAGE_AT_START_AND_END[case]
    reply = stream(
        part("message_start", message={"usage": start}),
        part("content_block_start", index=0, content_block=part("text", text="Done.")),
        part("message_delta", usage=end),
        part("message_stop"),
    )
    [line] = lines_in(record_offline(tmp_path, [({}, REQUEST, reply)], api="messages"))
    assert tuple(map(line.get, ("prompt_tokens", "cached_tokens", "completion_tokens"))) == expected


@pytest.mark.parametrize("delta", OUTPUT_DELTAS)
def test_output_of_any_kind_counts_towards_an_estimated_reply(tmp_path, delta):
    reply = stream({"choices": [{"delta": delta}]}, {"choices": [{"finish_reason": "length"}]})
    [tree], _ = load(record_offline(tmp_path, [({}, REQUEST, reply)]))
    assert tree.requests[0].output_tokens == 3


@pytest.mark.parametrize("keeps_text", [False, True])
def test_a_billing_line_that_changes_each_time_does_not_break_the_prefix(tmp_path, keeps_text):
    exchanges = []
    for turn in range(2):
        _, body, reply = exchange("mend", turn)
        rules, *messages = body["messages"]
        blocks = BILLING.replace("1fdf3", f"{turn:05}"), rules["content"]
        body = {"system": [part("text", text=block) for block in blocks], "messages": messages}
        exchanges.append(({}, body, reply))
    [tree], _ = load(record_offline(tmp_path, exchanges, keeps_text, api="messages"))
    assert outline(tree) == [(0, 1920, 5, 0), (0, 2560, 5, 1920)]


@pytest.mark.parametrize("keeps_text", [False, True])
def test_the_compaction_of_a_stored_conversation_has_it_as_its_prompt(tmp_path, keeps_text):
    output = [part("message", **user("Mend.")), part("compaction", encrypted_content="AA")]
    compacted = {"id": "c", "output": output, "usage": {"input_tokens": 700, "output_tokens": 70}}
    exchanges = [({}, {"input": text("mend", 640)}, reply_with_usage(640, id="r"))]
    exchanges.append(({}, {"model": "m", "previous_response_id": "r"}, compacted))
    [tree], _ = load(record_offline(tmp_path, exchanges, keeps_text, api="responses"))
    assert outline(tree) == [(0, 640, 5, 0), (0, 700, 70, 640)]


@pytest.mark.parametrize(
    ("target", "api", "expects_warning"),
    [
        (b"/v1/responses/compact", "responses", False),
        (b"/v1/responses/input_tokens", None, False),
        (b"/v1/messages/count_tokens?beta=true", None, False),
        (b"/v1beta/models/m:streamGenerateContent?alt=sse", None, True),
        (b"/model/m/converse-stream", None, True),
    ],
)
def test_a_call_to_a_model_is_recorded_or_gets_a_warning(target, api, expects_warning):
    assert (api_of(b"POST", target, []), is_unsupported_model_call(b"POST", target)) == (
        api,
        expects_warning,
    )
