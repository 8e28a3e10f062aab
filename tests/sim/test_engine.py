import random
import statistics
from dataclasses import replace

import pytest

from treeplay.replay.schedule.virtual_clock import VirtualClock
from treeplay.sim import prometheus
from treeplay.sim.cache import block_prompt
from treeplay.sim.engine import Engine, RequestRejected
from treeplay.sim.settings import EngineSettings, Speed

MS = 1_000_000
SETTINGS = EngineSettings(dp_size=1, page_size=1, stream_interval=1)
# A pass takes 10 ms, plus 1 ms for each request it decodes or 10 tokens it prefills.
SPEED = Speed(step_ms=10, step_ms_per_request=1, prefill_tok_s=10_000, accept_length=1)


class Bench:
    def __init__(self, speed=SPEED, **settings):
        self.clock = VirtualClock()
        self.engine = Engine(self.clock, replace(SETTINGS, **settings), speed)
        self.jobs = []

    def send(self, tokens, output_tokens, name=None, key=None):
        """Return the list that collects (ms, tokens so far). Prompts of one name share a prefix."""
        outputs = []

        def listen(job):
            outputs.append((round(self.clock.now_ns() / MS, 3), job.generated_tokens))

        prompt = block_prompt(name or len(self.jobs), [(0, tokens)], 1, tokens)
        self.jobs.append(self.engine.submit(prompt, output_tokens, listen, key))
        return outputs

    def run(self, until_ms=10**9):
        self.clock.run(self.clock.wait_until(lambda: False, until_ms * MS))

    def metric(self, name, label=""):
        found = prometheus.metric_lines(self.engine)
        return sum(value for other, labels, value in found if other == name and label in labels)


def test_a_step_also_follows_the_longest_context():
    bench = Bench(replace(SPEED, step_ms_per_longest_mtok=10_000))
    outputs, _ = bench.send(100, 2), bench.send(300, 2)
    bench.run()
    assert outputs[-1][0] == 20 + 40 + (10 + 2 + 3)  # two prefills, and one step


def test_a_short_prefill_hides_behind_its_launch_and_hits_and_the_delay_add_to_it():
    costs = {"prefill_launch_ms": 50, "prefill_us_per_hit_token": 3, "front_delay_ms": 7}
    bench = Bench(replace(SPEED, **costs))
    cold = bench.send(1000, 1, "a")
    bench.run(200)
    warm = bench.send(1100, 1, "a")
    bench.run()
    assert (cold, warm) == ([(7 + 110, 1)], [(200 + 7 + 50 + 3, 1)])


def test_prefill_time_follows_uncached_tokens():
    bench = Bench()
    cold = bench.send(1000, 1, "a")
    bench.run(200)
    warm = bench.send(1100, 1, "a")
    bench.run()
    assert (cold, warm) == ([(110, 1)], [(220, 1)])


def test_step_time_follows_batch_size():
    bench = Bench()
    bench.send(100, 1)  # the next two wait for its pass, and then share one
    short, long = bench.send(100, 2), bench.send(100, 3)
    bench.run()
    assert (short, long) == ([(50, 1), (62, 2)], [(50, 1), (62, 2), (73, 3)])


def test_chunked_prefill_starts_after_the_current_step_and_holds_up_decode():
    bench = Bench(chunked_prefill_size=500, stream_interval=100)
    decoding = bench.send(100, 11)
    bench.run(50)  # the third step ends at 20 + 3 * 11 ms
    prefilling = bench.send(1000, 1)
    bench.run()
    assert prefilling == [(53 + 2 * 60, 1)]
    assert decoding == [(20, 1), (173 + 7 * 11, 11)]


def test_stream_interval_groups_tokens_and_leaves_the_timing_alone():
    bench = Bench(replace(SPEED, accept_length=2.5), stream_interval=10)
    outputs = bench.send(100, 26)
    bench.run()
    assert outputs == [(20, 1), (64, 11), (108, 21), (130, 26)]


@pytest.mark.parametrize("limit", [{"max_running_requests": 1}, {"max_total_tokens": 205}])
def test_a_request_waits_for_a_place_in_the_batch_and_for_memory(limit):
    bench = Bench(**limit)
    bench.send(100, 3)
    waiting = bench.send(100, 3)
    bench.run()
    assert waiting[0] == (42 + 20, 1)


def test_a_full_queue_refuses():
    bench = Bench(max_running_requests=1, max_queued_requests=1)
    bench.send(10, 5)
    bench.send(10, 5)
    with pytest.raises(RequestRejected, match="queue is full"):
        bench.send(10, 5)


