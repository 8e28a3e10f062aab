"""Test that a summary gives its answer first, and prints a repeated warning once."""

import contextlib
import json
import tarfile

import pytest

from tests.metrics.runs import any_result, changed, request, unanswered, write_run
from tests.support import ROOT, in_process
from treeplay.cli.terminal.answers import AnswerView
from treeplay.metrics.run import load_run
from treeplay.metrics.sweep import SearchAnswer, Sweep
from treeplay.reports.sweep import point_line, sweep_text
from treeplay.reports.terminal.notices import shared_warnings
from treeplay.reports.terminal.run import summary_text
from treeplay.store.codes import Code, Notice

NOT_FLUSHED = Notice(Code.CACHE_NOT_FLUSHED, "the server rejected the flush; start it in dev mode")


def labels_of(section):
    return [line[:19].strip() for line in section.splitlines() if line[0] != " "]


def unwrapped(text):
    return " ".join(text.split())


def run_with_refused_flush(path):
    write_run(path, [request()])
    run = load_run(path)
    run.result.set_validity([NOT_FLUSHED], [])
    return run


def test_a_run_opens_with_its_validity_and_its_headline_figures(tmp_path):
    write_run(tmp_path, [request()])
    headline, figures, *_, warnings = in_process("report", tmp_path).stdout.split("\n\n")
    assert headline.startswith("Valid run: concurrency 1 for 10.0 s")
    assert labels_of(figures) == [
        *("output", "TTFT", "TPOT", "per user", "prefix hit rate", "acceptance length")
    ]
    assert set(labels_of(warnings)) == {"warning"}


def test_an_invalid_run_says_so_first_and_then_why(tmp_path):
    write_run(tmp_path, [request(), unanswered("failed")])
    first, second, *_ = in_process("report", tmp_path).stdout.splitlines()
    assert first.startswith("INVALID run: ")
    assert second.startswith("invalid because    1 of 2 requests failed")


def test_the_gap_between_chunks_is_labelled_itl():
    gaps = {"mean": 20, "p50": 20, "p90": 30, "p99": 40, "max": 50}
    text = summary_text(changed(any_result(), chunk_gap_ms=gaps))
    assert "ITL p50 20.0 ms p90 30.0 ms p99 40.0 ms" in unwrapped(text)


def test_a_sweep_opens_with_its_validity_and_its_finding(tmp_path):
    write_run(tmp_path / "a", [request()])
    write_run(tmp_path / "b", [unanswered("failed")])
    finding = SearchAnswer("conc 1 meets the SLO", 1, None, True)
    sweep = Sweep(tmp_path, [load_run(tmp_path / name) for name in "ab"], finding=finding)
    assert sweep_text(sweep).splitlines()[:2] == [
        "Valid points: 1 of 2, with 1 INVALID",
        "conc 1 meets the SLO",
    ]


def test_a_sweep_says_where_its_ttft_is_only_a_lower_bound(tmp_path):
    write_run(tmp_path / "quick", [request()])
    write_run(tmp_path / "slow", [request(), *[unanswered("cancelled")] * 2])
    text = unwrapped(sweep_text(Sweep(tmp_path, [load_run(path) for path in tmp_path.iterdir()])))
    assert "slow ended with 2 requests still waiting for a first token" in text
    assert text.count("its TTFT is a lower bound") == 1


def test_simulator_flags_that_are_not_quoted_get_the_remedy():
    done = in_process("--workload", "1k1k", "--sim", "--sim-args", "--step-ms", 20)
    assert done.returncode == 2 and "--sim-args='--step-ms 20'" in done.stderr


def test_a_warning_that_points_share_is_printed_once_and_stays_in_each_result(tmp_path):
    for conc, requests in ((1, 3), (2, 5), (4, 30)):
        write_run(tmp_path / f"conc-{conc}", [request()] * requests, conc=conc)
    stored = []
    text = unwrapped(in_process("report", tmp_path).stdout)
    for conc in (1, 2):
        result = json.loads((tmp_path / f"conc-{conc}" / "result.json").read_text())
        stored.append(result["warnings"][result["warning_codes"].index("few_requests")])
    assert text.count(f"for conc-1, conc-2 (with the details of conc-1): {stored[0]}") == 1
    assert stored[1] not in text


def test_a_reason_that_points_share_is_printed_once(tmp_path):
    for conc in (1, 2):
        write_run(tmp_path / f"conc-{conc}", [unanswered("failed")], conc=conc)
    text = unwrapped(in_process("report", tmp_path).stdout)
    assert text.count("1 of 1 request failed") == 1
    assert "conc-1, conc-2 invalid: 1 of 1 request failed" in text


def test_only_the_code_decides_which_warnings_are_the_same():
    busy, unsteady = Notice(Code.CLIENT_BUSY, "text"), Notice(Code.NOT_STEADY, "text")
    old, older = Notice(Code.UNCLASSIFIED, "one"), Notice(Code.UNCLASSIFIED, "another")
    assert list(shared_warnings({"a": [busy, old], "b": [busy, unsteady, older]}, "points")) == [
        "warning for all 2 points: text",
        "warning for a: one",
        "warning for b: text",
        "warning for b: another",
    ]


def test_a_warning_that_launches_share_is_printed_once(tmp_path):
    with tarfile.open(ROOT / "tests" / "goldens" / "97b96f4" / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = min(tmp_path.rglob("ab.json")).parent
    results = list(folder.glob("*/result.json"))
    for path in results:
        result = json.loads(path.read_text())
        result["warnings"] = ["the client was busy"]
        result["invalid_reason_codes"] = []
        result["warning_codes"] = ["client_busy"]
        path.write_text(json.dumps(result))
    text = in_process("report", folder).stdout
    assert text.count("the client was busy") == 1
    assert f"warning for all {len(results)} launches: the client was busy" in text


@pytest.mark.parametrize("is_merged", [True, False])
def test_a_warning_from_before_the_load_is_repeated_only_on_another_stream(tmp_path, is_merged):
    run = run_with_refused_flush(tmp_path / "run")
    out = tmp_path / "out"
    errors = out if is_merged else tmp_path / "errors"
    with (
        out.open("a") as stdout,
        errors.open("a") as stderr,
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        view = AnswerView(as_json=False)
        view.warn_invalid(NOT_FLUSHED)
        view.warn_invalid(NOT_FLUSHED)  # The next point of a sweep gives the same warning.
        view.show(run)
    assert out.read_text().count(NOT_FLUSHED.text) == 1
    assert errors.read_text().count(NOT_FLUSHED.text) == 1
    assert ("cache not flushed (see the warning above)" in out.read_text()) == is_merged


def test_a_points_progress_line_does_not_repeat_the_warning_from_before_its_load(tmp_path):
    line = point_line("conc-1", run_with_refused_flush(tmp_path))
    assert line == "conc-1 invalid: cache not flushed (see the warning above)"


def test_a_dry_run_of_several_points_lists_a_skipped_trace_once(tmp_path):
    traces = [
        {"id": name, "requests": [{"in": tokens, "out": 1}]}
        for name, tokens in (("a", 20), ("b", 500))
    ]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, traces)))
    flags = "--conc", "1,2", "--max-context", 99, "--once", "--dry-run"
    text = in_process("--trace", path, *flags).stdout
    assert (text.count("Dry run at"), text.count("\nskipped: ")) == (2, 1)
    assert text.index("\nskipped: ") < text.index("The first requests")
