from dataclasses import replace

from pytest import approx

from benchmarks.virtual_run import virtual_run
from tests.experiments.plan.runs import SPEED, call, result_of, run_once, write
from tests.support import EXAMPLE
from treeplay.experiments.plan.planner import CachedTraceSet
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed

STEPS_OF_10_MS = replace(SPEED, step_ms=10)


def test_a_virtual_run_gives_the_figures_worked_by_hand(tmp_path):
    trace = write(tmp_path, [call(0, range(10), out=101), call(5, range(20), out=101)])
    result = result_of(run_once(trace, speed=STEPS_OF_10_MS))
    assert (result["valid"], result["simulated"], result["warnings"]) == (True, True, [])
    # Twice a pass of 1.01 s and 100 steps, with 5 s between.
    assert result["window"]["seconds"] == approx(9.02)
    assert result["output_tok_s"] == approx(202 / 9.02)
    assert (result["ttft_ms"]["mean"], result["tpot_ms"]["mean"]) == approx((1010, 10))
    assert result["prefix_hit"]["rate"] == result["server_metrics"]["hit_rate"] == 1000 / 3000


def test_only_the_tokens_inside_the_window_count_and_the_rest_is_cancelled(tmp_path):
    trace = write(tmp_path, [call(0, range(10), out=5000)])
    settings = Settings(trace=str(trace), duration=3.505, grace=2, start_range=(0, 0))
    result = result_of(virtual_run(settings, EngineSettings(), STEPS_OF_10_MS, tmp_path / "run"))
    assert result["tokens"]["output"] == 1 + 249  # the first token comes at 1.01 s
    assert result["requests"] == {"ok": 0, "failed": 0, "cancelled": 1}


def test_a_refused_request_is_recorded_as_failed(tmp_path):
    trace = write(tmp_path, [call(0, range(1)), call(1, range(10))])
    result = result_of(run_once(trace, flags={"max_context": 0}, context_length=500))
    assert [(f["cause"], f["count"]) for f in result["failures"]] == [("context overflow", 1)]


def test_a_cached_trace_set_gives_the_same_run_again_without_its_file(tmp_path):
    trace = tmp_path / "trace.jsonl"
    trace.write_bytes(EXAMPLE.read_bytes())
    settings, trace_set = (
        Settings(trace=str(trace), conc=8, duration=60),
        CachedTraceSet(str(trace)),
    )

    def records(name):
        folder = virtual_run(settings, EngineSettings(), Speed(), tmp_path / name, trace_set)
        return [record for batch in folder.records() for record in batch]

    first = records("first")
    trace.unlink()
    assert len(first) > 8
    assert records("second") == first


def test_the_version_and_flags_given_reach_the_manifest(tmp_path):
    settings = Settings(trace=str(EXAMPLE), duration=1)
    folder = virtual_run(settings, EngineSettings(), Speed(), tmp_path, None, "9.9", {"moe": False})
    server = folder.manifest.server
    assert (server.version, server.flags["moe"], server.ranks) == ("9.9", False, 8)
