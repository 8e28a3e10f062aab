"""Test the sessions per GPU, their cost, and the chart that they are read from."""

import pytest
from pytest import approx

from tests.metrics.runs import request, unanswered, write_run
from treeplay import open_sweep
from treeplay.reports.frontier import Frontier
from treeplay.reports.html.sweep import sweep_page
from treeplay.reports.image import frontier_figure, frontier_images
from treeplay.reports.sweep import sweep_markdown, sweep_text
from treeplay.store.codes import Code, Notice

SLO = {"tpot_p90_ms": 20}


def sweep_of(top, tpot_by_conc, **flags):
    """Each session gets one reply of 100 tokens to a prompt of 100, in a window of 10 s."""
    for conc, tpot_ms in tpot_by_conc.items():
        records = [request(tpot_ms=tpot_ms, tokens=100)] * conc
        name = f"{flags.get('label', {}).values()}{conc}".encode().hex()
        write_run(top / name, records, conc=conc, **{"slo": SLO, "gpus": 4} | flags)
    return open_sweep(top)


def test_the_cost_of_a_run(tmp_path):
    """4 GPUs at 1.80 cost 7.20 an hour, in which 8 sessions get 80 x 3,600 = 288,000 tokens."""
    sweep = sweep_of(tmp_path, {8: 10}, gpu_price=1.8)
    [run] = sweep.runs
    assert sweep_page(sweep).count(b">0.900<") == 2  # It is in the sizing and among the points.
    assert run.result.cost.per_million_output_tokens == approx(25)
    assert run.result.cost.per_million_total_tokens == approx(12.5)
    assert run.result.cost.per_session_hour == approx(0.9)
    assert run.result.slo.sessions_per_gpu == 2


def test_with_unknown_gpus_there_are_sessions_but_no_cost(tmp_path):
    sweep = sweep_of(tmp_path, {8: 10}, gpu_price=1.8, gpus=None)
    cost = sweep.runs[0].result.cost
    assert (cost.per_million_output_tokens, "--gpus" in cost.reason) == (None, True)
    assert sweep.sizing[0].sessions_per_gpu is None
    assert "the server      8.00 or more" in sweep_text(sweep)


@pytest.mark.parametrize(
    ("tpot_by_conc", "sessions_per_gpu", "missed"),
    [
        ({4: 10, 8: 19, 16: 21}, 2, 16),
        ({4: 10, 8: 15}, 2, None),
        ({4: 30, 8: 40}, None, 4),
        ({4: 10, 8: 21, 16: 19}, 1, 8),  # The pass at 16 may have been luck.
    ],
)
def test_the_sizing_is_the_highest_load_below_the_first_miss(
    tmp_path, tpot_by_conc, sessions_per_gpu, missed
):
    [sizing] = sweep_of(tmp_path, tpot_by_conc).sizing
    assert (sizing.sessions_per_gpu, sizing.missed and sizing.missed.conc) == (
        sessions_per_gpu,
        missed,
    )


def test_a_load_whose_requests_fail_sizes_nothing(tmp_path):
    records = [request()] * 95 + [unanswered("failed")] * 5  # 90% of them are within the SLO.
    result = write_run(tmp_path / "64", records, conc=64, slo=SLO, gpus=4, max_failed=0.01)
    assert (result["slo"]["met"], "sessions_per_gpu" in result["slo"]) == (True, False)
    assert sweep_of(tmp_path, {8: 10}).sizing[0].sessions_per_gpu == 2


@pytest.mark.parametrize(("code", "sessions"), [("requests_failed", None), ("after_failed", 2)])
def test_only_a_fault_that_load_can_cause_counts_as_a_miss(tmp_path, code, sessions):
    sweep = sweep_of(tmp_path, {4: 10, 8: 10})
    sweep.runs[0].result.set_validity([Notice(Code(code), "why")], [])
    assert sweep.sizing[0].sessions_per_gpu == sessions


def test_sessions_whose_replies_fell_short_size_nothing(tmp_path):
    """A tenth of the requested output is a far lighter session than the one that was recorded."""
    short = request(tokens=10, asked_output_tokens=100, finish_reason="stop")
    flags = {"api": "messages", "conc": 8, "slo": SLO, "gpus": 4, "gpu_price": 1.8}
    result = write_run(tmp_path / "8", [short] * 8, **flags)
    assert (result["valid"], result["slo"]["met"]) == (True, True)
    assert "sessions_per_gpu" not in result["slo"]
    assert result["cost"]["per_session_hour"] is None
    shown = sweep_markdown(open_sweep(tmp_path)).decode().partition("<details>")[0]
    assert "| the server | unknown, as replies fell short | conc 8 |" in shown


@pytest.fixture
def two_configs(tmp_path):
    sweep_of(tmp_path, {4: 10, 16: 25}, label={"c": "a|<b>$x^$"})
    return sweep_of(tmp_path, {8: 5, 32: 10}, label={"c": "z"}, gpus=8)


@pytest.mark.parametrize(("tokens", "factor"), [("output", 1), ("total", 2)])
def test_the_chart_has_a_curve_for_each_configuration_and_marks_the_slo(
    two_configs, tokens, factor
):
    [axes] = frontier_figure(Frontier.of_sweep(two_configs), tokens).axes
    first, second, misses, slo = (line.get_xydata().tolist() for line in axes.lines)
    assert first == [[approx(100), 10 * factor], [approx(40), 40 * factor]]
    assert second == [[approx(200), 10 * factor], [approx(100), 40 * factor]]
    assert (misses, slo[0][0]) == ([first[1]], 50)


def test_a_label_stays_text_in_the_image_and_in_the_markdown(two_configs):
    # Matplotlib would refuse this label as a formula.
    assert len(dict(frontier_images(Frontier.of_sweep(two_configs), "sweep"))) == 2
    assert r"| c=a\|&lt;b>\$x^\$ | 1.00 |" in sweep_markdown(two_configs).decode()
