"""Test the readers of ATIF, Claude Code's stream, OpenCode, Gemini CLI and Qwen Code.

Most tests use one session: a request spawns a subagent of two requests, and a second waits for it.
"""

import json

import pytest

from tests.traces.agent_logs import ONE, TWO, Claude, load, outline, save, stamp, task
from tests.traces.real_text import sent
from treeplay.traces.topology import Topology
from treeplay.traces.trace_set import TraceSet

SESSION = [(0, 6400, 50, 0), (1, 1920, 7, 0), (1, 2560, 9, 1920), (0, 7040, 20, 6400)]


def atif(*steps, **more):
    agent = {"name": "demo", "version": "1"}
    return {"schema_version": "ATIF-v1.7", "agent": agent, "steps": list(steps), **more}


def user_step(**more):
    return {"source": "user", "message": "go", **more}


def step(prompt, out, child=None, **more):
    result = {"content": "done", "subagent_trajectory_ref": [child] if child else None}
    metrics = {"prompt_tokens": prompt, "completion_tokens": out} if prompt else None
    agent_step = {"source": "agent", "message": "ok", "observation": {"results": [result]}}
    return agent_step | {"metrics": metrics, **more}


def atif_files(how):
    inner = [user_step(), step(1920, 7), step(2560, 9)]
    if how == "embedded":
        steps = [user_step(), step(6400, 50, {"trajectory_id": "c"}), step(7040, 20)]
        return {"t.json": [atif(*steps, subagent_trajectories=[atif(*inner, trajectory_id="c")])]}
    if how == "inline":
        inner = [
            inner_step | {"extra": {"is_sidechain": True, "agent_id": "a1"}} for inner_step in inner
        ]
        return {"t.json": [atif(user_step(), step(6400, 50), *inner, step(7040, 20))]}
    steps = [user_step(), step(6400, 50, {"trajectory_path": "a.json"}), step(7040, 20)]
    return {"trial/trajectory.json": [atif(*steps)], "trial/a.json": [atif(*inner)]}


def gemini(session, kind, *replies):
    lines = [{"sessionId": session, "projectHash": "p", "startTime": stamp(0), "kind": kind}]
    for start_s, end_s, prompt, out in replies:
        user_message = {"id": f"u{start_s}", "type": "user", "content": [{"text": "go"}]}
        tokens = {"input": prompt, "output": out - 5, "thoughts": 5, "total": prompt + out}
        reply = {"id": f"g{start_s}", "type": "gemini", "content": "ok", "tokens": tokens}
        lines += [user_message | {"timestamp": stamp(start_s)}, reply | {"timestamp": stamp(end_s)}]
        lines += [{"$set": {"lastUpdated": stamp(end_s)}}, lines[-1] | {"toolCalls": []}]
    return lines


def gemini_files(is_one_object):
    main = gemini(ONE, "main", (0, 2, 6400, 50), (10, 12, 7040, 20))
    inner = gemini(ONE if is_one_object else TWO, "subagent", (3, 4, 1920, 7), (5, 9, 2560, 9))
    if not is_one_object:
        return {"chats/session-1.jsonl": main, f"chats/{ONE}/{TWO}.jsonl": inner}
    return {
        f"chats/session-{lines[0]['kind']}.json": [lines[0] | {"messages": lines[1:3] + lines[5:7]}]
        for lines in (main, inner)
    }


class Qwen(Claude):
    def ask(self, at_s):
        return self.line(at_s, "user", message={"role": "user", "parts": [{"text": "go"}]})

    def answer(self, at_s, prompt, out):
        usage = {"promptTokenCount": prompt, "candidatesTokenCount": out, "thoughtsTokenCount": 5}
        usage["totalTokenCount"] = prompt + out  # so the thoughts are among the candidates
        message = {"role": "model", "parts": [{"text": "ok"}]}
        return self.line(at_s, "assistant", message=message, usageMetadata=usage)

    def event(self, at_s, took_s, prompt, out):
        event = {"event.name": "qwen-code.api_response", "prompt_id": f"{ONE}#a1#0"}
        event |= {"input_token_count": prompt, "output_token_count": out}
        event["duration_ms"] = 1000 * took_s
        return self.line(at_s, "system", systemPayload={"uiEvent": event})


def qwen_files(has_own_log):
    main = Qwen().ask(0).answer(2, 6400, 50).event(4, 1, 1920, 7).event(9, 4, 2560, 9)
    files = {f"chats/{ONE}.jsonl": main.ask(10).answer(12, 7040, 20)}
    if has_own_log:
        inner = Qwen(agentId="a1").ask(2.5).answer(4, 1920, 7).ask(4.5).answer(9, 2560, 9)
        files[f"subagents/{ONE}/agent-a1.jsonl"] = inner
    return files


