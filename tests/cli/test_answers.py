"""Test `--check-answers` over sockets, against a stand-in model in front of the simulator."""

import json

import pytest

from tests.sim.front import front
from tests.support import treeplay

pytestmark = pytest.mark.slow

LOAD = ("--isl", 300, "--osl", 100, "--conc", 2, "--duration", 3, "--warmup-requests", 0)
PROSE = "Let me look through these notes for the code"


@pytest.fixture
def server():
    with front() as started:
        yield started


@pytest.fixture
def run(server, tmp_path):
    def run(*flags, name="run"):
        where = "--url", server.url, "--out", tmp_path / name
        return json.loads(treeplay(*LOAD, "--check-answers", *where, "--json", *flags).stdout)

    return run


def says(text, finish="stop", logprobs=None, **fields):
    choice = {"message": {"content": text, **fields}, "finish_reason": finish}
    top = [{"token": token, "logprob": logprob} for token, logprob in (logprobs or {}).items()]
    return choice | {"logprobs": {"content": [{"top_logprobs": top}]} if top else None}


def wrong_stages(result):
    return {reply["stage"] for reply in result["answers"]["replies"] if reply["is_right"] is False}


@pytest.mark.parametrize("sim_flags", [[], ["--no-cache-report"]], ids=["usage", "counters"])
def test_a_healthy_server_passes_and_the_questions_count_in_no_total(sim_flags, tmp_path):
    with front(*sim_flags) as server:
        hidden = "--extra-body", '{"return_cached_tokens_details": null}'
        flags = "--url", server.url, "--out", tmp_path, "--json", *(hidden if sim_flags else ())
        result = json.loads(treeplay(*LOAD, "--check-answers", *flags).stdout)
    stages = [reply["stage"] for reply in result["answers"]["replies"]]
    assert result["answers"]["passed"] and stages.count("load") >= 1
    assert (stages[:9], stages[-4:]) == (
        ["cold"] * 4 + ["cached"] * 5,
        ["restored", *["after"] * 3],
    )
    counters, tokens = result["server_metrics"]["counters"], result["tokens"]
    assert counters["requests"] == result["requests"]["ok"] == server.log.count("load")
    assert counters["prompt_tokens"] == tokens["prompt_counted"]
    assert counters["output_tokens"] == tokens["output_counted"]
    assert counters["cached_tokens"] == 0  # Generated prompts share nothing.


def test_a_server_that_only_repeats_itself_is_invalid_and_gets_no_room_to_think(server, run):
    server.answer = lambda code, body: says("!!!!", "length")
    result = run()
    assert "wrong_answers" in result["invalid_reason_codes"]
    assert [reply["text"] for reply in result["answers"]["replies"]] == ["!!!!"] * 4
    assert max(body["max_tokens"] for body in server.questions) < 100


def test_answers_that_are_wrong_only_under_load_are_caught(server, run):
    def answer(code, body):
        # Nine questions come before the load, and the first after it is the fourth question.
        is_after = any("41672" in str(earlier) for earlier in server.questions[9:])
        return says("12345" if len(server.questions) > 9 and not is_after else code)

    server.answer = answer
    result = run()
    assert "wrong_answers" in result["invalid_reason_codes"] and wrong_stages(result) == {"load"}
    assert "load" in server.log[: server.log.index("question", 9)]


def test_a_question_that_the_model_cannot_answer_is_left_out_with_a_warning(server, run):
    server.answer = lambda code, body: says("No idea." if code == "26940" else code)
    result = run()
    assert result["answers"]["passed"] and "answers_unchecked" in result["warning_codes"]
    assert sum("26940" in str(body) for body in server.questions) == 1


@pytest.mark.parametrize(
    "thinking",
    [
        says(None, "length", reasoning_content=PROSE),
        says("<think>", "length"),
        says(PROSE, "length"),
    ],
    ids=["parsed", "tagged", "opened by the template"],
)
def test_a_reasoning_model_gets_room_to_think(server, run, thinking):
    server.answer = lambda code, body: says(code) if body["max_tokens"] > 2000 else thinking
    assert run()["answers"]["passed"]


