import pytest

from treeplay.experiments.strategies.search import next_conc


def searched(low, high, capacity):
    met = {}
    while conc := next_conc(low, high, met):
        assert low <= conc <= high and conc not in met
        met[conc] = conc <= capacity
    return max((conc for conc in met if met[conc]), default=None), len(met)


@pytest.mark.parametrize(("low", "high"), [(1, 1), (1, 2), (4, 32), (1, 39)])
def test_a_small_capacity_is_found_exactly(low, high):
    for capacity in range(high + 3):
        assert searched(low, high, capacity)[0] == (
            min(capacity, high) if capacity >= low else None
        )


def test_any_capacity_up_to_1024_is_found_within_5_percent_in_9_runs():
    for capacity in range(1, 1025):
        found, runs = searched(1, 1024, capacity)
        assert capacity / 1.05 <= found <= capacity and runs <= 9


def test_a_server_that_meets_it_everywhere_takes_4_runs():
    assert searched(1, 1024, 10**6) == (1024, 4)