def opencode(name, *replies, **info):
    messages = []
    for start_s, end_s, prompt, out in replies:
        created, ended = (1000 * (1_790_000_000 + at_s) for at_s in (start_s, end_s))
        tokens = {"input": 400, "output": out - 5, "reasoning": 5, "total": prompt + out}
        tokens["cache"] = {"read": 0, "write": prompt - 400}
        state = {"input": {}, "output": "done", "time": {"start": ended, "end": ended + 900}}
        call = {"type": "tool", "tool": "bash", "callID": "c", "state": state}
        parts = [{"type": "step-start"}, call, {"type": "step-finish", "tokens": tokens}]
        times = {"created": created, "completed": ended + 900}
        messages += [{"info": {"role": "assistant", "time": times}, "parts": parts}]
    user_message = {"info": {"role": "user"}, "parts": [{"type": "text", "text": "go"}]}
    return {"info": {"id": name, **info}, "messages": [user_message, *messages]}


def opencode_files():
    inner = opencode("ses_2", (3, 4, 1920, 7), (5, 9, 2560, 9), parentID="ses_1")
    return {"a.json": [inner], "b.json": [opencode("ses_1", (0, 2, 6400, 50), (10, 12, 7040, 20))]}


def as_stream_lines(lines, use=None, has_times=False):
    keys = ["type", "uuid", "message"]
    if has_times:
        keys.append("timestamp")
    common = {"session_id": ONE, "parent_tool_use_id": use}
    return [
        {key: line[key] for key in keys} | common | {"tool_use_result": line.get("toolUseResult")}
        for line in lines
    ]


def stream_files(has_times):
    inner = Claude().user(3).reply(4, 1920, 7, model="haiku").user(5).reply(9, 2560, 9)
    main = Claude().reply(2, 6400, 50, blocks=[task("use-1")])
    main.result(10, "use-1", agentId="a1", usage=inner.pop()["message"]["usage"])
    first, *rest = as_stream_lines(main.reply(12, 7040, 20), None, has_times)
    hooks = [{"type": "system", "subtype": "hook_started", "session_id": ONE}] * 20
    return {"out.jsonl": [*hooks, first, *as_stream_lines(inner, "use-1", has_times), *rest]}


LOGS = {
    "atif, embedded": lambda: atif_files("embedded"),
    "atif, inline": lambda: atif_files("inline"),
    "atif, in two files": lambda: atif_files("files"),
    "claude-stream-json, with times": lambda: stream_files(True),
    "claude-stream-json, with none": lambda: stream_files(False),
    "gemini-cli, as lines": lambda: gemini_files(False),
    "gemini-cli, as one object": lambda: gemini_files(True),
    "opencode, as two exports": opencode_files,
    "qwen-code, with the subagent's log": lambda: qwen_files(True),
    "qwen-code, with only its telemetry": lambda: qwen_files(False),
}


@pytest.mark.parametrize("log", LOGS)
def test_a_session_has_its_logged_counts_and_waits_for_its_subagent(tmp_path, log):
    trace_set = TraceSet(str(save(tmp_path, LOGS[log]() | {"config.json": [{"theme": "dark"}]})))
    [tree] = trace_set.trees()
    assert (outline(tree), Topology(tree).joins) == (SESSION, {1: 3})
    assert trace_set.format == log.partition(",")[0]
    assert not any(r.is_input_estimated or r.is_output_estimated for r in tree.requests)


@pytest.mark.parametrize("log", [name for name in LOGS if name[:4] in ("gemi", "open", "qwen")])
def test_a_request_lasts_until_its_reply_ends_and_not_until_its_tools_do(tmp_path, log):
    [tree], _ = load(save(tmp_path, LOGS[log]()))
    assert [request.api_time_s for request in tree.requests] == [2, 1, 4, 2]


@pytest.mark.parametrize("log", LOGS)
def test_text_is_sent_only_if_the_log_has_the_text_of_every_request(tmp_path, log):
    [tree], _ = load(save(tmp_path, LOGS[log]()), sends_text=True)
    if "stream" in log or "telemetry" in log:
        assert not any(request.text for request in tree.requests)
    else:
        roles = [message["role"] for message in sent(tree.requests[-1])]
        assert roles[:3] == ["system", "user", "assistant"]


def test_a_continued_trajectory_is_one_agent_and_its_copied_steps_are_not_requests(tmp_path):
    first = atif(user_step(), step(6400, 50), continued_trajectory_ref="b.json")
    rest = atif(step(None, 0, is_copied_context=True), step(None, 0, llm_call_count=0))
    rest["steps"] += [user_step(), step(7040, 20)]
    [tree], _ = load(save(tmp_path, {"c.json": [first], "b.json": [rest]}))
    assert [(r.agent, r.input_tokens) for r in tree.requests] == [(0, 6400), (0, 7040)]
    assert [problem.reason for problem in load(tmp_path / "c.json")[1]] == ["no_log"]


def test_harbors_early_steps_for_each_block_are_one_request_with_its_cache_writes(tmp_path):
    block = step(1002, 50, extra={"is_sidechain": False})
    block["metrics"] |= {"cached_tokens": 1000, "extra": {"cache_creation_input_tokens": 278}}
    [tree], _ = load(save(tmp_path, {"t.json": [atif(user_step(), block, block, block)]}))
    assert outline(tree) == [(0, 1280, 50, 0)]