@pytest.mark.parametrize(
    "reply",
    [
        lambda code: says("!!!!", reasoning_content=f"It says {code}."),
        lambda code: says(f"<think>It says {code}.</think>!!!!"),
        lambda code: says(f"9{code}77"),
    ],
    ids=["parsed reasoning", "tagged reasoning", "a longer number"],
)
def test_the_code_must_be_the_answer_and_not_just_occur(server, run, reply):
    server.answer = lambda code, body: reply(code)
    assert "wrong_answers" in run("--duration", 1)["invalid_reason_codes"]


def test_a_server_that_refuses_logprobs_is_still_checked(server, run):
    server.answer = lambda code, body: 400 if "logprobs" in body else says(code)
    answers = run("--extra-body", '{"ignore_eos": true, "user": "ci"}')["answers"]
    assert (answers["passed"], answers["is_cache_exact"]) == (True, None)
    assert all("ignore_eos" not in body and body["user"] == "ci" for body in server.questions)


def test_a_server_that_answers_no_question_is_not_passed(server, run):
    server.answer = lambda code, body: 500
    assert "answers_unchecked" in run()["invalid_reason_codes"]


def test_a_server_that_stops_answering_after_the_load_is_not_passed(server, run):
    server.answer = lambda code, body: 500 if "load" in server.log else says(code)
    assert "answers_unchecked" in run()["invalid_reason_codes"]


def test_a_gateways_passing_error_does_not_cost_the_temperature(server, run):
    server.answer = lambda code, body: 502 if len(server.questions) < 3 else says(code)
    assert run()["answers"]["passed"]
    assert {body["temperature"] for body in server.questions} == {0}


def test_a_model_that_thinks_only_later_gets_room_then(server, run):
    def answer(code, body):
        is_thinking = len(server.questions) > 4 and body["max_tokens"] < 2000
        return says("<think>", "length") if is_thinking else says(code)

    server.answer = answer
    assert run()["answers"]["passed"]


def test_wrong_answers_fail_a_ramp_and_are_not_its_limit(server, tmp_path):
    def answer(code, body):
        return says("!!!!" if (tmp_path / "conc-1" / "result.json").exists() else code)

    server.answer = answer
    flags = "--ramp", "--conc", "1,2", "--url", server.url, "--out", tmp_path
    done = treeplay(*LOAD, "--check-answers", *flags)
    assert done.returncode == 1 and "wrong answers" in done.stdout


def test_other_logprobs_after_the_load_warn_and_other_numerics_show_in_compare(
    server, run, tmp_path
):
    server.answer = lambda code, body: says(code, logprobs={"It": -0.5, "The": -1.5})
    assert run(name="base")["answers"]["is_cache_exact"]
    server.log.clear()
    server.answer = lambda code, body: says(
        code, logprobs={"It": -0.9, "The": -1.001 if "load" in server.log else -1.0}
    )
    result = run(name="new")
    assert result["answers"]["passed"] and "cache_inexact" in result["warning_codes"]
    output = treeplay("compare", tmp_path / "base", tmp_path / "new").stdout
    assert "the numerics changed" in output and "logprobs differ by 0.45" in output
    assert "numerics" not in treeplay("compare", tmp_path / "base", tmp_path / "base").stdout


@pytest.mark.parametrize(("length", "is_skipped"), [("2.5", True), ("-1", False)])
def test_a_declared_acceptance_length_skips_the_check(server, run, tmp_path, length, is_skipped):
    (env := tmp_path / "server.env").write_text(f"SGLANG_SIMULATE_ACC_LEN={length}\n")
    result = run("--server-env", env)
    assert (not server.questions) == is_skipped == (result["answers"]["passed"] is None)
    assert ("accept_length_forced" in result["warning_codes"]) == is_skipped
