import itertools
from dataclasses import replace

import pytest
from pytest import approx

import treeplay
from benchmarks.virtual_lab import LaunchFailed, ServerDied, options_of
from tests.experiments.labs import ENGINE, LOAD, SPEED, conduct, order_of, steps
from treeplay.errors import InputError
from treeplay.experiments import strategies
from treeplay.experiments.outputs import write_experiment
from treeplay.replay.view import ProgressView


def ab(new, out, **flags):
    def server(values):
        return steps(1) if values["side"] == "a" else new()

    return conduct("ab", server, out, vary="side=a,b", **flags)


def test_slower_steps_are_detected_and_blamed_after_two_launches_of_each(tmp_path):
    found = ab(lambda: steps(1.2), tmp_path)
    assert (found.verdict, found.exit_code(), order_of(found)) == ("regressed", 1, [*"abba"])
    assert found.comparison.cause.blamed == ["step_time"]
    [step] = [each for each in found.comparison.metrics if each.name == "step_time"]
    assert step.interval[0] < 0.2 < step.interval[1]
    write_experiment(tmp_path, found, ProgressView())
    assert treeplay.open_experiment(tmp_path).to_dict() == found.to_dict()


def test_faster_steps_are_better_and_not_the_same(tmp_path):
    assert ab(lambda: steps(0.98), tmp_path).verdict == "improved"


def test_a_drift_of_several_thresholds_is_no_regression(tmp_path):
    found = ab(lambda: steps(1), tmp_path, drift_per_hour=0.2)
    assert found.starts[-1].change > 0.02
    assert (found.verdict, found.exit_code()) == ("unchanged", 0)


def test_longer_steps_that_accept_more_are_judged_by_the_token(tmp_path):
    found = ab(lambda: steps(1.1, accept_length=3.2), tmp_path)
    assert (found.verdict, found.metric) == ("improved", "token_time")
    [token] = [each for each in found.comparison.metrics if each.name == "token_time"]
    assert token.change == approx(1.1 * 2.5 / 3.2 - 1, abs=0.015)


def test_a_lost_cache_is_named_with_its_flag(tmp_path):
    found = ab(lambda: (replace(ENGINE, disable_radix_cache=True), SPEED), tmp_path)
    assert (found.verdict, found.comparison.cause.blamed[0]) == ("regressed", "prefix_hit")
    assert "disable_radix_cache: false -> true" in " ".join(found.lead)


def test_at_the_end_of_its_budget_it_says_what_is_ruled_out(tmp_path):
    def server(values):
        return steps(1, start_jitter=0.02)

    found = conduct("ab", server, tmp_path, vary="side=a,a", budget="21m", strict=True)
    assert (found.verdict, found.finished, found.exit_code()) == ("too_noisy", False, 1)
    assert found.seconds <= 21 * 60 and len(found.starts) % 2 == 0
    assert found.lead[1].startswith("Ruled out: any slowdown of more than ")


def test_one_launch_of_each_gives_no_verdict_however_far_apart(tmp_path):
    found = ab(lambda: steps(1.5), tmp_path, budget="7m")
    assert (len(found.starts), found.verdict, found.exit_code()) == (2, "too_noisy", 3)
    assert "Ruled out: nothing yet." in found.lead


def failing(kind, pattern):
    """Return a server that fails wherever the pattern is true. Its last item then repeats."""
    turns = itertools.chain(pattern, itertools.repeat(pattern[-1]))

    def server():
        if next(turns):
            raise kind("the server did not start: ImportError: kernels")
        return steps(1)

    return server


@pytest.mark.parametrize("kind", [LaunchFailed, ServerDied])
def test_a_side_that_keeps_failing_has_regressed_if_the_other_still_runs(tmp_path, kind):
    found = ab(failing(kind, [True]), tmp_path)
    assert (found.verdict, order_of(found)) == ("regressed", [*"abbba"])
    assert "ImportError: kernels" in found.lead[0]


def test_one_failure_is_reported_and_passes_only_after_many_good_launches(tmp_path):
    found = ab(failing(LaunchFailed, [True, False]), tmp_path)
    assert (found.verdict, order_of(found)[:3]) == ("unchanged", [*"abb"])
    assert any(line.startswith("Failed: side=b failed in 1 of 10") for line in found.lead)


def test_a_build_that_dies_in_two_launches_of_three_has_regressed(tmp_path):
    found = ab(failing(ServerDied, [True, True, False] * 9), tmp_path)
    assert (found.exit_code(), found.comparison.problem_code) == (1, "server_died")
    assert "side=b failed in 4 of 6 launches" in found.lead[0]


def test_a_machine_that_breaks_after_the_first_launch_is_no_regression(tmp_path):
    server = failing(LaunchFailed, [False, True])
    found = conduct("ab", lambda values: server(), tmp_path, vary="side=a,b")
    assert (found.verdict, found.exit_code()) == (None, 2)


def test_a_launch_is_calibrated_for_no_longer_than_its_window():
    flags = {name: value for name, value in LOAD.items() if name != "calibrate_for"}
    settings = options_of("ab", **flags, vary="x=1,2").first_settings
    assert (settings.calibrate, settings.calibrate_for) == (True, approx(20))
    assert options_of("ab", vary="x=1,2").first_settings.only_calibrates


@pytest.mark.parametrize(
    ("experiment", "flags", "words"),
    [
        ("ab", {}, "needs one name to vary"),
        ("ab", {"vary": "x=1,2,3"}, "give ab two, or use bisect"),
        ("ab", {"vary": ["x=1,2", "y=1,2"]}, "needs one name to vary"),
        ("ab", {"vary": "x=1,2", "conc": "1,2"}, "judges one load"),
        ("ab", {"serve": None}, "give --serve"),
        ("bisect", {"vary": "x=1,2,1"}, "lists '1' twice"),
        ("tune", {"conc": "1,2", "rate": "1,2"}, "searches one load"),
    ],
)
def test_what_does_not_suit_an_experiment_is_refused(experiment, flags, words):
    with pytest.raises(InputError, match=words):
        strategies.choose_experiment(options_of(experiment, **LOAD | flags))
