import json

import pytest

from tests.traces.agent_logs import ONE, THREE, TWO, Claude, Codex, load, outline, save, stamp, task
from tests.traces.real_text import edges, sent
from treeplay.traces.read.compression import zstd
from treeplay.traces.topology import Topology
from treeplay.traces.trace_set import TraceSet


def parent(**outcome):
    lines = Claude().user(0).reply(2, 6400, 50, cached=1280, blocks=[task("use-1")])
    return lines.result(10, "use-1", **outcome).reply(12, 7040, 20, cached=6400)


def child(at_s=3, **common):
    lines = Claude(isSidechain=True, **common).user(at_s, "look")
    return lines.reply(at_s + 1, 1920, 7, model="haiku").user(at_s + 2).reply(9, 2560, 9, 1920)


WITH_ID = {"status": "completed", "agentId": "a1"}
LAYOUTS = {
    "in a folder": lambda: {
        f"p/{ONE}.jsonl": parent(**WITH_ID),
        f"p/{ONE}/subagents/agent-a1.jsonl": child(agentId="a1"),
        f"p/{ONE}/subagents/agent-a1.meta.json": [{"agentType": "Explore"}],
        f"p/{ONE}/tool-results/x.json": [{"prompt": "no trace"}],
    },
    "in a workflow": lambda: {
        f"p/{ONE}.jsonl": parent(**WITH_ID),
        f"p/{ONE}/subagents/workflows/w/agent-a1.jsonl": child(agentId="a1"),
    },
    "beside the session": lambda: {
        f"p/{ONE}.jsonl": parent(**WITH_ID),
        "p/agent-a1.jsonl": child(agentId="a1"),
    },
    "inline, with no id": lambda: {"p/s.jsonl": [*(p := parent())[:2], *child(), *p[2:]]},
    "copied twice": lambda: {
        **(files := {"a/s.jsonl": parent(**WITH_ID), "a/c.jsonl": child(agentId="a1")}),
        **{f"backup/{name}": lines for name, lines in files.items()},
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_subagent_is_spawned_and_joined_in_every_layout(tmp_path, layout):
    [tree], skipped = load(save(tmp_path, LAYOUTS[layout]()))
    assert skipped == []
    assert outline(tree) == [
        (0, 6400, 50, 0),
        (1, 1920, 7, 0),
        (1, 2560, 9, 1920),
        (0, 7040, 20, 6400),
    ]
    # The parent continues one second after its child's end, and not eight after its own reply.
    assert edges(tree)[1:] == [[(0, 1, False)], [(1, 1, False)], [(0, 1, False), (2, 1, False)]]
    assert [request.api_time_s for request in tree.requests] == [2, 1, 4, 2]


@pytest.mark.parametrize("is_notified", [True, False])
def test_a_background_agent_is_joined_only_by_its_notification(tmp_path, is_notified):
    main = Claude().user(0).reply(2, 6400, 50, blocks=[task("use-1")])
    main.result(2.5, "use-1", status="async_launched", agentId="a1").reply(4, 6500, 5)
    main.user(20).reply(21, 6600, 5)
    main.user(30, "<task-id>a1</task-id>" if is_notified else "hello").reply(31, 6700, 5)
    [tree], _ = load(save(tmp_path, {"s.jsonl": main, "c.jsonl": child(agentId="a1")}))
    assert Topology(tree).joins == ({1: 5} if is_notified else {})


def test_a_subagent_of_a_subagent_and_one_that_starts_while_its_parent_streams(tmp_path):
    main = (
        Claude().user(0).reply(5, 6400, 50, blocks=[task("use-1"), {"type": "text", "text": "x"}])
    )
    middle = Claude(isSidechain=True, agentId="a1").user(4.5, "look")
    middle.reply(6, 1920, 9, blocks=[task("use-2", "dig")], model="haiku")
    inner = Claude(isSidechain=True, agentId="a2").user(7, "dig").reply(8, 640, 9)
    [tree], _ = load(save(tmp_path, {"1.jsonl": inner, "2.jsonl": middle, "3.jsonl": main}))
    assert [agent.parent for agent in tree.agents] == [None, 0, 1]
    assert edges(tree) == [[], [(0, 4.5, True)], [(1, 1, False)]]


def test_a_resumed_session_continues_and_a_fork_shares_the_prompt_at_its_fork(tmp_path):
    first = Claude().user(0).reply(1, 6400, 10)
    resumed = Claude(TWO, first).user(100).reply(101, 7040, 11)
    [tree], _ = load(save(tmp_path, {f"{ONE}.jsonl": first, f"{TWO}.jsonl": resumed}))
    assert outline(tree) == [(0, 6400, 10, 0), (0, 7040, 11, 6400)]
    first.user(50).reply(51, 9600, 12)
    [tree], _ = load(save(tmp_path, {f"{ONE}.jsonl": first}))
    assert outline(tree) == [(0, 6400, 10, 0), (0, 9600, 12, 6400), (1, 7040, 11, 6400)]


def test_a_copy_that_begins_in_the_middle_is_not_counted_again(tmp_path):
    first = Claude().user(0).reply(1, 6400, 10).user(2).reply(3, 7040, 11)
    copy = Claude(TWO, first[2:]).user(100).reply(101, 7680, 12)
    trees, _ = load(save(tmp_path, {f"a/{ONE}.jsonl": first, f"b/{TWO}.jsonl": copy}))
    assert sorted(r.output_tokens for tree in trees for r in tree.requests) == [10, 11, 12]


def test_compaction_keeps_the_system_prompt_and_a_cold_cache_breaks_nothing(tmp_path):
    main = Claude().user(0).reply(1, 6400, 10, cached=1280).user(9000).reply(9001, 7040, 10)
    main.line(
        9002, "system", subtype="compact_boundary", parentUuid=None, logicalParentUuid=main.last
    )
    main.user(9003, "summary", isCompactSummary=True).reply(9004, 7680, 10)
    [tree], _ = load(save(tmp_path, {"s.jsonl": main}), finds_breaks=True)
    assert [shared for *_, shared in outline(tree)] == [0, 6400, 1280]
    assert [r.prefix_break and r.prefix_break.cause for r in tree.requests][1:] == [
        None,
        "compaction",
    ]


def test_sessions_of_one_kind_share_their_system_prompt(tmp_path):
    files = {
        "1.jsonl": Claude(ONE).user(0).reply(1, 6400, 10, cached=1280),
        "2.jsonl": Claude(TWO).user(60).reply(61, 6400, 10),
        "3.jsonl": Claude(THREE).user(90).reply(91, 6400, 10, cached=1280, model="sonnet"),
    }
    trees, _ = load(save(tmp_path, files))
    assert [outline(tree)[0][3] for tree in trees] == [0, 1280, 0]
    assert [tree.arrival_s for tree in trees] == [0, 60, 90]
    layout = trees[1].requests[0].layout
    assert (list(layout.starts), layout.roles) == ([0, 20], b"su")


def test_a_count_that_was_never_finished_is_estimated_and_marked(tmp_path):
    edit = {"type": "tool_use", "id": "use-1", "name": "Edit", "input": {"new": "x" * 3996}}
    main = Claude().user(0).reply(1, 6400, 1, blocks=[edit]).user(2).reply(3, 7700, 2)
    main.line(4, "assistant", isApiErrorMessage=True, message={"id": "e", "content": []})
    [tree], _ = load(save(tmp_path, {"s.jsonl": main}))
    assert [(r.output_tokens, r.is_output_estimated) for r in tree.requests] == [
        (1000, True),
        (2, False),
    ]


def test_a_cut_off_last_line_is_ignored_and_other_damage_is_reported(tmp_path):
    lines = [json.dumps(line) for line in parent()]
    (tmp_path / "project").mkdir()
    (tmp_path / "project/s.jsonl").write_text(
        "\n".join([lines[0], '{"type": "pro', *lines[1:], '{"ty'])
    )
    (tmp_path / "z.jsonl").write_text('{"display": "a typed prompt"}\n')
    [tree], skipped = load(tmp_path)
    assert len(tree.requests) == 2
    assert [(item.origin, item.reason) for item in skipped] == [
        (f"{tmp_path}/**/z.jsonl", "not_a_log"),
        (f"{tmp_path}/**/s.jsonl:2", "damaged"),
    ]


def test_only_the_sessions_that_are_asked_for_are_read_whole(tmp_path):
    later = Claude(TWO).user(500).reply(501, 640, 5)
    trace_set = TraceSet(str(save(tmp_path, {"1.jsonl": later, "2.jsonl": parent()})))
    trees = trace_set.trees()
    assert next(trees).trace_id == ONE
    save(tmp_path, {"1.jsonl": later.user(502).reply(503, 700, 5)})
    assert len(next(trees).requests) == 2


def test_send_text_sends_the_messages_after_a_generated_system_prompt(tmp_path):
    [tree], _ = load(save(tmp_path, {"s.jsonl": parent()}), sends_text=True)
    first, second = map(sent, tree.requests)
    assert [message["role"] for message in second] == ["system", "user", "assistant", "tool"]
    assert (second[:2], second[1]["content"], second[3]["tool_call_id"]) == (first, "go", "use-1")
    assert 3 * 6400 < len(first[0]["content"]) < 4 * 6400
    assert [request.output_tokens for request in tree.requests] == [50, 20]


def test_a_codex_fork_repeats_nothing_whether_or_not_its_parent_is_there(tmp_path):
    first = Codex().turn(0, 6400, 10).turn(5, 7040, 11)
    fork = first.fork(TWO, 20).turn(30, 7680, 12)
    second_fork = fork.fork(THREE, 40).turn(50, 8320, 13)
    [alone], _ = load(save(tmp_path, {"b.jsonl": fork}))
    assert [r.output_tokens for r in alone.requests] == [12]
    [tree], _ = load(save(tmp_path, {"c.jsonl": first, "a.jsonl": second_fork}))
    assert outline(tree) == [
        (0, 6400, 10, 0),
        (0, 7040, 11, 6400),
        (1, 7680, 12, 7040),
        (2, 8320, 13, 7680),
    ]


def test_a_codex_count_that_is_repeated_or_has_no_input_is_not_a_request(tmp_path):
    thread = Codex().turn(0, 6400, 10, cached=640)
    thread += [thread[-1]]
    thread.line(5, "compacted", replacement_history=[]).count(5, 0, 0).turn(9, 7040, 11)
    (tmp_path / "rollout-1.jsonl.zst").write_bytes(
        zstd.compress("\n".join(map(json.dumps, thread)).encode())
    )
    [tree], _ = load(tmp_path)
    assert outline(tree) == [(0, 6400, 10, 0), (0, 7040, 11, 640)]


def test_a_codex_record_and_its_later_count_are_one_request(tmp_path):
    thread = Codex()
    for at_s, prompt in ((0, 640), (10, 1280)):
        thread.say(at_s, "user", "go").say(at_s + 2, "assistant", "ok")
        usage = {"input_tokens": prompt, "output_tokens": 5}
        thread.line(at_s + 2, "token_usage_record", response_id=f"r{at_s}", usage=usage)
        thread.count(at_s + 6, prompt, 5)
    [tree], _ = load(save(tmp_path, {"r.jsonl": thread}))
    assert [(r.input_tokens, r.api_time_s) for r in tree.requests] == [(640, 2), (1280, 2)]


def test_a_codex_subagent_is_joined_by_the_wait_that_reports_it(tmp_path):
    root = Codex().turn(0, 6400, 10).turn(20, 6500, 10)
    status = json.dumps({"status": {TWO: {"completed": "done"}}})
    root.line(30, "response_item", type="function_call_output", output=status).turn(30, 6600, 10)
    source = {"subagent": {"thread_spawn": {"parent_thread_id": ONE}}}
    [tree], _ = load(
        save(tmp_path, {"1.jsonl": Codex(TWO, 3, source=source).turn(3, 640, 5), "2.jsonl": root})
    )
    assert ([r.agent for r in tree.requests], Topology(tree).joins) == ([0, 1, 0, 0], {1: 3})


@pytest.mark.parametrize("is_one_object", [False, True])
def test_the_first_codex_layouts_are_estimated_from_their_text(tmp_path, is_one_object):
    header = {"id": ONE, "timestamp": stamp(0), "instructions": None}
    items = [
        {
            "type": "message",
            "role": "user",
            "content": [{"type": "input_text", "text": "a" * 4000}],
        },
        {"type": "function_call", "name": "bash", "arguments": "b" * 396, "call_id": "c"},
        {"type": "function_call_output", "call_id": "c", "output": "c" * 800},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "d" * 40}],
        },
    ]
    lines = (
        [{"session": header, "items": items}]
        if is_one_object
        else [header, {"record_type": "state"}, *items]
    )
    name = "rollout-1.json" if is_one_object else "rollout-1.jsonl"
    [tree], _ = load(save(tmp_path, {name: lines}))
    assert outline(tree) == [(0, 1000, 100, 0), (0, 1300, 10, 960)]
    assert all(r.is_input_estimated and r.is_output_estimated for r in tree.requests)


