"""Test what a comparison says of a grid's rows when they are missing, failed or half run."""

import json
import re
import shutil

import pytest
from msgspec.structs import replace

import treeplay as api
from tests.support import in_process
from tests.verdict.simulated_runs import copy, simulate, slower
from treeplay.experiments.strategies.rows import Pair, Rows, Sides
from treeplay.metrics.sweep import Sweep
from treeplay.reports.frontier import Frontier
from treeplay.store.encoding import to_json
from treeplay.verdict.scope import find_scope

NOT_STARTED = {"workload__fingerprint": None, "server__flags": {}, "status": "aborted"}
NOT_STARTED |= {"valid": False, "invalid_reasons": ["the server did not start"]}
NOT_STARTED |= {"invalid_reason_codes": ["server_did_not_start"]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    top = tmp_path_factory.mktemp("runs")
    speeds = {"base": {}, "same": {}, "slow": slower(1.2)}
    load = {"conc": 16, "duration": 20}
    return {
        name: simulate(top / name, seed, speed | {"step_jitter": 0.01}, {"dp_size": 1}, **load)
        for seed, (name, speed) in enumerate(speeds.items())
    }


@pytest.fixture
def add(runs, tmp_path):
    """Return a function that adds a point of a row to each side for which it names a run."""

    def add_point(row, old="base", new="same", conc=16, vary=None, only_new=None, **changes):
        vary = vary or {}
        changes |= {"labels": {"row": row} | vary, "settings__vary": vary, "settings__conc": conc}
        folder = "_".join([row, *vary.values(), str(conc)])
        if old:
            copy(runs[old], tmp_path / "old" / folder, **changes)
        if new:
            copy(runs[new], tmp_path / "new" / folder, **changes | (only_new or {}))

    return add_point


def lead_of(comparison):
    return dict(line.split(": ", 1) for line in comparison.lead)


def compared(top):
    return api.compare(top / "old", top / "new")


def as_grid(top, asked, strict=False):
    """Save the plan of a grid that was last asked for these rows and loads."""
    pairs = [Pair(f"{row}_{conc}", {"row": row}, conc, None) for row, conc in asked]
    sides = Sides(("i=old", "i=new"), ("old", "new"), ["row"], pairs, {"strict": strict})
    points = [f"{side}/{pair.folder}" for pair in pairs for side in sides.folders]
    (top / "sweep.json").write_bytes(to_json(Sweep(top, [], Rows(points, sides)).as_json()))
    return api.open_sweep(top)


def test_a_value_that_the_new_side_lacks_is_not_pooled_with_its_neighbour(add, tmp_path):
    add("a", old="slow", new=None, vary={"mtp": "0"})
    add("a", vary={"mtp": "1"})
    add("b", vary={"mtp": "0"})
    found = compared(tmp_path)
    sizes = {point.name: (len(point.base), len(point.new)) for point in found.points}
    assert sizes["row=a, mtp=0, conc=16"] == (1, 0)
    assert sizes["row=a, mtp=1, conc=16"] == (1, 1)
    assert (found.exit_code(), found.scope) == (1, None)


def test_a_row_that_no_longer_starts_is_described_by_its_baseline(add, tmp_path):
    add("tp", server__flags={"enable_hierarchical_cache": False})
    add("dp", server__flags={"enable_hierarchical_cache": True}, only_new=NOT_STARTED)
    shared = lead_of(compared(tmp_path))["In common"]
    assert shared == "row=dp has flag enable_hierarchical_cache=true, unlike row=tp."


def test_what_the_regressed_row_lacks_sets_it_apart_too(add, tmp_path):
    add("mtp", server__flags={"speculative_algorithm": "EAGLE"})
    add("plain", new="slow", server__flags={"speculative_algorithm": None})
    shared = lead_of(compared(tmp_path))["In common"]
    assert shared == "row=plain has no flag speculative_algorithm, unlike row=mtp."


@pytest.mark.parametrize(("worst_loss", "spared"), [(0.05, ["row=b"]), (0.3, None)])
def test_a_row_is_spared_only_if_it_cannot_hide_the_same_loss(add, tmp_path, worst_loss, spared):
    add("a", new="slow")
    add("b")
    hit, other = compared(tmp_path).points
    row = next(row for row in hit.metrics if row.verdict == "regressed")
    hit.metrics = [replace(row, change=0.2)]
    other.metrics = [replace(row, change=0, verdict="too_noisy", ruled_out=worst_loss)]
    results = {run: api.open_run(run).result for run in (*hit.new, *other.new)}
    scope = find_scope([hit, other], results)
    assert (scope and scope.spared) == spared


def test_a_half_run_row_is_not_said_to_have_regressed_at_all_its_loads(add, tmp_path):
    for conc in (8, 16):
        add("a", new="slow", conc=conc)
    add("b")
    grid = as_grid(tmp_path, [("a", 8), ("a", 16), ("a", 32), ("b", 16), ("b", 32)])
    lead = lead_of(grid.comparison)
    assert lead["Where"].startswith("row=a regressed at conc 8 and 16, ")
    assert lead["Elsewhere"].endswith("and not run at 1 load.")
    assert lead["Unfinished"].startswith("3 of 5 points have run")


def test_a_row_that_fails_on_both_sides_is_not_blamed_on_the_new_one(add, tmp_path):
    add("a")
    add("typo", **NOT_STARTED)
    grid = as_grid(tmp_path, [("a", 16), ("typo", 16)])
    answer = "No answer: at row=typo, conc=16, failed on both sides: the server did not start"
    assert (grid.comparison.lead[0][: len(answer)], grid.exit_code()) == (answer, 3)


def test_a_crash_is_kept_apart_from_a_slowdown_and_a_gain(add, tmp_path):
    flags = {"enable_dp_attention": False}
    add("tp", server__flags=flags)
    add("mtp", old="slow", server__flags=flags)
    add("ep", server__flags=flags, only_new=NOT_STARTED)
    add("dp", new="slow", server__flags={"enable_dp_attention": True})
    comparison = compared(tmp_path)
    lead = lead_of(comparison)
    assert "row=ep failed at conc 16" in lead["Where"]
    assert lead["In common"].startswith("row=dp has flag enable_dp_attention=true, unlike")
    assert re.search(r"row=mtp is improved at 1 load, with [\w /]+ \(\S+\);", lead["Elsewhere"])

    chart = Frontier.of_comparison(comparison)
    assert chart.captions("output")[-1].endswith("valid run: row=ep, new, conc 16.")
    labels = {curve.name: chart.dot_labels(curve) for curve in chart.curves}
    assert (labels["row=ep, base"], labels["row=tp, base"]) == (["16"], [""])


def test_a_point_that_has_not_run_asks_for_a_rerun_even_with_strict(add, tmp_path):
    add("a", new=None)
    grid = as_grid(tmp_path, [("a", 16)], strict=True)
    assert in_process("report", tmp_path).stdout.startswith("Unfinished: 0 of 1")
    assert grid.exit_code() == 3
    assert 'failures="0" errors="1"' in (tmp_path / "comparison.xml").read_text()


def test_sides_that_cannot_be_compared_leave_no_earlier_comparison_behind(add, tmp_path):
    add("a")
    as_grid(tmp_path, [("a", 16)])
    in_process("report", tmp_path)
    assert json.loads((tmp_path / "comparison.json").read_text())["points"]
    shutil.rmtree(tmp_path / "new")
    add("a", old=None, workload__parts__seed=99)
    done = in_process("report", tmp_path)
    assert "different workloads" in " ".join(done.stdout.split())
    assert (api.open_sweep(tmp_path).exit_code(), list(tmp_path.glob("comparison*"))) == (2, [])


def test_a_launch_script_that_was_edited_between_the_sides_is_named(add, tmp_path):
    before, after = ({"command": "sh r.sh", "scripts": {"r.sh": d}} for d in ("1a2b", "3c4d"))
    add("a", new="slow", launch=before, only_new={"launch": after})
    assert lead_of(compared(tmp_path))["Changed"].startswith("script r.sh: 1a2b -> 3c4d")
