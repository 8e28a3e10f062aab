"""Test invalid runs, and runs of two releases. The window is from 10 s to 20 s."""

import json

import pytest
from msgspec.structs import replace

import treeplay
from tests.metrics.runs import MS, S, begin_run, request, unanswered, write_run
from tests.support import as_json
from treeplay.experiments.outputs import write_outputs
from treeplay.replay.view import ProgressView
from treeplay.store.folder import RunFolder
from treeplay.store.manifest import MetricsSource, ServerFacts
from treeplay.store.state import ProcessHealth, State, Window

SLO = {"ttft_p90_ms": 1000.0}


def at(seconds, record, **fields):
    """Return the same request, sent at another time."""
    shift = round(seconds * S) - record.sent_ns
    times = {
        name: getattr(record, name) and getattr(record, name) + shift
        for name in record.__struct_fields__
        if name.endswith("_ns") and name != "lane_wait_ns"
    }
    arrivals = [(at_ns + shift, weight) for at_ns, weight in record.arrivals]
    return replace(record, **times | {"arrivals": arrivals} | fields)


def served(count=100, **fields):
    return [at(10 + 9.5 * n / count, request(**fields), request=n) for n in range(count)]


def frozen(seconds, lane, **fields):
    return at(seconds, request(), outcome="cancelled", ended_ns=21 * S, lane=lane, **fields)


def is_invalid_for(result, words):
    return any(words in reason for reason in result["invalid_reasons"])


@pytest.mark.parametrize(("seconds", "phase"), [(8, "warmup"), (12, "measure")])
def test_a_stream_that_froze_counts_against_the_run_and_the_slo(tmp_path, seconds, phase):
    stuck = [frozen(seconds, lane, phase=phase) for lane in range(1, 21)]
    result = write_run(tmp_path, served() + stuck, conc=21, slo=SLO)
    assert (is_invalid_for(result, "20 requests stalled"), result["slo"]["met"]) == (True, False)
    assert result["stalled"]["from_warmup"] == (20 if phase == "warmup" else 0)
    assert result["failure_rate"] == 0


def test_quick_requests_on_one_lane_do_not_hide_the_frozen_lanes(tmp_path):
    stuck = [frozen(8, lane, phase="warmup") for lane in (1, 2, 3)]
    result = write_run(tmp_path, served(1000) + stuck, conc=4, slo=SLO)
    assert (result["valid"], result["slo"]["met"]) == (False, False)
    assert result["stalled"]["lane_share"] == 0.75
    assert result["slo"]["goodput"]["share"] == 0.25


def test_one_stall_among_many_lanes_is_a_warning(tmp_path):
    result = write_run(tmp_path, [*served(), frozen(12, 1)], conc=50, slo=SLO)
    assert (result["valid"], result["slo"]["met"]) == (True, True)
    assert result["warnings"][0].startswith("1 request stalled")


def test_a_url_that_swallows_its_requests_is_a_stall_and_a_queue_is_not(tmp_path):
    waiting = [at(10, unanswered("cancelled"), ended_ns=21 * S, lane=n) for n in range(1, 5)]
    long_reply = at(10, request(tpot_ms=10, tokens=950))
    queued = write_run(tmp_path / "queue", [long_reply, *waiting], conc=5)
    elsewhere = [replace(record, url=1) for record in waiting]
    swallowed = write_run(tmp_path / "hole", [long_reply, *elsewhere], conc=5)
    assert (queued["stalled"]["count"], swallowed["stalled"]["count"]) == (0, 4)
    assert (queued["valid"], swallowed["valid"]) == (True, False)


def test_one_long_pause_that_ended_does_not_excuse_the_frozen_streams(tmp_path):
    paused = at(10, half_silent(request()), last_output_ns=16 * S, ended_ns=16 * S)
    stuck = [frozen(10, lane) for lane in range(1, 15)]
    assert write_run(tmp_path, [*served(), paused, *stuck], conc=16)["stalled"]["count"] == 14


@pytest.mark.parametrize(("prompt_tokens", "stalled"), [(100, 1), (6000, 0)])
def test_a_long_prompt_may_wait_longer_than_the_short_ones_did(tmp_path, prompt_tokens, stalled):
    waiting = at(15, unanswered("cancelled"), ended_ns=21 * S, asked_prompt_tokens=prompt_tokens)
    assert write_run(tmp_path, [*served()[:50], waiting], conc=1)["stalled"]["count"] == stalled


