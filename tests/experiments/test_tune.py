"""The expected winners come from running every point of the grid in full."""

import itertools
import json
from dataclasses import replace

import pytest

from benchmarks.virtual_lab import LaunchFailed, VirtualLab, options_of
from tests.experiments.labs import ENGINE, LOAD, conduct, steps
from treeplay import Run, open_run
from treeplay.experiments.strategies.timing import wall_time_s
from treeplay.reports.terminal.experiment import experiment_text
from treeplay.reports.text import number_text

BUSY = {"time_scale": 0, "duration": 50, "conc": "2,4,8,16,32", "slo": "tok_s_user_p90=80"}


def whole_grid(server, out, **flags):
    options, found = options_of("tune", **LOAD | flags), {}
    for at, (values, load) in enumerate(options.points):
        run = VirtualLab(server).run(options.settings(load, False, values), out / f"grid{at}")
        found[*values.values(), load.conc] = run
    return found


def best_of(grid):
    met = {at: run for at, run in grid.items() if run.valid and run.result.slo.met}
    return max(met, key=lambda at: met[at].result.per_gpu.output_tok_s)


def chosen(found):
    return *found.best.labels.values(), found.best.conc


def by_step(values):
    if values["step"] == "0.5":
        raise LaunchFailed("the server did not start (out of memory): OutOfMemoryError")
    return steps(float(values["step"]), prefill_tok_s=500e3)


@pytest.mark.slow
def test_it_finds_and_confirms_the_best_in_less_time_than_the_grid(tmp_path):
    flags = BUSY | {"vary": "step=0.5,1,1.3,2"}
    found, grid = (
        conduct("tune", by_step, tmp_path, **flags),
        whole_grid(by_step, tmp_path, **flags),
    )
    assert (chosen(found), found.confirmed, found.exit_code()) == (best_of(grid), True, 0)
    assert found.seconds < sum(map(wall_time_s, grid.values()))
    assert [start.purpose for start in found.starts][-2:] == ["in full", "confirm"]
    reasons = {each.labels["step"]: each.reason for each in found.dropped}
    assert "out of memory" in reasons["0.5"]
    assert all(each.reason in experiment_text(found) for each in found.dropped)
    assert {each.labels["step"] for each in found.dropped} == {"0.5", "1", "1.3", "2"}


@pytest.mark.slow
def test_output_counts_for_each_gpu(tmp_path):
    def server(values):
        return replace(ENGINE, dp_size=int(values["ranks"])), steps(1, prefill_tok_s=500e3)[1]

    flags = BUSY | {"vary": "ranks=4,1", "conc": "4,8,16"}
    found = conduct("tune", server, tmp_path, **flags)
    assert chosen(found) == best_of(whole_grid(server, tmp_path, **flags))
    assert found.best.labels == {"ranks": "1"}


def test_a_small_cache_that_wins_the_short_run_does_not_drop_the_large_one(tmp_path):
    """The contexts grow, and overflow the small cache only after a short run has ended."""
    turns = [
        {
            "t": 5 * at,
            "api_time": 1,
            "in": 1000 * (at + 2),
            "out": 200,
            "hash_ids": [*range(at + 2)],
        }
        for at in range(30)
    ]
    rows = ({"id": f"s{number}", "block_size": 1000, "requests": turns} for number in range(8))
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def server(values):
        is_small = values["pool"] == "small"
        engine = replace(ENGINE, max_total_tokens=60_000 if is_small else 1_000_000)
        return engine, steps(1 if is_small else 1.2, prefill_tok_s=20e3)[1]

    flags = {"trace": trace, "conc": 8, "duration": 100, "start_range": "0,0", "max_output": 400}
    flags |= {"system_idle_cap": 0, "vary": "pool=small,large", "slo": "ttft_p50=5s"}
    found = conduct("tune", server, tmp_path, **flags)
    small, large = sorted(tmp_path.glob("00[12]_*"), key=lambda path: "large" in path.name)
    assert open_run(small).result.output_tok_s >= open_run(large).result.output_tok_s
    assert chosen(found) == best_of(whole_grid(server, tmp_path, **flags)) == ("large", 8)


