"""Test replaying agents' own logs on the command line, and where their text may appear."""

import json
import socket

import pytest

from tests.record.launch import recorder
from tests.replay.scripted import Scripted
from tests.support import treeplay
from tests.traces.agent_logs import ONE, TWO, Claude, Codex, save, task
from tests.traces.real_text import assistant, system, user, write
from tests.traces.test_otel import agent, call, otlp

MARK = "zq7marker"
ONCE = ("--once", "--time-scale", 0, "--conc", 2)


def own_logs(folder):
    more = {"word": MARK, "gitBranch": MARK, "version": MARK, "slug": MARK}
    main = (
        Claude(MARK, **more)
        .user(0, MARK)
        .reply(1, 640, 5, blocks=[task(MARK, MARK, MARK)], model=MARK)
    )
    main.result(5, MARK, agentId=MARK, status=MARK).reply(6, 320, 5).user(7, [MARK]).line(
        8, MARK, timestamp=MARK
    )
    child = Claude(MARK, isSidechain=True, agentId=MARK, **more).user(2, MARK).reply(3, 128, 5)
    long = Claude(TWO, **more).user(9, MARK).reply(10, 99_000, 5)
    thread = Codex(MARK, word=MARK, base_instructions={"text": MARK}).turn(0, 640, 5)
    files = {f"-home-{MARK}/{ONE}.jsonl": main, f"-home-{MARK}/agent-1.jsonl": child}
    save(folder, files | {f"-home-{MARK}/{TWO}.jsonl": long, "rollout-1.jsonl": thread})
    with (folder / "rollout-1.jsonl").open("a") as file:
        file.write(f'{{"payload": "{MARK}" {MARK}}}\n{json.dumps(thread[1])}\n')
    return folder


def body(turn):
    messages = [system(f"{MARK} {turn} " * 200), user(MARK), *[assistant(MARK), user(MARK)] * turn]
    tools = [{"type": "function", "function": {"name": MARK, "description": MARK}}]
    return {
        "model": MARK,
        "messages": messages,
        "tools": tools,
        "max_tokens": 3,
        "user": MARK,
        "metadata": {"user_id": MARK},
    }


HEADERS = {
    "Authorization": f"Bearer {MARK}",
    "x-session-id": MARK,
    "x-parent-session-id": f"{MARK}2",
    "User-Agent": MARK,
}


def gateway_log(folder):
    return write(folder, [{"headers": HEADERS, "request": body(turn)} for turn in range(2)])


def spans(folder):
    calls = [call(MARK, "a", 0, 70, input__messages=json.dumps([user(MARK)]), request__model=MARK)]
    return write(folder, otlp([*calls, agent("a", None, conversation__id=MARK, agent__id=MARK)]))


def recording(folder):
    with Scripted() as server, recorder(server.url, folder / "r.jsonl") as proxy:
        for data in (json.dumps(body(turn)).encode() for turn in range(2)):
            lines = "".join(f"{name}: {value}\r\n" for name, value in HEADERS.items())
            head = f"POST /v1/chat/completions?key={MARK} HTTP/1.1\r\n{lines}"
            head += f"Content-Length: {len(data)}"
            with socket.create_connection(("127.0.0.1", proxy.port), 30) as client:
                client.sendall(f"{head}\r\n\r\n".encode() + data)
                while not client.recv(9999).endswith(b"0\r\n\r\n"):
                    pass
    assert MARK not in proxy.printed + proxy.noted + (folder / "r.jsonl").read_text()
    return folder / "r.jsonl"


@pytest.mark.parametrize(
    ("source", "is_sent"),
    [(own_logs, False), (recording, False), (gateway_log, True), (spans, True)],
)
@pytest.mark.slow
def test_a_marker_in_every_text_and_header_is_in_no_default_output(workspace, source, is_sent):
    (folder := workspace.folder / "in").mkdir()
    workspace.trace, shared = source(folder), workspace.folder / "shared.jsonl"
    with Scripted() as server:
        commands = [workspace.run(server.url, *ONCE, "--max-context", "50k")]
    commands += [
        treeplay("inspect", workspace.trace),
        treeplay("inspect", workspace.trace, "--json"),
        treeplay("convert", workspace.trace, shared),
    ]
    if not is_sent:  # a dry run is for showing what would be sent
        commands.append(treeplay("--trace", workspace.trace, "--dry-run", "--once", "--json"))
    assert {done.returncode for done in commands[1:]} == {0}
    assert commands[0].result["requests"]["ok"] == len(server.calls) > 0
    outputs = [done.stdout + done.stderr for done in commands]
    outputs += [path.read_text(errors="replace") for path in [shared, *workspace.out.glob("*.*")]]
    assert [out.partition(MARK)[0][-200:] for out in outputs if MARK in out] == []
    assert any(MARK in json.dumps([each.body, each.headers]) for each in server.calls) == is_sent


