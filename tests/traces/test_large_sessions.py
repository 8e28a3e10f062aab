"""The shortcuts that keep long sessions cheap change no result."""

import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.traces.real_text import logged, sent, system, trees_of, turn, user
from treeplay.errors import InputError
from treeplay.traces.blocks import to_ranges
from treeplay.traces.infer.chains import SortedPrompts

IDS = st.lists(st.integers(0, 3), min_size=1, max_size=5)
SHAPES = {
    "mlperf": lambda roles: [
        {"conversation_id": "c", "turn": n, "role": role, "content": f"say {n}"}
        for n, role in enumerate(roles)
    ],
    "sharegpt": lambda roles: [
        {"conversations": [{"from": role, "value": f"say {n}"} for n, role in enumerate(roles)]}
    ],
    "aiperf": lambda roles: [
        {"turns": [turn(f"say {n}", max_tokens=4) for n in range(0, len(roles), 2)]}
    ],
}


@settings(max_examples=60)
@given(st.lists(IDS, max_size=12), IDS)
def test_sorted_prompts_give_the_same_answers_as_a_linear_search(stored, query):
    prompts = SortedPrompts()
    for rank, ids in enumerate(stored):
        prompts.add(to_ranges(ids), rank)
    shared = [sum(ids[: n + 1] == query[: n + 1] for n in range(len(ids))) for ids in stored]
    prefixes = [rank for rank, ids in enumerate(stored) if len(ids) == shared[rank]]
    assert list(prompts.prefixes(to_ranges(query))) == sorted(prefixes, key=lambda r: -shared[r])
    found = [
        (n, sorted(prompts.ranks_at(at))) for n, at in prompts.by_shared_prefix(to_ranges(query))
    ]
    levels = sorted(set(shared) - {0}, reverse=True)
    assert found == [(n, [r for r in range(len(stored)) if shared[r] >= n]) for n in levels]


def test_requests_that_share_only_a_prefix_are_one_agent(tmp_path):
    calls = [{"t": n, "in": 128, "out": 1, "hash_ids": [0, 900 - n]} for n in range(200)]
    [tree] = trees_of(tmp_path, [{"requests": calls}])
    assert [[edge.source for edge in r.after] for r in tree.requests[1:]] == [
        [n] for n in range(199)
    ]
    assert len(tree.agents) == 1


def test_a_system_prompt_that_comes_again_continues_its_latest_idle_agent(tmp_path):
    rows = [
        logged(at_s, [system(rules), user(f"at {at_s}")], "ok", session_id="s", latency_s=takes_s)
        for at_s, rules, takes_s in [
            (0, "a", 1),
            (1, "b", 2),
            (2, "b", 9),
            (4, "b", 1),
            (6, "a", 1),
        ]
    ]
    [tree] = trees_of(tmp_path, rows)
    assert [request.agent for request in tree.requests] == [0, 1, 2, 1, 0]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_long_conversation_holds_each_message_once(tmp_path, shape):
    rows = SHAPES[shape](["user", "assistant"] * 1000)
    tracemalloc.start()
    [tree] = trees_of(tmp_path, rows)
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held_bytes < 3 * 10**6  # a list for each prompt would take 8 MB
    assert [m["content"] for m in sent(tree.requests[2])[::2]] == ["say 0", "say 2", "say 4"]
    assert len(tree.requests[-1].text.messages) == 1999


@pytest.mark.parametrize("limit", ["MEASURED_PIECES", "MESSAGES"])
def test_real_text_that_multiplies_is_limited(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(f"treeplay.traces.limits.{limit}", 500)
    turns = [
        turn("a", tools=[{"name": f"t{n}"}] if limit == "MEASURED_PIECES" else None)
        for n in range(40)
    ]
    forks = {"forks": [{"child": "k", "background": True}]}
    rows = [{"turns": [one_turn | forks | {"max_tokens": 64} for one_turn in turns]}]
    rows.append({"session_id": "k", "turns": [turn("b" * 600, max_tokens=1)]})
    with pytest.raises(InputError, match=r"trace\.jsonl:1: over 500 .* which is the limit"):
        trees_of(tmp_path, rows)
