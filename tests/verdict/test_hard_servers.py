"""These tests find causes under simulated DP attention, PD disaggregation and saturation."""

import functools

import pytest

import treeplay
from tests.verdict.simulated_runs import named, simulate, slower

pytestmark = pytest.mark.slow

FRONT_END = {"front_us_per_prompt_token": 1.0, "front_us_per_token": 20.0}
SERVERS = {
    "dp_attention": {"enable_dp_attention": True},
    "disaggregated": {"prefill_ranks": 4},
    "saturated": {"max_running_requests": 3},
}
TRUTHS = {
    "nothing": {},
    "step_time": {"speed": slower(1.25)},
    "accept_length": {"speed": {"accept_length": 2.0}},
    "prefix_hit": {"engine": {"disable_radix_cache": True}},
    "prefill_speed": {"speed": {"prefill_tok_s": 20_000}},
    "imbalance": {"speed": {"routing_skew": 0.8}},
    "queueing": {"engine": {"max_running_requests": 1}},
    "front_end": {"speed": {"front_us_per_prompt_token": 12.0}},
}


@pytest.fixture(scope="session")
def run_on(tmp_path_factory):
    @functools.cache
    def run(server, truth, calibrate, seed=1):
        speed = FRONT_END | TRUTHS[truth].get("speed", {})
        engine = SERVERS[server] | TRUTHS[truth].get("engine", {})
        path = tmp_path_factory.mktemp("run") / truth
        return simulate(path, seed, speed, engine, calibrate=calibrate, calibrate_for=30.0)

    return run


@pytest.mark.parametrize("calibrate", [True, False], ids=["calibrated", "bare"])
@pytest.mark.parametrize("truth", [*TRUTHS][1:])
@pytest.mark.parametrize("server", SERVERS)
def test_the_cause_is_right_and_without_a_calibration_never_wrong(server, truth, calibrate, run_on):
    base, new = run_on(server, "nothing", calibrate, seed=2), run_on(server, truth, calibrate)
    [point] = treeplay.compare(base, new).points
    # With disaggregation, the front end's time cannot be told from the transfer of the KV cache.
    if calibrate and (server, truth) != ("disaggregated", "front_end"):
        assert (point.verdict, point.cause.blamed) == ("regressed", [truth])
    else:
        assert point.verdict in ("regressed", "too_noisy") and point.cause.blamed in ([], [truth])


def test_under_saturation_the_queue_behind_slower_steps_is_shown_and_not_blamed(run_on, tmp_path):
    new = simulate(tmp_path, 3, FRONT_END | slower(2), SERVERS["saturated"])
    [point] = treeplay.compare(run_on("saturated", "nothing", False), new).to_dict()["points"]
    assert point["cause"]["blamed"] == ["step_time"]
    assert named(point["cause"]["factors"], "queueing")["moved"]


def test_a_wait_for_decode_memory_is_queueing(run_on, tmp_path):
    engine = SERVERS["disaggregated"] | {"decode_total_tokens": 64_000}
    base, new = (
        simulate(tmp_path / str(seed), seed, FRONT_END, flags, max_context=60_000)
        for seed, flags in enumerate((SERVERS["disaggregated"], engine))
    )
    [point] = treeplay.compare(base, new).points
    assert (point.verdict, point.cause.blamed) == ("regressed", ["queueing"])


def test_a_front_end_that_cannot_keep_up_with_the_tokens_is_not_a_slower_step(run_on, tmp_path):
    speed = FRONT_END | {"front_us_per_token": 400.0}
    new = simulate(tmp_path, 3, speed, SERVERS["dp_attention"], calibrate=True, calibrate_for=30.0)
    [point] = treeplay.compare(run_on("dp_attention", "nothing", True), new).points
    assert (point.verdict, point.cause.blamed) == ("regressed", ["front_end"])


def test_longer_steps_that_accept_more_are_an_improvement(run_of, tmp_path):
    for night, speed in enumerate([{}, {}, slower(1.1) | {"accept_length": 3.2}]):
        simulate(tmp_path / str(night), night, speed)
    assert treeplay.compare(tmp_path / "1", tmp_path / "2").verdict == "improved"
    assert treeplay.compare(tmp_path / "2", tmp_path / "1").points[0].cause.blamed == [
        "accept_length"
    ]
    assert treeplay.history(tmp_path).verdict == "improved"


def test_a_slower_transfer_of_the_kv_cache_is_neither_prefill_nor_the_front_end(run_on, tmp_path):
    """SGLang counts a request whose KV is on its way as queued."""
    speed = FRONT_END | {"transfer_tok_s": 100_000}
    new = simulate(
        tmp_path / "new", 1, speed, SERVERS["disaggregated"], calibrate=True, calibrate_for=30.0
    )
    [point] = treeplay.compare(run_on("disaggregated", "nothing", True, seed=2), new).points
    assert (point.verdict, point.cause.blamed) == ("regressed", ["queueing"])
