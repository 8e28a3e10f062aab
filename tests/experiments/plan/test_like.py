import json
import shutil
from pathlib import Path

import pytest
from pytest import approx

from benchmarks.virtual_run import virtual_run
from tests.experiments.plan.runs import call, result_of, write
from tests.recorded import unpack
from tests.support import EXAMPLE, public_trace, treeplay
from treeplay.cli.commands.plan import main
from treeplay.errors import InputError
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed

SERVER = EngineSettings(
    dp_size=2,
    page_size=16,
    context_length=70_000,
    max_total_tokens=96_000,
    enable_hierarchical_cache=True,
    hicache_ratio=0.75,
    hicache_write_policy="write_back",
    max_running_requests=6,
    chunked_prefill_size=4096,
)
LOAD = Settings(
    trace=str(EXAMPLE), conc=12, duration=30, grace=2, seed=7, time_scale=0.2, max_output=300
)


@pytest.fixture
def plan(capsys):
    def made(*words):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return made


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = virtual_run(LOAD, SERVER, Speed(), tmp_path_factory.mktemp("run"))
    (folder.path / "result.json").write_text(json.dumps(result_of(folder)))
    return folder.path


def result_in(run):
    return json.loads((run / "result.json").read_text())


def edited(run, folder, edit):
    result = result_in(run)
    edit(result)
    shutil.copytree(run, folder / "edited")
    (folder / "edited/result.json").write_text(json.dumps(result))
    return folder / "edited"


def assert_predicts(point, result, hit=0.03, speed=0.1):
    assert point["rate"] == approx(result["prefix_hit"]["rate"], abs=hit)
    assert point["speed"]["output_tok_s"] == approx(result["output_tok_s"], rel=speed)
    assert point["speed"]["tpot_ms"]["mean"] == approx(result["tpot_ms"]["mean"], rel=speed)


def test_whatever_is_not_given_comes_from_the_run(plan, run):
    made = plan("--like", run, "--template-tokens", 0)
    assert made["like"]["server"] == {
        "dp_size": 2,
        "page_size": 16,
        "max_running_requests": 6,
        "chunked_prefill_size": 4096,
        "context_length": 69_998,
        "hicache_ratio": 0.75,
        "hicache_write_policy": "write_back",
        "max_total_tokens": 96_000,
    }
    names = ("trace", "conc", "duration", "grace", "seed", "time_scale", "max_output")
    assert made["like"]["load"] == {name: getattr(LOAD, name) for name in names}
    [curve] = made["curves"]
    [own] = [point for point in curve["points"] if point["device_tokens"] == 96_000]
    assert own["host_tokens"] == 72_000 and own["by_tier"]["host"] > 0
    assert_predicts(own, result_in(run), hit=0.01, speed=0.02)


def test_flags_win_and_displace_what_they_contradict(plan, run, tmp_path):
    trace = write(tmp_path, [call(0, range(900), out=5)])
    flags = "--once --conc 1 --dp-size 1 --host-tokens 0 --device-tokens 200k --max-context 100k"
    made = plan(trace, "--like", run, *flags.split(), "--step-ms", 7)
    assert (made["settings"]["dp_size"], made["settings"]["duration"]) == (1, None)
    assert (made["settings"]["step_ms"], made["settings"]["page_size"]) == (7, 16)
    assert [(p["host_tokens"], p["requests"]) for p in made["curves"][0]["points"]] == [(0, 1)]
    assert not {"dp_size", "hicache_ratio", "context_length"} & made["like"]["server"].keys()


def test_the_run_itself_is_simulated_only_with_its_own_trace(plan, run, tmp_path):
    def slower(result):
        result["output_tok_s"] /= 2

    made = plan("--like", edited(run, tmp_path, slower), "--device-tokens", "1M", "--conc", 1)
    assert [each["name"] for each in made["like"]["check"] if not each["is_close"]] == [
        "output tok/s"
    ]
    assert any("does not reproduce the run's own output" in text for text in made["warnings"])
    other = write(tmp_path, [call(0, range(9), out=50)])
    assert plan(other, "--like", run, "--device-tokens", "1M")["like"]["check"] == []


