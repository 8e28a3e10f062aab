import json
import math

import numpy as np
import pytest
from pytest import approx

from benchmarks.virtual_run import virtual_run
from tests.experiments.plan.runs import call, result_of, write
from tests.support import EXAMPLE, in_process, public_trace
from treeplay.experiments.plan.planner import find_collapse
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.store.plan import CurvePoint, PredictedHit


def plan(trace, flags=""):
    done = in_process("plan", trace, "--json", *flags.split())
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def two_sessions(tmp_path):
    """They take turns, with 4,400 prompt tokens in all. Each can reuse 1,000."""
    return write(tmp_path, *[[call(0, range(10)), call(t, range(12))] for t in (5, 6)])


def test_the_hit_needs_room_for_all_live_sessions_on_one_tier(two_sessions):
    curves = plan(two_sessions, "--once --conc 1,2 --max-total-tokens 1300,3k --host-tokens 0,3k")
    hit = 2000 / 4400
    on_device, on_host, nowhere = (
        {"device": d, "host": h} for d, h in [(hit, 0), (0, hit), (0, 0)]
    )
    assert {
        (c["conc"], c["host"]): [p["by_tier"] for p in c["points"]] for c in curves["curves"]
    } == {
        (1, "no host tier"): [on_device, on_device],
        (2, "no host tier"): [nowhere, on_device],
        (1, "host tier of 3k"): [on_device, on_device],
        (2, "host tier of 3k"): [on_host, on_device],
    }


def test_the_chat_template_takes_room(two_sessions):
    def rate(template_tokens):
        flags = f"--once --conc 2 --max-total-tokens 2500 --template-tokens {template_tokens}"
        return plan(two_sessions, flags)["curves"][0]["points"][0]["rate"]

    # Both sessions fit, until a template of 150 tokens a message adds more than a quarter.
    assert rate(0) == 2000 / 4400 > rate(150)


def test_a_device_too_small_for_any_trace_has_no_rate(two_sessions):
    point = plan(two_sessions, "--once --conc 2 --device-tokens 500")["curves"][0]["points"][0]
    assert (point["rate"], point["traces_left_out"]) == (None, 2)


@pytest.mark.slow
def test_each_point_is_the_hit_of_a_run_at_that_size(tmp_path):
    flags = "--conc 16 --dp-size 2 --duration 120 --hicache-ratio 0 --template-tokens 0"
    curve = plan(EXAMPLE, flags)["curves"][0]
    settings = Settings(trace=str(EXAMPLE), conc=16, duration=120)
    for point in curve["points"]:
        size = point["device_tokens"]
        engine = EngineSettings(dp_size=2, page_size=1, max_total_tokens=size)
        hit = result_of(virtual_run(settings, engine, Speed(), tmp_path / str(size)))["prefix_hit"]
        assert (point["rate"], point["ideal"]) == approx((hit["rate"], hit["ideal"]))