def test_a_step_that_sums_requests_is_refused_and_other_runs_of_the_file_are_read(tmp_path):
    runs = [atif(user_step(), step(640, 5, llm_call_count=count)) for count in (1, 3, 1)]
    trees, [problem] = load(save(tmp_path, {"runs.jsonl": runs}))
    assert (len(trees), problem.origin[-2:], problem.reason) == (2, ":2", "malformed")


def test_a_session_that_harbor_keeps_in_three_forms_counts_once(tmp_path):
    session_log = Claude().user(0).reply(1, 6400, 50)
    files = {
        "out.jsonl": as_stream_lines(session_log),
        "trajectory.json": [atif(step(6400, 50), session_id=ONE)],
    }
    for name in ("claude-stream-json", "claude-code"):
        trace_set = TraceSet(str(save(tmp_path, files)))
        assert ([len(tree.requests) for tree in trace_set.trees()], trace_set.format) == ([1], name)
        files[f"sessions/{ONE}.jsonl"] = session_log


def unfinished_stream():
    """Return two replies of 100 and 300 tokens of text, whose printed counts are 1."""
    short, long = ([{"type": "text", "text": "x" * 4 * tokens}] for tokens in (100, 300))
    return as_stream_lines(
        Claude().reply(1, 640, 1, blocks=short).user(2).reply(3, 1280, 1, blocks=long)
    )


@pytest.mark.parametrize(("prompts", "outputs"), [(1920, [150, 450]), (9000, [100, 300])])
def test_a_streams_estimates_add_up_to_its_result_if_it_covers_the_same_requests(
    tmp_path, prompts, outputs
):
    usage = {"input_tokens": prompts, "output_tokens": 600}
    lines = [*unfinished_stream(), {"type": "result", "session_id": ONE, "usage": usage}]
    [tree], _ = load(save(tmp_path, {"out.jsonl": lines}))
    assert [request.output_tokens for request in tree.requests] == outputs
    assert all(request.is_output_estimated for request in tree.requests)


def test_a_stream_of_partial_messages_has_the_final_counts(tmp_path):
    event = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}
    event["usage"] = {"output_tokens": 333}
    lines = [*unfinished_stream(), {"type": "stream_event", "session_id": ONE, "event": event}]
    [tree], _ = load(save(tmp_path, {"out.jsonl": lines}))
    assert (outline(tree)[1], tree.requests[1].is_output_estimated) == ((0, 1280, 333, 640), False)


def test_gemini_continues_from_before_a_rewind_and_shares_nothing_after_a_summary(tmp_path):
    turns = [(10 * k, 10 * k + 2, 6400 + 640 * k, 9) for k in range(4)]
    lines = gemini(ONE, "main", *turns)
    summary = {"id": "s", "type": "gemini", "content": "Got it."}
    lines[13:13] = [{"$set": {"messages": [summary]}}]
    lines[9:9] = [{"$rewindTo": "u10"}]
    [tree], _ = load(save(tmp_path, {"session-1.jsonl": lines}))
    shared = [shared for *_, shared in outline(tree)]
    assert shared[:3] == [0, 6400, 6400]
    assert len(shared) == 4 and shared[3] <= 6400  # only the system prompt


def test_a_branch_of_qwen_code_repeats_nothing_and_is_not_waited_for(tmp_path):
    first = Qwen().ask(0).answer(2, 6400, 50)
    branch = Qwen(TWO, first).ask(10).answer(12, 7040, 20)
    files = {"1.jsonl": first.ask(20).answer(22, 7680, 30), "2.jsonl": branch}
    [tree], _ = load(save(tmp_path, files))
    assert outline(tree) == [(0, 6400, 50, 0), (1, 7040, 20, 6400), (0, 7680, 30, 6400)]
    assert Topology(tree).joins == {}


def test_opencode_counts_neither_a_forks_copies_nor_an_aborted_reply(tmp_path):
    fork = opencode("ses_2", (0, 2, 6400, 50), (10, 12, 7040, 20), time={"created": 9})
    fork["messages"].append({"info": {"role": "assistant", "error": {"name": "Abort"}}})
    files = {"a.json": [fork], "b.json": [opencode("ses_1", (0, 2, 6400, 50))]}
    trees, skipped = load(save(tmp_path, files))
    assert [[request.output_tokens for request in tree.requests] for tree in trees] == [[50], [20]]
    assert [problem.reason for problem in skipped] == ["failed"]


def test_an_opencode_export_with_no_counts_is_estimated_and_a_cut_one_is_reported(tmp_path):
    turns = zip(("user", "assistant"), ("a" * 4000, "b" * 40), strict=True)
    messages = [{"info": {"role": r}, "parts": [{"type": "text", "text": t}]} for r, t in turns]
    text = json.dumps({"info": {"id": "ses_1"}, "messages": messages}, indent=2)
    (tmp_path / "a.json").write_text(text)
    (tmp_path / "b.json").write_text(text[:-99])
    [tree], [problem] = load(tmp_path)
    assert (outline(tree), tree.requests[0].is_input_estimated) == ([(0, 1000, 10, 0)], True)
    assert problem.reason == "damaged"