@pytest.mark.parametrize(
    ("server", "taken"),
    [
        ({"disable_radix_cache": True}, {"disable_radix_cache": True}),
        ({"attn_dp_size": 2}, {"enable_dp_attention": True, "max_running_requests": 3}),
        ({"load_balance_method": "round_robin"}, {"affinity": False}),
        ({"hicache_size": 5}, {"host_tokens": 72_000}),  # by the server's gauge
    ],
)
def test_sglangs_flags_are_understood(plan, run, tmp_path, server, taken):
    like = edited(run, tmp_path, lambda result: result["server"]["flags"].update(server))
    made = plan("--like", like, "--device-tokens", "1M", "--conc", 1)
    assert made["like"]["server"].items() >= taken.items()


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda r: r.update(valid=False, invalid_reasons=["it broke"]), "mislead: it broke"),
        (lambda r: r["server"].update(kv_pool_tokens=None), "did not report its KV pool"),
        (lambda r: r["server"].update(context_tokens=95_998, flags={}), "give --max-context"),
    ],
)
def test_a_run_that_fits_badly_gets_a_warning(plan, run, tmp_path, edit, words):
    made = plan("--like", edited(run, tmp_path, edit), "--device-tokens", "1M", "--conc", 1)
    assert words in " ".join(made["warnings"])


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (
            lambda r: r["server"].update(is_split=True),
            "uses prefill/decode \\(PD\\) disaggregation",
        ),
        (lambda r: r["server_metrics"]["series"].update(ranks={}), "run it with --calibrate"),
        (lambda r: r["settings"].update(trace="/gone.jsonl"), "not at /gone.jsonl; name one"),
    ],
)
def test_a_run_that_does_not_fit_is_refused(plan, run, tmp_path, edit, words):
    with pytest.raises(InputError, match=words):
        plan("--like", edited(run, tmp_path, edit))


def test_a_calibration_gives_speeds_and_says_how_far_they_were_timed(plan, tmp_path):
    trace = write(tmp_path, [call(0, range(1000), out=50)])
    made = plan(trace, "--like", unpack("calibrated", tmp_path) / "0-1", "--once", "--conc", 1)
    assert "fitted to the calibration" in made["speed_basis"]
    assert made["like"]["load"] == {}
    assert "mean of 100,000 tokens, and were timed only up to 16,384" in made["warnings"][0]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--conc 128 --duration 60 --hicache-ratio 0"])
def test_a_run_on_a_gpu_predicts_the_same_server_with_a_small_cache(tmp_path, flags):
    runs, trace = unpack("small", tmp_path), public_trace("weka-607.jsonl.zst")
    flags = f"--max-total-tokens 6M --json {flags}".split()
    [curve] = json.loads(treeplay("plan", trace, "--like", runs / "same-3", *flags).stdout)[
        "curves"
    ]
    assert_predicts(curve["points"][0], result_in(runs / "small-cache"))


@pytest.mark.slow
def test_a_large_models_calibration_alone_predicts_its_replay(plan, tmp_path):
    def untimed(result):
        result["server_metrics"]["series"]["ranks"] = {}

    run = Path(unpack("large", tmp_path), "same-2b")
    made = plan("--like", edited(run, tmp_path, untimed), "--max-total-tokens", "400k")
    assert "fitted to the calibration" in made["speed_basis"]
    assert_predicts(made["curves"][0]["points"][0], result_in(run), speed=0.15)


@pytest.mark.parametrize(("flags", "gpus"), [((), 8), (("--dp-size", 3), 12), (("--gpus", 5), 5)])
def test_each_dp_rank_keeps_its_share_of_the_runs_gpus(run, plan, tmp_path, flags, gpus):
    def edit(result):
        result["per_gpu"]["gpus"] = 8
        result["settings"] |= {"slo": {"ttft_p90_ms": 60_000}, "gpu_price": 3}

    found = plan("--like", edited(run, tmp_path, edit), "--max-total-tokens", "96k", *flags)
    [sizing] = found["sizing"]
    assert sizing["sessions_per_gpu"] == approx(12 / gpus)
    assert sizing["met"]["cost"]["per_session_hour"] == approx(3 * gpus / 12)
