import http.client
import json
from collections import Counter

import pytest

from tests.sim.calls import CHAT, call, chat, events, get, outcomes, sent, usage
from tests.sim.launch import simulator
from treeplay.sim.faults import Fault, FaultPlan


def seen_by_client(url):
    """Return the outcome of a request for 8 tokens, judged from the wire alone."""
    try:
        status, text = call(url, CHAT, chat(tokens=8))
        stream = events(text)
    except http.client.RemoteDisconnected:
        return "hangup"
    except http.client.IncompleteRead:
        return "drop"
    except json.JSONDecodeError:
        return "malformed"
    if status != 200:
        return f"http{status}"
    if stream[-1] != "[DONE]":
        return "cut"
    if "error" in stream[-2]:
        return "error"
    if "usage" not in stream[-2]:
        return "no_usage"
    ending = stream[-3]["choices"][0]["finish_reason"], stream[-2]["usage"]["completion_tokens"]
    return {("length", 8): "ok", ("length", 4): "clip", ("abort", 4): "abort"}[ending]


def test_its_own_counts_are_what_a_client_sees():
    kinds = ["http503", "http500", "hangup", "error", "cut", "drop", "abort", "clip"]
    kinds += ["no_usage", "malformed"]
    with simulator("--instant", *(f"--fault={kind}=8%" for kind in kinds)) as url:
        seen = Counter(seen_by_client(url) for _ in range(300))
        assert seen == outcomes(url)
        assert get(url, "/sim/stats")["received"] == 300
    assert seen.keys() == {"ok", *kinds}


def test_a_stalled_stream_stays_open_and_silent():
    with simulator("--instant", "--fault", "stall") as url, sent(url, CHAT, chat()) as connection:
        response = connection.getresponse()
        connection.sock.settimeout(0.3)
        with pytest.raises(TimeoutError):
            response.read()
        assert outcomes(url) == {"stall": 1}


def test_a_restart_drops_requests_and_resets_the_cache_and_counters():
    with simulator("--step-ms", 1, "--fault", "restart@2s") as url:
        usage(url, chat("word" * 200))
        assert "num_requests_total" in call(url, "/metrics")[1]
        with pytest.raises(http.client.IncompleteRead):
            call(url, CHAT, chat(tokens=500_000))
        assert "num_requests_total" not in call(url, "/metrics")[1]
        assert usage(url, chat("word" * 200))["prompt_tokens_details"] == {"cached_tokens": 0}
        assert outcomes(url) == {"ok": 2, "restart": 1}


def test_death_cuts_the_stream_off():
    lost = pytest.raises((http.client.IncompleteRead, ConnectionError))
    with simulator("--fault", "death@300ms") as url, lost:
        call(url, CHAT, chat(tokens=500_000))


def draws(faults, seed, elapsed_s=0):
    plan = FaultPlan(faults, seed)
    return [plan.draw(elapsed_s) for _ in range(10_000)]


def test_each_fault_takes_its_share_and_a_seed_fixes_which_requests():
    faults = [Fault("cut", 0.1), Fault("error", 0.3)]
    expected = {"cut": 1000, "error": 3000, None: 6000}
    assert Counter(draws(faults, 1)) == pytest.approx(expected, rel=0.1)
    assert draws(faults, 1) == draws(faults, 1) != draws(faults, 2)


@pytest.mark.parametrize(("elapsed_s", "kind"), [(9, None), (10, "http503"), (20, None)])
def test_a_timed_fault_holds_only_in_its_time(elapsed_s, kind):
    assert set(draws([Fault("http503", None, 10, 20)], 1, elapsed_s)) == {kind}