@pytest.mark.parametrize("front_us", [0, 2])
def test_the_speed_is_that_of_a_run_which_streams_every_token(tmp_path, front_us):
    """The planner's own chunks are long, and the window cuts through them."""
    speeds = (
        f"--step-ms 9 --prefill-tok-s 4e4 --accept-length 1 --front-us-per-prompt-token {front_us}"
    )
    trace = write(tmp_path, [call(0, range(100), out=180), call(3, range(120), out=900)])
    flags = "--conc 1 --duration 6 --grace 1 --start-range 0,0 --hicache-ratio 0 --device-tokens 1M"
    speed = plan(trace, f"{flags} {speeds}")["curves"][0]["points"][0]["speed"]
    # A pass takes 9 ms and 25 us a new token, and a step 9.25 ms.
    ttfts = 259 + 10 * front_us, 59 + 12 * front_us
    second_ms = ttfts[0] + 179 * 9.25 + 3000 + ttfts[1]
    assert speed["output_tok_s"] == approx((180 + 1 + (6000 - second_ms) // 9.25) / 6)
    assert speed["ttft_ms"]["mean"] == approx(sum(ttfts) / 2)
    assert speed["tpot_ms"]["p50"] == approx(9.25, rel=0.01)


def test_default_speeds_give_no_figures_and_given_ones_are_shown(two_sessions, tmp_path):
    flags = ["--once", "--conc", "2", "--max-total-tokens", "3k", "--step-ms", "10"]
    text = in_process("plan", two_sessions, *flags).stdout
    assert "only defaults" in text and "TTFT mean" not in text
    flags += ["--prefill-tok-s", "1000", "--out", tmp_path / "plan"]
    text = in_process("plan", two_sessions, *flags).stdout
    # Prefills of 1,010 ms, one of them after the other, and then twice 210 ms.
    assert ["TTFT", "mean,", "ms", "862", "862"] in [line.split() for line in text.splitlines()]
    assert "--accept-length 2.5" in text
    assert "<td>862</td>" in (tmp_path / "plan/plan.html").read_text()


def test_the_template_can_push_a_request_over_the_context(two_sessions):
    def requests(template_tokens):
        flags = "--once --conc 2 --context-length 1210 --device-tokens 9k --template-tokens"
        return plan(two_sessions, f"{flags} {template_tokens}")["curves"][0]["points"][0][
            "requests"
        ]

    assert (requests(0), requests(20)) == (4, 2)


def test_a_write_back_tier_in_gb_adds_to_the_device(two_sessions):
    def point(policy):
        flags = "--once --conc 2 --kv-bytes-per-token 1MB --device-tokens 1.3GB --hicache-size 1.25"
        made = plan(two_sessions, f"{flags} --template-tokens 0 --hicache-write-policy {policy}")
        return made["curves"][0]["points"][0]

    back = point("write_back")
    assert [back[key] for key in ("device_tokens", "host_tokens", "host_gb")] == [1300, 1250, 1.25]
    assert (back["rate"], point("write_through")["rate"]) == (1000 / 4400, 0)


@pytest.mark.parametrize(
    ("rates", "tokens", "words"),
    [
        ([0.1, 0.85, 0.9], 400_000, "below 400k"),  # 95% of 0.9 is 0.855
        ([0.1, 0.86, 0.9], 100_000, "below 100k"),
        ([0.9, 0.72, 0.9], 400_000, "below 400k"),
        ([0.9, 0.9, 0.9], None, "not down to 25k"),
        ([0.1, 0.2, 0.8], None, "even at 400k"),
        ([None, None, None], None, "no hits to lose"),
    ],
)
def test_the_collapse_is_where_a_twentieth_of_the_hits_is_first_lost(rates, tokens, words):
    sizes = (25_000, 100_000, 400_000)
    points = [
        CurvePoint(rate, rate and 0.92, size, 0, None, 1, 0)
        for size, rate in zip(sizes, rates, strict=True)
    ]
    assert find_collapse(points, PredictedHit(0.9, 0.92)) == (tokens, words)


def test_the_automatic_sizes_span_the_collapse_of_real_traces():
    flags = "--conc 32 --hicache-ratio 0"
    curve = plan(public_trace("weka-607.jsonl.zst"), flags)["curves"][0]
    assert curve["points"][0]["rate"] < 0.5 < 0.9 < curve["points"][-1]["rate"]
    assert curve["points"][0]["device_tokens"] < curve["collapse_tokens"]


def test_the_text_has_a_table_a_chart_and_what_is_left_out(two_sessions):
    flags = ["--once", "--conc", "2", "--max-total-tokens", "1300,3k", "--hicache-ratio", "3"]
    text = in_process("plan", "--trace", two_sessions, *flags).stdout
    rows = [line.split() for line in text.splitlines()]
    assert ["2", "45.5%", "45.5%", "45.5%", "not", "down", "to", "1300"] in rows
    assert ["from", "host", "45.5%", "0.0%"] in rows
    assert ["1300", "|" + "+" * 18, "|", "45.5%"] in rows
    assert "Sliding-window" in text


def test_out_writes_the_plan_once(two_sessions, tmp_path):
    out = tmp_path / "plan"
    printed = plan(two_sessions, f"--once --conc 2 --out {out}")
    assert json.loads((out / "plan.json").read_text()) == printed
    assert "Cache plan" in (out / "plan.html").read_text()
    assert "already holds a plan" in in_process("plan", two_sessions, "--out", out).stderr


def test_a_malformed_trace_among_later_ones_is_reported(tmp_path):
    trace = write(tmp_path, *[[call(0, range(10))]] * 4, [{"in": -1}])
    assert "trace.jsonl:5" in plan(trace, "--once --conc 1")["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--hicache-ratio 0.5", "more than 1"),
        ("--max-total-tokens 10 --page-size 64", "must be at least --page-size"),
        ("--max-total-tokens 40GB", "give --kv-bytes-per-token"),
        ("--trace other.jsonl", "name one trace"),
        ("--max-context 5", "too long"),
    ],
)
def test_bad_flags_get_one_message(flags, words):
    done = in_process("plan", EXAMPLE, *flags.split())
    assert (done.returncode, words in done.stderr) == (2, True)