@pytest.mark.slow
def test_words_are_sent_and_shown_when_they_are_asked_for(workspace, tmp_path):
    workspace.trace = save(tmp_path / "logs", {"r.jsonl": Codex(word=MARK).turn(0, 640, 5)})
    with Scripted() as server:
        workspace.run(server.url, *ONCE, "--send-text")
    assert server.calls[0].body["messages"][-1] == user(MARK)
    shown = treeplay("inspect", gateway_log(tmp_path), "--show-text").stdout
    assert "the system prompt changed, once" in shown and f"now: {MARK} 1 {MARK}" in shown


@pytest.mark.slow
def test_a_run_and_inspect_say_what_is_derived(workspace, tmp_path):
    main = Claude().user(0).reply(1, 6400, 5).user(2).reply(3, 9600, 5, cached=3200)
    workspace.trace = save(tmp_path / "logs", {"s.jsonl": main})
    with Scripted() as server:
        result = workspace.run(server.url, *ONCE).result
    assert [call.prompt_tokens for call in server.calls] == [6400, 9600]
    assert any("sharing is derived from token counts" in warning for warning in result["warnings"])
    assert (
        "20.00% of prompt tokens, against an ideal 40.00%"
        in treeplay("inspect", workspace.trace).stdout
    )
    assert "sharing_contradicted" not in result["warning_codes"]


@pytest.mark.slow
def test_cache_reads_that_the_sharing_cannot_explain_are_warned_of_everywhere(workspace):
    """The second request read 640 of 1,600 tokens in all, though the two share no text."""
    rows = [
        {"messages": [user(word * 800)]}
        | {"usage": {"prompt_tokens": 800, "completion_tokens": 2, "cached_tokens": cached}}
        for word, cached in (("tide", 0), ("moon", 640))
    ]
    workspace.write(rows)
    with Scripted() as server:
        run = workspace.run(server.url, "--once")
    warnings = dict(zip(run.result["warning_codes"], run.result["warnings"], strict=True))
    expected = "40% of its prompt tokens, but the prefix sharing derived from it gives 0%"
    assert expected in warnings["sharing_contradicted"]
    for command in ["inspect"], ["--once", "--dry-run", "--trace"]:
        assert expected in treeplay(*command, workspace.trace).stdout


@pytest.mark.slow
def test_a_log_in_which_only_some_sessions_have_text_is_replayed_whole(workspace):
    usage = {"usage": {"prompt_tokens": 300, "completion_tokens": 2}}
    workspace.write([{"messages": [user("hello")]} | usage, usage])
    with Scripted() as server:
        workspace.run(server.url, "--once")
    assert [call.prompt_tokens for call in server.calls] == [pytest.approx(1, abs=8), 300]


@pytest.mark.slow
def test_the_column_flag_reaches_a_run_and_counts_as_workload(workspace):
    (path := workspace.folder / "u.csv").write_text("a,b\n200,3\n")
    workspace.trace = path
    with Scripted() as server:
        result = workspace.run(
            server.url, "--once", "--column", "input=a", "--column", "output=b"
        ).result
    assert [(call.prompt_tokens, call.asked) for call in server.calls] == [(200, 3)]
    assert result["workload"]["parts"]["column"] == {"input": "a", "output": "b"}


@pytest.mark.parametrize(
    "command", [["inspect"], ["convert", "--out", "new.jsonl"], ["--dry-run", "--trace"]]
)
@pytest.mark.parametrize("row", ['{"colour": 1}', '{"messages": [{"role": "boss"}]}', "words"])
def test_a_file_that_is_wrong_throughout_gets_one_short_message(tmp_path, command, row):
    (tmp_path / "wrong").write_text(f"{row}\n" * 3000)
    done = treeplay(*command, "wrong", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert done.stderr.startswith("treeplay: wrong:1: ") and len(done.stderr) < 300


@pytest.mark.slow
def test_a_row_that_lacks_most_of_its_text_is_sent_at_its_logged_length(workspace):
    workspace.write(
        [{"messages": [user("hello")], "usage": {"prompt_tokens": 9000, "completion_tokens": 2}}]
    )
    with Scripted() as server:
        result = workspace.run(server.url, "--once").result
    assert result["tokens"]["prompt_asked"] == 9000
    assert any("under half of the logged tokens" in warning for warning in result["warnings"])
