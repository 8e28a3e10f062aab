"""The statistics of `ab`, on bare numbers."""

import numpy as np
import pytest
from pytest import approx
from treeplay.metrics.verdict.over_starts import OverStarts, contrast, share_of_look

ORDER = np.array([0, 1, 1, 0] * 5)


def groups(figures):
    return [[(at, y) for at, y in enumerate(figures) if ORDER[at] == side] for side in (0, 1)]


def test_two_starts_a_side_give_students_t():
    # Means of 2 and 12, and squares of 2 + 8 over 2 degrees.
    assert contrast(groups([1, 10, 14, 3])) == approx((10, 5**0.5, 2, 1))


@pytest.mark.parametrize("starts", [4, 6, 10])
def test_a_steady_drift_is_no_change(starts):
    change, *_ = contrast(groups([0.5 * at + 2 * ORDER[at] for at in range(starts)]))
    assert change == approx(2)


def test_other_groups_lend_their_scatter_and_not_their_level():
    change, scatter, degrees, _ = contrast([[(0, 1)], [(1, 4)], [(2, 100), (3, 102)]])
    assert (change, scatter, degrees) == approx((3, 2**0.5, 1))


def test_all_looks_together_take_no_more_than_the_risk():
    assert 0.99 < sum(map(share_of_look, range(2, 1000))) <= 1


def share_called(change, deviation, most_starts, trials):
    """As the decode step is judged at a threshold of 0.5%, with its 0.4% of the risk."""
    called = 0
    for noise in np.random.default_rng(1).normal(0, deviation, (trials, most_starts)):
        figures = noise + change * ORDER[:most_starts]
        for pairs in range(2, most_starts // 2 + 1):
            delta, scatter, degrees, scale = contrast(groups(figures[: 2 * pairs]))
            noises = {"scatter": scatter, "least": 0.003, "expected": 0.003, "scale": scale}
            found = OverStarts(0, delta, True, degrees=degrees, **noises)
            found.look_share = share_of_look(pairs)
            if delta > 0.005 and found.is_sure(0.004):
                called += 1
                break
    return called / trials


def test_a_change_of_twice_the_threshold_is_caught_within_ten_starts():
    assert share_called(0.01, 0.003, 10, trials=500) >= 0.95


@pytest.mark.parametrize("deviation", [0.003, 0.05], ids=["as expected", "far noisier"])
def test_false_alarms_stay_rare_over_all_looks(deviation):
    assert share_called(0, deviation, 20, trials=500) <= 0.01
