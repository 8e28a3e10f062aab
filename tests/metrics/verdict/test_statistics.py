import numpy as np
import pytest
from treeplay.metrics.verdict.estimate import (
    Estimate,
    quantile_of,
    ratio_of,
    resample,
    spans,
    t_quantile,
)
from treeplay.metrics.verdict.judge import judge_change, thresholds_of
from treeplay.metrics.verdict.trend import fit_trend

from treeplay.metrics.catalogue import METRICS
from treeplay.settings import VerdictOptions

LIMITS = thresholds_of(VerdictOptions())


@pytest.mark.parametrize(
    ("alpha", "degrees", "tabulated"),
    [(0.05, 1, 12.706), (0.05, 10, 2.228), (0.01, 4, 4.604), (0.001, 19, 3.883), (0.05, 120, 1.98)],
)
def test_t_quantiles_match_the_printed_table(alpha, degrees, tabulated):
    assert t_quantile(alpha, degrees) == pytest.approx(tabulated, rel=1e-3)


@pytest.mark.parametrize("shared_by", ["tree", "time"])
@pytest.mark.parametrize("statistic", ["mean", "median"])
def test_intervals_hold_their_level_when_requests_are_not_independent(shared_by, statistic):
    random = np.random.default_rng(1)
    groupings = [np.arange(1200) % 30, spans(np.arange(1200.0))]
    groups = groupings[shared_by == "time"]

    def run():
        values = np.exp(random.normal(0, 0.1, 30)[groups] + random.normal(0, 0.1, 1200))
        if statistic == "mean":
            return ratio_of(values, np.ones(1200), groupings)
        return quantile_of(values, 0.5, groupings)

    intervals = [resample(run(), run()).interval() for _ in range(200)]
    assert 180 <= sum(low < 0 < high for low, high in intervals) <= 198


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
    ],
)
def test_a_change_counts_when_it_is_both_sure_and_large(name, base, new, error, verdict):
    estimate = Estimate(base, new, errors=[(error, 19)])
    assert judge_change(METRICS[name], estimate, LIMITS, 0.01, 60).verdict == verdict


def test_an_interval_twice_too_wide_takes_a_run_four_times_as_long():
    estimate = Estimate(100, 100, errors=[(2 * 1.7 * 0.02 / 2.093, 19)])
    settle_s = judge_change(METRICS["output_tok_s"], estimate, LIMITS, 0.01, 60).settle_s
    assert settle_s == pytest.approx(240, abs=1)


def trend(levels, seed=0):
    noise = np.random.default_rng(seed).normal(0, 0.003, len(levels))
    return [(ramp.first, ramp.last) for ramp in fit_trend(np.array(levels) + noise, 0.001)[0]]


def test_plain_noise_has_no_trend():
    assert sum(bool(trend([0] * (8 + seed % 20), seed)) for seed in range(100)) <= 1


def test_a_shift_and_its_repair_are_both_dated():
    assert trend([0] * 6 + [-0.05] * 5 + [0] * 5) == [(6, 6), (11, 11)]


def test_a_drift_too_slow_to_see_from_night_to_night_is_dated():
    ((first, last),) = trend([0] * 12 + [-0.004 * night for night in range(1, 16)])
    assert first == pytest.approx(12, abs=2)
    assert last >= 24
