from collections import Counter

import pytest
from pytest import approx

import treeplay
from benchmarks.virtual_lab import LaunchFailed, ServerDied
from tests.experiments.labs import conduct, order_of, steps
from tests.recorded import unpack


def bisect(builds, out, **flags):
    """Bisect builds. Each is a step factor, speed changes, a failure, or a list by launch."""
    launches = Counter()

    def server(values):
        build = builds[at := int(values["build"])]
        if isinstance(build, list):
            build = build[min(launches[at], len(build) - 1)]
        launches[at] += 1
        if build in (LaunchFailed, ServerDied):
            raise build(f"build {at} is broken")
        if isinstance(build, str):
            raise LaunchFailed(build)
        return steps(**build) if isinstance(build, dict) else steps(build)

    return conduct("bisect", server, out, vary={"build": range(len(builds))}, **flags)


def test_the_launches_on_a_gpu_name_the_build_that_was_slowed(tmp_path):
    found = treeplay.open_experiment(unpack("bisect", tmp_path))
    assert (found.first_bad, found.last_good, found.simulated) == ("6", "5", False)
    assert found.comparison.cause.blamed == ["step_time"]
    [step] = [each for each in found.comparison.cause.factors if each.name == "step_time"]
    assert step.new - step.base == approx(0.205, abs=0.01)


def test_it_confirms_the_ends_halves_and_retests_the_last_pair(tmp_path):
    found = bisect([1] * 5 + [1.1] * 3, tmp_path)
    assert (found.first_bad, found.range, found.exit_code()) == ("5", ["5"], 0)
    assert "".join(order_of(found)) == "0770" + "465" + "4554"


@pytest.mark.slow
def test_a_build_that_does_not_start_is_skipped(tmp_path):
    found = bisect([LaunchFailed, 1, 1, 1, LaunchFailed, 1, 1.1, 1.1], tmp_path)
    assert found.first_bad == "6"
    assert [each.value for each in found.builds if each.standing == "skipped"] == ["0", "4"]
    assert found.lead[-1].endswith("; skipped build=0 and build=4.")


@pytest.mark.slow
def test_skipped_builds_before_the_first_bad_one_make_a_range(tmp_path):
    found = bisect([1, 1, LaunchFailed, 1.1, 1.1], tmp_path)
    assert (found.first_bad, found.range, found.exit_code()) == (None, ["2", "3"], 1)


@pytest.mark.slow
def test_a_build_that_failed_once_gets_a_second_chance(tmp_path):
    assert bisect([1, [LaunchFailed, 1.1], 1.1], tmp_path).first_bad == "1"


@pytest.mark.parametrize(
    ("fault", "other"), [(LaunchFailed, ServerDied), (ServerDied, LaunchFailed)]
)
def test_the_failure_of_the_last_build_is_the_fault_and_another_kind_is_not(tmp_path, fault, other):
    found = bisect([1, 1, 1, 1, other, 1.1, fault, fault], tmp_path)
    assert (found.hunt, found.first_bad) == ("failure", "6")
    assert "build 6 is broken" in found.lead[1]
    assert "--hunt slowdown" in found.notes[0]  # build 5 runs, but is slower


def test_a_build_that_fails_with_another_error_does_not_have_the_fault(tmp_path):
    found = bisect([1, 1, 1, "ImportError: x", 1, *["OutOfMemoryError: memory"] * 2], tmp_path)
    assert (found.first_bad, found.builds[3].standing) == ("5", "skipped")


def test_builds_that_all_fail_are_not_called_good(tmp_path):
    assert (
        bisect([LaunchFailed] * 8, tmp_path)
        .lead[0]
        .startswith("Not found: build=2 failed in 3 of 3")
    )


@pytest.mark.slow
def test_an_earlier_slowdown_in_another_metric_is_the_first(tmp_path):
    found = bisect(
        [1, 1, 1.03, 1.03, 1.03, *[{"factor": 1.03, "prefill_tok_s": 25e3}] * 2], tmp_path
    )
    assert (found.first_bad, found.metric) == ("2", "token_time")
    assert "in prefill speed" in found.notes[0] and "Another build contributes" in found.notes[0]


@pytest.mark.slow
def test_a_build_that_lowers_the_fixed_cost_of_prefill_is_not_the_bad_one(tmp_path):
    before = {"factor": 1, "prefill_launch_ms": 80}
    assert bisect([before, before, 1, 1, 1.04, 1.04], tmp_path).first_bad in ("4", None)


@pytest.mark.slow
def test_a_harmless_trade_of_step_against_acceptance_is_passed_over(tmp_path):
    traded, slowed = ({"factor": factor, "accept_length": 2.75} for factor in (1.1, 1.21))
    assert bisect([1, traded, traded, slowed, slowed], tmp_path).first_bad == "3"


@pytest.mark.slow
def test_a_search_for_a_slowdown_passes_over_a_broken_last_build(tmp_path):
    assert bisect([1, 1.1, 1.1, LaunchFailed], tmp_path, hunt="slowdown").first_bad == "1"


@pytest.mark.slow
def test_one_outlier_launch_is_undone_by_the_retest(tmp_path):
    found = bisect([1, 1, [1.1, 1], 1, 1.1], tmp_path)
    assert found.first_bad == "4"


@pytest.mark.slow
def test_of_two_slowdowns_it_names_the_first_and_notes_the_rest(tmp_path):
    found = bisect([1, 1, 1.04, 1.04, 1.04, 1.04, 1.3, 1.3], tmp_path)
    assert found.first_bad == "2"
    assert "Another build contributes too" in found.notes[0]


@pytest.mark.slow
def test_a_slowdown_in_small_steps_names_no_build(tmp_path):
    found = bisect([1 + 0.002 * at for at in range(16)], tmp_path)
    assert (found.first_bad, found.finished, len(found.range)) == (None, True, 15)


@pytest.mark.parametrize(("last", "words"), [(1, "performs like the first"), (0.9, "oldest first")])
def test_ends_that_show_no_fault_end_the_search(tmp_path, last, words):
    found = bisect([1, 1.5, last], tmp_path)
    assert (found.first_bad, found.range, set(order_of(found))) == (None, [], {"0", "2"})
    assert words in found.lead[0]


def test_a_budget_that_ends_early_leaves_the_range_so_far(tmp_path):
    found = bisect([1] * 5 + [1.1] * 3, tmp_path, budget="14m")
    assert (found.first_bad, found.range, found.finished) == (None, ["5", "6", "7"], False)
