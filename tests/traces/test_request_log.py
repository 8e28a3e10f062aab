import pytest

from tests.traces.real_text import (
    LOG,
    OPENING,
    assistant,
    edges,
    logged,
    read,
    sent,
    system,
    trees_of,
    user,
)

FIRST = [user("one")]
SECOND = [*FIRST, assistant("1"), user("two")]


@pytest.mark.parametrize("rows", [LOG, LOG[::-1]])
def test_sessions_with_the_same_first_prompt_are_told_apart_by_their_replies(tmp_path, rows):
    ann, bob = trees_of(tmp_path, rows)
    assert [sent(tree.requests[1])[2]["content"] for tree in (ann, bob)] == ["to Ann", "to Bob"]
    assert [edges(tree)[1] for tree in (ann, bob)] == [[(0, 8, False)], [(0, 2, False)]]
    assert [tree.arrival_s for tree in (ann, bob)] == [0, 2]
    assert [request.output_tokens for request in bob.requests] == [10, 22]
    assert bob.requests[0].recorded_hit_blocks == 2


@pytest.mark.parametrize(
    "wrap",
    [
        lambda body: body,
        lambda body: {
            "custom_id": "x",
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": body,
        },
        lambda body: {"request": {"headers": {"Authorization": "secret"}, "body": body}},
    ],
)
def test_bodies_with_no_times_are_chained_and_only_request_fields_are_sent(tmp_path, wrap):
    more = {"model": "m", "max_tokens": 9, "temperature": 0, "user": "ann", "stream": False}
    [tree] = trees_of(tmp_path, [wrap({"messages": m, **more}) for m in (SECOND, FIRST)])
    assert [sent(request) for request in tree.requests] == [FIRST, SECOND]
    second = tree.requests[1]
    assert (second.output_tokens, second.text.forces_output) == (9, False)
    assert (second.text.fields, second.text.reply_at) == ({"temperature": 0}, 1)


def test_a_second_continuation_of_one_request_is_a_fork(tmp_path):
    retry = [*FIRST, assistant("1"), user("other")]
    [tree] = trees_of(
        tmp_path, [logged(0, FIRST, "1"), logged(1, SECOND, "2"), logged(4, retry, "3")]
    )
    assert [request.agent for request in tree.requests] == [0, 0, 1]
    assert edges(tree)[2] == [(0, 4, False)]


def test_rows_with_one_time_are_put_in_order_even_if_the_newest_comes_first(tmp_path):
    usages = [{"prompt_tokens": 1000 * turn, "completion_tokens": 5} for turn in range(1, 7)]
    rows = [
        {"timestamp": f"2026-01-01T10:0{at // 3}:00Z", "session_id": "s", "usage": usage}
        for at, usage in enumerate(usages)
    ]
    [tree] = trees_of(tmp_path, rows[::-1])
    assert [request.input_tokens for request in tree.requests] == list(range(1000, 7000, 1000))


def test_an_empty_session_id_does_not_hide_the_conversations(tmp_path):
    rows = [logged(n, [user(f"{n}")], "a", session_id="", conversation_id="c") for n in range(2)]
    assert [tree.trace_id for tree in trees_of(tmp_path, rows)] == ["c"]


def test_a_session_id_keeps_subagents_and_compacted_history_in_one_tree(tmp_path):
    rows = [
        logged(0, OPENING, "a", session_id="s"),
        logged(1, [system("searcher"), user("find")], "b", session_id="s", latency_s=2),
        logged(5, [OPENING[0], user("summary")], "c", session_id="s"),
        logged(6, [*OPENING, assistant("a"), user("more")], "d", session_id="other"),
    ]
    tree, other = trees_of(tmp_path, rows)
    assert [request.agent for request in tree.requests] == [0, 1, 0]
    assert edges(tree) == [[], [(0, 1, False)], [(0, 5, False), (1, 0, False)]]
    assert (other.trace_id, len(other.requests)) == ("other", 1)


@pytest.mark.parametrize(
    "times",
    [
        ("2026-01-31T12:00:00Z", "2026-01-31 13:00:03+01:00"),
        (1_700_000_000_000, 1_700_000_003_000),
        (1_700_000_000 * 10**9, 1_700_000_003 * 10**9),
    ],
)
def test_times_may_be_dates_or_unix_times_in_any_unit(tmp_path, times):
    rows = [{"messages": m, "timestamp": at} for m, at in zip((FIRST, SECOND), times, strict=True)]
    assert edges(trees_of(tmp_path, rows)[0])[1] == [(0, 3, False)]


def test_a_row_that_ends_with_a_reply_is_a_whole_conversation(tmp_path):
    [tree] = trees_of(tmp_path, [{"messages": [*SECOND, assistant("2")]}])
    assert [sent(request) for request in tree.requests] == [FIRST, SECOND]


def test_rows_that_are_not_chat_requests_are_reported(tmp_path):
    rows = [{"messages": FIRST}, {"body": {"input": "embed"}}, {"messages": FIRST, "ts": "noon"}]
    trees, skipped = read(tmp_path, rows)
    assert (len(trees), [item.origin[-1] for item in skipped]) == (1, ["2", "3"])


def test_a_history_is_held_once_but_equal_replies_at_two_places_stay_apart(tmp_path):
    third = [*SECOND, assistant("1"), user("three")]
    [tree] = trees_of(tmp_path, [{"messages": messages} for messages in (FIRST, SECOND, third)])
    _, second, last = (request.text.messages for request in tree.requests)
    assert second[1] is last[1] is not last[3]


def test_a_role_is_read_in_any_case_and_an_unknown_one_is_refused(tmp_path):
    rows = [{"messages": [{"role": role, "content": "one"}]} for role in ("User ", "boss")]
    [tree], [skipped] = read(tmp_path, rows)
    assert sent(tree.requests[0]) == FIRST
    assert "messages[0].role is 'boss'" in skipped.message


def test_a_request_with_no_logged_reply_is_preferred_to_one_with_another_reply(tmp_path):
    ann, bob = trees_of(tmp_path, [LOG[0], LOG[1] | {"response": None}, *LOG[2:]])
    assert [sent(tree.requests[1])[2]["content"] for tree in (ann, bob)] == ["to Ann", "to Bob"]


def test_a_session_continues_when_the_client_edited_the_reply(tmp_path):
    [tree] = trees_of(tmp_path, [logged(0, FIRST, "<think>hm</think>1"), logged(1, SECOND, "2")])
    assert [request.agent for request in tree.requests] == [0, 0]


def test_a_top_level_system_prompt_is_sent_and_a_limit_of_minus_one_is_none(tmp_path):
    [tree] = trees_of(tmp_path, [{"system": "be brief", "messages": FIRST, "max_tokens": -1}])
    assert sent(tree.requests[0]) == [system("be brief"), *FIRST]
