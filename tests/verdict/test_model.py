"""These tests check the model and the decision rule against worked examples, scipy and noise."""

import math

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from treeplay.settings import VerdictOptions
from treeplay.store.comparison import Source
from treeplay.verdict import bootstrap, decide
from treeplay.verdict.bootstrap import StandardError
from treeplay.verdict.history.changepoints import find_levels
from treeplay.verdict.metrics import METRICS
from treeplay.verdict.model import LaunchId, Measurement, Series, contrast
from treeplay.verdict.sequential import alpha_at, fails_more_often

THRESHOLDS = decide.thresholds_of(VerdictOptions())


def series(values, errors=0.0, host_share=0.0, worse=1, processes=None, gpus=None):
    errors = np.broadcast_to(errors, len(values))
    found = [
        Measurement(value, StandardError(float(error)), Source.RECORDS, host_share)
        for value, error in zip(values, errors, strict=True)
    ]
    places = zip(processes or range(len(values)), gpus or "a" * len(values), strict=True)
    return Series(found, [LaunchId(each, frozenset(ids)) for each, ids in places], False, worse)


def make_test(name, base, new, error):
    metric = METRICS[name]
    found = contrast(series([base, new], error, worse=metric.worse), [0], [1])
    return decide.MetricTest.of(metric, found, THRESHOLDS)


def test_one_baseline_has_the_priors_variance_and_its_own_error():
    """0.25% for the GPU, 20% of the host's tenth, and 1% within the run make 2.25% for each run."""
    found = contrast(series([100, 110], errors=0.01, host_share=0.1), [0], [1])
    assert (found.change, found.run_sd) == (approx(0.1), approx(0.0225))
    assert found.error.size == approx(0.0225 * math.sqrt(2))


def test_another_gpu_has_a_wider_prior():
    assert contrast(series([1, 1], gpus="ab"), [0], [1]).run_sd == approx(0.012)


def test_launches_that_scatter_far_beyond_the_prior_get_students_t():
    base, new = [100, 112, 93, 104, 89], [125, 109, 131]
    found = contrast(series([*base, *new]), range(5), range(5, 8))
    assert found.p_value == approx(stats.ttest_ind(np.log(new), np.log(base)).pvalue, rel=0.01)


def test_many_steady_launches_lower_a_prior_that_was_too_wide():
    values = np.exp(np.random.default_rng(0).normal(0, 0.005, 21))
    found = contrast(series(values, host_share=0.5), range(20), [20])
    assert 0.005 < found.run_sd < 0.01


def test_runs_of_one_launch_count_as_one():
    found = contrast(series([100, 100, 100, 100, 101], processes="aaaab"), range(4), [4])
    assert (found.samples, found.run_sd) == (2, approx(0.0025))


def test_an_erratic_run_is_judged_by_the_error_of_the_better_one():
    slower = contrast(series([100, 106], errors=[0.002, 0.03]), [0], [1])
    assert slower.p_value < 1e-6
    assert contrast(series([100, 94], errors=[0.002, 0.03]), [0], [1]).p_value > 0.1


def test_a_steady_drift_is_taken_out():
    values = [100 * 1.01**at * (1.03 if side == "b" else 1) for at, side in enumerate("aaabab")]
    found = contrast(series(values), [0, 1, 2, 4], [3, 5], detrend=True)
    assert found.change == approx(0.03)


@pytest.mark.parametrize(
    ("name", "base", "new", "error", "verdict"),
    [
        ("output_tok_s", 100, 97, 0.001, "regressed"),
        ("output_tok_s", 100, 103, 0.001, "improved"),
        ("output_tok_s", 100, 99, 0.001, "unchanged"),
        ("output_tok_s", 100, 97, 0.02, "too_noisy"),
        ("output_tok_s", 100, 100, 0.02, "too_noisy"),
        ("ttft_p50_ms", 20, 29, 0.001, "unchanged"),
        ("ttft_p50_ms", 20, 31, 0.001, "regressed"),
        ("ttft_p50_ms", 1000, 1090, 0.001, "unchanged"),
        ("ttft_p50_ms", 1000, 1110, 0.001, "regressed"),
        ("ttft_p90_ms", 1000, 603, 0.2, "too_noisy"),  # a gain that is not significant
    ],
)
def test_a_change_counts_when_it_is_both_significant_and_large(name, base, new, error, verdict):
    decide.apply_holm_correction([test := make_test(name, base, new, error)])
    assert test.verdict == verdict


@pytest.mark.parametrize("slower", [1.019, 1.021, 1.088])
def test_tok_s_per_user_and_its_reciprocal_have_one_verdict(slower):
    tests = [
        make_test("user_tok_s", 100, 100 / slower, 0),
        make_test("tpot_p50_ms", 10, 10 * slower, 0),
    ]
    decide.apply_holm_correction(tests)
    assert {test.verdict for test in tests} == {"regressed" if slower > 1.02 else "unchanged"}