def test_one_folder_may_hold_both_agents_logs_and_their_other_files(tmp_path):
    files = {"history.jsonl": [{"session_id": ONE, "ts": 1, "text": "private"}], "auth.json": [{}]}
    files |= {
        "sessions/rollout-1.jsonl": Codex(TWO, 50).turn(50, 640, 5),
        f"p/{ONE}.jsonl": parent(),
    }
    trace_set = TraceSet(str(save(tmp_path, files)))
    assert [getattr(item, "trace_id", None) for item in trace_set.trees()] == [None, ONE, TWO]
    assert trace_set.format == "claude-code+codex"


def test_replies_from_before_codex_counted_tokens_are_estimated_and_not_lost(tmp_path):
    thread = Codex().say(0, "user", "a" * 4000).say(2, "assistant", "b" * 40).turn(9, 6400, 7)
    [tree], _ = load(save(tmp_path, {"r.jsonl": thread}))
    assert outline(tree) == [(0, 1000, 10, 0), (0, 6400, 7, 960)]


def test_replies_to_which_a_gateway_gave_one_id_stay_apart(tmp_path):
    main = Claude().user(0).reply(1, 640, 5).user(2).reply(3, 1280, 6)
    for line in main[1::2]:
        line["message"] |= {"id": "same", "stop_reason": "end_turn"}
    assert outline(load(save(tmp_path, {"s.jsonl": main}))[0][0]) == [
        (0, 640, 5, 0),
        (0, 1280, 6, 640),
    ]


