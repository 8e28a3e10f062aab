import itertools
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.replay.virtual import ONCE, play, request, times, tree

GROWTH = tree(
    request(0, 2, [1, 2], out=5),
    request(5, 1, [1, 2, 3, 4, 5], out=3),
    request(10, 1, [1, 2, 9], out=0),
)


def subagents(x_times=(3, 6), y_time=4):
    x = [request(x_times[0], 1, [1, 7]), request(x_times[1], 1, [1, 7, 8])]
    y = [request(y_time, 20, [1, 9])]
    return tree(
        request(0, 2, [1, 2]),
        {"type": "subagent", "agent_id": "X", "t": 3, "duration_ms": 4000, "requests": x},
        {"type": "subagent", "agent_id": "Y", "t": 4, "requests": y},
        request(5, 1, [1, 2, 3]),
        request(9, 1, [1, 2, 3, 4]),
    )


OVERLAP = tree(
    request(0, 4, [1, 2]),
    request(1, 1, [1, 2, 5]),
    request(6, 1, [1, 2, 3]),
    request(1007, 1, [1, 2, 3, 4]),
)


def chain(count, gap_s=0, name="trace"):
    turns = [request(i * (1 + gap_s), 1, list(range(i + 1)), out=7) for i in range(count)]
    return tree(*turns, name=name)


def test_an_agent_waits_its_recorded_gaps_after_each_reply():
    sent = play([GROWTH], **ONCE)
    assert [(item.sent_s, item.output_tokens) for item in sent] == [(0, 5), (4, 3), (9, 1)]


@pytest.mark.parametrize(
    "example", [subagents(), subagents((0, 3), 0)], ids=["absolute", "relative"]
)
def test_children_start_when_their_spawner_ends(example):
    assert times(play([example], **ONCE)) == {"0": 0, "3": 1, "4": 1, "6": 4, "5": 4, "9": 8}


def test_a_parent_waits_for_a_slow_child():
    assert times(play([subagents()], lambda name: 10 if name == "6" else 1, **ONCE))["9"] == 14


def test_a_background_child_holds_the_lane_but_not_its_parent():
    sent = times(play([subagents(), chain(1, name="b")], lambda n: 50 if n == "4" else 1, **ONCE))
    assert (sent["9"], sent["b@0"]) == (8, 51)


@pytest.mark.parametrize(("x1_takes_s", "m2_at_s"), [(1, 3), (7, 7)])
def test_a_lane_starts_mid_session_after_its_priming_requests(x1_takes_s, m2_at_s):
    start = (5.5 / 9, 5.5 / 9)
    sent = play(
        [subagents()], lambda n: x1_takes_s if n == "6" else 1, start_range=start, duration=9
    )
    window_start_s = 3  # when the second primer has returned
    assert [(item.name, item.phase) for item in sent[:4]] == [
        ("3", "primer"),
        ("5", "primer"),
        ("6", "measure"),
        ("9", "measure"),
    ]
    expected_s = [0, 2, window_start_s, window_start_s + m2_at_s]
    assert [item.sent_s for item in sent[:4]] == pytest.approx(expected_s)


def test_the_system_idle_cap_cuts_a_pause_of_all_lanes():
    assert times(play([OVERLAP], 3, **ONCE)) == {"0": 0, "1": 1, "6": 5, "1007": 18}


def test_the_tree_idle_cap_applies_while_other_lanes_are_busy():
    assert times(play([OVERLAP, chain(400, name="b")], 3, conc=2, **ONCE))["1007"] == 308


def test_a_think_time_under_the_caps_is_kept_while_others_are_busy():
    assert times(play([chain(2, 30), chain(50, name="b")], conc=2, **ONCE))["31"] == 31


def test_caps_can_be_turned_off():
    sent = play([OVERLAP], 3, tree_idle_cap=0, system_idle_cap=0, **ONCE)
    assert times(sent)["1007"] == 1008


