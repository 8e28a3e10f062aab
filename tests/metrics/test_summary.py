"""Test the formulas and the validity rules on run folders written by hand."""

import json

import pytest

from tests.metrics.runs import begin_run, request, write_run
from tests.support import as_json
from treeplay.errors import InputError
from treeplay.metrics.summary import summarize
from treeplay.metrics.table import Table
from treeplay.reports.terminal.run import summary_text
from treeplay.servers.scraping.counters import read_sample
from treeplay.store.folder import RunFolder
from treeplay.store.histogram import Histogram
from treeplay.store.manifest import ServerFacts
from treeplay.store.record import Record
from treeplay.store.state import ProcessHealth, State, Window

S, MS = 10**9, 10**6


def record(sent_s=10, chunks=((10.1, 1),), tokens=1, **fields):
    """Return a record whose `chunks` are pairs of a time in seconds and a weight."""
    arrivals = [(round(at_s * S), weight) for at_s, weight in chunks]
    values = {
        "sent_ns": round(sent_s * S),
        "due_ns": round(sent_s * S),
        "first_token_ns": arrivals[0][0] if arrivals else None,
        "last_token_ns": arrivals[-1][0] if arrivals else None,
        "ended_ns": arrivals[-1][0] if arrivals else 20 * S,
        "chunks": len(arrivals),
        "arrivals": arrivals,
        "output_tokens": tokens,
        "asked_output_tokens": tokens or 1000,
        "prompt_tokens": 100,
        "asked_prompt_tokens": 100,
    }
    return Record(play=0, lane=0, trace="t", request=0, agent=0, **values | fields)


@pytest.fixture
def result_of(tmp_path):
    def summarized(*records, pages=(), mean_trees=1, state=None, speculative=None, **flags):
        """The window runs from 10 s to 20 s. `pages` are /metrics at its start and end."""
        folder = begin_run(tmp_path, ServerFacts(kind="sglang", speculative=speculative), **flags)
        for each in records:
            folder.add_record(each)
        for page, at_s, mark in zip(pages, (10, 21), ("start", "end"), strict=False):
            text = "".join(f"sglang:{name}_total {value}\n" for name, value in page.items())
            folder.add_sample(read_sample({"server": text}, {}, at_s * S, mark))
        folder.close(state or State("complete", 21 * S, Window(10 * S, 20 * S, True, mean_trees)))
        run = RunFolder(tmp_path)
        result = summarize(run, Table(run))
        assert summary_text(result).startswith("INVALID") != result.valid
        return as_json(result)

    return summarized


def warns(result, words):
    return any(words in warning for warning in result["warnings"])


def test_time_per_token_follows_tokens_and_not_chunks(result_of):
    burst = record(chunks=[(10.1, 1), (10.14, 4), (10.18, 4), (10.22, 4)], tokens=13)
    result = result_of(burst, record())
    assert (result["tpot_ms"]["mean"], result["tpot_ms"]["count"]) == (pytest.approx(10), 1)
    assert (result["ttft_ms"]["p50"], result["ttft_ms"]["count"]) == (pytest.approx(100), 2)
    assert result["interactivity_tok_s"]["p50"] == pytest.approx(100)


def test_only_tokens_inside_the_window_count(result_of):
    from_warm_up = record(8, [(9, 30), (11, 20), (12, 10)], 60, phase="warmup")
    into_grace = record(18, [(19, 5), (20, 5), (20.5, 90)], 200)
    failed = record(12, [(13, 50)], None, outcome="failed", cause="error event")
    result = result_of(from_warm_up, into_grace, failed, gpus=2)
    assert result["output_tok_s"] == pytest.approx((30 + 20) / 10)
    assert result["per_gpu"]["output_tok_s"] == pytest.approx(2.5)
    assert (result["ttft_ms"]["count"], result["input_tok_s"]) == (1, 10)
    assert result["agentx"]["output_tok_s"] == pytest.approx(200 / 2.5)


def test_a_cancelled_request_with_no_usage_is_estimated_from_the_others(result_of):
    counted = record(chunks=[(11, 40), (12, 40)], tokens=20, text_chars=80)
    cut = record(chunks=[(19, 400)], tokens=None, text_chars=400, outcome="cancelled")
    tokens = result_of(counted, cut)["tokens"]
    assert (tokens["output"], tokens["output_estimated"]) == (120, 100)


def test_a_reply_with_no_usage_is_marked_as_an_estimate(result_of):
    result = result_of(record(chunks=[(11, 1)] * 10, tokens=None, prompt_tokens=None))
    assert (result["tokens"]["output_estimated"], warns(result, "no usage")) == (10, True)


def test_a_request_still_waiting_counts_with_its_wait_so_far(result_of):
    ttft = result_of(record(), record(12, [], None, outcome="cancelled"))["ttft_ms"]
    assert (ttft["max"], ttft["still_waiting"]) == (8000, 1)


