"""These tests read a run's page without a browser."""

import html
import random
import re
from importlib.metadata import distribution

import pytest

from tests.reports.html.runs import (
    charts_of,
    finished,
    page_of,
    record,
    text_of,
    unpacked,
    write_run,
)
from treeplay.cli.terminal.answers import AnswerView
from treeplay.experiments import outputs
from treeplay.reports.html import per_request
from treeplay.store.folder import RunFolder
from treeplay.store.manifest import ServerFacts
from treeplay.store.record import NS_PER_S


def dots_of(page):
    return next(chart["lines"] for chart in charts_of(page) if "uncached" in chart["x"]["unit"])


def bars_by_play(page):
    """Return each play's bars, without the fields before the request's number."""
    plays = {}
    for play, _, _, _, *bar in next(chart["bars"] for chart in charts_of(page) if "bars" in chart):
        plays.setdefault(play, []).append(bar)
    return plays


def test_the_script_is_plotlys_own_with_its_licence(tmp_path):
    page = page_of(write_run(tmp_path, [record()]))
    published = distribution("plotly").locate_file("plotly/package_data/plotly.min.js")
    assert unpacked(page)[-1] == published.read_bytes()
    assert b"Licensed under the MIT license" in unpacked(page)[-1][:200]
    assert "Plotly, Inc. (MIT License)" in text_of(page)


def test_the_policy_allows_two_scripts_and_no_source(tmp_path):
    page = page_of(write_run(tmp_path, [record()])).decode()
    policy = html.unescape(re.search('Content-Security-Policy" content="([^"]*)', page)[1])
    assert re.sub("'sha256-[^']*'", "HASH", policy) == (
        "default-src 'none'; script-src HASH HASH; style-src 'unsafe-inline'; "
        "base-uri 'none'; form-action 'none'"
    )


def test_a_small_run_is_drawn_whole(tmp_path):
    page = page_of(write_run(tmp_path, [record(0, 11, 100), record(1, 12.5, 250)]))
    assert bars_by_play(page)[1] == [[0, 2500, 250, 1250, 1000, 640, 50, True, "ok", None]]
    [dots] = dots_of(page)
    assert (dots["x"], dots["y"]) == ([360, 360], [100, 250])
    assert b"Sampled" not in page


def test_a_run_gives_its_speed_per_user(tmp_path):
    """After the first token, 49 came in a second."""
    assert "Per user, median 49.0 tok/s" in text_of(page_of(write_run(tmp_path, [record()])))


def test_the_slowest_requests_are_listed_with_their_trees(tmp_path):
    waiting = {"first_token_ns": None, "last_token_ns": None, "ended_ns": 20 * NS_PER_S}
    records = [
        record(1, ttft_ms=900, agent=2, agent_name="scout", request=7),
        record(2, ttft_ms=50, last_token_ns=15 * NS_PER_S, ended_ns=15 * NS_PER_S),
        record(3, outcome="cancelled", **waiting),
    ]
    text = text_of(page_of(write_run(tmp_path, records)))
    by_ttft, _, by_e2e = text.partition("Longest TTFT")[2].partition("Longest end to end")
    assert re.findall(r"#\d", by_ttft) == ["#3", "#1", "#2"]
    assert "#1 trace-1 scout, 7 1.00 900 1,900" in by_ttft
    assert re.findall(r"#\d", by_e2e) == ["#2", "#1"]
    assert "TTFT counts requests still waiting at the end. End to end counts only finished" in text


def test_a_slow_request_is_listed_even_if_its_tree_is_not_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(per_request, "_MAX_TREES", 1)
    page = page_of(write_run(tmp_path, [record(0, ttft_ms=200), record(1)]))
    assert list(bars_by_play(page)) == [0]
    assert b"disabled>#1</button>trace-1" in page


@pytest.mark.slow
def test_the_most_bars_with_long_names_that_do_not_compress_stay_under_10_mb(tmp_path):
    names = (random.Random(n).randbytes(300).decode("cp437") for n in range(100_000))
    records = [
        record(n // 14, request=n, agent=n, trace=next(names), agent_name=next(names))
        for n in range(42_000)
    ]
    page = page_of(write_run(tmp_path, records))
    assert sum(map(len, bars_by_play(page).values())) > 39_900
    assert len(page) < 10_000_000


def test_the_gap_from_ideal_to_measured_hit_rate_is_split_by_cause(tmp_path):
    """Of 1,000 tokens, 900 were sent before. That is 896 in whole pages, and 640 were cached."""
    page = page_of(write_run(tmp_path, [record()], facts=ServerFacts(page_size=64, ranks=1)))
    assert (
        "Ideal hit rate 90.00% Page rounding -0.40% Prefix still being computed 0.00% "
        "Prefix lost -25.60% evicted -25.60% routed to another rank 0.00% Other 0.00% "
        "Measured hit rate 64.00%"
    ) in text_of(page)


@pytest.mark.slow
def test_sampling_keeps_whole_trees_with_the_slowest_and_the_failed_and_says_so(tmp_path):
    records = [record(play, request=turn) for turn in range(5) for play in range(10_000)]
    records[7777] = record(7777, ttft_ms=5000)
    records[4242] = record(4242, outcome="failed", cause="HTTP 500")
    page = page_of(write_run(tmp_path, records))
    bars = bars_by_play(page)
    assert {7777, 4242} <= bars.keys()
    assert {len(each) for each in bars.values()} == {5}
    assert f"{5 * len(bars):,} of 50,000 requests, in {len(bars):,} of 10,000".encode() in page
    assert max(max(dots["y"]) for dots in dots_of(page)) == 5000
    assert b"Sampled: of 49,999 requests" in page


def test_a_tree_too_large_to_draw_keeps_its_slowest_requests(tmp_path, monkeypatch):
    monkeypatch.setattr(per_request, "_MAX_BARS", 3)
    monkeypatch.setattr(per_request, "_SLOWEST_LISTED", 2)
    page = page_of(write_run(tmp_path, [record(request=n, ttft_ms=n + 1) for n in range(9)]))
    assert [bar[0] for bar in bars_by_play(page)[0]] == [6, 7, 8]
    assert b"too large to draw whole" in page


def test_a_killed_run_shows_its_requests_in_flight_once_and_skips_a_torn_line(tmp_path):
    in_flight = [record(0, outcome="cancelled"), record(1, outcome="cancelled")]
    write_run(tmp_path, [record(0)], finished(in_flight=in_flight))
    with (tmp_path / "requests.jsonl").open("ab") as file:
        file.write(b'\n{"play": 1, "la')
    bars = bars_by_play(page_of(tmp_path))
    assert [[bar[-2] for bar in bars[play]] for play in (0, 1)] == [["ok"], ["cancelled"]]


def test_a_page_that_cannot_be_written_does_not_cost_the_result(tmp_path, capsys):
    (write_run(tmp_path, [record()]) / "report.html").mkdir()
    assert outputs.write_outputs(RunFolder(tmp_path), AnswerView(False)).result.requests.ok == 1
    assert (tmp_path / "result.json").exists()
    assert "report.html" in capsys.readouterr().err


def test_the_title_has_the_model_that_requests_named(tmp_path):
    gateway = ServerFacts(model="small", models=["small", "big"])
    page = page_of(write_run(tmp_path, [record()], facts=gateway, model="big"))
    assert b"<title>big at " in page
