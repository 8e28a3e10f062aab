"""A fit must give back the speeds of the simulated server that it was fitted to."""

from dataclasses import asdict, replace

import pytest
from pytest import approx

from benchmarks.virtual_run import virtual_calibration, virtual_run
from tests.experiments.plan.runs import result_of
from tests.recorded import unpack
from tests.support import EXAMPLE
from treeplay.experiments.plan.fit.from_calibration import calibrated_costs
from treeplay.experiments.plan.fit.speeds import fit_speeds
from treeplay.metrics.run import load_run
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.store.encoding import to_json

PLAIN = {"step_ms": 30, "step_ms_per_request": 2, "prefill_tok_s": 9000, "accept_length": 2}
LOAD = Settings(trace=str(EXAMPLE), conc=16, duration=60)


def fitted(folder, costs, has_dp_attention=False, **engine):
    virtual_run(LOAD, EngineSettings(**engine), Speed(**costs), folder)
    return fit_speeds(load_run(folder), has_dp_attention).costs


def among(found, names):
    return {name: found.get(name) for name in names}


@pytest.mark.parametrize(
    ("more", "engine"),
    [
        ({}, {"dp_size": 2}),
        ({"step_ms_per_longest_mtok": 100, "prefill_halves_at": 50_000}, {"dp_size": 1}),
        ({"step_ms_per_mtok": 50, "prefill_pass_ms": 70}, {"dp_size": 1}),
        (
            {"prefill_us_per_hit_token": 2, "host_load_tok_s": 1e5},
            {"dp_size": 1, "max_total_tokens": 150_000, "enable_hierarchical_cache": True},
        ),
    ],
)
def test_a_run_gives_the_speeds_of_its_server(tmp_path, more, engine):
    found = fitted(tmp_path, PLAIN | more, **engine)
    assert among(found, PLAIN) == approx(PLAIN, rel=0.05)
    assert among(found, more) == approx(more, rel=0.2)  # a pass may straddle two readings


def test_another_ranks_prefill_is_not_taken_for_a_slow_step(tmp_path):
    found = fitted(tmp_path, PLAIN, True, dp_size=4, enable_dp_attention=True)
    assert found["step_ms"] + 3 * found["step_ms_per_request"] == approx(30 + 3 * 2, rel=0.05)


def test_a_result_without_its_requests_gives_the_plain_speeds(tmp_path):
    folder = virtual_run(LOAD, EngineSettings(dp_size=2), Speed(**PLAIN), tmp_path / "run")
    (tmp_path / "kept.json").write_bytes(to_json(result_of(folder)))
    assert fit_speeds(load_run(tmp_path / "kept.json")).costs == approx(PLAIN, rel=0.05)


def test_a_calibration_gives_the_speeds_of_its_server():
    more = {"prefill_halves_at": 50_000, "prefill_launch_ms": 60, "front_us_per_prompt_token": 10}
    speed = replace(Speed(**PLAIN, **more), step_ms_per_mtok=100, tokenizer_threads=8)
    found = calibrated_costs(
        virtual_calibration(Settings(conc=16), EngineSettings(dp_size=2), speed)
    )
    assert found.keys() >= PLAIN.keys() | more.keys()
    assert found == approx(among(asdict(speed), found), rel=0.1)


def test_a_microbenchmark_that_the_front_end_limited_is_not_taken_for_a_slow_step(tmp_path):
    """Its 128 streams had a token every 7.97 ms, while the server timed steps of 3.85 ms."""
    found = fit_speeds(load_run(unpack("calibrated", tmp_path) / "0-1")).costs
    assert found["step_ms"] + 128 * found["step_ms_per_request"] == approx(3.85, rel=0.1)
    assert found["front_us_per_token"] == approx(7970 / 128, rel=0.01)
