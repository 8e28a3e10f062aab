"""treeplay through Dynamo's real front end and router, over its mock workers."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.replay.ray_cluster import can_unshare
from tests.support import COMMAND, EXAMPLE, ROOT, need

pytestmark = pytest.mark.alone


def through_dynamo(mode, folder, *commands):
    """Gives the front end's page afterwards. All runs with only loopback, and an empty home."""
    venv, sglang = (os.environ.get(f"TREEPLAY_{name}", "") for name in ("DYNAMO", "SGLANG"))
    need(venv and Path(venv, "bin").exists(), "Dynamo in $TREEPLAY_DYNAMO (docs/development.md)")
    need(sglang and Path(sglang, "tiny").exists(), "the tokenizer in $TREEPLAY_SGLANG/tiny")
    need(can_unshare("--net"), "root, for a network namespace")
    lines = [shlex.join([*COMMAND, *map(str, words)]) + " >&2" for words in commands]
    script = " && ".join([*lines, "curl -s 127.0.0.1:8000/metrics"])
    done = subprocess.run(
        ["bash", ROOT / "tests/dynamo/dynamo.sh", venv, f"{sglang}/tiny", mode, "sh", "-c", script],
        env={"PATH": os.environ["PATH"], "HOME": str(folder)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def counted(page, name):
    return float(re.search(rf"^dynamo_frontend_{name}{{.*}} (\S+)$", page, re.MULTILINE)[1])


def read(folder):
    records = map(json.loads, (folder / "requests.jsonl").read_text().splitlines())
    return json.loads((folder / "result.json").read_text()), list(records)


@pytest.mark.parametrize("mode", ["unified", "split"])
def test_the_main_job_needs_no_flag_and_its_hits_are_dynamos(mode, tmp_path):
    load = ("--trace", EXAMPLE, "--conc", 16, "--duration", 10)
    page = through_dynamo(
        mode, tmp_path, (*load, "--url", "127.0.0.1:8000", "--out", tmp_path / "r")
    )
    result, records = read(tmp_path / "r")
    server, tokens, counters = result["server"], result["tokens"], result["server_metrics"]
    assert (server["kind"], server["is_split"]) == ("dynamo", mode == "split")
    assert (result["requests"]["failed"], server["left_out_fields"]) == (0, {})
    assert result["requests"]["ok"] > 5
    # The requests that size the text share nothing, so every hit is one of the load's.
    assert sum(record["cached_tokens"] for record in records) == counted(page, "cached_tokens_sum")
    assert tokens["cached"] == counters["counters"]["cached_tokens"] > 0
    assert tokens["output_counted"] == counters["counters"]["output_tokens"]
    assert result["prefix_hit"]["rate"] == pytest.approx(counters["hit_rate"])


def test_the_harness_flag_for_session_routing_works_on_a_release_that_refuses_it(tmp_path):
    profile = (
        *("profile", "--scenario", "inferencex-agentx-mvp", "--unsafe-override"),
        *("--url", "http://127.0.0.1:8000", "--input-file", EXAMPLE, "--concurrency", 8),
        *("--benchmark-duration", 8, "--use-dynamo-conv-aware-routing"),
        *("--server-metrics", "http://127.0.0.1:8081/metrics", "--artifact-dir", tmp_path / "a"),
    )
    through_dynamo("unified", tmp_path, profile)
    result, _ = read(tmp_path / "a" / "treeplay")
    assert "session_control" in result["server"]["left_out_fields"]["nvext"]
    assert any("X-Dynamo-Session-ID" in warning for warning in result["warnings"])
    assert (result["requests"]["failed"], result["requests"]["ok"] > 0) == (0, True)
    series = json.loads((tmp_path / "a" / "server_metrics_export.json").read_text())["metrics"]
    assert {"dynamo_frontend_cached_tokens", "dynamo_work_handler_queue_depth"} <= series.keys()


@pytest.mark.parametrize("mode", ["unified", "split"])
def test_a_calibration_holds_every_batch_and_counts_as_dynamo_does(mode, tmp_path):
    flags = "--url", "127.0.0.1:8000", "--conc", 16, "--calibrate-for", 6, "--out", tmp_path / "c"
    page = through_dynamo(mode, tmp_path, ("calibrate", *flags))
    found = read(tmp_path / "c")[0]["calibration"]
    assert [(cell["batch"], cell["steps_from"]) for cell in found["steps"][:3]] == [
        (batch, "tokens") for batch in (1, 4, 16)
    ]
    gap_s = (counted(page, f"inter_token_latency_seconds_{part}") for part in ("sum", "count"))
    assert found["steps"][2]["step_ms"] == pytest.approx(1000 * next(gap_s) / next(gap_s), rel=0.4)
    assert len(found["prefills"]) == 3
