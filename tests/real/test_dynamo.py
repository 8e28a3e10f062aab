"""Run treeplay through Dynamo's real front end and router, over its mock workers."""

import json
import time

import pytest

from tests.real import servers
from tests.real.servers import total
from tests.support import EXAMPLE, assert_repeats_agree_with, treeplay

pytestmark = pytest.mark.alone


@pytest.fixture(scope="module", params=["unified", "split"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def front(host, mode):
    with servers.dynamo(host, mode) as server:
        time.sleep(2)  # the model is listed before every worker has joined
        yield server


def run_on(front, *words):
    """Run treeplay, and return a function that gives the increase of a front end's counter."""
    before = front.metrics()
    done = treeplay(*words, "--url", front.url)
    assert done.returncode == 0, done.stdout + done.stderr
    after = front.metrics()
    return lambda name: (
        total(after, f"dynamo_frontend_{name}") - total(before, f"dynamo_frontend_{name}")
    )


def read(folder):
    records = map(json.loads, (folder / "requests.jsonl").read_text().splitlines())
    return json.loads((folder / "result.json").read_text()), list(records)


def test_the_main_job_needs_no_flag_and_its_hits_are_dynamos(front, mode, tmp_path):
    increase = run_on(front, "--trace", EXAMPLE, "--conc", 16, "--duration", 10, "--out", tmp_path)
    result, records = read(tmp_path)
    server, tokens, counters = result["server"], result["tokens"], result["server_metrics"]
    assert (server["kind"], server["is_split"]) == ("dynamo", mode == "split")
    assert (result["requests"]["failed"], server["left_out_fields"]) == (0, {})
    assert result["requests"]["ok"] > 5
    # The requests that size the text share nothing, so every hit is one of the load's.
    assert sum(record["cached_tokens"] for record in records) == increase("cached_tokens_sum")
    assert tokens["cached"] == counters["counters"]["cached_tokens"] > 0
    assert tokens["output_counted"] == counters["counters"]["output_tokens"]
    assert result["prefix_hit"]["rate"] == pytest.approx(counters["hit_rate"])


@pytest.mark.parametrize("mode", ["unified"], indirect=True)
def test_the_harness_flag_for_session_routing_works_on_a_release_that_refuses_it(front, tmp_path):
    run_on(
        front,
        *("profile", "--scenario", "inferencex-agentx-mvp", "--unsafe-override"),
        *("--input-file", EXAMPLE, "--concurrency", 8, "--benchmark-duration", 8),
        *("--use-dynamo-conv-aware-routing", "--artifact-dir", tmp_path),
        *("--server-metrics", f"http://127.0.0.1:{front.port + 1}/metrics"),
    )
    result, _ = read(tmp_path / "treeplay")
    assert "session_control" in result["server"]["left_out_fields"]["nvext"]
    assert any("X-Dynamo-Session-ID" in warning for warning in result["warnings"])
    assert (result["requests"]["failed"], result["requests"]["ok"] > 0) == (0, True)
    series = json.loads((tmp_path / "server_metrics_export.json").read_text())["metrics"]
    assert {"dynamo_frontend_cached_tokens", "dynamo_work_handler_queue_depth"} <= series.keys()


def test_a_calibration_holds_every_batch_and_counts_as_dynamo_does(front, tmp_path):
    # With less time, one slow prefill would make the calibration skip the batch of 16.
    increase = run_on(front, "calibrate", "--conc", 16, "--calibrate-for", 15, "--out", tmp_path)
    found = read(tmp_path)[0]["calibration"]
    assert [(step["batch"], step["steps_from"]) for step in found["steps"][:3]] == [
        (batch, "tokens") for batch in (1, 4, 16)
    ]
    seconds, count = (increase(f"inter_token_latency_seconds_{part}") for part in ("sum", "count"))
    assert_repeats_agree_with(found["steps"][2], 1000 * seconds / count, margin=1.5)
    assert len(found["prefills"]) == 3
