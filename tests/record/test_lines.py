"""What is written, and what is read back from it."""

import gzip
import json

import brotli
import pytest

from tests.record.written import record_offline
from tests.support import CAPTURES
from tests.traces.agent_logs import load, outline
from tests.traces.real_text import assistant, sent, system, text, user
from tests.traces.test_gateways import BODIES, CHAT, REPLIES
from treeplay.record import lines
from treeplay.record.hashing import RecentPrompts
from treeplay.traces.read.compression import zstd

ASKED = {"messages": [user("Why?")]}


def capture(name):
    return (CAPTURES / "sglang" / f"{name}.body").read_bytes()


def counted(prompt, words="ok", **more):
    usage = {"prompt_tokens": prompt, "completion_tokens": 5}
    return {"choices": [{"message": assistant(words)}], "usage": usage, **more}


def lines_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("keeps_text", [False, True])
@pytest.mark.parametrize("name", REPLIES)
def test_a_real_reply_of_each_api_gives_the_servers_counts(tmp_path, name, keeps_text):
    [tree], skipped = load(record_offline(tmp_path, [({}, ASKED, capture(name))], keeps_text))
    [request] = tree.requests
    assert (request.input_tokens, request.output_tokens, request.cached_tokens) == REPLIES[name]
    assert (skipped, request.api_time_s, request.text is not None) == ([], 1, keeps_text)


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [("gzip", gzip.compress), ("br", brotli.compress), ("zstd", zstd.compress)],
)
def test_a_compressed_reply_is_read(tmp_path, encoding, pack):
    path = record_offline(tmp_path, [({}, ASKED, pack(capture("messages")))], encoding=encoding)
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
    ],
    ids=range(6),
)
def test_a_broken_stream_is_recorded_as_failed_and_not_replayed(tmp_path, broken, keeps_text):
    trees, [skipped] = load(record_offline(tmp_path, [({}, ASKED, broken)], keeps_text))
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
    [tree], _ = load(record_offline(tmp_path, [({}, BODIES[api], counted(90))], keeps_text=True))
    assert sent(tree.requests[0]) == CHAT


def talk(task, turns):
    said = [system(text("rules", 1280)), user(text(task, 640))]
    for turn in range(turns):
        said += [assistant(f"{task} {turn}"), user(text(f"{task}{turn}", 640))]
    return {}, {"messages": said}, counted(1920 + 640 * turns, f"{task} {turns}")


@pytest.mark.parametrize("slots", [2**18, 2], ids=["as usual", "with little memory"])
def test_with_no_header_prefixes_give_the_sessions_and_what_they_share(
    tmp_path, monkeypatch, slots
):
    monkeypatch.setattr(lines, "RecentPrompts", lambda: RecentPrompts(slots))
    path = record_offline(
        tmp_path, [talk("mend", 0), talk("test", 0), talk("test", 1), talk("mend", 1)]
    )
    (mend, test), _ = load(path)
    assert outline(mend) == [(0, 1920, 5, 0), (0, 2560, 5, 1920)]
    assert [shared for *_, shared in outline(test)] == [pytest.approx(1280, abs=64), 1920]


def test_a_line_holds_only_what_its_prompt_adds_and_needs_the_line_that_it_extends(tmp_path):
    path = record_offline(tmp_path, [talk("mend", turns) for turns in range(3)])
    assert [len(line["pieces"]) for line in lines_in(path)] == [2, 2, 2]
    path.write_text("".join(path.read_text().splitlines(keepends=True)[::2]))
    [tree], [skipped] = load(path)
    assert len(tree.requests) == 1 and "keep a recording whole" in skipped.message


def test_two_recordings_of_the_same_text_have_no_hash_in_common(tmp_path):
    first, second = (lines_in(record_offline(tmp_path, [talk("mend", 0)]))[0] for _ in range(2))
    assert not {piece[2][:8] for piece in first["pieces"]} & {
        piece[2][:8] for piece in second["pieces"]
    }


def test_a_request_that_cannot_be_read_is_missed_and_the_reader_says_so(tmp_path, capfd):
    path = record_offline(tmp_path, [({}, b"private", counted(9)), ({}, ASKED, counted(9))])
    [_], [note] = load(path)
    assert "1 requests that passed the proxy are not in the file" in note.message
    printed = capfd.readouterr().out
    assert "could not be recorded" in printed and "private" not in printed


@pytest.mark.parametrize("keeps_text", [False, True])
def test_a_stored_response_counts_as_the_beginning_of_the_next_prompt(tmp_path, keeps_text):
    first = {"instructions": "Be brief.", "input": text("mend", 640)}
    second = {"instructions": "Be brief.", "input": "More.", "previous_response_id": "r1"}
    exchanges = [({}, first, counted(640, id="r1")), ({}, second, counted(700, id="r2"))]
    [tree], _ = load(record_offline(tmp_path, exchanges, keeps_text, api="responses"))
    assert outline(tree) == [(0, 640, 5, 0), (0, 700, 5, 640)]


@pytest.mark.parametrize("prompt", ["Why?", ["Why?"], [5, 6, 7]])
def test_a_completions_prompt_is_recorded_in_any_form(tmp_path, prompt):
    path = record_offline(tmp_path, [({}, {"prompt": prompt}, counted(3))], api="completions")
    assert outline(load(path)[0][0]) == [(0, 3, 5, 0)]