def totals(trees):
    requests = [request for tree in trees for request in tree.requests]
    return len(trees), len(requests), sum(request.input_tokens for request in requests)


@pytest.mark.parametrize("stop_reason", ["end_turn", None])
def test_a_gateways_constant_id_merges_neither_sessions_nor_subagents(tmp_path, stop_reason):
    files = {"1.jsonl": parent(**WITH_ID), "c.jsonl": child(agentId="a1")}
    files["2.jsonl"] = Claude(TWO).user(60).reply(62, 6400, 50).user(63).reply(64, 7040, 20)
    for line in (line for lines in files.values() for line in lines[1::2]):
        line["message"] |= {"id": "relay", "stop_reason": stop_reason}
    assert totals(load(save(tmp_path, files))[0]) == (2, 6, 2 * (6400 + 7040) + 1920 + 2560)


@pytest.mark.parametrize("has_own_log", [False, True])
def test_a_subagent_is_read_from_its_parents_progress_if_it_has_no_log(tmp_path, has_own_log):
    subagent_log = child(agentId="a1")
    main = parent(**WITH_ID, usage=subagent_log[-1]["message"]["usage"], content=[])
    progress = Claude()
    for line in subagent_log[:-1]:  # the last reply is never among them
        subagent_line = {key: line[key] for key in ("type", "uuid", "timestamp", "message")}
        data = {"type": "agent_progress", "agentId": "a1", "message": subagent_line}
        progress.line(3, "progress", parentToolUseID="use-1", data=data)
    files = {
        "s.jsonl": [*main[:2], *progress, *main[2:]],
        "c.jsonl": subagent_log if has_own_log else [],
    }
    [tree], skipped = load(save(tmp_path, files))
    assert outline(tree) == [
        (0, 6400, 50, 0),
        (1, 1920, 7, 0),
        (1, 2560, 9, 1920),
        (0, 7040, 20, 6400),
    ]
    assert (Topology(tree).joins, skipped) == ({1: 3}, [])


