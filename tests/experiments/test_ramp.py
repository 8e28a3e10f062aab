from pathlib import Path

import pytest

from tests.metrics.runs import any_result, changed
from treeplay.experiments.strategies.ramp import find_knee, stop_reason
from treeplay.metrics.run import Run

MISSED = {"met": False, "limits": {}, "goodput": {"requests_s": 0, "output_tok_s": 0, "share": 0}}


def step(conc, queued=0, kv_usage=0.1, hit=0.9, evicted=0, failed=0.0, ttft_ms=50, **fields):
    """Return a step, healthy by default. With `queued=None`, the server reports no gauges."""
    rank = {"queued": [99, queued], "running": [0, conc], "kv_usage": [1, kv_usage]}
    result = {
        "valid": failed <= 0.1,
        "invalid_reasons": ["too many failed"],
        "settings__conc": conc,
        "failure_rate": failed,
        "failures": [{"cause": "HTTP 503", "count": 1, "first_s": 0, "message": ""}],
        "output_tok_s": 100 * conc,
        "ttft_from_due_ms__p50": ttft_ms,
        "prefix_hit__rate": hit,
        "prefix_hit__ideal": 0.92,
        "server_metrics__counters__evicted_tokens": evicted,
        "server_metrics__series": {"t_s": [-1, 5], "ranks": {} if queued is None else {"0": rank}},
    }
    return Run(Path(), changed(any_result(), **result | fields))


def knee_of(*steps):
    knee = find_knee(list(steps), "conc")
    return knee.load, knee.gave_way


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (step(32, queued=20), "queue"),
        (step(32, queued=None, ttft_ms=900), "queue"),
        (step(32, concurrency__never_started=7), "queue"),
        (step(32, queued=20, hit=0.4, evicted=10**6), "cache"),
        (step(32, queued=None, hit=0.4, evicted=None), "cache"),
        (step(32, queued=20, kv_usage=0.97), "cache"),
        (step(32, queued=20, hit=0.4, evicted=0), "queue"),
        (step(32, queued=20, failed=0.5), "errors"),
        (step(32, failed=0.05), "errors"),
        (step(32, valid=False, workload__fingerprint=None), "errors"),
        (step(32, output_tok_s=1650, tpot_ms__p50=19), "decode"),
        (step(32, slo=MISSED), "other"),
        (step(32, valid=False, invalid_reasons=["the server stalled"]), "other"),
    ],
)
def test_what_saturated_is_named(last, cause):
    assert knee_of(step(8), step(16), last) == (16, cause)


def test_a_ramp_that_never_saturates_has_no_knee():
    assert knee_of(step(8), step(16, evicted=10**6), step(32, queued=2)) == (None, None)


def test_the_first_thing_to_saturate_is_named():
    assert knee_of(step(8), step(16, queued=9), step(32, failed=0.5)) == (8, "queue")


def test_a_step_that_later_ones_recover_from_is_no_knee():
    assert knee_of(step(4), step(8, queued=9), step(16), step(32, queued=9)) == (16, "queue")


def test_a_first_step_that_fails_leaves_the_knee_unknown():
    assert knee_of(step(8, failed=0.5)) == (None, "errors")


def test_an_interrupted_step_is_not_judged():
    assert knee_of(step(8), step(16, status="interrupted", valid=False)) == (None, None)


def test_only_the_threshold_or_a_missed_slo_stops_a_ramp():
    steps = [step(8, queued=50, failed=0.05), step(8, failed=0.5), step(8, slo=MISSED)]
    assert [stop_reason(each) for each in steps] == [None, "too many failed", "the SLO was missed"]
