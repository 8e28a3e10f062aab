"""These tests read the pages of comparisons and experiments without a browser."""

import re

import htpy as h
import pytest

from benchmarks.virtual_lab import LaunchFailed
from tests.experiments import labs
from tests.reports.html.runs import charts_of
from treeplay.reports.html.comparison import point_details
from treeplay.reports.html.experiment import experiment_page
from treeplay.store.comparison import ComparedPoint, JudgedMetric


@pytest.mark.parametrize(
    ("change", "interval", "arrows", "has_dot"),
    [
        (0.3, [0.2, 0.4], set(), True),
        (0.3, [-0.1, 1.4], {("100", "open")}, True),
        (-0.8, [-0.9, -0.2], {("0", "open"), ("0", "solid")}, False),
        (2.0, None, {("100", "solid")}, False),
    ],
)
def test_a_bar_that_leaves_the_scale_ends_in_an_arrow(change, interval, arrows, has_dot):
    metric = JudgedMetric(
        name="m", title="M", unit="ms", change=change, interval=interval, verdict=None, settle_s=0
    )
    markup = str(h.div[point_details(ComparedPoint(base=[], new=[], metrics=[metric]), 0.95)])
    assert set(re.findall(r'<svg x="(\d+)\.0%"><path class="(\w+)"', markup)) == arrows
    assert ("<circle" in markup, "The scale ends" in markup) == (has_dot, bool(arrows))


@pytest.mark.slow
def test_a_bisection_marks_both_ends_of_a_range_and_gives_a_failure_below_its_row(tmp_path):
    def server(values):
        if values["build"] == "b":
            raise LaunchFailed("<b>broken")
        return labs.steps(1 if values["build"] == "a" else 1.1)

    page = experiment_page(labs.conduct("bisect", server, tmp_path, vary="build=a,b,c"))
    marks = {label: x for x, label, _ in charts_of(page)[0]["rules"]}
    assert marks == {"first suspect": 1, "last suspect": 2}
    assert re.search(r'<tr class="note"><td colspan="6"><p>[^<]*&lt;b&gt;broken', page.decode())
