"""What a run's page holds, read without a browser."""

import hashlib
import re
from importlib.metadata import distribution

from tests.reports.html.runs import charts_of, finished, page_of, record, write_run
from treeplay.cli import outputs
from treeplay.reports.html import requests
from treeplay.servers.facts import ServerFacts
from treeplay.store.folder import RunFolder


def drawn(page, kind):
    return next(chart for chart in charts_of(page) if chart.get("kind") == kind)


def bars_by_play(page):
    return {
        tree["play"]: [bar for agent in tree["agents"].values() for bar in agent["bars"]]
        for tree in drawn(page, "trees")["trees"]
    }


def test_the_chart_library_is_uplot_as_published_and_brings_no_other_package():
    carrier = distribution("youplot")
    script = carrier.locate_file("youplot/vendor/uplot.iife.min.js").read_bytes()
    # Of dist/uPlot.iife.min.js in uPlot's own release 1.6.31.
    published = "2d27e8ad3d228164525ce213f9dc716f39b4e3aee0cc773fb3491c96cf4921a2"
    assert hashlib.sha256(script).hexdigest() == published
    assert not carrier.requires


def test_a_small_run_is_drawn_whole(tmp_path):
    page = page_of(write_run(tmp_path, [record(0, 11, 100), record(1, 12.5, 250)]))
    assert bars_by_play(page)[1] == [[0, 2500, 250, 1250, 1000, 640, 50, 1, "ok"]]
    [dots] = drawn(page, "dots")["series"]
    assert (dots["x"], dots["y"]) == ([360, 360], [100, 250])
    assert b"Thinned" not in page
    assert b"Leon Sorokin" in page


def test_the_gap_from_ideal_to_real_hit_is_split_by_cause(tmp_path):
    """Of 1,000 tokens, 900 were sent before. That is 896 in whole pages, and 640 were cached."""
    page = page_of(write_run(tmp_path, [record()], facts=ServerFacts(page_size=64, ranks=1)))
    text = re.sub(r"(<[^>]*>|\s)+", " ", page.decode())
    assert (
        "Ideal hit 90.00% Page rounding -0.40% Still being computed 0.00% Lost -25.60% "
        "evicted -25.60% routed elsewhere 0.00% Other 0.00% Real hit 64.00%"
    ) in text


def test_thinning_keeps_whole_trees_with_the_slowest_and_the_failed_and_says_so(tmp_path):
    records = [record(play, request=turn) for turn in range(5) for play in range(10_000)]
    records[7777] = record(7777, ttft_ms=5000)
    records[4242] = record(4242, outcome="failed", cause="HTTP 500")
    page = page_of(write_run(tmp_path, records))
    bars = bars_by_play(page)
    assert {7777, 4242} <= bars.keys()
    assert {len(each) for each in bars.values()} == {5}
    assert f"{5 * len(bars):,} of 50,000 requests, in {len(bars):,} of 10,000".encode() in page
    assert max(max(series["y"]) for series in drawn(page, "dots")["series"]) == 5000
    assert b"Thinned: of 49,999 requests" in page
    assert len(page) < 3_000_000


def test_a_tree_too_large_to_draw_keeps_its_slowest_requests(tmp_path, monkeypatch):
    monkeypatch.setattr(requests, "_MOST_BARS", 3)
    page = page_of(write_run(tmp_path, [record(request=n, ttft_ms=n + 1) for n in range(9)]))
    assert [bar[0] for bar in bars_by_play(page)[0]] == [6, 7, 8]
    assert b"too large to draw whole" in page


def test_a_killed_run_shows_its_requests_in_flight_once_and_skips_a_torn_line(tmp_path):
    in_flight = [record(0, outcome="cancelled"), record(1, outcome="cancelled")]
    write_run(tmp_path, [record(0)], finished(in_flight=in_flight))
    with (tmp_path / "requests.jsonl").open("ab") as file:
        file.write(b'\n{"play": 1, "la')
    bars = bars_by_play(page_of(tmp_path))
    assert [[bar[-1] for bar in bars[play]] for play in (0, 1)] == [["ok"], ["cancelled"]]


def test_a_page_that_cannot_be_written_does_not_cost_the_result(tmp_path, capsys):
    (write_run(tmp_path, [record()]) / "report.html").mkdir()
    assert outputs.write_outputs(RunFolder(tmp_path))["requests"]["ok"] == 1
    assert (tmp_path / "result.json").exists()
    assert "report.html" in capsys.readouterr().err
