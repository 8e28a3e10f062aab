import random

import pytest

from tests.support import public_trace
from tests.traces.weka_examples import agents, call, edges, entry, ideal_hit, messages, tree_of
from treeplay.traces.blocks import common_prefix, length, to_ids
from treeplay.traces.formats.benchmarks import weka
from treeplay.traces.infer.edges import MAX_BARRIERS
from treeplay.traces.model import USER, Agent
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.traces.trace_set import TraceSet


@pytest.mark.parametrize("packed", [False, True])
def test_growth_then_compaction_is_one_agent(packed):
    tree = tree_of(
        call(0, 2, [1, 2], 10, out=5),
        call(5, 1, [1, 2, 3, 4, 5], 21, out=3),
        call(10, 1, [1, 2, 9], 13, out=0),
        system_tokens=3,
        packed=packed,
    )
    assert agents(tree) == [0, 0, 0]
    assert messages(tree) == ["s4 u6", "s4 u4 a8 u5", "s4 u4 a4 u1"]
    assert edges(tree) == [[], [(0, 3, "ended")], [(1, 4, "ended")]]
    assert ideal_hit(tree) == (4, 10)


@pytest.mark.parametrize("x0, x1, y0", [(3, 6, 4), (0, 3, 0)], ids=["absolute", "relative"])
def test_one_subagent_is_joined_and_one_runs_in_the_background(x0, x1, y0):
    tree = tree_of(
        call(0, 2, [1, 2]),
        entry("X", 3, [call(x0, 1, [1, 7]), call(x1, 1, [1, 7, 8])], duration_ms=4000),
        entry("Y", 4, [call(y0, 20, [1, 9])], duration_ms=None),
        call(5, 1, [1, 2, 3]),
        call(9, 1, [1, 2, 3, 4]),
    )
    assert tree.agents == [Agent("root"), Agent("X", 0), Agent("Y", 0)]
    assert agents(tree) == [0, 1, 1, 2, 0, 0]
    assert [request.recorded_s for request in tree.requests] == [0, 3, 6, 4, 5, 9]
    assert edges(tree) == [
        [],
        [(0, 0, "ended")],
        [(1, 2, "ended")],
        [(0, 0, "ended")],
        [(0, 3, "ended")],
        [(4, 3, "ended"), (2, 0, "ended")],
    ]
    assert ideal_hit(tree) == (9, 16)


def test_an_overlapping_request_is_a_child_timed_from_its_spawners_send():
    tree = tree_of(
        call(0, 4, [1, 2]),
        call(1, 1, [1, 2, 5]),
        call(6, 1, [1, 2, 3]),
        call(1007, 1, [1, 2, 3, 4]),
    )
    assert agents(tree) == [0, 1, 0, 0]
    assert edges(tree) == [
        [],
        [(0, 1, "sent")],
        [(0, 2, "ended"), (1, 0, "ended")],
        [(2, 1000, "ended")],
    ]
    assert ideal_hit(tree) == (7, 12)


@pytest.mark.parametrize(
    "second, expected",
    [
        (call(5, 1, [1, 2, 3, 4, 5]), [0, 0]),
        (call(5, 1, [1, 2, 3, 4, 5], model="other"), [0, 1]),
        (call(5, 1, [1, 9]), [0, 0]),
        (call(4000, 1, [1, 9]), [0, 1]),
        (call(4000, 1, [1, 2, 9]), [0, 0]),
        (call(0.5, 1, []), [0, 0]),
    ],
    ids=["extends", "other model", "compacts", "late and unlike", "late but alike", "no ids"],
)
def test_what_continues_an_agent(second, expected):
    assert agents(tree_of(call(0, 1, [1, 2, 3, 4]), second)) == expected


@pytest.mark.parametrize(
    "title, expected",
    [
        (call(0, 1, [8, 2], out=64), [0, 0, 0]),
        (call(0, 1, [8, 9], out=65), [0, 0, 0]),
        (call(0, 1, [8, 2], out=65), [0, 1, 1]),
    ],
)
def test_a_preamble_does_not_take_the_roots_place(title, expected):
    assert agents(tree_of(title, call(2, 1, [1, 2]), call(4, 1, [1, 2, 3]))) == expected


def test_a_fork_waits_for_what_the_root_had_finished():
    tree = tree_of(
        call(0, 1, [1]),
        call(2, 1, [1, 2]),
        call(2, 1, [1, 7]),
        call(4, 1, [1, 2, 3]),
        call(6, 1, [1, 7, 8]),
    )
    assert edges(tree)[4] == [(2, 3, "ended"), (3, 0, "ended")]


def test_waves_of_parallel_requests_have_a_bounded_number_of_barriers():
    wave = [call(t, 1, [t * 1000 + i]) for t in (0, 2) for i in range(600)]
    assert max(len(r.after) for r in tree_of(*wave).requests if r.agent) == MAX_BARRIERS + 1


