"""Check the answers of a real SGLang with SmolLM2's real weights, healthy and with faults."""

import pytest

from tests.real import servers
from tests.real.replays import replay
from tests.real.test_sglang import HICACHE

pytestmark = pytest.mark.one_core


@pytest.fixture(scope="module")
def fault_file(host):
    (path := host.home / "fault").write_text("none")
    return path


@pytest.fixture(scope="module")
def server(host, fault_file):
    model = "--model-path", servers.installed("SGLang") / "smol"
    with servers.sglang(host, *model, *HICACHE, FAULT_FILE=str(fault_file)) as started:
        yield started


@pytest.fixture
def check(server, fault_file, tmp_path):
    def check(fault, requests, prompt_tokens):
        fault_file.write_text(fault)
        traces = [
            {"id": f"q{n}", "requests": [{"in": prompt_tokens, "out": 8}]} for n in range(requests)
        ]
        return replay(tmp_path, server, traces, "--once", "--conc", 3, "--check-answers")

    return check


def right_by_stage(result):
    found = {}
    for reply in result["answers"]["replies"]:
        found.setdefault(reply["stage"], []).append(reply["is_right"])
    return found


def test_a_healthy_server_passes_under_load_and_after_a_restore_from_the_host(server, check):
    run = check("none", requests=9, prompt_tokens=400)
    answers, counters = run.result["answers"], run.result["server_metrics"]["counters"]
    assert answers["passed"] and "wrong_answers" not in run.result["warning_codes"]
    assert all(right_by_stage(run.result)["load"])
    [restored] = [reply for reply in answers["replies"] if reply["stage"] == "restored"]
    assert restored["cached_by_tier"]["host"] > 0 and answers["is_cache_exact"]
    # The server counted the questions too, and the run's totals hold only its own requests.
    assert run.increase(server, "sglang:num_requests_total") == 9 + len(answers["replies"])
    assert (counters["requests"], counters["output_tokens"]) == (9, 9 * 8)
    assert counters["prompt_tokens"] == run.result["tokens"]["prompt_counted"]
    assert counters["cached_tokens"] == run.result["tokens"]["cached"]


def test_a_damaged_cache_fails_although_every_cold_answer_is_right(check):
    result = check("kv", requests=1, prompt_tokens=64).result
    assert "wrong_answers" in result["invalid_reason_codes"]
    assert all(right_by_stage(result)["cold"]) and not any(right_by_stage(result)["cached"])


def test_nan_logits_fail(check):
    result = check("nan", requests=1, prompt_tokens=64).result
    assert "wrong_answers" in result["invalid_reason_codes"]
    assert right_by_stage(result) == {"cold": [False] * 4}