@pytest.mark.parametrize("miss", [0, None])
def test_the_hit_rate_is_of_tokens_and_a_silent_reply_is_a_miss(result_of, miss):
    hit = record(
        prompt_tokens=9000, cached_tokens=8100, cached_by_tier={"device": 8000, "host": 100}
    )
    result = result_of(record(prompt_tokens=1000, cached_tokens=miss), hit)["prefix_hit"]
    assert (result["rate"], result["source"]) == (pytest.approx(0.81), "usage")
    assert result["by_tier"] == pytest.approx({"device": 0.8, "host": 0.01})


def test_what_the_server_does_not_report_is_unknown_and_names_its_flag(result_of):
    result = result_of(record())
    assert result["prefix_hit"]["rate"] is result["accept_length"]["mean"] is None
    assert "--enable-cache-report" in result["prefix_hit"]["reason"]
    assert "--speculative-algorithm" in result["accept_length"]["reason"]


def test_acceptance_length_is_over_all_steps_and_leaves_out_first_tokens(result_of):
    result = result_of(record(tokens=201, verify_steps=100), record(tokens=1201, verify_steps=300))
    assert result["accept_length"] == {"mean": 3.5, "source": "details", "text": "generated"}


BEFORE = dict.fromkeys(
    ("prompt_tokens", "cached_tokens", "generation_tokens", "num_requests", "spec_verify_calls"),
    1000,
)
AFTER = dict(zip(BEFORE, (1100, 1040, 1051, 1001, 1020), strict=True))


def test_counters_serve_where_replies_say_nothing(result_of):
    result = result_of(record(tokens=51), pages=[BEFORE, AFTER])
    assert (result["prefix_hit"]["rate"], result["prefix_hit"]["source"]) == (0.4, "counters")
    assert result["accept_length"] == {"mean": 2.5, "source": "counters", "text": "generated"}
    assert not warns(result, "other traffic")


def test_traffic_that_was_not_ours_is_noticed(result_of):
    assert warns(result_of(record(tokens=10), pages=[BEFORE, AFTER]), "other traffic")


def test_a_counter_that_falls_gives_a_warning_and_no_rate(result_of):
    result = result_of(record(tokens=51), pages=[BEFORE, AFTER | {"cached_tokens": 5}])
    assert (result["prefix_hit"]["rate"], warns(result, "counter fell")) == (None, True)


@pytest.mark.parametrize(("steps", "valid"), [(40, True), (44, False), (None, False)])
def test_an_expected_acceptance_length_must_be_seen(result_of, steps, valid):
    result = result_of(record(tokens=101, verify_steps=steps), expect_accept_length=2.5)
    assert result["valid"] == valid


@pytest.mark.parametrize(("tokens", "valid"), [(24, False), (500, True)])
def test_short_output_is_counted_as_it_came_and_reported(result_of, tokens, valid):
    result = result_of(record(tokens=tokens, asked_output_tokens=512))
    assert (result["tokens"]["output"], result["valid"]) == (tokens, valid)
    assert warns(result, "fell short")


@pytest.mark.parametrize(("whole_prompts", "valid"), [(20, True), (0, False)])
def test_a_truncated_prompt_is_a_warning_and_many_invalidate_the_run(
    result_of, whole_prompts, valid
):
    whole = [record(asked_prompt_tokens=8192, prompt_tokens=8192)] * whole_prompts
    result = result_of(record(asked_prompt_tokens=8192, prompt_tokens=2042), *whole)
    assert (result["valid"], warns(result, "truncated")) == (valid, True)
    assert warns(result, "(--allow-auto-truncate)") != valid


def test_a_hit_above_the_ideal_says_that_the_cache_was_warm(result_of):
    warm = record(asked_prompt_tokens=5000, prompt_tokens=5000, cached_tokens=4999)
    assert warns(result_of(warm), "cache was warm")


@pytest.mark.parametrize(("mean_trees", "warned"), [(3.9, False), (1.3, True)])
def test_concurrency_below_its_target_gives_a_warning(result_of, mean_trees, warned):
    assert warns(result_of(record(), conc=4, mean_trees=mean_trees), "below its target") == warned


@pytest.mark.parametrize(("late_tokens", "warned"), [(95, False), (50, True)])
def test_an_unsteady_window_is_noticed(result_of, late_tokens, warned):
    result = result_of(
        record(chunks=[(11, 1)], tokens=100), record(chunks=[(19, 1)], tokens=late_tokens)
    )
    assert warns(result, "not steady") == warned


def test_warm_up_requests_that_fail_inside_the_window_count_against_it(result_of):
    cut = record(8, [(9, 1), (18, 1)], None, phase="warmup", outcome="failed", cause="error event")
    assert "ran in the window failed" in result_of(record(), cut)["invalid_reasons"][0]


def test_a_prompt_that_was_never_served_is_no_input(result_of):
    queued = record(8, [], None, phase="warmup", outcome="cancelled")
    assert result_of(record(), queued)["input_tok_s"] == 10