def test_pool_limits_are_those_of_sglang_with_4096_tokens():
    bench = Bench(max_total_tokens=4096)
    clipped = bench.send(4070, 100)
    with pytest.raises(RequestRejected, match=r"\(6030 tokens\) exceeds .* \(4090 tokens\)"):
        bench.send(6030, 4)
    bench.run()
    assert clipped[-1][1] == 24
    assert bench.metric("prompt_tokens_total") == 4071


def test_mean_acceptance_length_is_the_one_set_even_for_short_outputs():
    bench = Bench(replace(SPEED, accept_length=2.7))
    for output_tokens in range(5, 45):
        bench.send(10, output_tokens)
    bench.run()
    decoded = bench.metric("generation_tokens_total") - bench.metric("num_requests_total")
    assert decoded / bench.metric("spec_verify_calls_total") == pytest.approx(2.7, rel=0.002)


def test_request_counters_move_at_the_end_aborts_included_and_pass_counters_at_once():
    bench = Bench(stream_interval=100)
    outputs = bench.send(100, 50)
    bench.run(60)
    assert bench.metric("generation_tokens_total") == 0
    assert bench.metric("cuda_graph_passes_total", "decode") == 3
    assert bench.metric("realtime_tokens_total", "decode") == 3
    assert bench.metric("decode_sum_seq_lens") == 104
    bench.engine.abort(bench.jobs[0])
    bench.run()
    assert (bench.metric("generation_tokens_total"), bench.metric("num_used_tokens")) == (4, 0)
    assert outputs == [(20, 1)]


def test_a_routing_key_keeps_its_rank_and_keys_spread_over_all_ranks():
    bench = Bench(dp_size=4)
    for key in 2 * [f"agent-{number}" for number in range(40)]:
        bench.send(10, 1, key=key)
    ranks = [job.rank for job in bench.jobs]
    assert ranks[:40] == ranks[40:]
    assert set(ranks) == {0, 1, 2, 3}


def test_without_a_key_the_least_loaded_rank_is_taken():
    bench = Bench(dp_size=3)
    for _ in range(4):
        bench.send(10, 1)
    assert [job.rank for job in bench.jobs] == [0, 1, 2, 0]


def test_fixed_timing_is_the_same_at_any_load():
    bench = Bench(replace(SPEED, ttft_ms=50))
    outputs = [bench.send(10_000, 3) for _ in range(100)]
    bench.run()
    assert outputs == 100 * [[(50, 1), (60, 2), (70, 3)]]


@pytest.mark.parametrize("steps_per_chunk", [1, 25])
def test_jitter_is_seeded_and_independent_for_each_step(steps_per_chunk):
    def gaps_ms(seed):
        speed = replace(SPEED, step_jitter=0.05)
        bench = Bench(speed, random_seed=seed, stream_interval=steps_per_chunk)
        outputs = bench.send(10, 1 + 1000 * steps_per_chunk)
        bench.run()
        return [outputs[i + 1][0] - outputs[i][0] for i in range(1000)]

    assert gaps_ms(1) == gaps_ms(1) != gaps_ms(2)
    assert statistics.mean(gaps_ms(1)) == pytest.approx(11 * steps_per_chunk, rel=0.01)
    assert statistics.stdev(gaps_ms(1)) == pytest.approx(0.55 * steps_per_chunk**0.5, rel=0.1)


@pytest.mark.parametrize("ttft_ms", [None, 30])
@pytest.mark.parametrize("seed", range(5))
def test_under_pressure_and_aborts_every_request_ends_and_frees_its_room(seed, ttft_ms):
    rng, speed = random.Random(seed), replace(SPEED, accept_length=2.5, ttft_ms=ttft_ms)
    sizes = {"max_total_tokens": 1000, "page_size": 16, "chunked_prefill_size": 128}
    bench = Bench(speed, stream_interval=10, enable_hierarchical_cache=True, **sizes)
    for now_ms in range(0, 30_000, 75):
        bench.run(now_ms)
        bench.send(rng.randrange(1, 980), rng.randrange(60), rng.choice("abcde"))
        if rng.random() < 0.6:
            bench.engine.abort(rng.choice(bench.jobs[-8:]))
    bench.run()
    assert {job.finish_reason for job in bench.jobs} == {"length", "abort"}
    finished = [job for job in bench.jobs if job.finish_reason == "length"]
    assert all(job.generated_tokens == job.output_tokens for job in finished)
    assert bench.metric("num_used_tokens") == 0
    assert bench.metric("generation_tokens_total") == sum(j.generated_tokens for j in bench.jobs)


