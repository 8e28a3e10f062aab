"""These tests calibrate, in virtual time, a simulated engine whose speeds are known."""

from dataclasses import replace

import pytest

from benchmarks.virtual_run import VirtualCalibrationClient, virtual_calibration
from treeplay.replay.calibration.client import CalibrationReply, TracePrompt
from treeplay.replay.calibration.round_timing import time_round
from treeplay.replay.calibration.sizes import SizeLimits
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.traces.model import Request, Tree

MS = 1_000_000
SPEED = Speed(step_ms=10, step_ms_per_request=0.5, prefill_tok_s=20_000, accept_length=2.5)


def calibrate(conc=64, speed=SPEED, seconds=60.0, **engine):
    settings = Settings(conc=conc, calibrate_for=seconds)
    return virtual_calibration(settings, EngineSettings(**{"dp_size": 4} | engine), speed)


@pytest.mark.parametrize(
    "engine", [{}, {"enable_dp_attention": True}, {"prefill_ranks": 2}], ids=str
)
def test_each_rank_gets_its_share_and_step_time_is_separated_from_acceptance(engine):
    calibration = calibrate(**engine)
    results = {(result.batch, result.context): result.step_ms for result in calibration.steps}
    expected = {(4, 512): 10.5, (16, 512): 12, (64, 512): 18, (16, 16_384): 12}
    assert results == pytest.approx(expected, rel=0.015)
    assert [result.accept_length for result in calibration.steps] == pytest.approx(
        [2.5] * 4, rel=0.015
    )
    assert (calibration.problem, calibration.notes) == (None, [])
    assert calibration.passes >= 3 and 45 < calibration.seconds <= 60


def trees_of(lengths):
    return [Tree("t", "t:1", 64, [], [Request(0, 0.0, tokens, 10) for tokens in lengths])]


@pytest.mark.parametrize(
    ("seconds", "kv_tokens", "words"),
    [(6, 1_000_000, "raise --calibrate-for"), (60, 150_000, "too long for the KV cache")],
)
def test_a_warning_says_why_the_traces_own_prompts_were_not_timed(seconds, kv_tokens, words):
    """A prompt takes 5 s to prefill. It may have a sixth of the time, and half of the KV cache."""
    settings = Settings(conc=1, calibrate_for=seconds)
    engine = EngineSettings(dp_size=1, max_total_tokens=kv_tokens)
    calibration = virtual_calibration(settings, engine, SPEED, trees=trees_of([100_000]))
    assert (calibration.trace_step, calibration.note_codes) == (None, ["cell_not_timed"])
    assert words in calibration.notes[0]


def test_the_traces_own_prompts_are_timed_at_their_real_contexts():
    """Each rank holds 16 prompts of 10,000 tokens on average, which add 16 ms to its step."""
    speed, engine = replace(SPEED, step_ms_per_mtok=100), EngineSettings(dp_size=2)
    trees = trees_of(range(5_000, 15_001, 10))
    calibration = virtual_calibration(Settings(conc=64), engine, speed, trees=trees)
    result = calibration.trace_step
    assert (result.batch, result.context) == (32, pytest.approx(10_000, abs=10))
    assert result.step_ms == pytest.approx(10 + 0.5 * 16 + 16, rel=0.03)
    assert len(result.step_repeats_ms) > calibration.passes and calibration.seconds <= 60


@pytest.mark.parametrize(
    ("conc", "pool", "primable", "lengths"),
    [
        (4, 1e7, 1e7, [1000, 3000, 5000, 7000]),
        (64, 20_000, 1e7, [2000, 6000]),
        (64, 1e7, 4000, [4000]),
        (64, 1e7, 3000, []),
    ],
)
def test_the_traces_batch_is_halved_until_it_fits(conc, pool, primable, lengths):
    prompts = [TracePrompt(trees_of(range(0, 8000, 1000))[0], at) for at in range(8)]
    batch = SizeLimits(conc, 1, 262_144, pool, 4000, prompts).trace_batch(primable, conc)
    assert [prompt.tokens for prompt in batch] == lengths


def test_prefill_is_timed_without_the_front_end_and_slows_on_a_long_prefix():
    speed = replace(SPEED, front_us_per_prompt_token=5, prefill_halves_at=20_000)
    results = {(c.cached, c.new): c for c in calibrate(speed=speed, page_size=1).prefills}
    # A token takes 50 microseconds, and as much again for each 20,000 tokens before it.
    expected = {(0, 1024): 52.5, (0, 16_384): 1154.7, (16_384, 4096): 393.5}
    assert {size: result.prefill_ms for size, result in results.items()} == pytest.approx(
        expected, rel=0.01
    )
    assert results[0, 16_384].resent_ms == pytest.approx(10 + 5 * 16.384, rel=0.01)