def test_a_cancelled_miss_counts_where_cancelled_hits_do(result_of):
    hit, miss = (record(outcome="cancelled", cached_tokens=cached) for cached in (90, None))
    assert result_of(hit, miss)["prefix_hit"]["rate"] == pytest.approx(0.45)


@pytest.mark.parametrize("speculative", [True, False])
def test_chunks_are_no_count_of_tokens_under_speculation(result_of, speculative):
    cut = record(chunks=[(11, 1)] * 10, tokens=None, outcome="cancelled")
    assert result_of(cut, speculative=speculative)["valid"] != speculative


@pytest.mark.parametrize(("conc", "seconds"), [(1, 4.5), (20_000, 4)])
def test_a_killed_run_counts_tokens_only_up_to_its_last_full_report(conc, seconds, result_of):
    steady = record(10, [(10.001, 1), *((at_s, 100) for at_s in (11, 12, 13, 14, 15))], 501)
    result = result_of(steady, state=State("running", 15 * S, Window(10 * S, 20 * S)), conc=conc)
    assert result["window"]["seconds"] == seconds
    assert result["output_tok_s"] == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize(("chars", "tokens"), [(96, 24), (2000, 512)])
def test_a_limit_is_believed_without_usage_only_if_the_text_could_hold_it(result_of, chars, tokens):
    fields = {"asked_output_tokens": 512, "finish_reason": "length", "text_chars": chars}
    assert (
        result_of(record(chunks=[(11, 1)] * 24, tokens=None, **fields))["tokens"]["output"]
        == tokens
    )


@pytest.mark.parametrize(("last_s", "warned"), [(11.001, True), (12, False)])
def test_a_buffered_stream_is_noticed(result_of, last_s, warned):
    result = result_of(record(chunks=[(11, 1), (last_s, 49)], tokens=50))
    assert warns(result, "buffering") == warned


def test_output_beyond_the_limit_is_noticed(result_of):
    assert warns(result_of(record(tokens=65, asked_output_tokens=13)), "ignores max_tokens")


def test_counters_that_miss_our_requests_are_noticed(result_of):
    result = result_of(*[record(tokens=51, cached_tokens=None)] * 5, pages=[BEFORE, AFTER])
    assert warns(result, "1 of our 5 requests")
    assert (result["prefix_hit"]["rate"], result["accept_length"]["mean"]) == (None, None)
    assert "missed many" in result["prefix_hit"]["reason"]


@pytest.mark.parametrize(("silent_s", "valid"), [(2, True), (12, False)])
def test_a_server_that_froze_before_the_end_makes_the_run_invalid(result_of, silent_s, valid):
    state = State("complete", 25 * S, Window(10 * S, 20 * S, True, 1), last_silence_ns=silent_s * S)
    assert result_of(record(), state=state)["valid"] == valid


@pytest.mark.parametrize(("spacing_s", "valid"), [(0, True), (0.01, False)])
def test_only_the_opening_burst_may_leave_late(result_of, spacing_s, valid):
    late = [record(11, [(11.1, 1)], due_ns=round((10 + i * spacing_s) * S)) for i in range(30)]
    processes = [ProcessHealth("worker 0", 10), ProcessHealth("coordinator", 10)]
    state = State("complete", 21 * S, Window(10 * S, 20 * S, True, 1), processes=processes)
    assert result_of(*late, state=state)["valid"] == valid


def test_histograms_are_merged_and_not_averaged():
    quick, slow = Histogram(), Histogram()
    quick.add([1 * MS] * 980)
    slow.add([500 * MS] * 20)
    merged = as_json(Histogram([quick.encode(), slow.encode()]).in_ms())
    assert (merged["p50"], merged["p99"]) == pytest.approx((1, 500), rel=0.02)


def test_a_damaged_line_is_named_and_a_newer_format_is_refused(result_of, tmp_path):
    result_of(record())
    log = tmp_path / "requests.jsonl"
    log.write_text(log.read_text() + "{oops\n" + log.read_text())
    with pytest.raises(InputError, match=r"requests\.jsonl:2"):
        Table(RunFolder(tmp_path))
    (tmp_path / "run.json").write_text(json.dumps({"schema_version": 2}))
    with pytest.raises(InputError, match="upgrade"):
        RunFolder(tmp_path)


@pytest.mark.parametrize(
    ("are_recorded", "flags", "text"),
    [
        ([False], {}, "generated"),
        ([False], {"corpus": "code/"}, "corpus"),
        ([True], {}, "recorded"),
        ([True, False], {}, "mixed"),
    ],
)
def test_the_acceptance_length_names_the_text_of_its_prompts(tmp_path, are_recorded, flags, text):
    records = [request(verify_steps=5, real_text=each) for each in are_recorded]
    found = write_run(tmp_path, records, **flags)["accept_length"]
    assert (found["mean"], found["text"]) == (2, text)