def test_a_winner_that_misses_on_its_fresh_launch_is_replaced(tmp_path):
    luck = iter([1, 1, 3])  # its screening run, its full-length run and its confirmation

    def server(values):
        return steps(next(luck) if values["kind"] == "lucky" else 1.2, prefill_tok_s=500e3)

    found = conduct("tune", server, tmp_path, **BUSY | {"conc": 4, "vary": "kind=lucky,steady"})
    assert (chosen(found), found.confirmed) == (("steady", 4), True)
    assert found.dropped[0].reason.startswith("missed the SLO when it was run again")


def test_a_screening_run_opens_its_window_on_a_server_that_has_warmed_up(tmp_path):
    """From their first requests, all sessions begin cold and at once."""
    flags = {"start_range": "0,0", "conc": 8, "duration": 50, "time_scale": 0}
    found = conduct("tune", lambda values: steps(1), tmp_path, **flags, slo="ttft_p90=300ms")
    screened = open_run(tmp_path / found.starts[0].path).result
    assert (screened.window.seconds, screened.settings.warmup, screened.slo.met) == (10, 10, True)
    assert found.best.screened_output == screened.per_gpu.output_tok_s


def test_each_loser_is_dropped_by_figures_that_are_shown(tmp_path):
    flags = BUSY | {"conc": 4, "vary": "step=1,2", "slo": "tok_s_user_p90=1"}
    found = conduct("tune", by_step, tmp_path, **flags)
    [loser], text = found.dropped, experiment_text(found)
    for output in (loser.screened_output, found.best.output_tok_s_per_gpu):
        assert number_text(output) in loser.reason
    assert loser.reason in text and number_text(found.best.screened_output) in text


@pytest.mark.parametrize("failing_launch", [0, 2], ids=["screening", "confirmation"])
def test_one_crash_does_not_cost_the_best_its_place(tmp_path, failing_launch):
    launches = itertools.count()

    def server(values):
        if values["step"] == "1" and next(launches) == failing_launch:
            raise LaunchFailed("the server did not start: NCCL timeout")
        return by_step(values)

    found = conduct("tune", server, tmp_path, **BUSY | {"conc": 4, "vary": "step=1,1.3"})
    assert (chosen(found), found.confirmed) == (("1", 4), True)
    assert any("NCCL timeout" in note for note in found.notes)


def test_a_full_run_that_is_always_client_limited_is_given_up(tmp_path, monkeypatch):
    client_limited = property(
        lambda run: "the client limited it" if run.result.settings.duration == 50 else None
    )
    monkeypatch.setattr(Run, "why_uninformative", client_limited)
    found = conduct("tune", by_step, tmp_path, **BUSY | {"conc": 4, "vary": "step=1"}, budget="1h")
    assert (found.best, len(found.starts), found.dropped[0].reason) == (
        None,
        3,
        "the client limited it",
    )


def test_a_combination_that_runs_out_of_memory_is_tried_at_a_lower_load(tmp_path):
    launches = itertools.count()

    def server(values):
        is_too_large = values["step"] == "0.3" and not next(launches)
        return by_step({"step": "0.5"} if is_too_large else values)

    found = conduct("tune", server, tmp_path, **BUSY | {"conc": "4,8", "vary": "step=1,1.1,0.3"})
    assert chosen(found) == ("0.3", 4)


def test_an_slo_that_nothing_meets_has_no_winner(tmp_path):
    found = conduct("tune", by_step, tmp_path, **BUSY | {"vary": "step=3,4", "conc": "2,4,8"})
    assert (found.best, found.finished, found.exit_code()) == (None, True, 1)
    assert "nothing tried meets the SLO" in found.lead[0]


@pytest.mark.parametrize("minutes", [6, 12, 25])
def test_a_small_budget_is_kept_and_still_gives_a_winner(tmp_path, minutes):
    flags = BUSY | {"vary": {"step": [1 + at / 50 for at in range(20)]}, "conc": "4,8"}
    found = conduct("tune", by_step, tmp_path, **flags, budget=f"{minutes}m")
    assert found.seconds <= 60 * minutes and not found.finished
    assert found.best.slo_met and found.confirmed == (minutes > 6)
    assert any(each.reason.startswith("not run") for each in found.dropped)
