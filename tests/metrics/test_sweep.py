import csv
import io

import pytest

from tests.metrics.runs import request, unanswered, write_run
from tests.reports.html.runs import text_of
from treeplay import open_sweep
from treeplay.errors import InputError
from treeplay.metrics.run import load_runs
from treeplay.reports.html.sweep import sweep_page
from treeplay.reports.spreadsheet import sweep_csv
from treeplay.reports.sweep import sweep_text
from treeplay.store.manifest import ServerFacts


def test_runs_are_told_apart_by_the_labels_that_differ(tmp_path):
    for name, conc, tp in [("a/x", 64, "8"), ("b", 8, "8"), ("c", 8, "4"), ("d", 8, "4")]:
        write_run(tmp_path / name, [request()], conc=conc, label={"image": "v1", "tp": tp})
    (tmp_path / "latest").symlink_to(tmp_path / "d")
    found = [(run.config, run.result.settings.conc) for run in load_runs(tmp_path)]
    assert found == [("tp=4", 8), ("tp=4", 8), ("tp=8", 8), ("tp=8", 64)]


def test_a_missed_slo_shows_the_figure_that_was_judged(tmp_path):
    """Of four requests, the p90 by nearest rank is the slowest, where the table interpolates."""
    records = [request(ttft_ms) for ttft_ms in (100, 100, 100, 200)]
    for conc in (1, 2):
        write_run(tmp_path / str(conc), records, conc=conc, slo={"ttft_p90_ms": 180})
    sweep = open_sweep(tmp_path)
    assert sweep.runs[0].result.ttft_ms.p90 == pytest.approx(170)
    for text in (sweep_text(sweep), sweep_page(sweep).decode()):
        assert "missed the SLO: ttft_p90 was 200 ms against a limit of 180" in text


def test_runs_that_differ_only_in_server_flags_are_named_by_them(tmp_path):
    for seed, (name, chunk) in enumerate({"a": 2048, "b": 2048, "c": 8192}.items()):
        facts = ServerFacts(flags={"chunked_prefill_size": chunk, "random_seed": seed, "tp": 8})
        write_run(tmp_path / name, [request()], facts=facts)
    assert {run.path.name: run.config for run in load_runs(tmp_path)} == {
        "a": "usual flags",
        "b": "usual flags",
        "c": "chunked_prefill_size=8192",
    }


def test_the_page_gives_each_warning_once_with_its_points(tmp_path):
    for conc in (1, 2):
        write_run(tmp_path / str(conc), [request()], conc=conc)
    text = text_of(sweep_page(open_sweep(tmp_path)))
    assert text.count("conc 1; conc 2: the window has only 1 request,") == 1


def test_a_run_without_a_result_is_summarised(tmp_path):
    write_run(tmp_path, [request(tokens=50)])
    (tmp_path / "result.json").unlink()
    assert load_runs(tmp_path)[0].result.output_tok_s == pytest.approx(5)


def test_a_folder_without_runs_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no run"):
        load_runs(tmp_path)


def test_the_frontier_holds_the_valid_points_that_none_beats_on_both_counts(tmp_path):
    write_run(tmp_path / "quick", [request(tpot_ms=5)], gpus=1)
    write_run(tmp_path / "full", [request(tpot_ms=20)] * 4, gpus=1)
    write_run(tmp_path / "more-gpus", [request(tpot_ms=20)] * 6, gpus=2)
    write_run(tmp_path / "invalid", [request(tpot_ms=1), unanswered("failed")] * 9, gpus=1)
    rows = open_sweep(tmp_path).rows()
    assert {row["path"] for row in rows if row["on_frontier"]} == {"quick", "full"}


def test_labels_and_names_stay_text_in_a_spreadsheet(tmp_path):
    write_run(tmp_path / "@a", [request()], label={"=1+1": 'x,"y\nz'})
    write_run(tmp_path / "b", [request()])
    text = sweep_csv(open_sweep(tmp_path)).decode()
    row = list(csv.DictReader(io.StringIO(text)))[1]
    assert (row["path"], row["config"], row["conc"]) == ("'@a", "'=1+1=x,\"y\nz", "1")


def test_runs_that_are_not_comparable_get_a_warning(tmp_path):
    write_run(tmp_path / "a", [request()], workload="1k1k", version="1")
    write_run(tmp_path / "b", [request()], workload="8k1k", version="2")
    workloads, servers = open_sweep(tmp_path).warnings
    assert "--workload: 1k1k, 8k1k" in workloads and "version" in servers