def test_holm_steps_down_and_stops_at_the_first_that_fails():
    """Of four tests at 1%, the levels are 0.25%, 0.33%, 0.5% and 1%."""
    error = 0.0025 * math.sqrt(2)
    changes = [stats.t.isf(p / 2, 30) * error for p in (0.002, 0.003, 0.006, 0.007)]
    tests = [make_test("output_tok_s", 1, math.exp(change), 0) for change in changes]
    decide.apply_holm_correction(tests)
    assert [test.is_significant for test in tests] == [True, True, False, False]


def test_an_interval_stays_within_what_is_possible():
    assert contrast(series([1, 5], errors=3.0), [0], [1]).interval() is None
    shares = [Measurement(value, StandardError(0.4), Source.TOTALS) for value in (0.9, 0.2)]
    launches = [LaunchId(at, frozenset()) for at in range(2)]
    assert contrast(Series(shares, launches, True, -1), [0], [1]).interval() == approx([-0.9, 0.1])


def test_an_interval_twice_too_wide_takes_a_run_about_four_times_as_long():
    test = make_test("e2e_mean_ms", 1000, 1000, 2 * math.log(1.2) / 1.96 / math.sqrt(2))
    assert test.needed_duration_s(60) == approx(240, abs=2)


@pytest.mark.parametrize("shared_by", ["tree", "time"])
@pytest.mark.parametrize("statistic", ["mean", "median"])
def test_intervals_hold_their_level_when_requests_are_not_independent(shared_by, statistic):
    random = np.random.default_rng(1)
    clusterings = [np.arange(1200) % 30, bootstrap.time_spans(np.arange(1200.0))]
    clusters = clusterings[0] if shared_by == "tree" else clusterings[1]

    def run():
        values = np.exp(random.normal(0, 0.1, 30)[clusters] + random.normal(0, 0.1, 1200))
        if statistic == "mean":
            return bootstrap.ratio(values, np.ones(1200))
        return bootstrap.quantile(values, 0.5)

    def covers(base, new):
        error, _ = bootstrap.paired_errors([base, new], [[each] * 2 for each in clusterings])
        margin = stats.t.isf(0.025, error.degrees) * error.size * math.sqrt(2)
        return abs(math.log(new.value() / base.value())) < margin

    assert 180 <= sum(covers(run(), run()) for _ in range(200)) <= 198


def test_a_quantile_at_a_gap_is_as_uncertain_as_the_gap_is_wide():
    """One request that crosses this p90 moves it from 80 to 120."""
    values = np.array([80.0] * 90 + [120.0] * 10)
    assert bootstrap.quantile(values, 0.9).quantile_gap == approx(math.log(120 / 80) / 2, abs=0.01)
    assert bootstrap.quantile(values, 0.5).quantile_gap == 0


def test_two_baselines_that_differ_a_little_do_not_hide_a_large_loss():
    """Student's t on their one degree of freedom would give p = 0.02."""
    assert contrast(series([100, 101, 130]), [0, 1], [2]).p_value < 0.001


def test_all_interim_analyses_together_spend_no_more_than_alpha():
    assert 0.0099 < sum(map(alpha_at, range(1, 1000))) <= 0.01


@pytest.mark.parametrize(
    ("base", "new", "answer"),
    [
        ((0, 2), (4, 6), True),
        ((0, 2), (1, 3), None),
        ((0, 10), (1, 11), False),
        ((2, 4), (2, 4), False),
    ],
)
def test_failed_launches_follow_the_same_rule(base, new, answer):
    assert fails_more_often(base, new) is answer


def levels(truth, seed=0):
    noise = np.random.default_rng(seed).normal(0, 0.003, len(truth))
    return find_levels(
        np.array(truth) + noise, StandardError(0.003, 30), min_sd=0.0025, threshold=0.01
    )


def test_plain_noise_is_one_level():
    """The rule then tests each change, so a false level is not yet a false alarm."""
    assert sum(len(levels([0] * (8 + seed % 20), seed)) > 1 for seed in range(400)) <= 8


def test_a_shift_and_its_repair_are_both_dated():
    assert levels([0] * 6 + [-0.05] * 5 + [0] * 5) == [range(6), range(6, 11), range(11, 16)]


def test_two_shifts_are_no_drift():
    assert levels([0] * 6 + [0.05] * 3 + [0.1] * 4) == [range(6), range(6, 9), range(9, 13)]


def test_a_drift_too_slow_to_see_from_night_to_night_is_dated():
    before, after = levels([0] * 12 + [-0.004 * night for night in range(1, 16)])
    assert before.stop == approx(12, abs=2) and after.start >= 24