@pytest.mark.parametrize(("scale", "expected_s"), [(0, [0, 1, 2]), (0.5, [0, 2.5, 5.5])])
def test_the_time_scale_multiplies_delays(scale, expected_s):
    assert [item.sent_s for item in play([GROWTH], time_scale=scale, **ONCE)] == expected_s


def test_a_timed_run_refills_its_lanes_and_stops_sending_at_the_end():
    trace_set = [chain(1, name="a"), chain(1, name="b"), chain(1, name="c"), chain(30, name="d")]
    sent = play(trace_set, conc=4, duration=10, start_range=(0, 0))
    assert len(sent) == 40
    assert {item.live_trees for item in sent} == {4}
    assert max(item.sent_s for item in sent) == 9


def test_lane_warm_up_sends_one_token_requests_with_no_delay_and_consumes_them():
    sent = play([chain(9, 4)], lane_warmup=3, start_range=(0, 0), duration=2)
    assert [(item.name, item.phase, item.sent_s, item.output_tokens) for item in sent] == [
        ("0", "warmup", 0, 1),
        ("5", "warmup", 1, 1),
        ("10", "warmup", 2, 1),
        ("15", "measure", 3, 7),
    ]


@pytest.mark.parametrize(("as_agentx", "lag_s"), [(True, 12 - 3), (False, 6 - 1.5)])
def test_only_agentx_waits_out_the_time_that_warm_up_skipped(as_agentx, lag_s):
    trace_set = [chain(9, 0.5, "quick"), chain(9, 5, "slow")]
    flags = {"lane_warmup": 2, "start_range": (0, 0), "resume_at_start_point": as_agentx}
    sent = times(play(trace_set, conc=2, duration=12, **flags))
    assert sent["slow@12"] - sent["quick@3"] == lag_s


def test_a_start_point_in_a_long_pause_is_as_far_through_the_capped_pause():
    trace_set = [chain(2, 99_999, "idle"), chain(2001, name="busy")]
    sent = play(trace_set, conc=2, duration=400, start_range=(0.75, 0.75))
    window_start_s = min(item.sent_s for item in sent if item.phase == "measure")
    assert times(reversed(sent))["idle@100000"] - window_start_s == pytest.approx(75)


def test_a_counted_run_warms_up_drains_and_sends_exactly_its_count():
    sent = play([chain(1)], conc=4, duration=None, requests=10, warmup_requests=6)
    assert [item.phase for item in sent] == ["warmup"] * 6 + ["measure"] * 10
    assert sent[6].sent_s == 2
    assert len({item.play for item in sent}) == 16


def test_a_counted_run_gives_no_lane_to_a_tree_that_it_will_not_send():
    takes_s = iter([1, 1, 1, 9])
    sent = play([chain(1)], lambda _: next(takes_s), conc=4, duration=None, requests=4)
    assert (len(sent), sent.window.mean_trees) == (4, pytest.approx(12 / 9))


def test_arrivals_that_never_get_a_lane_are_counted():
    sent = play([chain(1)], 4, conc=1, rate=1, arrival="constant", duration=10)
    assert ([item.due_s for item in sent], sent.window.never_started) == ([0, 1, 2], 7)


def test_a_timed_warm_up_runs_into_the_window_without_a_pause():
    sent = play([chain(1)], 3, warmup=10, duration=5)
    assert [(item.sent_s, item.phase) for item in sent[3:]] == [(9, "warmup"), (12, "measure")]


def test_an_overflow_ends_its_agent_and_releases_the_parent():
    sent = play([subagents()], overflows={"3"}, overflow_ends_agent=True, **ONCE)
    assert times(sent) == {"0": 0, "3": 1, "4": 1, "5": 4, "9": 8}


def test_an_open_loop_keeps_its_times_however_slow_the_server():
    sent = play([chain(1)], 100, conc=None, rate=2, arrival="constant", duration=3)
    assert [item.sent_s for item in sent] == [0, 0.5, 1, 1.5, 2, 2.5]