def test_the_marked_size_is_simulated_and_within_a_tenth_of_one_that_loses_hits(two_sessions):
    """The second prompt of 1,000 tokens must leave the first in place, which takes over 2,000."""
    flags = "--once --conc 2 --template-tokens 0 --hicache-ratio 0 --max-total-tokens 1300,1M"
    [curve] = plan(two_sessions, flags)["curves"]
    assert [point["device_tokens"] for point in curve["points"]] == [1300, 1_000_000]
    rates = {point["device_tokens"]: point["rate"] for point in curve["extra_points"]}
    marked = curve["collapse_tokens"]
    below = max(size for size in rates if size < marked)
    assert 2000 <= marked <= 1.1 * min(below, 2200)
    assert rates[marked] >= 0.95 * 2000 / 4400 > rates[below]


def test_a_straight_line_between_sizes_stays_near_the_model_far_below_the_marked_size():
    flags = "--conc 32 --duration 30 --hicache-ratio 0 --device-tokens"
    [curve] = plan(EXAMPLE, f"{flags} 30k,2M")["curves"]
    drawn = sorted(
        (math.log(point["device_tokens"]), point["rate"])
        for point in curve["points"] + curve["extra_points"]
    )
    [direct] = plan(EXAMPLE, f"{flags} 100k")["curves"][0]["points"]
    read_off = np.interp(math.log(100_000), *zip(*drawn, strict=True))
    assert read_off == approx(direct["rate"], abs=0.1)


@pytest.mark.parametrize(
    ("flag", "source"),
    [("--max-context", "--max-context"), ("--context-length", "the server's context")],
)
def test_the_cache_is_blamed_only_for_traces_that_the_context_allows(tmp_path, flag, source):
    trace = write(tmp_path, *([call(0, range(blocks))] for blocks in (5, 15, 50)))
    flags = f"--once --conc 1 --hicache-ratio 0 {flag} 3000 --device-tokens"
    made = plan(trace, f"{flags} 1k,2k,9k")
    counts = [
        (point["traces_left_out"], point["traces_too_long_for_pool"])
        for point in made["curves"][0]["points"]
    ]
    assert counts == [(2, 1), (1, 0), (1, 0)]
    assert made["warnings"] == [
        f"{source} of 3,000 tokens leaves out 1 of the 3 traces read, at every cache size"
    ]
    for sizes, is_blamed in {"1k,9k": True, "2k,9k": False}.items():
        out = tmp_path / sizes
        text = in_process("plan", trace, *flags.split(), sizes, "--out", out).stdout
        for report in (text, (out / "plan.html").read_text()):
            assert ("too small to hold" in report, "0.0%*" in report) == (is_blamed, is_blamed)