def test_a_log_that_only_looks_like_claude_codes_is_not_replayed(tmp_path):
    lines = Claude(version=None).user(0).reply(1, 4, 0)
    lines[1]["message"]["usage"] = {"input_tokens": 0, "output_tokens": 0}
    trees, [problem] = load(save(tmp_path, {"s.jsonl": lines}))
    assert (trees, "treeplay record" in problem.message) == ([], True)


@pytest.mark.parametrize(("turn", "took_s"), [("external-import-turn-1", 3), ("t", 0)])
def test_a_session_imported_into_codex_is_history_and_not_a_request(tmp_path, turn, took_s):
    thread = Codex().line(0, "event_msg", type="task_started", turn_id=turn)
    thread.say(0, "user", "go").say(took_s, "assistant", "b" * 4000).count(took_s, 0, 0)
    assert load(save(tmp_path, {"r.jsonl": thread})) == ([], [])
    [tree], _ = load(save(tmp_path, {"r.jsonl": thread.turn(60, 6400, 7)}))
    assert outline(tree) == [(0, 6400, 7, 0)]


@pytest.mark.parametrize("copied_type", ["response_item", "event_msg"])
@pytest.mark.parametrize("has_parent", [False, True])
def test_history_that_a_codex_child_repeats_is_not_a_request(tmp_path, copied_type, has_parent):
    root = Codex().turn(0, 6400, 10).turn(5, 7040, 11)
    subagent = Codex(TWO, 8, parent_thread_id=ONE, forked_from_id=ONE)
    subagent += [line | {"timestamp": stamp(8)} for line in root if line["type"] == copied_type]
    files = {
        "a.jsonl": root if has_parent else [],
        "b.jsonl": subagent.turn(9, 7680, 12, cached=7040),
    }
    [tree], _ = load(save(tmp_path, files))
    assert [r.output_tokens for r in tree.requests] == ([10, 11, 12] if has_parent else [12])
    assert outline(tree)[-1][3] == (7040 if has_parent else 0)