def test_only_the_chains_used_last_are_compared(monkeypatch):
    monkeypatch.setattr("treeplay.traces.infer.chains.MAX_RELATED_CHAINS", 2)
    forks = [call(0, 1, [0, i]) for i in (1, 2, 3)]
    assert agents(tree_of(*forks, call(2, 1, [0, 2, 9]))) == [0, 1, 2, 1]
    assert agents(tree_of(*forks, call(2, 1, [0, 1, 9]))) == [0, 1, 2, 1]  # not the root's


def test_nested_subagents_count_time_from_their_own_start():
    inner = entry("inner", 2, [call(0, 1, [5]), call(1, 1, [5, 6])])
    outer = entry("outer", 10, [call(0, 1, [3]), inner, call(5, 1, [3, 4])])
    tree = tree_of(call(0, 1, [1]), outer)
    assert tree.agents == [Agent("root"), Agent("outer", 0), Agent("inner", 1)]
    assert [request.recorded_s for request in tree.requests] == [0, 10, 12, 13, 15]
    assert edges(tree)[4] == [(1, 4, "ended"), (3, 0, "ended")]


def test_a_subagent_with_no_spawner_is_reported():
    value = {"requests": [entry("early", 0, [call(0, 1, [1])]), call(1, 1, [2])]}
    skipped, tree = weka.read(iter([Row(value, "f:1")]), ReadOptions())
    assert (skipped.reason, len(tree.requests)) == ("no_spawner", 1)
    assert "early" in skipped.message


def test_requests_out_of_order_are_sorted():
    rows = [call(0, 1, [1]), entry("X", 2, [call(0, 1, [7]), call(3, 1, [7, 8])]), call(9, 1, [1])]
    assert tree_of(*reversed(rows)) == tree_of(*rows)


@pytest.mark.parametrize("packed, expected", [(False, "u4 a8 u9"), (True, "u21")])
def test_a_subagent_inherits_its_parents_messages_unless_forks_are_packed(packed, expected):
    subagent = entry("X", 4, [call(4, 1, [1, 2, 3, 4, 9])])
    tree = tree_of(call(0, 1, [1], out=8), call(2, 1, [1, 2, 3, 4]), subagent, packed=packed)
    assert messages(tree) == ["u5", "u4 a8 u5", expected]


def test_a_block_that_later_ends_a_prompt_is_the_users_from_the_start():
    tree = tree_of(call(0, 1, [1], out=12), call(2, 1, [1, 2, 3, 4]), call(4, 1, [1, 2, 3], 12))
    assert messages(tree) == ["u5", "u4 a4 u9", "u4 a4 u4"]


def test_the_id_of_a_partial_block_counts_as_a_hit_but_is_no_block():
    tree = tree_of(call(0, 1, [1, 2], 6), call(2, 1, [1, 2], 7))
    assert [list(to_ids(request.blocks)) for request in tree.requests] == [[1], [1]]
    assert (messages(tree), ideal_hit(tree)) == (["u6", "u4 u3"], (2, 4))


def test_global_ids_give_a_prefix_the_same_messages_in_every_trace():
    grown = tree_of(call(0, 1, [1]), call(2, 1, [1, 2, 3]), hash_id_scope="global")
    whole = tree_of(call(0, 1, [1, 2, 3]), hash_id_scope="global", system_tokens=4)
    assert grown.global_ids
    assert messages(grown)[1] == messages(whole)[0]


@pytest.mark.parametrize("scope", ["local", "global"])
def test_ids_of_any_kind_stay_distinct_and_in_range(scope):
    ids = ["a", -1, 2**64 - 1, 2**64 - 2, 2**61, 2**31, 0]
    first, second = tree_of(call(0, 1, ids), call(2, 1, [*ids, "b"]), hash_id_scope=scope).requests
    assert common_prefix(first.blocks, second.blocks) == 7
    assert len({block for block in to_ids(second.blocks) if 0 <= block < 2**62}) == 8


def test_a_global_string_id_does_not_depend_on_what_was_read_before():
    one, other = (tree_of(call(0, 1, ids), hash_id_scope="global") for ids in (["a"], ["b", "a"]))
    assert one.requests[0].blocks[0] == other.requests[0].blocks[1]


def test_a_handwritten_conversation_grows_until_a_prompt_is_shorter():
    typed = [{"in": 640, "out": 64}, {"in": 800, "out": 1, "think_time": 2}, {"in": 128, "out": 1}]
    tree = weka.from_value({"requests": typed}, "typed:1")
    assert [request.recorded_hit_blocks for request in tree.requests] == [0, 10, 0]
    assert messages(tree) == ["u640", "u640 a64 u96", "u128"]
    assert edges(tree) == [[], [(0, 2, "ended")], [(1, 0, "ended")]]