def test_a_request_that_waits_for_a_lane_keeps_its_due_time():
    trace_set = [chain(1, name="a"), chain(1, name="b")]
    for item in trace_set:
        item.arrival_s = 0.0
    sent = play(trace_set, 0.5, conc=1, arrival="recorded", **ONCE)
    assert [(item.due_s, item.sent_s) for item in sent] == [(0, 0), (0, 0.5)]


@pytest.mark.parametrize(("arrival", "spread"), [("poisson", 1), ("bursty", 2)])
def test_random_arrivals_have_their_rate_and_spread(arrival, spread):
    sent = play([chain(1)], conc=None, rate=50, arrival=arrival, duration=200)
    gaps_s = [later.sent_s - first.sent_s for first, later in itertools.pairwise(sent)]
    assert statistics.mean(gaps_s) == pytest.approx(0.02, rel=0.06)
    assert statistics.stdev(gaps_s) / 0.02 == pytest.approx(spread, rel=0.1)


_SECONDS = st.sampled_from([0, 0, 0.5, 1, 2, 7, 40, 1000])
_REQUESTS = st.builds(
    request, _SECONDS, _SECONDS, st.lists(st.integers(1, 3), min_size=1, max_size=4)
)
_ENTRIES = st.fixed_dictionaries(
    {"type": st.just("subagent"), "t": _SECONDS, "requests": st.lists(_REQUESTS, max_size=3)},
    optional={"duration_ms": st.sampled_from([0, 500, 9000])},
)
_TREES = st.builds(
    lambda first, rest: tree(first, *rest), _REQUESTS, st.lists(_REQUESTS | _ENTRIES, max_size=7)
)
_TRACE_SETS = st.lists(_TREES, min_size=1, max_size=5)
_SERVICE_S = st.lists(st.sampled_from([0, 0.1, 1, 30]), min_size=1, max_size=5)


@settings(max_examples=150)
@given(_TRACE_SETS, st.integers(1, 3), _SERVICE_S, st.booleans())
def test_every_request_goes_once_within_the_lanes_and_after_its_edges(
    trace_set, conc, service_s, capped
):
    takes_s = itertools.cycle(service_s)
    caps = {} if capped else {"tree_idle_cap": 0, "system_idle_cap": 0}
    sent = play(trace_set, lambda _: next(takes_s), conc=conc, **ONCE, **caps)
    by_key = {(item.play, item.index): item for item in sent}
    assert len(sent) == len(by_key) == sum(len(item.requests) for item in trace_set)
    spans = [
        (min(e.sent_s for e in sent if e.play == k), max(e.ended_s for e in sent if e.play == k))
        for k in range(len(trace_set))
    ]
    assert all(sum(a <= start < b for a, b in spans) <= conc for start, _ in spans)
    for (number, index), item in by_key.items():
        for edge in trace_set[number].requests[index].after:
            source = by_key[number, edge.source]
            earliest_s = source.sent_s if edge.from_send else source.ended_s
            assert item.sent_s >= earliest_s + (0 if capped else edge.delay_s) - 1e-6


@settings(max_examples=100)
@given(_TRACE_SETS, st.sets(st.sampled_from(["0", "0.5", "1", "2", "7"])))
def test_no_failure_leaves_a_lane_stuck(trace_set, overflows):
    sent = play(trace_set, overflows=overflows, overflow_ends_agent=True, **ONCE)
    assert {item.play for item in sent} == set(range(len(trace_set)))


@settings(max_examples=100)
@given(_TRACE_SETS, st.integers(1, 4), st.integers(0, 3))
def test_a_mid_session_start_repeats_nothing_and_never_stalls(trace_set, conc, lane_warmup):
    sent = play(trace_set, conc=conc, lane_warmup=lane_warmup, duration=120)
    keys = [(item.play, item.index) for item in sent]
    measured_s = [item.sent_s for item in sent if item.phase == "measure"]
    assert len(keys) == len(set(keys))
    assert sum(item.phase == "warmup" for item in sent) == conc * lane_warmup
    assert max(measured_s) >= min(measured_s) + 100