def test_a_codex_childs_own_history_starts_at_the_ordinal_that_it_names(tmp_path):
    subagent = Codex(TWO, parent_thread_id=ONE, subagent_history_start_ordinal=5)
    [tree], _ = load(save(tmp_path, {"b.jsonl": subagent.turn(1, 6400, 10).turn(9, 7040, 11)}))
    assert [request.output_tokens for request in tree.requests] == [11]


@pytest.mark.parametrize(
    ("header", "agent"), [({"thread": TWO, "forked_from_id": ONE}, 1), ({"thread": ONE}, 0)]
)
def test_a_codex_rollout_continues_from_the_line_of_its_history_base(tmp_path, header, agent):
    first = Codex().turn(0, 6400, 10).turn(5, 7040, 11)
    # The header and the four lines of the first turn are kept.
    second = Codex(at_s=20, history_base={"thread_id": ONE, "end_ordinal_exclusive": 5}, **header)
    base = {"thread_id": TWO, "end_ordinal_exclusive": 10}
    third = Codex(header["thread"], 40, history_base=base).turn(41, 8320, 13)
    files = {f"rollout-{ONE}.jsonl": first, f"rollout-{ONE}_{THREE}.jsonl": third}
    files[f"rollout-{ONE}_{TWO}.jsonl"] = second.turn(21, 7680, 12)
    [tree], _ = load(save(tmp_path, files))
    assert outline(tree)[2:] == [(agent, 7680, 12, 6400), (agent, 8320, 13, 7680)]
