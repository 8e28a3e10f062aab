import json

import pytest

from tests.metrics.runs import any_result, changed
from tests.support import CAPTURES, as_json, treeplay
from tests.verdict.simulated_runs import copy, named, simulate
from treeplay.metrics.differences import differences

PLAIN_COUNTERS = {
    "role",
    "seconds",
    "decode_steps",
    "decode_tokens",
    "prefill_tokens",
    "running",
    "queued",
}
WITHOUT_TIMINGS = {
    "counters": lambda ranks: {n: {k: r[k] for k in PLAIN_COUNTERS} for n, r in ranks.items()},
    "nothing": lambda ranks: {},
}
# A KV cache that is small enough to lower the hit rate is also too small for the batch, so requests
# wait for memory.
BLAMED = {name: [name] for name in ("step_time", "accept_length", "prefill_speed", "queueing")}
BLAMED["prefix_hit"] = ["prefix_hit", "queueing"]


def test_a_new_image_with_slower_steps_is_caught_and_its_flag_is_named_first(run_of):
    done = treeplay("compare", run_of("base"), run_of("step_time"))
    lines = [line.strip() for line in done.stdout.splitlines() if line]
    assert done.returncode == 1
    assert lines[0].startswith("Regressed: decode step time +7.")
    assert lines[1].startswith(f"Compared: {run_of('step_time')} with {run_of('base')}")
    assert lines[2].startswith("Why: Decode step time at equal load rose by 7.")
    assert lines[3].startswith("Changed: flag enable_w4a4_mxfp4_megamoe: absent -> false; ")
    assert lines[4] == "Diagnostics: CUDA graph coverage unchanged at 100.0%."
    assert sum("new_option" in line for line in lines) <= 6


@pytest.mark.parametrize("broken", BLAMED)
def test_the_part_that_changed_is_blamed(broken, run_of, command):
    code, report = command("compare", run_of("base"), run_of(broken))
    cause = report["points"][0]["cause"]
    assert (code, cause["blamed"]) == (1, BLAMED[broken])
    if broken == "step_time":
        step = named(cause["factors"], "step_time")
        assert (step["source"], step["change"]) == ("timed steps", pytest.approx(0.078, abs=0.012))


@pytest.mark.parametrize("source", WITHOUT_TIMINGS)
@pytest.mark.parametrize("broken", BLAMED)
def test_without_the_servers_timings_no_loss_passes_and_no_cause_is_guessed(
    broken, source, run_of, command, tmp_path
):
    base, new = (
        copy(run_of(name), tmp_path / name, server_metrics__series__ranks=WITHOUT_TIMINGS[source])
        for name in ("base", broken)
    )
    code, report = command("compare", base, new)
    assert code in (1, 3) and set(report["points"][0]["cause"]["blamed"]) <= set(BLAMED[broken])


def test_the_stages_of_a_request_are_the_servers_own_timings(run_of, command):
    """The simulator's queue time is from its own counter, over the measured requests."""
    result = json.loads((run_of("queueing") / "result.json").read_text())
    series = result["server_metrics"]["series"]
    waited_s, requests = (
        sum(
            v or 0
            for r in series["ranks"].values()
            for t, v in zip(series["t_s"], r[name], strict=True)
            if t > 0
        )
        for name in ("queue_s", "dequeued")
    )
    stages = command("compare", run_of("base"), run_of("queueing"))[1]["points"][0]["cause"][
        "stages"
    ]
    assert [stage["name"] for stage in stages] == ["front_end+prefill", "queue", "decode"]
    assert stages[1]["new"] == pytest.approx(1000 * waited_s / requests, abs=1.01)


def test_larger_batches_are_not_taken_for_a_slower_step(run_of, command):
    _, report = command("compare", run_of("base"), run_of("accept_length"))
    step = named(report["points"][0]["cause"]["factors"], "step_time")
    assert (step["moved"], step["change"]) == (False, pytest.approx(0, abs=0.005))


def test_hits_that_move_to_a_slow_host_tier_are_blamed_on_the_tier(run_of, command, tmp_path):
    engine = {"max_total_tokens": 64_000, "enable_hierarchical_cache": True, "hicache_ratio": 50}
    new = simulate(tmp_path / "new", 9, {"host_load_tok_s": 200_000}, engine)
    code, report = command("compare", run_of("base"), new)
    assert (code, report["points"][0]["cause"]["blamed"]) == (1, ["queueing", "prefix_hit.device"])


def test_without_records_or_series_the_cause_is_not_guessed(run_of, command, tmp_path):
    base, new = (
        copy(run_of(name), tmp_path / name, records=False, server_metrics__series__ranks={})
        for name in ("base", "queueing")
    )
    code, report = command("compare", base, new)
    point = report["points"][0]
    assert (code, point["cause"]["blamed"]) == (1, [])
    assert point["cause"]["summary"].startswith("The data does not show the cause")
    assert "could not be paired" in point["notes"][0]


def server(flags=None, env=None):
    return changed(any_result(), server__flags=flags, server__env=env)


def changes(base, new):
    return as_json(differences(base, new))


def test_a_kernel_switch_comes_first_among_sixty_real_new_flags():
    info = json.loads((CAPTURES / "sglang_hicache" / "server_info.body").read_text())
    flags = {key: value for key, value in info.items() if not isinstance(value, dict | list)}
    flags["enable_w4a4_mxfp4_megamoe"] = False
    flags["launch_command"] = ""  # A flag that the user typed would come first.
    new_keys = {*list(flags)[::9], "enable_w4a4_mxfp4_megamoe"}
    found = changes(server({k: v for k, v in flags.items() if k not in new_keys}), server(flags))
    assert len(found) > 50
    assert found[0]["key"] == "enable_w4a4_mxfp4_megamoe"
    assert sum(change["notable"] for change in found) == 5


def test_what_changes_at_every_launch_is_left_out():
    def launch(n, **env):
        flags = {"random_seed": n, "nccl_port": n, "max_total_num_tokens": 100_000 + n}
        return server(flags, {"HOSTNAME": str(n), "SLURM_JOB_ID": str(n), **env})

    found = changes(launch(1, SGLANG_USE_MEGAMOE="1"), launch(2))
    assert [(c["kind"], c["key"], c["how"]) for c in found] == [
        ("env", "SGLANG_USE_MEGAMOE", "removed")
    ]
    assert [change["key"] for change in changes(launch(1), launch(9000))] == [
        "max_total_num_tokens"
    ]