@pytest.mark.parametrize(
    "slow",
    [
        at(10, request(tpot_ms=1000), outcome="cancelled", ended_ns=21 * S),
        at(10, request(), outcome="failed", cause="timeout", ended_ns=19 * S),
    ],
    ids=["it crawls", "it times out late"],
)
def test_lanes_that_are_as_good_as_frozen_count_as_stalled(tmp_path, slow):
    stuck = [replace(slow, lane=lane) for lane in (1, 2, 3)]
    result = write_run(tmp_path, served(1000) + stuck, conc=4, slo=SLO)
    assert (is_invalid_for(result, "3 requests stalled"), result["slo"]["met"]) == (True, False)


def test_tokens_that_only_the_total_includes_give_a_warning(tmp_path):
    result = write_run(tmp_path, served(surplus_tokens=500))
    assert result["tokens"]["output"] == 1100
    assert any("total_tokens includes 50,000" in warning for warning in result["warnings"])


def test_a_slow_request_of_warm_up_is_judged_if_it_ran_into_the_window(tmp_path):
    slow = [at(seconds, request(tpot_ms=500), phase="warmup") for seconds in (1, 9)]
    result = write_run(tmp_path, [*slow, request()], slo={"tpot_p90_ms": 100.0})
    assert result["slo"]["limits"]["tpot_p90_ms"]["share"] == 0.5


def test_a_trailing_silence_too_short_for_a_stall_still_counts_toward_tpot(tmp_path):
    result = write_run(tmp_path, [frozen(19, 0)], slo={"tpot_p90_ms": 100.0})
    assert (result["stalled"]["count"], result["slo"]["met"]) == (0, False)


IMPOSSIBLE = {
    "its count is wrong": {"tokens": 30, "chunks": 5, "text_chars": 20, "unexplained_tokens": 10},
    "includes the prompt tokens": {"output_tokens": 111},
    "beyond the limits": {"asked_output_tokens": 5},
    "counted only 100 output": {"output_tokens": 1, "output_forced": False},
    "counted only 28% of the prompt": {"asked_prompt_tokens": 10_000, "prompt_tokens": 2800},
}


@pytest.mark.parametrize("words", IMPOSSIBLE)
def test_usage_that_cannot_be_true_invalidates_the_run(tmp_path, words):
    assert is_invalid_for(write_run(tmp_path, served(**IMPOSSIBLE[words])), words)