def test_the_spread_of_repeats_is_the_servers_own():
    """A pass that varies by 10% gives a prefill of one pass that spread."""
    calibration = calibrate(speed=replace(SPEED, step_jitter=0.1), seconds=200.0)
    assert calibration.prefills[1].spread == pytest.approx(0.1, rel=0.5)
    assert calibrate().prefills[1].spread == 0


def test_a_batch_that_the_server_will_not_run_shrinks_to_one_that_it_does():
    calibration = calibrate(max_running_requests=6)
    assert (calibration.batch_limit, [result.batch for result in calibration.steps]) == (
        24,
        [4, 16, 24, 16],
    )
    assert "ran only 24 requests at once" in calibration.notes[0]


@pytest.mark.parametrize(
    ("max_running", "limit", "batches"), [(64, None, [1, 4, 16]), (6, 6, [1, 4, 6])]
)
def test_a_late_start_among_quick_replies_is_no_limit_on_the_batch(
    max_running, limit, batches, monkeypatch
):
    """With PD disaggregation, Dynamo begins some streams 90 ms late, after others have ended."""
    send_batch = VirtualCalibrationClient.send_batch

    async def begin_one_late(self, requests, timeout_s):
        replies = await send_batch(self, requests, timeout_s)
        late = replies[-1]
        late.times_ns = [at_ns + 90 * MS for at_ns in late.times_ns]
        late.first_ns, late.last_ns = late.first_ns + 90 * MS, late.last_ns + 90 * MS
        return replies

    monkeypatch.setattr(VirtualCalibrationClient, "send_batch", begin_one_late)
    speed = replace(SPEED, step_ms=0.3, step_ms_per_request=0, accept_length=1)
    calibration = calibrate(16, speed, 20.0, dp_size=1, max_running_requests=max_running)
    assert (calibration.batch_limit, [result.batch for result in calibration.steps][:3]) == (
        limit,
        batches,
    )


@pytest.mark.parametrize("pattern", ["111", "101", "010", "001"])
def test_a_last_chunk_that_comes_after_the_next_stream_began_does_not_raise_the_limit(
    pattern, monkeypatch
):
    """On a busy host, llama.cpp's last chunk for a slot came 7 ms after its next reply began.

    The pattern says in which of the three tries at the oversized batch that happens.
    """
    send_batch = VirtualCalibrationClient.send_batch
    tries = iter(pattern)

    async def end_one_late(self, requests, timeout_s):
        replies = await send_batch(self, requests, timeout_s)
        if len(requests) == 8 and requests[0].output_tokens > 1 and next(tries) == "1":
            late = min(replies, key=lambda reply: reply.last_ns)
            next_ns = min(reply.first_ns for reply in replies if reply.first_ns >= late.last_ns)
            late.last_ns = late.times_ns[-1] = next_ns + MS
        return replies

    monkeypatch.setattr(VirtualCalibrationClient, "send_batch", end_one_late)
    speed = replace(SPEED, step_ms=0.8, step_ms_per_request=0, accept_length=1)
    calibration = calibrate(8, speed, 20.0, dp_size=1, max_running_requests=2)
    assert calibration.batch_limit == 2
    assert "ran only 2 requests at once" in calibration.notes[0]


def test_a_microbenchmark_has_failed_only_if_its_requests_failed(monkeypatch):
    assert calibrate(max_running_requests=6).failed == []
    send_batch = VirtualCalibrationClient.send_batch

    async def fail_when_large(self, requests, timeout_s):
        if len(requests) > 16 or any(requests[0].tail):
            return [CalibrationReply(self.now_ns(), failure="HTTP 500") for _ in requests]
        return await send_batch(self, requests, timeout_s)

    monkeypatch.setattr(VirtualCalibrationClient, "send_batch", fail_when_large)
    calibration = calibrate()
    assert calibration.failed == [
        "Decode step (context 512, batch 64)",
        "Prefill (4,096 tokens, after 16,384 cached)",
    ]
    assert [note.endswith("HTTP 500") for note in calibration.notes] == [True, True]
    assert calibration.problem is None


def test_a_calibration_that_lost_most_batches_cannot_be_used(monkeypatch):
    send_batch = VirtualCalibrationClient.send_batch

    async def fail_when_large(self, requests, timeout_s):
        if len(requests) > 4 or (requests[1:] and requests[0].context > 512):
            return [CalibrationReply(self.now_ns(), failure="HTTP 503") for _ in requests]
        return await send_batch(self, requests, timeout_s)

    monkeypatch.setattr(VirtualCalibrationClient, "send_batch", fail_when_large)
    assert calibrate().problem.endswith("HTTP 503")