def test_loads_sum_the_time_of_prefill_and_of_steps_by_batch_size():
    bench = Bench()
    bench.send(100, 6)  # prefilled alone in 20 ms, so the next one waits that long
    bench.send(200, 3)  # 30 ms; then two steps of 12 ms together, and three of 11 ms alone
    bench.run()
    [load] = prometheus.loads(bench.engine)
    assert (load["total_prefill_busy_us"], load["total_prefill_uncached_tokens"]) == (50_000, 300)
    assert load["decode_moments"] == [5, 7, 57_000, 11, 81_000, 7]
    assert [bench.metric(f"queue_time_seconds_{name}") for name in ("sum", "count")] == [0.02, 2]


def two_ranks(**settings):
    """Have one rank decode three tokens, and send the other a 110 ms prefill during step one."""
    bench = Bench(dp_size=2, **settings)
    decoding = bench.send(100, 3)
    bench.run(25)
    prefilling = bench.send(1000, 1)
    bench.run()
    return decoding, prefilling


def test_under_dp_attention_ranks_wait_for_each_others_prefill():
    assert two_ranks() == ([(20, 1), (31, 2), (42, 3)], [(135, 1)])
    assert two_ranks(enable_dp_attention=True) == ([(20, 1), (31, 2), (141, 3)], [(141, 1)])


def test_steps_and_prefill_slow_with_the_context():
    bench = Bench(replace(SPEED, step_ms_per_mtok=2000, prefill_halves_at=500, prefill_pass_ms=30))
    outputs = bench.send(1000, 2)
    bench.run()
    assert outputs == [(30 + 200, 1), (230 + 11 + 2, 2)]


def test_one_process_handles_prompts_and_tokens_in_turn():
    bench = Bench(replace(SPEED, front_us_per_prompt_token=100, front_us_per_token=2000), dp_size=2)
    first, second = bench.send(100, 1), bench.send(300, 1)
    bench.run()
    # The first token is made at 30 ms, and waits for the second prompt to be tokenized by 40.
    assert (first, second) == ([(42, 1)], [(82, 1)])
    assert bench.metric("process_cpu_seconds_total") == pytest.approx(0.044)


def test_with_pd_disaggregation_a_request_waits_for_decode_kv_and_no_prefill_stalls_a_step():
    speed = replace(SPEED, transfer_tok_s=100_000)
    bench = Bench(speed, prefill_ranks=1, decode_total_tokens=1200)
    first, second, third = bench.send(100, 4), bench.send(1000, 1), bench.send(500, 1)
    bench.run(50)
    assert bench.metric("num_decode_prealloc_queue_reqs") == 1
    bench.run()
    assert first == [(21, 1), (32, 2), (43, 3), (54, 4)]
    assert (second, third) == ([(140, 1)], [(205, 1)])


@pytest.mark.parametrize("at_ms", [0, 5, 15, 30.5, 33, 50])
def test_an_abort_at_any_stage_leaves_nothing_behind(at_ms):
    speed = replace(SPEED, transfer_tok_s=100_000, front_us_per_prompt_token=100)
    bench = Bench(speed, prefill_ranks=1)
    outputs = bench.send(100, 10)
    bench.run(at_ms)
    bench.engine.abort(bench.jobs[0])
    count = len(outputs)
    bench.run()
    assert len(outputs) == count
    assert bench.engine.flush_cache()


def test_each_launch_has_a_speed_of_its_own():
    speed = Speed(start_jitter=0.01)
    steps_ms = [speed.with_launch_jitter(seed).step_ms for seed in range(1, 400)]
    assert statistics.stdev(steps_ms) == pytest.approx(0.18, rel=0.1)
    assert speed.with_launch_jitter(7) == speed.with_launch_jitter(7)
    assert speed.with_launch_jitter(0) != speed.with_launch_jitter(0)


def test_prompts_in_threads_hold_up_neither_each_other_nor_the_output():
    speed = replace(SPEED, front_us_per_prompt_token=100, front_us_per_token=2000)
    bench = Bench(replace(speed, tokenizer_threads=2), dp_size=2)
    first, second = bench.send(100, 1), bench.send(300, 1)
    bench.run()
    assert (first, second) == ([(32, 1)], [(72, 1)])