@pytest.mark.parametrize("more", [{"hash_ids": []}, {"t": 0}])
def test_sharing_is_not_implied_once_a_trace_lists_ids_or_times(more):
    tree = tree_of({"in": 8, "out": 1, **more}, {"in": 12, "out": 1})
    assert [request.blocks for request in tree.requests] == [(), ()]


def test_handwritten_turns_run_in_order_whatever_their_ids():
    assert agents(tree_of(*({"in": 4, "out": 99, "hash_ids": [i]} for i in range(3)))) == [0, 0, 0]


def test_handwritten_subagents_start_together_and_the_next_turn_waits_for_them():
    turn = {"in": 8, "out": 1}
    slow = {"requests": [turn, {**turn, "think_time": 5}]}
    background = {"requests": [turn], "status": "async_launched"}
    tree = tree_of(turn, slow, {"requests": [turn]}, background, turn)
    assert [edges(tree)[i] for i in (1, 3, 4)] == [[(0, 0, "ended")]] * 3
    assert [edge.source for edge in tree.requests[5].after] == [0, 2, 3]


@pytest.mark.parametrize(
    "value, complaint",
    [
        ({"requests": []}, "no request"),
        ({"requests": [1]}, "requests is [1]; set it to a list of objects"),
        ({"requests": [{"out": 1}]}, "requests[0].in is missing"),
        ({"requests": [{"in": -1, "out": 1}]}, "requests[0].in is -1"),
        ({"requests": [{"in": 1.5, "out": 1}]}, "in is 1.5"),
        ({"requests": [{"in": True, "out": 1}]}, "in is True"),
        ({"requests": [{"in": 1, "out": 10**9}]}, "0 to 100,000,000"),
        ({"requests": [call(float("nan"), 1, [1])]}, "t is nan"),
        ({"requests": [call(0, 1, [[1]])]}, "hash_ids is [[1]]"),
        ({"requests": [call(0, 1, [1.8e19])]}, "hash_ids is [1.8e+19]"),
        ({"requests": [call(0, 1, [1, 2, 3])]}, "add block_size"),
        ({"requests": [call(0, 1, [1])], "block_size": 0}, "block_size is 0"),
        ({"requests": [call(0, 1, [1])], "hash_id_scope": "x"}, '"local" or "global"'),
    ],
)
def test_a_wrong_field_is_named(value, complaint):
    with pytest.raises(Malformed, match=r"^f:3: ") as raised:
        weka.from_value(value, "f:3")
    assert complaint in str(raised.value)


def random_requests(rng, prompts, depth=0):
    requests = []
    for _ in range(rng.randint(1, 10)):
        base = rng.choice(prompts)
        ids = base[: rng.choice([99, rng.randint(0, 6)])] + rng.sample(range(9), rng.randint(0, 3))
        prompts.append(ids)
        t, tokens = rng.randint(0, 4), 4 * len(ids) + rng.choice([0, 0, 3])
        requests.append(call(t, rng.choice([0, 0, 1, 3]), ids, tokens, out=rng.randint(0, 12)))
        if depth < 2 and rng.random() < 0.2:
            inner = random_requests(rng, prompts, depth + 1)
            requests.append(entry("X", t, inner, duration_ms=rng.choice([None, 0, 2000])))
    return requests


RANDOM_TREES = [tree_of(*random_requests(random.Random(seed), [[]])) for seed in range(200)]


def test_edges_point_backwards_even_with_equal_times():
    for tree in RANDOM_TREES:
        latest = {}
        for index, request in enumerate(tree.requests):
            assert all(edge.source < index and edge.delay_s >= 0 for edge in request.after)
            if request.agent in latest:
                assert request.after[0].source == latest[request.agent]
            elif index:
                spawner = tree.requests[request.after[0].source]
                assert spawner.agent == tree.agents[request.agent].parent
            latest[request.agent] = index


def test_a_block_has_one_role_and_place_in_every_prompt_that_shares_it():
    for tree in RANDOM_TREES:
        places = {}
        for request in tree.requests:
            ids, starts = tuple(to_ids(request.blocks)), list(request.layout.starts)
            assert starts == sorted({0, *starts}) and starts[-1] <= length(request.blocks)
            assert request.layout.roles[-1] == USER
            for block in range(len(ids)):
                message = sum(start <= block for start in starts) - 1
                place = starts[message], request.layout.roles[message]
                assert places.setdefault(ids[: block + 1], place) == place


@pytest.mark.slow
def test_the_public_trace_set_has_its_published_totals():
    trees = list(TraceSet(str(public_trace("weka-607.jsonl.zst"))).trees())
    requests = [request for tree in trees for request in tree.requests]
    assert (len(trees), len(requests)) == (607, 42_568)
    assert sum(request.input_tokens for request in requests) == 5_213_984_019
    assert ideal_hit(*trees) == (78_477_655, 81_447_418)