def test_a_front_end_that_falls_behind_is_not_passed_off_as_a_step():
    calibration = calibrate(speed=replace(SPEED, front_us_per_token=250))
    assert [result.limited_by for result in calibration.steps] == [None, None, "front end", None]


def test_without_a_prefix_cache_no_prefill_is_made_up():
    calibration = calibrate(disable_radix_cache=True)
    assert {(result.hit, result.prefill_ms) for result in calibration.prefills} == {(0, None)}
    assert calibration.steps[0].step_ms == pytest.approx(10.5, rel=0.015)


def test_a_slow_server_gets_smaller_microbenchmarks_and_about_the_same_time():
    calibration = calibrate(
        conc=8, speed=Speed(step_ms=60, prefill_tok_s=400, accept_length=1), dp_size=1
    )
    assert max(result.new for result in calibration.prefills) == 256
    assert calibration.steps and calibration.seconds < 120


@pytest.mark.parametrize(
    ("conc", "ranks", "pool", "batches"),
    [
        (128, 8, 1e7, [8, 32, 128]),
        (100, 8, 1e7, [8, 16, 96]),
        (4, 8, 1e7, [4]),
        (1, 1, 1e7, [1]),
        (128, 1, 30_000, [1, 4, 16]),
    ],
)
def test_batches_are_even_and_fit_the_pool(conc, ranks, pool, batches):
    assert SizeLimits(conc, ranks, 262_144, pool, 100_000).batches() == batches


def stream(sizes, gaps_ms, verify_steps=None, weigh=lambda size: size):
    times = [MS * (1 + sum(gaps_ms[:chunk])) for chunk in range(len(sizes))]
    reply = CalibrationReply(0, times[0], times[-1], times, list(map(weigh, sizes)))
    reply.output_tokens, reply.verify_steps = sum(sizes), verify_steps
    return reply


@pytest.mark.parametrize(
    ("reply", "speculative", "expected"),
    [
        (stream([1] * 41, [10] * 40), None, (10, 10, "tokens")),
        (stream([1] * 41, [10] * 40, weigh=lambda _: 5), None, (10, 10, "tokens")),
        (stream([1] * 41, [1] * 2 + [10] * 37 + [40]), None, (10, 10, "tokens")),
        (stream([1] + [20] * 8, [200] * 8), False, (10, 10, "tokens")),
        (stream([1] + [1, 4, 1, 2] * 10, [10] * 40), None, (5, 10, "chunks")),
        (stream([1] + [1, 4, 1, 2] * 10, [10, 40, 10, 20] * 10), None, (10, 10, "tokens")),
        (stream([1] + [20] * 8, [80] * 8, verify_steps=64), True, (4, 10, "replies")),
        (stream([1] + [20] * 8, [80] * 8), True, (4, None, None)),
        (stream([1] + [3] * 40, [12] * 40, weigh=lambda _: 14), None, (4, None, None)),
        (stream([1] * 100, ([0] * 24 + [250]) * 4), False, (10, 10, "tokens")),
    ],
    ids=[
        "a token a chunk",
        "no running count",
        "a rush at the start and a wait at the end",
        "bundles",
        "a step a chunk",
        "tokens without text",
        "verify steps",
        "bundles of unknown steps",
        "bundles with no count",
        "25 chunks a read",
    ],
)
def test_step_time_is_given_only_where_the_stream_shows_its_steps(reply, speculative, expected):
    timing = time_round([reply], 1, speculative)
    assert (timing.token_ms, timing.step_ms) == tuple(
        ms and pytest.approx(ms, abs=0.02) for ms in expected[:2]
    )
    assert timing.steps_from == expected[2]


def test_freezes_count_in_the_time_of_a_step():
    """Every fifth step takes 60 ms in place of 10, so the mean step takes 20."""
    timing = time_round([stream([1] * 201, [10, 10, 60, 10, 10] * 40)], 1, False)
    assert timing.step_ms == pytest.approx(20, rel=0.02)


def test_streams_that_never_overlap_are_not_timed():
    early, late = stream([1] * 41, [10] * 40), stream([1] * 41, [10] * 40)
    late.times_ns = [at_ns + 500 * MS for at_ns in late.times_ns]
    late.first_ns, late.last_ns = late.times_ns[0], late.times_ns[-1]
    assert time_round([early, late], 2, False) is None


@pytest.mark.parametrize(
    "gaps_ms", [[0.125] * 40, [0] * 20 + [1] + [0] * 19], ids=["read one by one", "in two reads"]
)
def test_chunks_that_were_buffered_are_not_timed_as_steps(gaps_ms):
    assert time_round([stream([1] * 41, gaps_ms)], 1, False) is None
