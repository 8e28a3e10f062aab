"""`treeplay ab` and a grid launch a real SGLang."""

import json
import os

import pytest

from tests.real import servers
from tests.real.replays import session
from tests.support import treeplay

pytestmark = pytest.mark.alone  # a busy neighbour would slow some launches, and take the blame


def test_ab_launches_it_with_and_without_its_cache_and_names_the_flag(host, tmp_path):
    trace, key = tmp_path / "trace.jsonl", "sesame-4711-open"
    trace.write_text("".join(json.dumps(session(f"s{n}", 24, 4)) + "\n" for n in range(3)))
    script = f"{servers.SGLANG_KIT}/sglang.sh {servers.installed('SGLang')}"
    serve = f"bash {script} {{port}} --api-key {key} {{cache}}"
    done = treeplay(
        *("ab", "--serve", serve, "--vary", "cache=,--disable-radix-cache", "--api-key", key),
        *("--trace", trace, "--once", "--conc", 1, "--time-scale", 0, "--calibrate-for", 2),
        *("--budget", "8m", "--out", tmp_path / "ab"),
        timeout=540,
        env={"PATH": os.environ["PATH"], "HOME": str(host.home)},
    )
    print(done.stdout)
    found = json.loads((tmp_path / "ab" / "ab.json").read_text())
    assert (done.returncode, found["verdict"]) == (1, "regressed"), done.stderr
    assert found["comparison"]["cause"]["blamed"][0] == "prefix_hit"
    assert "Why: Prefix hit rate fell" in done.stdout
    assert "disable_radix_cache: false -> true" in next(
        line for line in done.stdout.splitlines() if line.startswith("Changed:")
    )
    # SGLang prints its key among its arguments.
    log = tmp_path / "ab" / found["starts"][0]["path"] / "server.log"
    assert log.stat().st_size > 0
    assert not [file for file in tmp_path.rglob("*.*") if key.encode() in file.read_bytes()]
    assert host.processes("sglang.launch_server") == host.processes("sglang::") == []


def test_a_grid_of_two_rows_finds_the_one_that_the_new_flag_slows(host, tmp_path):
    """The new side loses its prefix cache, which the second row never had."""
    trace = tmp_path / "trace.jsonl"
    trace.write_text("".join(json.dumps(session(f"s{n}", 24, 4)) + "\n" for n in range(8)))
    launcher = f"bash {servers.SGLANG_KIT}/sglang.sh {servers.installed('SGLang')}"
    (tmp_path / "grid.toml").write_text(f"""
        serve = "{launcher} {{port}} {{cache}}"
        calibrate_for = 2
        slo = "ttft=60s"
        gpu_price = 2
        gpus = 1

        [[point]]
        name = "agents"
        trace = "{trace}"
        once = true
        time_scale = 0
        conc = 1

        [[point]]
        name = "uncached"
        serve = "{launcher} {{port}} --disable-radix-cache {{cache}}"
        isl = 64
        osl = 4
        conc = 2
        """)
    done = treeplay(
        *("--config", tmp_path / "grid.toml", "--vary", "cache=,--disable-radix-cache"),
        *("--out", tmp_path / "grid"),
        timeout=540,
        env={"PATH": os.environ["PATH"], "HOME": str(host.home)},
    )
    print(done.stdout)
    assert done.returncode == 1, done.stderr
    found = json.loads((tmp_path / "grid" / "comparison.json").read_text())
    lost_hits = {
        point["config"]: any(
            (row["name"], row["verdict"]) == ("prefix_hit", "regressed") for row in point["metrics"]
        )
        for point in found["points"]
    }
    assert lost_hits == {"row=agents": True, "row=uncached": False}
    assert [each["new"]["met"]["conc"] for each in found["sizing"]] == [1, 2]
    comment = (tmp_path / "grid" / "comparison.md").read_text().partition("<details>")[0]
    assert "row=agents regressed" in comment and "disable_radix_cache: false -> true" in comment
    assert host.processes("sglang.launch_server") == host.processes("sglang::") == []