@pytest.mark.parametrize(
    ("count", "valid"),
    [
        pytest.param(lambda asked: asked * 83 // 100, True, id="another tokenizer"),
        pytest.param(lambda asked: asked * 28 // 100, False, id="no tokenizer differs so"),
        pytest.param(lambda asked: min(asked, 12_000), False, id="the long ones are cut"),
        pytest.param(lambda asked: asked - asked % 200 * 60, False, id="hits are left out"),
    ],
)
def test_a_low_count_of_prompt_tokens_is_distinguished_from_truncation(tmp_path, count, valid):
    records = [
        replace(record, asked_prompt_tokens=asked, prompt_tokens=count(asked))
        for record, asked in zip(served(), range(10_000, 20_000, 100), strict=True)
    ]
    result = write_run(tmp_path, records)
    assert result["valid"] == valid
    assert any("another tokenizer" in warning for warning in result["warnings"])


def test_prompts_of_one_length_that_are_cut_a_little_invalidate_the_run(tmp_path):
    records = served(asked_prompt_tokens=10_000, prompt_tokens=8300)
    assert is_invalid_for(write_run(tmp_path, records), "counted only 83%")


@pytest.mark.parametrize(("without", "valid"), [(17, False), (5, True)])
def test_much_output_without_usage_invalidates_the_run(tmp_path, without, valid):
    records = served(100 - without) + served(without, output_tokens=None)
    assert write_run(tmp_path, records)["valid"] == valid


def test_a_window_in_which_no_token_came_is_invalid(tmp_path):
    assert is_invalid_for(
        write_run(tmp_path, [at(19.95, request())]), "no output arrived in the window"
    )


def test_a_coordinator_that_stalled_until_the_end_does_not_pass_for_the_server(tmp_path):
    folder = begin_run(tmp_path)
    for record in served():
        folder.add_record(record)
    processes = [ProcessHealth("worker 0", 10), ProcessHealth("coordinator", 10, 1, 4**2 / 2)]
    folder.close(State("complete", 21 * S, Window(10 * S, 20 * S, True, 1), processes=processes))
    assert is_invalid_for(
        as_json(write_outputs(RunFolder(tmp_path), ProgressView()).result), "coordinator lagged"
    )


def half_silent(record):
    """Add 10 tokens without text to a reply of 11. They take as long as the earlier ones."""
    last_ns = record.last_token_ns + 100 * MS
    times = {"first_output_ns": record.first_token_ns, "timed_from_ns": record.first_token_ns}
    counts = {"output_tokens": 21, "asked_output_tokens": 21, "timed_tokens": 20}
    return replace(record, **times | counts, last_output_ns=last_ns, ended_ns=last_ns)


def test_silent_tokens_count_when_they_were_made(tmp_path):
    result = write_run(tmp_path, [half_silent(at(19.8, request()))])
    assert result["tokens"]["output"] == pytest.approx(10.5, abs=0.5)
    assert result["by_text"]["output_tok_s"] == 2.1


def test_tpot_is_null_with_a_reason_where_most_streams_do_not_show_it(tmp_path):
    records = [replace(half_silent(record), timed_tokens=None) for record in served(3)]
    result = write_run(tmp_path, [*records, half_silent(request())])
    assert (result["tpot_ms"]["p50"], result["interactivity_tok_s"]["p50"]) == (None, None)
    assert "no text" in result["tpot_ms"]["reason"]


def as_an_older_release(folder, **changes):
    result = json.loads((folder / "result.json").read_text()) | changes
    del result["stalled"]
    (folder / "result.json").write_text(json.dumps(result))


@pytest.mark.parametrize("has_records", [True, False])
def test_an_upgrade_is_no_regression(tmp_path, has_records):
    new = list(map(half_silent, served()))
    old = [replace(record, last_output_ns=None, first_output_ns=None) for record in new]
    for night in range(8):
        path = tmp_path / str(night)
        result = write_run(path, old if night < 6 else new)
        assert result["tpot_ms"]["p50"] == (5 if night < 6 else 10)
        if not has_records:
            (path / "requests.jsonl").unlink()
    [point] = treeplay.compare(tmp_path / "0", tmp_path / "7").points
    assert {metric.change for metric in point.metrics} == {0}
    assert "older treeplay" in point.notes[0]
    history = treeplay.history(tmp_path)
    assert (history.verdict, "older treeplay" in history.notes[0]) == ("unchanged", True)
    assert "older treeplay" in treeplay.open_sweep(tmp_path).warnings[0]


@pytest.mark.parametrize("kind", ["search", "ramp"])
@pytest.mark.parametrize(("is_upgrade", "regressed"), [(True, False), (False, True)])
def test_an_slo_missed_only_by_the_new_rules_is_no_regression(
    tmp_path, kind, is_upgrade, regressed
):
    """The replies' true TPOT is 10 ms, but it is 5 ms when only text is timed."""
    new = list(map(half_silent, served()))
    old = [replace(record, last_output_ns=None, first_output_ns=None) for record in new]
    for night, records, concs, answer in (
        ("1", old if is_upgrade else new, (1, 2), {"conc": 2, "missed_at": None}),
        ("2", new, (1,), {"conc": None, "missed_at": 1}),
    ):
        for conc in concs:
            write_run(tmp_path / night / str(conc), records, conc=conc, slo={"tpot_p90_ms": 7.0})
        found = {"search": answer | {"finished": True}} if kind == "search" else {}
        file = {"schema_version": 1, "plan": {"kind": kind}, **found}
        (tmp_path / night / "sweep.json").write_text(json.dumps(file))
    verdicts = treeplay.compare(tmp_path / "1", tmp_path / "2"), treeplay.history(tmp_path)
    assert [verdict.verdict == "regressed" for verdict in verdicts] == [regressed] * 2


def test_a_fault_that_only_the_new_release_sees_fails_as_an_invalid_run(tmp_path):
    stuck = [frozen(12, lane, request=1000 + lane) for lane in range(1, 21)]
    for name in ("old", "new"):
        write_run(tmp_path / name, served() + stuck, conc=21)
    as_an_older_release(tmp_path / "old", valid=True, invalid_reasons=[])
    report = treeplay.compare(tmp_path / "old", tmp_path / "new")
    assert report.exit_code() == 1 and "invalid in NEW" in report.lead[0]
    assert not report.points[0].metrics


DISAGGREGATED = ServerFacts(kind="vllm", metrics_sources=[MetricsSource("d", "decode")])


@pytest.mark.parametrize(
    "facts", [DISAGGREGATED, ServerFacts()], ids=["labelled", "seen in the replies"]
)
def test_tokens_that_prefill_handed_over_are_no_hits(tmp_path, facts):
    records = served(cached_tokens=99, request_id="salt-1")
    hit = write_run(tmp_path, records, facts=facts, cache_salt="salt")["prefix_hit"]
    assert (hit["rate"], "#prefill" in hit["reason"]) == (None, True)


def test_a_cache_that_the_users_salt_left_warm_is_believed(tmp_path):
    records = served(cached_tokens=99, request_id="run-1")
    assert write_run(tmp_path, records, cache_salt="mine")["prefix_hit"]["rate"] == 0.99
